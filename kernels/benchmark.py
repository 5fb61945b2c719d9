"""Times grouping and augmentation against plain PyTorch, and against the fastest peers that are installed."""

import argparse
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import baseline
from .augment import augment
from .fps import farthest_points
from .knn import group
from .timing import Contenders, compare, machine


class Shape(NamedTuple):
    batch: int
    points: int
    groups: int = 512
    size: int = 32


SIZES = [Shape(batch, points) for points in (1024, 2048, 8192, 10_000) for batch in (1, 5, 512)]
SIZES += [Shape(64, 1024, 32), Shape(3, 777, 100, 20), Shape(37, 3001, 256)]  # a small model's, and two odd ones


def parse_shape(text: str) -> Shape:
    parts = text.split("x")
    if not (2 <= len(parts) <= 4 and all(part.isdecimal() and int(part) for part in parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCHxPOINTS[xGROUPS[xSIZE]], such as 5x1024x64")
    shape = Shape(*map(int, parts))
    if shape.size > shape.points:
        raise argparse.ArgumentTypeError(f"{text!r} has fewer points than a group of {shape.size}")
    return shape


def grouping(clouds: Tensor, shape: Shape) -> Contenders:
    """Each contender goes from clouds to centred patches."""
    # The baseline takes the batch in as few pieces as its distance matrix allows.
    room = torch.cuda.mem_get_info(clouds.device)[0] // 2 if clouds.is_cuda else 2**30
    pieces = clouds.split(max(1, room // (4 * shape.groups * shape.points)))
    contenders: dict[str, Callable[[], object]] = {
        "ours": lambda: group(clouds, baseline.take(clouds, farthest_points(clouds, shape.groups)), shape.size),
        "baseline": lambda: [baseline.group(piece, shape.groups, shape.size) for piece in pieces],
    }
    if clouds.is_cuda and find_spec("torch_fps"):
        contenders["torch-fps"] = torch_fps_grouping(clouds, shape)
    if clouds.is_cpu and find_spec("fpsample") and find_spec("scipy"):
        contenders["fpsample"] = fpsample_grouping(clouds, shape)
    return contenders


def fpsample_grouping(clouds: Tensor, shape: Shape) -> Callable[[], Tensor]:
    """fpsample's bucket FPS and SciPy's k-d tree, with the tree height and the threads that suit the size."""
    from fpsample import bucket_fps_kdline_sampling
    from scipy.spatial import cKDTree

    height = min(5 if shape.points > 2048 and shape.groups > 128 else 3, shape.points.bit_length() - 1)
    workers = torch.get_num_threads() if shape.groups > 128 else 1

    def patches(cloud: np.ndarray) -> np.ndarray:
        picks = bucket_fps_kdline_sampling(cloud, min(shape.groups, shape.points), height, start_idx=0)
        centers = cloud[np.resize(picks, shape.groups) if shape.groups > shape.points else picks]
        _, index = cKDTree(cloud).query(centers, shape.size, workers=workers)
        return cloud.take(index.reshape(shape.groups, shape.size), axis=0) - centers[:, None]

    return lambda: torch.from_numpy(np.stack([patches(cloud) for cloud in clouds.numpy()]))


def torch_fps_grouping(clouds: Tensor, shape: Shape) -> Callable[[], Tensor]:
    """torch-fps at its quickest: the fused kernel, with its input checks off."""
    from torch_fps import farthest_point_sampling_with_knn

    valid = torch.ones_like(clouds[..., 0], dtype=torch.bool)

    def patches() -> Tensor:
        picks, index = farthest_point_sampling_with_knn(
            clouds, valid, shape.groups, shape.size, random_start=False, validate=False, assume_finite=True
        )
        return baseline.take(clouds, index) - baseline.take(clouds, picks)[:, :, None]

    return patches


def augmentation(clouds: Tensor, shape: Shape) -> Contenders:
    streams = torch.arange(shape.batch, device=clouds.device)
    return {"ours": lambda: augment(clouds, streams, seed=0), "baseline": lambda: baseline.augment(clouds)}


def print_row(labels: dict[str, object], times: dict[str, float], header: bool) -> None:
    cells = labels | {"ours, ms": f"{times['ours'] * 1e3:,.2f}"}
    cells |= {f"speed-up over {name}": f"{times[name] / times['ours']:.2f}x" for name in times if name != "ours"}
    for row in [cells, ["--:"] * len(cells), cells.values()] if header else [cells.values()]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.benchmark", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", nargs="+", type=parse_shape, default=SIZES, metavar="BATCHxPOINTS[xGROUPS[xSIZE]]")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on a row")
    parser.add_argument("--quick", action="store_true", help="one small size, timed once, to see that it runs")
    args = parser.parse_args(argv)
    shapes, seconds = ([Shape(2, 256, 16, 8)], 0) if args.quick else (args.sizes, args.seconds)

    print(machine(args.device))
    for task in grouping, augmentation:
        print(f"\n{task.__name__.title()}\n")
        for row, shape in enumerate(shapes):
            noise = torch.randn(shape.batch, shape.points, 3, generator=torch.Generator().manual_seed(0))
            contenders = task(F.normalize(noise, dim=2).to(args.device), shape)
            print_row(shape._asdict(), compare(contenders, args.device, seconds), header=row == 0)


if __name__ == "__main__":
    main()

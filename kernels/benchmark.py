"""Times grouping and augmentation against plain PyTorch. From a checkout: `python -m refine3d.kernels.benchmark`."""

import argparse
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .augment import augment
from .fps import farthest_points
from .knn import group
from .timing import Measurement, compare, machine, matmul_rate

Contenders = dict[str, Callable[[], object]]


class Shape(NamedTuple):
    batch: int
    points: int
    groups: int = 512
    size: int = 32


FULL_MODEL = [Shape(batch, points) for points in (1024, 2048, 8192, 10_000) for batch in (1, 5, 512)]
SMALL_MODEL = [Shape(64, 1024, 32, 32), Shape(512, 1024, 32, 32)]
UNTUNED = [Shape(3, 777, 100, 20), Shape(37, 3001, 256, 32), Shape(2, 50_000)]
QUICK = [Shape(2, 256, 16, 8)]


def parse_shape(text: str) -> Shape:
    parts = text.split("x")
    if not (2 <= len(parts) <= 4 and all(part.isdecimal() and int(part) for part in parts)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not BATCHxPOINTS[xGROUPS[xSIZE]], such as 5x1024 or 5x1024x64x16"
        )
    shape = Shape(*map(int, parts))
    if shape.size > shape.points:
        raise argparse.ArgumentTypeError(f"{text!r} has fewer points than a group of {shape.size}")
    return shape


def grouping(clouds: Tensor, shape: Shape, oracle: ModuleType) -> Contenders:
    """Each contender goes from clouds to centred patches."""
    # The baseline takes the batch in as few pieces as its distance matrix allows.
    room = torch.cuda.mem_get_info(clouds.device)[0] // 2 if clouds.is_cuda else 2**30
    pieces = clouds.split(max(1, room // (4 * shape.groups * shape.points)))
    contenders: Contenders = {
        "ours": lambda: group(clouds, oracle.take(clouds, farthest_points(clouds, shape.groups)), shape.size),
        "baseline": lambda: [oracle.group(piece, shape.groups, shape.size) for piece in pieces],
    }
    if clouds.is_cuda and importlib.util.find_spec("torch_fps"):
        contenders["torch-fps"] = torch_fps_grouping(clouds, shape, oracle)
    return contenders


def torch_fps_grouping(clouds: Tensor, shape: Shape, oracle: ModuleType) -> Callable[[], Tensor]:
    """torch-fps at its quickest: the fused kernel, with its input checks off."""
    from torch_fps import farthest_point_sampling_with_knn

    valid = torch.ones_like(clouds[..., 0], dtype=torch.bool)

    def patches() -> Tensor:
        picks, index = farthest_point_sampling_with_knn(
            clouds, valid, shape.groups, shape.size, random_start=False, validate=False, assume_finite=True
        )
        return oracle.take(clouds, index) - oracle.take(clouds, picks)[:, :, None]

    return patches


def augmentation(clouds: Tensor, oracle: ModuleType) -> Contenders:
    streams = torch.arange(len(clouds), device=clouds.device)
    return {"ours": lambda: augment(clouds, streams, seed=0), "baseline": lambda: oracle.augment(clouds)}


def columns(results: dict[str, Measurement]) -> dict[str, str]:
    cells = {}
    for name, (seconds, peak) in results.items():
        cells[f"{name}, ms"], cells[f"{name}, MB"] = f"{seconds * 1e3:,.2f}", f"{peak / 1e6:,.1f}"
        if name != "ours":
            cells[f"speed-up over {name}"] = f"{seconds / results['ours'].seconds:.2f}x"
    return cells


def print_row(cells: dict[str, str], header: bool) -> None:
    for row in [cells, ["--:"] * len(cells), cells.values()] if header else [cells.values()]:
        print(f"| {' | '.join(row)} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m refine3d.kernels.benchmark", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", nargs="+", type=parse_shape, metavar="BATCHxPOINTS[xGROUPS[xSIZE]]")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on a row")
    parser.add_argument("--quick", action="store_true", help="one small size, timed once, to see that it runs")
    args = parser.parse_args(argv)
    try:
        oracle = importlib.import_module("tests.oracle")
    except ModuleNotFoundError:
        parser.error("the baseline is tests/oracle.py, so run this from the root of a checkout")
    shapes = args.sizes or (QUICK if args.quick else FULL_MODEL + SMALL_MODEL + UNTUNED)
    seconds = 0 if args.quick else args.seconds

    def sphere(batch: int, points: int) -> Tensor:
        noise = torch.randn(batch, points, 3, generator=torch.Generator().manual_seed(0))
        return F.normalize(noise, dim=2).to(args.device)

    rate = matmul_rate(args.device, seconds=seconds)
    print(f"{machine(args.device)}; fp32 matmul at {rate / 1e9:,.0f} GFLOP/s\n\nGrouping (FPS, kNN and gather)\n")
    for row, shape in enumerate(shapes):
        results = compare(grouping(sphere(shape.batch, shape.points), shape, oracle), args.device, seconds)
        # FPS and kNN each need the distance from every centre to every point, at 8 operations apiece.
        share = 16 * shape.batch * shape.groups * shape.points / results["ours"].seconds / rate
        labels = {name: f"{value:,}" for name, value in shape._asdict().items()}
        print_row(labels | columns(results) | {"share of matmul rate": f"{share:.1%}"}, header=row == 0)

    print("\nAugmentation\n")
    for row, (batch, points) in enumerate(dict.fromkeys(shape[:2] for shape in shapes)):
        results = compare(augmentation(sphere(batch, points), oracle), args.device, seconds / 2)
        print_row({"batch": f"{batch:,}", "points": f"{points:,}"} | columns(results), header=row == 0)


if __name__ == "__main__":
    main()

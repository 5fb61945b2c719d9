"""One way in to every kind of data: a benchmark, the demo, a user's folder, or a corrupted version of any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ..clouds import Cloud, Handling
from ..clouds.sampling import GREY, ball_around, upright
from ..errors import UserError
from . import corruptions, folders
from .benchmarks import BENCHMARKS
from .layouts import reading
from .own_files import OwnFiles
from .sources import Source, locate

DEMO = Path(__file__).parents[2] / "demo" / "scans.npz"
DENSE = 10_000  # the most points that a render is made from
PATCH = 32  # the encoder needs this many points, so a shorter cloud repeats

SplitName = Literal["train", "val", "test"]
Clouds = Callable[[Sequence[int]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Split:
    labels: torch.Tensor
    ids: list[str]  # the row number in HDF5, or else the relative path
    clouds: Clouds
    official: bool = False  # it is the whole published split, so published figures can stand beside ours
    uncut: Clouds | None = None  # where the source stores more points than `clouds` gives
    files: Sequence[Cloud] | None = None  # of a user's own folder: all that is known of each
    groups: Sequence[str | None] | None = None  # and the object or patient that each is a scan of
    corrupted: "Split | None" = None  # how clean training shapes look where they are tested

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, indices: Sequence[int]) -> torch.Tensor:
        """(n, N, 6) float32: xyz as the model must see it, then rgb."""
        return torch.from_numpy(np.stack(self.clouds([int(index) for index in indices]), dtype=np.float32))

    def dense(self, indices: Sequence[int]) -> list[np.ndarray]:
        """Each cloud with all of its stored points, up to 10,000: (n, 3) float32, in the frame that `read` gives."""
        clouds = (self.uncut or self.clouds)([int(index) for index in indices])
        return [np.array(cloud[:DENSE, :3], np.float32, order="C") for cloud in clouds]


class Dataset(ABC):
    """Nothing is read or downloaded until `classes` or `split` asks for it."""

    prompts: str | None = None  # the shipped prompt list
    protocol: str = "all-classes"

    @property
    def own(self) -> OwnFiles | None:
        """The files, if they are a user's own."""
        return None

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @abstractmethod
    def split(self, name: SplitName) -> Split | None:
        """None where the data has no such split."""


def is_own(name: str) -> bool:
    """A data set's name wins over a folder of the same name."""
    if folders.is_own(name):
        return name not in (*BENCHMARKS, "demo")
    return "+" in name and is_own(name.rpartition("+")[0])


def open_dataset(
    name: str,
    root: str | Path,
    points: int,
    files: Handling | None = None,
    peer_axes: bool = False,
    sized: bool = False,
) -> Dataset:
    """`files` says how to treat a user's own, and its `up` overrides a benchmark's axis too.

    `peer_axes` handles axes as Point-PRC does, and `sized` says whether size alone tells two shapes apart.
    """
    files = files or Handling()
    if name in (*BENCHMARKS, "demo") and files.up == "any":
        raise UserError(f"The shapes of {name} are used as they stand. --up any is for your own files.")
    if name in BENCHMARKS:
        return _Benchmark(name, Path(root).expanduser(), points, files.up, peer_axes)
    if name == "demo":
        return _Demo(points, files.up)
    if folders.is_own(name):
        return Own(lambda: OwnFiles(folders.read_listing(Path(name).expanduser()), points, files, sized))
    clean, _, kind = name.rpartition("+")
    if clean and kind in corruptions.CORRUPTIONS:
        cut = min(points, corruptions.POINTS)
        versions = {count: open_dataset(clean, root, count, files, peer_axes, sized) for count in (points, cut)}
        return _Corrupted(versions[points], versions[cut], kind, points)
    raise UserError(
        f"--data {name!r} is neither a folder, a table nor a data set. Those are demo, {', '.join(BENCHMARKS)}. "
        f"Any of them takes a corruption: +{', +'.join(corruptions.CORRUPTIONS)}."
    )


class _Benchmark(Dataset):
    def __init__(self, name: str, root: Path, points: int, up: str | None, peer_axes: bool) -> None:
        self.root, self.points, self.up, self.peer_axes = root, points, up, peer_axes
        self.benchmark = BENCHMARKS[name]
        self.prompts, self.protocol = self.benchmark.prompts, self.benchmark.protocol

    @cached_property
    def source(self) -> Source:
        return locate(self.benchmark, self.root)

    @cached_property
    def classes(self) -> list[str]:
        names, folder = self.source.release.classes, self.source.folder("test")
        return names(folder) if callable(names) else list(names)

    def split(self, name: SplitName) -> Split | None:
        release = self.source.release
        if name not in release.sizes:
            return None
        samples = release.read(self.source.folder(name), name, self.classes)
        count = min(self.points, max(samples.stored, PATCH))

        def load(indices: Sequence[int], rows: int) -> Iterator[np.ndarray]:
            for cloud, index in zip(samples.load(indices, rows), indices, strict=True):
                xyz = self.turn(cloud[:, :3], self.classes[samples.labels[index]])
                if release.normalize:  # by the points that the model sees, so that an uncut cloud shares their frame
                    center, radius = ball_around(xyz[:count].astype(np.float64))
                    xyz = (xyz - center) / radius
                yield _coloured(xyz, cloud[:, 3:])

        return Split(
            torch.from_numpy(samples.labels),
            samples.ids,
            lambda indices: [np.resize(cloud, (count, 6)) for cloud in load(indices, count)],  # a short cloud repeats
            release.is_whole(name, len(samples.ids)),
            lambda indices: list(load(indices, max(count, DENSE))),
        )

    def turn(self, xyz: np.ndarray, class_name: str) -> np.ndarray:
        if self.peer_axes and not self.up:
            return xyz[:, [0, 2, 1]] if self.benchmark.peer_swaps else xyz
        return upright(xyz, self.up or self.benchmark.class_up.get(class_name, self.benchmark.up))


class _Demo(Dataset):
    prompts, protocol = "demo", "base-to-new"

    def __init__(self, points: int, up: str | None) -> None:
        self.points, self.up = points, up or "y"

    @cached_property
    def classes(self) -> list[str]:
        with reading(DEMO), np.load(DEMO) as file:
            return file["classes"].tolist()

    def split(self, name: SplitName) -> Split:
        with reading(DEMO), np.load(DEMO) as file:
            xyz, labels = upright(file[f"{name}_points"], self.up), file[f"{name}_labels"]
        return Split(
            torch.from_numpy(labels).long(),
            [str(row) for row in range(len(xyz))],
            lambda indices: [_coloured(xyz[i, : self.points]) for i in indices],
            uncut=lambda indices: [xyz[i] for i in indices],
        )


class Own(Dataset):
    def __init__(self, read: Callable[[], OwnFiles]) -> None:
        self.read = read

    @cached_property
    def own(self) -> OwnFiles:
        return self.read()

    @property
    def classes(self) -> list[str]:
        return self.own.listing.classes

    def split(self, name: SplitName) -> Split | None:
        if not (shapes := [shape for shape in self.own.shapes if shape[0].split == name]):
            return None
        entries, clouds = zip(*shapes, strict=True)
        return Split(
            torch.tensor([entry.label for entry in entries]),
            [entry.id for entry in entries],
            lambda indices: [clouds[i].points for i in indices],
            uncut=lambda indices: self.own.dense([entries[i] for i in indices], DENSE),
            files=clouds,
            groups=[entry.group for entry in entries],
        )


class _Corrupted(Dataset):
    """Trains on the clean data. Val and test are corrupted from `source`, the same data at 1,024 points or fewer."""

    def __init__(self, clean: Dataset, source: Dataset, kind: str, points: int) -> None:
        self.clean, self.source, self.kind, self.points, self.prompts = clean, source, kind, points, clean.prompts

    @property
    def own(self) -> OwnFiles | None:
        return self.clean.own

    @property
    def classes(self) -> list[str]:
        return self.clean.classes

    def split(self, name: SplitName) -> Split | None:
        if not (split := self.source.split(name)):
            return None

        def corrupt(cloud: np.ndarray, index: int) -> np.ndarray:
            cloud = corruptions.corrupt(cloud, self.kind, f"{name}/{split.ids[index]}")
            return np.resize(cloud, (min(self.points, max(len(cloud), PATCH)), 6))

        def clouds(indices: Sequence[int]) -> list[np.ndarray]:
            return list(map(corrupt, split.clouds(indices), indices))

        corrupted = replace(split, clouds=clouds, official=False, uncut=None)
        clean = self.clean.split(name) if name == "train" else None
        return replace(clean, official=False, corrupted=corrupted) if clean else corrupted


def _coloured(xyz: np.ndarray, rgb: np.ndarray | None = None) -> np.ndarray:
    cloud = np.empty((len(xyz), 6), np.float32)
    cloud[:, :3], cloud[:, 3:] = xyz, rgb if rgb is not None and rgb.size else GREY
    return cloud

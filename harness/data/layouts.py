"""How the benchmarks' files are laid out: one function for each way to store a split or to name the classes."""

import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from .. import hub
from ..clouds import formats
from ..errors import UserError
from ..storage import cache_dir

HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")


@dataclass(frozen=True)
class Samples:
    """A split as it is stored. `load(indices, count)` gives the first `count` rows of each cloud: xyz, or xyz rgb."""

    labels: np.ndarray
    ids: list[str]
    stored: int
    load: Callable[[Sequence[int], int], list[np.ndarray]]


Reader = Callable[[Path, str, list[str]], Samples]  # folder, split, classes
Namer = Callable[[Path], list[str]]


# Class names


def name_file(name: str, otherwise: list[str] | None = None) -> Namer:
    return lambda folder: otherwise if otherwise and not (folder / name).exists() else _lines(folder / name)


def folder_names(folder: Path) -> list[str]:
    return [path.name for path in visible(folder) if path.is_dir()]


def lvis_names(folder: Path) -> list[str]:
    if (folder / "classnames.txt").exists():
        return _lines(folder / "classnames.txt")
    return [name for _, name in sorted({row[:2] for row in _lvis_rows(folder)})]


# Many clouds to a file


def listed_hdf5(folder: Path, split: str, classes: list[str]) -> Samples:
    """`<split>_files.txt` names HDF5 files by the paths they had on their author's machine."""
    names = [PureWindowsPath(line).name for line in _lines(folder / f"{split}_files.txt")]
    return _hdf5([folder / name for name in names], classes)


def hdf5(train: str = "train.h5", val: str = "val.h5", test: str = "test.h5") -> Reader:
    """A file for each split, with `data` of shape (clouds, points, 3) and a `label` for each cloud."""
    names = {"train": train, "val": val, "test": test}
    return lambda folder, split, classes: _hdf5([folder / names[split]], classes)


def subset(reader: Reader, all_classes: list[str]) -> Reader:
    """Some of the classes of a larger set, relabelled."""

    def read(folder: Path, split: str, classes: list[str]) -> Samples:
        whole = reader(folder, split, all_classes)
        rows = [row for row, label in enumerate(whole.labels) if all_classes[label] in classes]
        return Samples(
            np.array([classes.index(all_classes[label]) for label in whole.labels[rows]]),
            [whole.ids[row] for row in rows],
            whole.stored,
            lambda indices, count: whole.load([rows[index] for index in indices], count),
        )

    return read


def _hdf5(paths: list[Path], classes: list[str]) -> Samples:
    import h5py

    labels, lengths = [], []
    for path in paths:
        with reading(path), h5py.File(path, locking=False) as file:
            labels.append(_checked_labels(file["label"][:].ravel(), classes))
            shape = file["data"].shape
            if len(shape) != 3 or not 0 < shape[0] == len(labels[-1]):
                raise ValueError(f"it has {len(labels[-1])} labels and data of shape {shape}")
            lengths.append(shape[1])
    starts = np.cumsum([0, *map(len, labels)])

    def load(indices: Sequence[int], count: int) -> list[np.ndarray]:
        wanted, clouds = np.unique(indices), dict[int, np.ndarray]()
        for path, start, stop in zip(paths, starts, starts[1:], strict=False):
            if len(rows := wanted[(start <= wanted) & (wanted < stop)]):
                with reading(path), h5py.File(path, locking=False) as file:
                    clouds.update(zip(rows, map(_checked_cloud, file["data"][rows - start, :count, :3]), strict=True))
        return [clouds[index] for index in indices]

    return Samples(np.concatenate(labels), [str(row) for row in range(starts[-1])], min(lengths), load)


# One cloud to a file


def npy_folders(folder: Path, split: str, classes: list[str]) -> Samples:
    """PointDA and Sim-to-Real: `<class>/<split>/*.npy`. A few shots are of thousands, so files come when read."""
    pattern, on_hub = f"*/{split}/*.npy", hub.listed(folder)
    rows = _matching(folder, pattern, classes, [name for name in on_hub if PurePosixPath(name).full_match(pattern)])
    files = _files(folder, rows, 2048, lambda path: np.load(path)[:, :3])

    def load(indices: Sequence[int], count: int) -> list[np.ndarray]:
        names = (files.ids[index] for index in indices)
        hub.fetch_listed(folder, {name: on_hub[name] for name in names if name in on_hub})
        return files.load(indices, count)

    return replace(files, load=load)


def ply_folders(folder: Path, split: str, classes: list[str]) -> Samples:
    """OmniObject3D: `<class>/<instance>/*.ply`, with some instance folders empty."""
    rows = _matching(folder, "*/*/*.ply", classes)
    return _files(folder, rows, 1024, lambda path: formats.read(path).points)


def listed_text(folder: Path, split: str, classes: list[str]) -> Samples:
    """ModelNet40 resampled: an id such as `night_stand_0001` stands for `night_stand/night_stand_0001.txt`."""
    listing = folder / f"modelnet40_{split}.txt"
    shapes = [(shape.rpartition("_")[0], shape) for shape in _lines(listing)]
    with reading(listing):
        rows = [(classes.index(name), f"{name}/{shape}.txt") for name, shape in shapes]
    return _files(folder, rows, 10_000, lambda path: np.loadtxt(path, delimiter=",")[:, :3])


def listed_pickles(folder: Path, split: str, classes: list[str]) -> Samples:
    """Objaverse-LVIS: rows of label, name, uid and the path of a pickled dict."""
    rows = [(label, path) for label, _, path in _lvis_rows(folder)]
    with reading(folder / "lvis_testset.txt"):
        _checked_labels(np.array([label for label, _ in rows]), classes)
    return _files(folder, rows, 10_000, _pickled_cloud)


def _files(folder: Path, rows: list[tuple[int, str]], stored: int, decode: Callable[[Path], np.ndarray]) -> Samples:
    names = [name for _, name in rows]

    def load(indices: Sequence[int], count: int) -> list[np.ndarray]:
        clouds = []
        for path in (folder / names[index] for index in indices):
            with reading(path):
                clouds.append(_checked_cloud(decode(path)[:count]))
        return clouds

    return Samples(np.array([label for label, _ in rows]), names, stored, load)


def _matching(folder: Path, pattern: str, classes: list[str], on_hub: Sequence[str] = ()) -> list[tuple[int, str]]:
    labels = {name: label for label, name in enumerate(classes)}
    names = on_hub or [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]
    found = [(name.partition("/")[0], name) for name in sorted(names) if not HIDDEN.search(name)]
    if strangers := sorted({top for top, _ in found} - set(classes)):
        raise UserError(f"{folder}/{strangers[0]} is not one of this benchmark's classes: {', '.join(classes)}.")
    if not found:
        raise UserError(f"{folder} has no files like {pattern}. Put them there, or remove the folder to download it.")
    return [(labels[top], name) for top, name in found]


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without hidden files and what macOS adds to an archive."""
    return [folder / name for name in sorted(path.name for path in folder.glob("*")) if not HIDDEN.search(name)]


def _lvis_rows(folder: Path) -> list[tuple[int, str, str]]:
    with reading(folder / "lvis_testset.txt"):
        fields = [line.split(",") for line in _lines(folder / "lvis_testset.txt")]
        return [(int(label), name, path.lstrip("/")) for label, name, _, path in fields]


class _ArraysOnly(pickle.Unpickler):
    """Rebuilds containers and NumPy arrays. Any other name is refused, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core.", ".core."), name:
            case "numpy", "dtype":
                return np.dtype
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct" | "scalar"):
                return lambda *_: np.empty(0)  # the pickle goes on to fill an array in; scalars are not needed
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are allowed")


def _pickled_cloud(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        record = _ArraysOnly(file).load().item()
    return np.hstack([record["xyz"], record["rgb"]])


# Checks


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Whatever a decoder raises on a damaged file becomes a message that names the file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not file.exists():
            raise UserError(f"{file} is missing. Complete the folder, or remove it to download it.") from error
        remedy = "Delete it and run again" if file.is_relative_to(cache_dir()) else "Replace it with a good copy"
        raise UserError(f"Cannot read {file}: {error}. {remedy}.") from error


def _lines(path: Path) -> list[str]:
    with reading(path):
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        if not lines:
            raise ValueError("it is empty")
    return lines


def _checked_labels(labels: np.ndarray, classes: list[str]) -> np.ndarray:
    if len(wrong := labels[~np.isin(labels, range(len(classes)))]):
        raise ValueError(f"it has label {wrong[0]}, and the classes are 0 to {len(classes) - 1}")
    return labels.astype(np.int64)


def _checked_cloud(cloud: np.ndarray) -> np.ndarray:
    if not len(cloud) or cloud.shape[1:] not in ((3,), (6,)):
        raise ValueError(f"a cloud has shape {cloud.shape}")
    if not np.isfinite(cloud).all():
        raise ValueError("a cloud has NaN or infinite values")
    return cloud.astype(np.float32)

"""How the benchmarks' files are laid out: one function for each way to store a split or to name the classes."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np

from ..clouds import formats
from ..errors import UserError

if TYPE_CHECKING:
    from .hub import Folder


@dataclass(frozen=True)
class Samples:
    """A split as it is stored. `load(indices, count)` gives the first `count` rows of each cloud: xyz, or xyz rgb."""

    labels: np.ndarray
    ids: list[str]
    stored: int
    load: Callable[[Sequence[int], int], list[np.ndarray]]


Reader = Callable[["Folder", str, list[str]], Samples]  # folder, split, classes
Namer = Callable[["Folder"], list[str]]


# Class names


def name_file(name: str, otherwise: list[str] | None = None) -> Namer:
    return lambda folder: otherwise if otherwise and name not in folder.entries() else _lines(folder, name)


def lvis_names(folder: Folder) -> list[str]:
    if "classnames.txt" in folder.entries():
        return _lines(folder, "classnames.txt")
    return [name for _, name in sorted({row[:2] for row in _lvis_rows(folder)})]


# Many clouds to a file


def listed_hdf5(folder: Folder, split: str, classes: list[str]) -> Samples:
    """`<split>_files.txt` names HDF5 files by the paths they had on their author's machine."""
    names = [PureWindowsPath(line).name for line in _lines(folder, f"{split}_files.txt")]
    return _hdf5(folder, names, classes)


def named_hdf5(**names: str) -> Reader:
    return lambda folder, split, classes: _hdf5(folder, [names[split]], classes)


def subset(reader: Reader, all_classes: list[str]) -> Reader:
    """Some of the classes of a larger set, relabelled."""

    def read(folder: Folder, split: str, classes: list[str]) -> Samples:
        whole = reader(folder, split, all_classes)
        rows = [row for row, label in enumerate(whole.labels) if all_classes[label] in classes]
        return Samples(
            np.array([classes.index(all_classes[label]) for label in whole.labels[rows]]),
            [whole.ids[row] for row in rows],
            whole.stored,
            lambda indices, count: whole.load([rows[index] for index in indices], count),
        )

    return read


def _hdf5(folder: Folder, names: list[str], classes: list[str]) -> Samples:
    import h5py

    paths, labels, lengths = folder.fetch(names), [], []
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


def npy_folders(folder: Folder, split: str, classes: list[str]) -> Samples:
    """PointDA and Sim-to-Real: `<class>/<split>/*.npy`."""
    rows = _matching(folder, f"*/{split}/*.npy", classes)
    return _files(folder, split, rows, 2048, lambda name: np.load(io.BytesIO(folder.read(name)))[:, :3])


def ply_folders(folder: Folder, split: str, classes: list[str]) -> Samples:
    """OmniObject3D: `<class>/<instance>/*.ply`, with some instance folders empty."""
    rows = _matching(folder, "*/*/*.ply", classes)
    return _files(folder, split, rows, 1024, lambda name: formats.read(folder.path(name)).points)


def listed_text(folder: Folder, split: str, classes: list[str]) -> Samples:
    """ModelNet40 resampled: an id such as `night_stand_0001` stands for `night_stand/night_stand_0001.txt`."""
    listing = f"modelnet40_{split}.txt"
    shapes = [(shape.rpartition("_")[0], shape) for shape in _lines(folder, listing)]
    with reading(f"{folder}/{listing}"):
        rows = [(classes.index(name), f"{name}/{shape}.txt") for name, shape in shapes]
    return _files(
        folder, split, rows, 10_000, lambda name: np.loadtxt(io.BytesIO(folder.read(name)), delimiter=",")[:, :3]
    )


def listed_pickles(folder: Folder, split: str, classes: list[str]) -> Samples:
    """Objaverse-LVIS: rows of label, name, uid and the path of a pickled dict."""
    rows = [(label, path) for label, _, path in _lvis_rows(folder)]
    with reading(f"{folder}/lvis_testset.txt"):
        _checked_labels(np.array([label for label, _ in rows]), classes)
    return _files(folder, split, rows, 10_000, lambda name: _pickled_cloud(folder.read(name)))


def _files(
    folder: Folder, split: str, rows: list[tuple[int, str]], stored: int, decode: Callable[[str], np.ndarray]
) -> Samples:
    names = [name for _, name in rows]
    if split != "train":  # training reads only its shots
        folder.require(names)

    def load(indices: Sequence[int], count: int) -> list[np.ndarray]:
        wanted, clouds = [names[index] for index in indices], []
        folder.require(wanted)
        for name in wanted:
            with reading(f"{folder}/{name}"):
                clouds.append(_checked_cloud(decode(name)[:count]))
        return clouds

    return Samples(np.array([label for label, _ in rows]), names, stored, load)


def _matching(folder: Folder, pattern: str, classes: list[str]) -> list[tuple[int, str]]:
    labels = {name: label for label, name in enumerate(classes)}
    found = [(name.partition("/")[0], name) for name in folder.files() if PurePosixPath(name).match(pattern)]
    if strangers := sorted({top for top, _ in found} - set(classes)):
        raise UserError(f"{folder}/{strangers[0]} is not one of this benchmark's classes: {', '.join(classes)}.")
    if not found:
        raise UserError(f"{folder} has no files like {pattern}. Put them there, or remove the folder to download it.")
    return [(labels[top], name) for top, name in found]


def _lvis_rows(folder: Folder) -> list[tuple[int, str, str]]:
    with reading(f"{folder}/lvis_testset.txt"):
        fields = [line.split(",") for line in _lines(folder, "lvis_testset.txt")]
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


def _pickled_cloud(content: bytes) -> np.ndarray:
    file = io.BytesIO(content)
    np.lib.format.read_magic(file)
    np.lib.format.read_array_header_1_0(file)
    record = _ArraysOnly(file).load().item()
    return np.hstack([record["xyz"], record["rgb"]])


# Checks


@contextmanager
def reading(file: object) -> Iterator[None]:
    """Whatever a decoder raises on a damaged file becomes a message that names the file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot read {file}: {error}. Replace it with a good copy.") from error


def _lines(folder: Folder, name: str) -> list[str]:
    folder.require([name])
    with reading(f"{folder}/{name}"):
        lines = [line.strip() for line in folder.read(name).decode("utf-8-sig").splitlines() if line.strip()]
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

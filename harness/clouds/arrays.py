"""The cloud in an array, in memory or in a NumPy or HDF5 file. Nothing is unpickled."""

import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import UserError
from .shapes import Shape, check_size, from_columns, from_fields, unit_colors

POINT_ARRAYS = {"points", "xyz", "vertices", "pos", "coord", "coords", "cloud", "pointcloud", "point_cloud", "data"}
COLOR_ARRAYS = {"colors", "colours", "color", "colour", "rgb"}
PICKLED = "pickled objects are not supported; save the points as a plain array"


def from_array(array: np.ndarray) -> Shape:
    """One cloud: N rows that start x, y, z, their transpose, fields x, y and z, or a depth camera's image of points."""
    if array.dtype.names:
        return from_fields(_unpack(array, 1).ravel())
    sides = [side for side in array.shape if side != 1]
    if len(sides) < 2 or not 3 <= min(sides) <= 16 or array.dtype.kind not in "fiu":
        raise UserError(f"its {array.dtype} array of shape {array.shape} is not N rows of x, y, z")
    table = _unpack(array, min(sides)).squeeze()
    if table.ndim == 2:
        return from_columns(table if sides[0] >= sides[1] else table.T)
    if table.shape[2:] not in [(3,), (4,)] or table.dtype.kind == "u" or not _is_depth_image(table[..., :3]):
        raise UserError(f"its array of shape {array.shape} may hold many clouds or a picture; give one (N, 3) cloud")
    return Shape(table[..., :3].reshape(-1, 3).astype(np.float64))


def _is_depth_image(xyz: np.ndarray) -> bool:
    """A batch has long rows, mostly of 1,024 or 2,048 points. NaN pads their ends, and neighbours are unrelated."""
    (height, width, _), missing = xyz.shape, np.isnan(xyz).any(axis=2)
    like_a_picture = width < 3 * height < 9 * width
    if missing.all() or not missing.any():
        return bool(like_a_picture and (width % 512 or (xyz[..., 2] >= 0).all()))
    steps = (np.abs(np.diff(xyz, axis=axis)).max(axis=2) for axis in (0, 1))
    near = np.ptp(xyz[~missing], axis=0).max() / 30
    smooth = all((step < near).sum() > (step >= near).sum() for step in steps)
    return bool(smooth or (like_a_picture and (missing[:, :-1] > missing[:, 1:]).any()))


def read_npy(path: Path) -> Shape:
    if _is_pickled(path.open("rb")):
        raise UserError(PICKLED)
    return from_array(np.lib.format.open_memmap(path, "r"))


def read_npz(path: Path) -> Shape:
    with zipfile.ZipFile(path) as archive:
        check_size(size=sum(member.file_size for member in archive.infolist()))
        names = [name for name in archive.namelist() if name.endswith(".npy") and not _is_pickled(archive.open(name))]
        if not names:
            raise UserError(PICKLED)
        return _from_arrays({name.removesuffix(".npy"): np.load(archive.open(name)) for name in names})


def _is_pickled(file: IO[bytes]) -> bool:
    with file:
        return b"'|O'" in file.read(128)  # the header's name for the type of Python objects


def read_hdf5(path: Path) -> Shape:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        arrays = {name: file[name] for name in names if getattr(file[name], "shape", None)}
        if any(array.external or array.is_virtual for array in arrays.values()):
            raise UserError("it keeps data in another file; save it as one")
        return _from_arrays(arrays)


def _from_arrays(arrays: dict[str, Any]) -> Shape:
    """The one cloud among named arrays: the only one called points or the like, or the only one that could be."""

    def called(*names: str) -> list[str]:
        return [key for key in arrays if key.rpartition("/")[2].lower() in names]

    if all(len(called(axis)) == 1 for axis in "xyz"):
        columns = called(*"xyz", "red", "green", "blue")
        return from_fields({key.rpartition("/")[2]: _unpack(arrays[key], 1).ravel() for key in columns})
    tables = [key for key, array in arrays.items() if array.ndim > 1 or array.dtype.names]
    found = called(*POINT_ARRAYS) or [key for key in tables if key not in called(*COLOR_ARRAYS, "normals", "faces")]
    if len(found) != 1:
        listing = ", ".join(f"{key} {arrays[key].shape}" for key in (found or list(arrays))[:6]) or "no arrays"
        raise UserError(f"cannot tell which array is the cloud: it has {listing}; save just one, named 'points'")
    shape = from_array(arrays[found[0]])
    for key in called(*COLOR_ARRAYS):
        if arrays[key].shape[-1:] in [(3,), (4,)] and math.prod(arrays[key].shape[:-1]) == len(shape.points):
            shape = replace(shape, colors=unit_colors(_unpack(arrays[key], 4).reshape(len(shape.points), -1)))
    for key in called("faces", "triangles"):
        if arrays[key].shape[1:] == (3,) and len(arrays[key]):
            shape = replace(shape, faces=_unpack(arrays[key], 3).astype(np.int64))
    return shape


def _unpack(array: Any, width: int) -> np.ndarray:
    """An array that may still be on disk, once it is known to be within the limit."""
    check_size(array.size // width, array.nbytes)
    return np.asarray(array)

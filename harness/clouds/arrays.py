"""The cloud in an array, in memory or in a NumPy or HDF5 file. Nothing is unpickled."""

import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from .shapes import Shape, check_size, from_columns, from_fields, unit_colors

POINT_ARRAYS = {"points", "xyz", "vertices", "pos", "coord", "coords", "cloud", "pointcloud", "point_cloud", "data"}
COLOR_ARRAYS = {"colors", "colours", "color", "colour", "rgb"}
PICKLED = b"'|O'"  # a header's name for the type of Python objects
MANY = "its array of shape {} may hold many clouds or a picture; give one (N, 3) cloud"
SELECTOR = re.compile(r"(?i)occup|[su]df|mask|valid|inside|visib|opac|\b(occ|keep|neg|batch|ptr|indices|num_points)$")


def from_array(array: np.ndarray) -> Shape:
    """One cloud: N rows that start x, y, z, their transpose, fields x, y and z, or a depth camera's image of points."""
    if array.dtype.names:
        return _one_cloud(from_fields(_unpack(array, 1).ravel()), array.shape)
    sides = [side for side in array.shape if side != 1]
    if len(sides) < 2 or not 3 <= min(sides) <= 16 or array.dtype.kind not in "fiu":
        raise UserError(f"its {array.dtype} array of shape {array.shape} is not N rows of x, y, z")
    table = _unpack(array, min(sides)).squeeze()
    if table.ndim == 2:
        return from_columns(table if sides[0] >= sides[1] else table.T)
    if table.shape[2:] not in [(3,), (4,)] or table.dtype.kind == "u":
        raise UserError(MANY.format(array.shape))
    return _one_cloud(Shape(table[..., :3].reshape(-1, 3).astype(np.float64)), array.shape, table.shape[:2])


def _one_cloud(shape: Shape, stored: tuple[int, ...], grid: tuple[int, ...] = ()) -> Shape:
    """Points that were stored on a grid are a depth image, or else a stack of clouds."""
    grid = grid or tuple(side for side in stored if side != 1)
    if len(grid) > 2 or (len(grid) == 2 and not _is_depth_image(shape.points.reshape(*grid, 3))):
        raise UserError(MANY.format(stored))
    return shape


def _is_depth_image(xyz: np.ndarray) -> bool:
    """Two signs of three: a picture's proportions, neighbours that lie close, and holes, which padding is not."""
    (height, width, _), missing = xyz.shape, ~np.isfinite(xyz).all(axis=2)
    seen = ~missing & xyz.any(axis=2)  # zeros also stand for "no reading"
    near = xyz[seen].std(axis=0, dtype=np.float64).max() / 4 if seen.any() else 0
    steps = (np.abs(np.diff(np.where(seen[..., None], xyz, np.nan), axis=axis)).max(axis=2) for axis in (0, 1))
    smooth = all((step < near).sum() > (step >= near).sum() for step in steps)
    return sum([width < 3 * height < 9 * width, smooth, bool((missing[:, :-1] > missing[:, 1:]).any())]) >= 2


def read_npy(path: Path) -> Shape:
    if PICKLED in np.fromfile(path, np.uint8, 128).tobytes():
        raise UserError("pickled objects are not supported; save the points as a plain array")
    return from_array(np.lib.format.open_memmap(path, "r"))


def read_npz(path: Path) -> Shape:
    with zipfile.ZipFile(path) as archive:
        check_size(size=sum(member.file_size for member in archive.infolist()))
        names = [n for n in archive.namelist() if n.endswith(".npy") and PICKLED not in archive.open(n).read(128)]
        return _from_arrays({name.removesuffix(".npy"): np.load(archive.open(name)) for name in names})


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

    tables = [key for key, array in arrays.items() if array.ndim > 1 or array.dtype.names]
    found = called(*POINT_ARRAYS) or [key for key in tables if key not in called(*COLOR_ARRAYS, "normals", "faces")]
    if all(len(called(axis)) == 1 for axis in "xyz"):
        found = called(*"xyz", "red", "green", "blue")
        shape = from_fields({key.rpartition("/")[2]: _unpack(arrays[key], 1).ravel() for key in found})
        shape = _one_cloud(shape, arrays[called("x")[0]].shape)
    elif len(found) == 1:
        shape = from_array(arrays[found[0]])
    else:
        listing = ", ".join(f"{key} {arrays[key].shape}" for key in (found or list(arrays))[:6]) or "no plain array"
        raise UserError(f"cannot tell which array is the cloud: it has {listing}; save just one, named 'points'")
    count, sample = len(shape.points), shape.points[:: len(shape.points) // 10_000 + 1]
    fills_a_box = np.histogramdd(sample[np.isfinite(sample).all(axis=1)], bins=5)[0].all()  # as no object does
    for key, array in arrays.items():
        flags = array.size in (count, math.ceil(count / 8)) and (array.dtype == bool or fills_a_box)  # perhaps as bits
        if key in called(*COLOR_ARRAYS) and array.shape[-1:] in [(3,), (4,)] and math.prod(array.shape[:-1]) == count:
            shape = replace(shape, colors=unit_colors(_unpack(array, 4).reshape(count, -1)))
        elif key in called("faces", "triangles") and array.shape[1:] == (3,) and len(array):
            shape = replace(shape, faces=_unpack(array, 3).astype(np.int64))
        elif key not in found and (flags or SELECTOR.search(key)) and not np.isin(_unpack(array, 4), (1, count)).all():
            raise UserError(f"its array {key!r} may say which points count; save those alone, as 'points'")
    return shape


def _unpack(array: Any, width: int) -> np.ndarray:
    """An array that may still be on disk, once it is known to be within the limit."""
    check_size(array.size // width, array.nbytes)
    return np.asarray(array)

"""A file's points or mesh, as the file has them. Each library is imported only when its format is read."""

import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import UserError
from .meshes import read_glb, read_obj, read_off, read_stl
from .shapes import Shape, check_complete, check_size, from_columns, from_fields, unit_colors
from .text import read_table

PLY_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
POINT_ARRAYS = {"points", "xyz", "vertices", "pos", "coord", "coords", "cloud", "pointcloud", "point_cloud", "data"}
COLOR_ARRAYS = {"colors", "colours", "color", "colour", "rgb"}


def read(path: Path) -> Shape:
    """Read the format that the suffix names. Whatever is wrong becomes a UserError that names the file."""
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise UserError("it is not a file")
        if suffix not in READERS:
            raise UserError(f"unknown format; the known ones are {' '.join(READERS)}")
        if not size:
            raise UserError("the file is empty")
        check_size(size=size)
        reader, up = READERS[suffix]
        with warnings.catch_warnings(action="ignore"):
            shape = reader(path)
        check_size(points=len(shape.points))
        if not len(shape.points):
            raise UserError("it has no points")
        if shape.faces is not None and not 0 <= shape.faces.min() <= shape.faces.max() < len(shape.points):
            raise UserError("a face refers to a vertex that is not in the file")
        return replace(shape, up=shape.up or up)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except ImportError:
        raise
    except Exception as error:  # each library has its own ways to fail on a damaged file
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise UserError(f"{path}: it is truncated, damaged or not a {suffix} file ({detail})") from error


def _read_ply(path: Path) -> Shape:
    """miniply reads the faces. NumPy reads the vertices, because miniply would round map coordinates to float32."""
    with path.open("rb") as file:
        header = _header(file, "end_header")
        if not (layout := re.search(r"^format\s+(\w+)", header, re.MULTILINE)):
            raise UserError("its header has no format line")
        order: Any = ">" if "big" in layout[1] else "<"
        elements = re.findall(r"^element\s+(\S+)\s+(\d+)((?:\n(?!element).*)*)", header, re.MULTILINE)
        counts = {name: int(count) for name, count, _ in elements}
        check_size(points=max(counts.values(), default=0))
        if not counts.get("vertex"):
            raise UserError("it has no points")
        for name, _, lines in elements[: list(counts).index("vertex") + 1]:
            fields = re.findall(r"^property\s+(\S+)\s+(\S+)", lines, re.MULTILINE)
            dtype = np.dtype([(key, np.dtype(PLY_TYPES.get(kind, kind)).newbyteorder(order)) for kind, key in fields])
            records = _records(file, dtype, counts[name], text=layout[1] == "ascii")
    shape = from_fields(records)
    if not counts.get("face"):
        return shape
    import pyvista_miniply

    faces = pyvista_miniply.read(path, read_normals=False, read_uv=False, read_color=False)[1]
    if faces is None or not len(faces):
        raise UserError("its faces are truncated or damaged")
    return replace(shape, faces=faces)


def _read_pcd(path: Path) -> Shape:
    from pypcd4 import MetaData, PointCloud

    with path.open("rb") as file:
        lines = _header(file, "DATA").split("\n")
        header = MetaData.parse_header([line for line in lines if not line.startswith("VERSION")])
        dtype = header.build_dtype()
        check_size(header.points, header.points * dtype.itemsize)
        if header.data in ("ascii", "binary"):
            records = _records(file, dtype, header.points, text=header.data == "ascii")
        else:
            packed, unpacked = np.frombuffer(file.read(8), "<u4").tolist()
            check_size(size=unpacked)
            check_complete(path.stat().st_size - file.tell(), packed, "bytes")
            records = PointCloud.from_path(path).pc_data
    shape = from_fields(records)
    for name in {"rgb", "rgba"}.intersection(dtype.names or ()):  # four bytes in one field, whatever type it claims
        bgra = records[name].astype(dtype[name]).view(np.uint8).reshape(len(records), dtype[name].itemsize)
        shape = replace(shape, colors=unit_colors(bgra[:, 2::-1]))
    return shape


def _header(file: BinaryIO, last_word: str) -> str:
    """The text that opens a PLY or PCD file. The file is left at the first record."""
    if not (header := re.match(rb"(?s).*?\n\s*%b[^\n]*\n" % last_word.encode(), file.read(65536))):
        raise UserError(f"it is truncated or of another format: its header has no {last_word} line")
    file.seek(header.end())
    return "\n".join(line.strip() for line in header[0].decode("utf-8-sig", errors="replace").splitlines())


def _records(file: BinaryIO, dtype: np.dtype, count: int, text: bool) -> np.ndarray:
    """The `count` records that follow a header. Text keeps all its digits, whatever type the header declares."""
    if text:
        wide = [(name, np.float64) for name in dtype.names or ()]
        records = np.loadtxt(file, wide, max_rows=count, ndmin=1)
    else:
        check_size(size=count * dtype.itemsize)
        data = file.read(count * dtype.itemsize)
        records = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    check_complete(len(records), count)
    return records


def _read_las(path: Path) -> Shape:
    import laspy

    # Damaged counts would make laspy loop for minutes, and its parallel decoder abort the process.
    records = int(np.fromfile(path, "<u4", count=1, offset=100).sum())
    check_complete(path.stat().st_size, 54 * records, "bytes")
    with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as file:
        count = file.header.point_count
        check_size(count, count * file.header.point_format.size)
        points = file.read_points(count)
    check_complete(len(points), count)
    colors = {"red", "green", "blue"}.intersection(points.point_format.dimension_names)
    return from_fields({name: np.asarray(points[name]) for name in (*"xyz", *colors)})


def _read_bin(path: Path) -> Shape:
    """Bare float32 rows. With no header to trust, the intensity column is the check on the layout."""
    values = np.memmap(path, "<f4", "r")
    if float(values[0]) * 11 == len(values) - 1:  # ScanObjectNN: a count, then xyz, normal, rgb and two labels
        return replace(from_columns(values[1:].reshape(-1, 11), (6,)), up="y")
    width = 5 if path.name.lower().endswith(".pcd.bin") else 4  # nuScenes adds the laser's ring
    check_size(points=len(values) // width)
    if len(values) % width or (values[3::width] < 0).any():
        raise UserError(f"it is truncated, or not rows of {width} float32 that start x, y, z, intensity")
    return Shape(np.array(values.reshape(-1, width)[:, :3], np.float64))


def _read_npy(path: Path) -> Shape:
    return _from_array(np.lib.format.open_memmap(path, "r"))


def _read_npz(path: Path) -> Shape:
    with zipfile.ZipFile(path) as archive:
        check_size(size=sum(member.file_size for member in archive.infolist()))
        arrays = {name.removesuffix(".npy"): _Zipped(archive, name) for name in archive.namelist() if ".npy" in name}
        return _from_arrays(arrays)


class _Zipped:
    """An array in an NPZ that, like an HDF5 dataset, tells its shape before it is unpacked."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        with archive.open(name) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            self.shape, _, self.dtype = read_header(file)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        with self.archive.open(self.name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _read_hdf5(path: Path) -> Shape:
    import h5py

    arrays = {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            if item.external or item.is_virtual:
                raise UserError(f"its dataset {name!r} is stored in another file")
            arrays[name] = item

    with h5py.File(path, "r", locking=False) as file:
        file.visititems(collect)
        return _from_arrays(arrays)


def _from_arrays(arrays: Mapping[str, Any]) -> Shape:
    """The one cloud among named arrays: the only one called points or the like, or the only one that could be."""

    def called(*names: str) -> list[str]:
        return [key for key in arrays if key.rpartition("/")[2].lower() in names]

    if all(len(called(axis)) == 1 for axis in "xyz"):
        columns = called(*"xyz", "red", "green", "blue")
        return from_fields({key.rpartition("/")[2]: _unpack(arrays[key], 1).ravel() for key in columns})
    tables = [key for key, array in arrays.items() if len(array.shape) > 1 or array.dtype.names]
    found = called(*POINT_ARRAYS) or [key for key in tables if key not in called(*COLOR_ARRAYS, "normals", "faces")]
    if len(found) != 1:
        listing = ", ".join(f"{key} {arrays[key].shape}" for key in (found or list(arrays))[:6]) or "no arrays"
        raise UserError(f"cannot tell which array is the cloud: it has {listing}; save just one, named 'points'")
    shape = _from_array(arrays[found[0]])
    for key in called(*COLOR_ARRAYS):
        if arrays[key].shape[-2:] in ((len(shape.points), 3), (len(shape.points), 4)):
            shape = replace(shape, colors=unit_colors(_unpack(arrays[key], 3).squeeze()))
    for key in called("faces", "triangles"):
        if arrays[key].shape[1:] == (3,) and arrays[key].shape[0]:
            shape = replace(shape, faces=_unpack(arrays[key], 3).astype(np.int64))
    return shape


def _from_array(array: Any) -> Shape:
    if array.dtype.names:
        return from_fields(_unpack(array, 1).ravel())
    sides = [side for side in array.shape if side != 1]
    if len(sides) > 2:
        raise UserError(f"its array of shape {array.shape} holds many clouds or an image; save one (N, 3) cloud a file")
    if len(sides) < 2 or not 3 <= min(sides) <= 16 or array.dtype.kind not in "fiu":
        raise UserError(f"its {array.dtype} array of shape {array.shape} is not N rows of x, y, z")
    table = _unpack(array, min(sides)).squeeze()
    return from_columns(table if sides[0] >= sides[1] else table.T)


def _unpack(array: Any, width: int) -> np.ndarray:
    """An array that is still on disk, once it is known to be within the limit."""
    values = int(np.prod(array.shape, dtype=float))
    check_size(values // width, values * array.dtype.itemsize)
    return np.asarray(array)


# Each suffix's reader, and the axis that is up by the format's convention.
READERS: dict[str, tuple[Callable[[Path], Shape], str | None]] = {
    ".ply": (_read_ply, None),
    ".obj": (read_obj, "y"),
    ".off": (read_off, "z"),
    ".stl": (read_stl, "z"),
    ".glb": (read_glb, "y"),
    ".pcd": (_read_pcd, None),
    **dict.fromkeys([".las", ".laz"], (_read_las, "z")),
    ".bin": (_read_bin, "z"),
    ".npy": (_read_npy, None),
    ".npz": (_read_npz, None),
    **dict.fromkeys([".h5", ".hdf5"], (_read_hdf5, None)),
    **dict.fromkeys([".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc"], (read_table, None)),
}
SUFFIXES = frozenset(READERS)

"""PLY, with NumPy. The libraries that are not under the GPL round to float32, or misread lists of unequal length."""

import struct
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import UserError
from .meshes import triangulate
from .scans import read_header, read_records
from .shapes import Shape, check_complete, check_size, from_fields

TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
HARMONIC = 0.5 / np.pi**0.5  # the constant spherical harmonic, whose weights are a splat's colour


def read_ply(path: Path) -> Shape:
    with path.open("rb") as file:
        header = read_header(file, "end_header")
        layout = next(words[1] for words in header if words[0] == "format")
        elements, tables = _elements(header, layout), {}
        for name, (count, properties) in elements.items():
            if any(key in elements and key not in tables for key in ("vertex", "face")):
                tables[name] = _read_element(file, count, properties, text=layout == "ascii")

    vertices = tables.get("vertex", dict.fromkeys("xyz", ()))
    if "packed_position" in vertices:
        raise UserError("it holds packed Gaussian splats, which are not supported; export them as a plain PLY")
    if (opacity := vertices.get("opacity")) is not None:
        faintest = -3 if opacity.min() < 0 or opacity.max() > 1 else 0.05 * opacity.max()  # 5%, as a logit or a share
        vertices |= {axis: np.where(opacity < faintest, np.nan, vertices[axis]) for axis in "xyz"}
    if "f_dc_0" in vertices:
        vertices |= {name: (0.5 + HARMONIC * vertices[f"f_dc_{i}"]).clip(0, 1) for i, name in enumerate("rgb")}
    shape = from_fields(vertices)
    return replace(shape, faces=triangulate(shape.points, *tables["face"]["corners"])) if "face" in tables else shape


def _elements(header: list[list[str]], layout: str) -> dict[str, Any]:
    """Each element's count of rows, and its properties' types. A list has two: its length's and its items'."""
    order: Any = ">" if "big" in layout else "<"
    elements: dict[str, Any] = {}
    for number, words in enumerate(header):
        match words:
            case "element", element, count:
                check_size(int(count))
                elements[element] = int(count), {}
            case "property", *kinds, name:
                properties = elements[element][1]
                name += str(number) if name in properties else ""  # padding repeats its name
                codes = ["f8" if layout == "ascii" else TYPES.get(kind, kind) for kind in kinds if kind != "list"]
                properties[name] = [np.dtype(code).newbyteorder(order) for code in codes]
    return {name: element for name, element in elements.items() if element[0]}


def _read_element(file: BinaryIO, count: int, properties: dict[str, list[np.dtype]], text: bool) -> dict[str, Any]:
    """Each property that is not a list, and as "corners" the sizes of polygons and their vertices, end to end."""
    if all(len(kinds) == 1 for kinds in properties.values()):
        records = read_records(file, np.dtype([(name, kind) for name, (kind,) in properties.items()]), count, text)
        return {name: records[name] for name in properties}
    lines = islice((line for line in file if line.strip()), count)
    data = np.fromstring(b"".join(lines), sep=" ").tobytes() if text else file.read()  # text becomes float64 rows

    def gather(kind: np.dtype, offsets: np.ndarray) -> np.ndarray:
        return np.ndarray(len(data) - kind.itemsize + 1, kind, data, strides=1)[offsets]

    offsets, end = _find_rows(data, count, list(properties.values()))
    check_complete(len(data), end, "bytes")
    if not text:
        file.seek(end - len(data), 1)
    elif end < len(data):
        raise UserError("its rows hold more numbers than its header declares")
    columns: dict[str, Any] = {}
    for name, (first, *items) in properties.items():
        columns[name] = gather(first, offsets)
        offsets += first.itemsize
        for item in items:
            sizes = columns.pop(name).astype(int)
            if name in ("vertex_indices", "vertex_index"):
                places = np.repeat(offsets - (sizes.cumsum() - sizes) * item.itemsize, sizes)
                columns["corners"] = sizes, gather(item, places + np.arange(len(places)) * item.itemsize).astype(int)
            offsets += sizes * item.itemsize
    return columns


def _find_rows(data: bytes, count: int, properties: list[list[np.dtype]]) -> tuple[np.ndarray, int]:
    """Where each row starts, which depends on the lists before it, and where the last one ends."""
    steps = []
    for first, *items in properties:
        read_length = struct.Struct(first.byteorder.strip("|") + first.char).unpack_from
        steps.append((first.itemsize, sum(item.itemsize for item in items), read_length))
    starts, at = [], 0
    for _ in range(count):
        starts.append(at)
        for size, item_size, read_length in steps:
            at += size + item_size * int(read_length(data, at)[0]) if item_size else size
    return np.array(starts), at

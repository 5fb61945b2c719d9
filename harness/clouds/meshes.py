"""OBJ, OFF and STL, with NumPy, and polygons as triangles. Assimp would round to float32 and lose small polygons."""

from pathlib import Path

import numpy as np

from ..errors import UserError
from .scenes import COLLIDER
from .shapes import Shape, check_complete, check_size, unit_colors
from .text import read_text


def triangulate(points: np.ndarray, sizes: np.ndarray, corners: np.ndarray) -> np.ndarray | None:
    """(F, 3) triangles from polygons, given as their sizes and their corners end to end."""
    from mapbox_earcut import triangulate_float64 as earcut

    check_size(int((sizes - 2).clip(0).sum()))
    triangles = [corners[(sizes.cumsum() - sizes)[sizes == 3, None] + np.arange(3)]]
    for size in np.unique(sizes[sizes > 3]):
        polygons = corners[(sizes.cumsum() - sizes)[sizes == size, None] + np.arange(size)]
        spokes = points.take(polygons, axis=0, mode="clip") - points.take(polygons[:, :1], axis=0, mode="clip")
        normals = np.cross(spokes[:, 1:-1], spokes[:, 2:])
        folded = (np.einsum("ptd,pd->pt", normals, normals.sum(axis=1)) < 0).any(axis=1)  # a fan would overlap itself
        triangles += [polygons[~folded][:, [0, i, i + 1]] for i in range(1, size - 1) if not folded.all()]
        for polygon, outline, normal in zip(polygons[folded], spokes[folded], normals[folded].sum(axis=1), strict=True):
            flat = np.ascontiguousarray(np.delete(outline, np.abs(normal).argmax(), axis=1))
            triangles.append(polygon[earcut(flat, np.array([size], np.uint32))].reshape(-1, 3))
    return np.concatenate(triangles) if any(map(len, triangles)) else None


def read_obj(path: Path) -> Shape:
    text = read_text(path).replace("\\\n", " ")
    check_size(max(text.count("\nv "), text.count("\nf ")))
    vertices, hidden = [], {"o": False, "g": False}  # whether the present object and group are colliders
    sizes, corners = shown = list[int](), list[int]()
    colliders = list[int](), list[int]()
    for line in text.split("\n"):
        match line.partition("#")[0].split(maxsplit=1):
            case "v", numbers:
                vertices.append(numbers)
            case "o" | "g" as kind, *name:
                hidden |= {"g": False, kind: any(map(COLLIDER.search, map(str.strip, name)))}
                sizes, corners = colliders if any(hidden.values()) else shown
            case "f", references:  # vertex/texture/normal, counted from 1 or back from here
                indices = [int(reference.partition("/")[0]) for reference in references.split()]
                corners += [index - 1 if index >= 0 else index + len(vertices) for index in indices]
                sizes.append(len(indices))
    try:
        table = np.loadtxt(vertices, usecols=range(6), ndmin=2)
    except ValueError:
        table = np.loadtxt(vertices, usecols=range(3), ndmin=2)
    return _mesh(table, *(shown if shown[0] else colliders))


def read_off(path: Path) -> Shape:
    lines = filter(str.strip, (line.partition("#")[0] for line in read_text(path).split("\n")))
    kind, keyword, counts = next(lines, "").strip().partition("OFF")  # ModelNet glues the counts to it
    if not keyword or kind not in ("", "C", "N", "CN"):
        raise UserError("it does not start with OFF, COFF, NOFF or CNOFF")
    vertices, faces = map(int, (counts or next(lines)).split()[:2])
    check_size(max(vertices, faces))
    rows = list(lines)
    check_complete(len(rows), vertices + faces, "vertices and faces")
    sizes = []
    corners: list[int] = []
    for size, *indices in map(str.split, rows[vertices : vertices + faces]):
        sizes.append(int(size))
        corners += map(int, indices[: int(size)])  # a colour may follow
    check_complete(len(corners), sum(sizes), "corners of faces")
    return _mesh(np.loadtxt(rows[:vertices], usecols=range(6 if kind == "C" else 3), ndmin=2), sizes, corners)


def _mesh(table: np.ndarray, sizes: list[int], corners: list[int]) -> Shape:
    points = Shape(table[:, :3]).points
    return Shape(points, unit_colors(table[:, 3:]), triangulate(points, np.array(sizes, int), np.array(corners, int)))


def read_stl(path: Path) -> Shape:
    data = path.read_bytes()
    if b"\0" in data[:512] or b"solid" not in data[:512].lower():
        count = int.from_bytes(data[80:84], "little")
        check_complete(len(data), 84 + 50 * count, "bytes")
        check_size(3 * count)
        points = np.frombuffer(data, "3<f4, (3,3)<f4, <u2", count, offset=84)["f1"].reshape(-1, 3).astype(np.float64)
    else:
        check_size(data.count(b"vertex "))
        rows = [line for line in map(bytes.strip, data.lower().splitlines()) if line.startswith((b"vertex", b"facet"))]
        if not rows or len(rows) % 4 or b"endloop" not in data.lower().rpartition(rows[-1])[2]:
            raise UserError("it is truncated, or has a facet that is not a triangle")
        points = np.loadtxt(rows, comments="facet", usecols=(1, 2, 3), ndmin=2)
    return Shape(points, faces=np.arange(len(points)).reshape(-1, 3))

"""OBJ, OFF, STL and GLB through trimesh, with checks for what it lets pass. It gets bytes, never a path to follow."""

import io
import json
import logging
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from .shapes import Shape, check_complete, check_size, unit_colors
from .text import read_text

logging.getLogger("trimesh").addHandler(logging.NullHandler())  # or it prints tracebacks about unused normals


def read_obj(path: Path) -> Shape:
    from trimesh.exchange.obj import load_obj

    # Keep positions and faces alone: materials and texture indices would split the vertices.
    text = read_text(path).replace("\\\n", " ").replace("\t", " ")
    check_size(points=max(text.count("\nv "), text.count("\nf ")))
    text = "".join(re.findall(r"\n *[vf] [^\n#]*", "\n" + text))
    text = re.sub(r"/\S*", "", re.sub(r"\n +", "\n", text))
    if not text:
        raise UserError("it has no vertices")
    if short := re.search(r"\n[vf](?!(?: ++\S++){3}).*", text):
        raise UserError(f"it is truncated or damaged: {short[0].strip()!r} has fewer than three numbers")
    if re.search(r"\nf[^\n-]*-", text):
        text = _absolute_indices(text)
    try:
        return _join(_parts(load_obj(io.StringIO(text), skip_materials=True, maintain_order=True)))
    except IndexError:
        raise UserError("a face refers to a vertex that is not in the file") from None


def read_off(path: Path) -> Shape:
    """trimesh's own OFF reader passes truncated files and fails on pentagons, so it only triangulates."""
    from trimesh.geometry import triangulate_quads

    text = re.sub(r"#.*", "", read_text(path))
    if not (header := re.match(r"\s*(C?N?)OFF\s*([1-9]\d*)\s+(\d+).*", text)):  # ModelNet glues the counts to OFF
        raise UserError("it does not start with OFF and the counts of vertices and faces")
    vertices, faces = int(header[2]), int(header[3])
    check_size(points=max(vertices, faces))
    rows = re.findall(r"\S.*", text[header.end() :])
    check_complete(len(rows), vertices + faces, "vertices and faces")
    table = np.loadtxt(rows[:vertices], usecols=range(6 if header[1] == "C" else 3), ndmin=2)
    polygons = []
    for corners, *indices in map(str.split, rows[vertices : vertices + faces]):
        check_complete(len(indices), int(corners), "corners of a face")
        polygons.append(list(map(int, indices[: int(corners)])))
    return Shape(table[:, :3], unit_colors(table[:, 3:]), triangulate_quads(polygons) if faces else None)


def read_stl(path: Path) -> Shape:
    from trimesh.exchange.stl import load_stl

    data = path.read_bytes()
    if b"\0" in data[:512] or b"solid" not in data[:512].lower():
        faces = int.from_bytes(data[80:84], "little")
        check_complete(len(data), 84 + 50 * faces, "bytes")
        check_size(points=3 * faces)
        data = data[: 84 + 50 * faces]
    elif b"endsolid" not in data[-512:].lower().rpartition(b"vertex ")[2]:
        raise UserError("it is truncated: it does not end with endsolid")
    return _join(_parts(load_stl(io.BytesIO(data))))


def read_glb(path: Path) -> Shape:
    import trimesh

    data = path.read_bytes()
    if not data.startswith(b"glTF"):
        raise UserError("it does not start with glTF")
    size, json_size = struct.unpack_from("<II", data, 8)
    check_complete(len(data), size, "bytes")
    header = json.loads(data[20 : 20 + json_size])
    if packed := re.search(r"\w*(draco|meshopt|quantization|instancing)\w*", str(header.get("extensionsUsed"))):
        raise UserError(f"it needs {packed[0]}, which is not supported; export it without")
    if any(not buffer.get("uri", "data:").startswith("data:") for buffer in header.get("buffers", [])):
        raise UserError("its geometry is in another file; export it as one self-contained GLB")
    counts = [accessor["count"] for accessor in header.get("accessors", [])]
    check_size(points=max(counts, default=0) // 3, size=12 * sum(counts))

    scene: Any = trimesh.load_scene(io.BytesIO(data), file_type="glb", skip_materials=True, process=False)
    placed: list[Any]
    placed = [(matrix, scene.geometry[name]) for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    surfaces: list[Any] = [(matrix, part) for matrix, part in placed if isinstance(part, trimesh.Trimesh)]
    placed = surfaces or [(matrix, part) for matrix, part in placed if isinstance(part, trimesh.PointCloud)]
    check_size(points=sum(max(len(part.vertices), len(getattr(part, "faces", ()))) for _, part in placed))
    return _join(
        [
            {
                "vertices": trimesh.transform_points(part.vertices, matrix),
                "faces": getattr(part, "faces", ()),
                "vertex_colors": part.visual.vertex_colors if part.visual.kind == "vertex" else (),
            }
            for matrix, part in placed
        ]
    )


def _absolute_indices(text: str) -> str:
    """A negative OBJ index counts back from its own line, but trimesh would count from the end of the file."""
    lines, seen = text.split("\n"), 0
    for number, line in enumerate(lines):
        seen += line.startswith("v")
        if line.startswith("f"):
            lines[number] = "f " + " ".join(str(i if i > 0 else seen + 1 + i) for i in map(int, line.split()[1:]))
    return "\n".join(lines)


def _parts(loaded: dict[str, Any]) -> list[dict[str, Any]]:
    return list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]


def _join(parts: list[dict[str, Any]]) -> Shape:
    """One shape from trimesh's descriptions of its parts. It has colours if they all have."""
    if not parts:
        raise UserError("it has no vertices")
    starts = np.cumsum([0] + [len(part["vertices"]) for part in parts])
    faces = [np.reshape(part.get("faces", ()), (-1, 3)) + start for part, start in zip(parts, starts, strict=False)]
    colors = [part.get("vertex_colors", ()) for part in parts]
    return Shape(
        np.concatenate([part["vertices"] for part in parts], dtype=np.float64),
        unit_colors(np.concatenate(colors)) if all(map(len, colors)) else None,
        np.concatenate(faces).astype(np.int64) if any(map(len, faces)) else None,
    )

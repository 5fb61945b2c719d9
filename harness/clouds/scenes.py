"""Scenes of placed parts, as one shape: glTF through trimesh, and what it cannot read through Assimp."""

import io
import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..errors import UserError
from .shapes import Shape, check_size, unit_colors

UNSUPPORTED = ("draco", "meshopt", "quantization", "instancing")  # in the names of glTF's extensions
FAN = 6  # the mode of a glTF primitive


def read_gltf(path: Path) -> Shape:
    """trimesh reads clouds and keeps transforms in float64, but passes over fans and sparse accessors."""
    data = path.read_bytes()
    kind = "glb" if data.startswith(b"glTF") else "gltf"
    header = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")] if kind == "glb" else data)
    if str(header["asset"].get("version")).startswith("1"):
        raise UserError("glTF 1 is not supported; export it as glTF 2")
    if used := [name for name in header.get("extensionsUsed", []) if any(word in name for word in UNSUPPORTED)]:
        raise UserError(f"it needs {used[0]}, which is not supported; export it without")
    counts = [accessor["count"] for accessor in header.get("accessors", [])]
    check_size(max(counts, default=0) // 3, 12 * sum(counts))
    uris = [buffer.get("uri", "data:") for buffer in header.get("buffers", [])]
    buffers = {uri: _read_beside(path, uri) for uri in uris if not uri.startswith("data:")}
    for part in (part for mesh in header.get("meshes", []) for part in mesh["primitives"]):
        accessors = {part["attributes"].get("POSITION"), part.get("indices")} - {None}
        if part.get("mode") == FAN or any("sparse" in header["accessors"][index] for index in accessors):
            return read_with_assimp(path)
    return _read_with_trimesh(data, kind, buffers)


def _read_beside(path: Path, uri: str) -> bytes:
    file, folder = path.parent / unquote(uri), path.parent.resolve()
    if not (all(place.resolve().is_relative_to(folder) for place in (file, folder / uri)) and file.is_file()):
        raise UserError(f"it needs {uri}, which is not in its folder; put it there, or export one GLB")
    check_size(size=file.stat().st_size)
    return file.read_bytes()


def _read_with_trimesh(data: bytes, kind: str, buffers: Any) -> Shape:
    """The surfaces, unless a cloud outnumbers each one's vertices: then they only mark cameras or the like."""
    import trimesh

    scene: Any = trimesh.load_scene(io.BytesIO(data), kind, buffers, skip_materials=True, process=False)
    placed = [(scene.geometry[name], matrix) for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    check_size(sum(max(len(part.vertices), len(getattr(part, "faces", ()))) for part, _ in placed))
    surfaces, clouds = [], []
    for part, matrix in placed:
        points = trimesh.transform_points(part.vertices, matrix)
        if isinstance(part, trimesh.Trimesh):
            visual: Any = part.visual
            surfaces.append((points, visual.vertex_colors if visual.kind == "vertex" else (), part.faces))
        elif isinstance(part, trimesh.PointCloud):
            clouds.append((points, part.colors, ()))
    cloud_size = sum(len(points) for points, *_ in clouds)
    is_cloud = all(cloud_size > max(len(points), 32) for points, *_ in surfaces)
    return _join(clouds if is_cloud else surfaces, up="y")


def read_with_assimp(path: Path) -> Shape:
    """Assimp turns COLLADA y up from the axis that it declares. Its arrays last only as long as its scene."""
    import assimp_py as assimp

    try:
        scene = assimp.import_file(str(path), assimp.Process_Triangulate | assimp.Process_PreTransformVertices)
    except ValueError:
        raise UserError("lines and loose points in such a file are not supported; export it as OBJ or PLY") from None
    parts = []
    for mesh in scene.meshes:
        colors = np.reshape(mesh.colors[0], (-1, 4)) if mesh.colors else ()
        parts.append((np.reshape(mesh.vertices, (-1, 3)), colors, mesh.indices or ()))
    shape = _join(parts, up=None if path.suffix.lower() == ".fbx" else "y")
    if np.abs(shape.points).max() > 1e4 * np.ptp(shape.points, axis=0).max():
        raise UserError("it is too far from the origin for float32; move it there, or export it as OBJ or PLY")
    return shape


def _join(parts: list[Any], up: str | None) -> Shape:
    """One shape from the points, colours and faces of its parts. It has colours if they all have."""
    if not parts:
        raise UserError("it has no points")
    points, colors, faces = zip(*parts, strict=True)
    starts = np.cumsum([0, *map(len, points)])
    joined = np.concatenate([np.reshape(part, (-1, 3)) + start for part, start in zip(faces, starts, strict=False)])
    rgb = unit_colors(np.concatenate(colors)) if all(map(len, colors)) else None
    return Shape(np.concatenate(points, dtype=np.float64), rgb, joined.astype(np.int64) if len(joined) else None, up)

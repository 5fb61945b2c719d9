"""Scenes of placed parts, as one shape: glTF through trimesh, and what it cannot read through Assimp."""

import io
import json
import re
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..errors import UserError
from .sampling import TURNS, direction, upright
from .shapes import Shape, check_size, unit_colors

UNSUPPORTED = re.compile("draco|meshopt|quantization|instancing|splat|node_visibility")  # glTF's extensions
FAN = 6  # the mode of a glTF primitive
COLLIDER = re.compile(r"(?i)^U(CX|BX|CP|SP)_|colonly|(\b|_)colli(der|sion)_?(mesh|box)?[\d._]*$")  # to game engines
DAE_LINES = re.compile(rb"(?s)<(lines|linestrips)\b([^>]*/>|.*?</\1>)")
# FBX, as text or as binary: a version before 7, the heading of an object, and the property that hides that object.
FBX_OLD = re.compile(rb"(?s)FBXVersion: *[1-6]\d{3}|\AKaydara.{17}[\0-\x1a]")
FBX_OBJECT = re.compile(rb'(?s)(?:"\w+::|S.\0{3}(?=[^\0]*\0\x01[A-Z]))([^"\0]*)')
FBX_HIDDEN = re.compile(rb'(?s)["\0](Visibility|Show)("(, *"[^"]*"){3}, *0[.0]*\s|(S.\0{3}[\w+]*){3}(D\0{8}|I\0{4}))')


def read_gltf(path: Path) -> Shape:
    """trimesh reads clouds and keeps transforms in float64, but passes over fans and sparse accessors."""
    data = path.read_bytes()
    kind = "glb" if data.startswith(b"glTF") else "gltf"
    header = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")] if kind == "glb" else data)
    if str(header["asset"].get("version")).startswith("1"):
        raise UserError("glTF 1 is not supported; export it as glTF 2")
    if used := [name for name in header.get("extensionsUsed", []) if UNSUPPORTED.search(name)]:
        raise UserError(f"it needs {used[0]}, which is not supported; export what it shows as a plain GLB or PLY")
    counts = [accessor["count"] for accessor in header.get("accessors", [])]
    check_size(max(counts, default=0) // 3, 12 * sum(counts))
    uris = [buffer.get("uri", "data:") for buffer in header.get("buffers", [])]
    buffers = {uri: _read_beside(path, uri) for uri in uris if not uri.startswith("data:")}
    for part in (part for mesh in header.get("meshes", []) for part in mesh["primitives"]):
        accessors = {part["attributes"].get("POSITION"), part.get("indices")} - {None}
        if part.get("mode") == FAN or any("sparse" in header["accessors"][index] for index in accessors):
            return _read_with_assimp(path, set(), "y")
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
    surfaces, clouds = [], []
    for node in scene.graph.nodes_geometry:
        matrix, name = scene.graph[node]
        if hasattr(part := scene.geometry[name], "faces"):
            colors = part.visual.vertex_colors if part.visual.kind == "vertex" else ()
            surfaces.append((part.vertices, colors, part.faces, matrix, COLLIDER.search(node)))
        elif isinstance(part, trimesh.PointCloud):
            clouds.append((part.vertices, part.colors, (), matrix, False))
    cloud_size = sum(len(points) for points, *_ in clouds)
    return _join(clouds if all(cloud_size > max(len(points), 32) for points, *_ in surfaces) else surfaces, "y")


def read_dae_or_fbx(path: Path) -> Shape:
    """Assimp ignores what FBX hides, and its binding fails on lines, so it gets a copy without them."""
    data, is_fbx = path.read_bytes(), path.suffix.lower() == ".fbx"
    if FBX_OLD.search(data[:4096]):
        raise UserError("FBX before version 7 is not supported; export it as FBX 2011 or later")
    if not is_fbx and re.search(rb"<p>[-+\d\s]*+[^<]", data):  # on which Assimp would loop until the memory is full
        raise UserError("it is damaged: a list of its faces holds more than whole numbers; export it again")
    hidden = {name for name, rest in batched(FBX_OBJECT.split(data)[1:], 2) if FBX_HIDDEN.search(rest)}
    with TemporaryDirectory() as folder:
        Path(folder, path.name).write_bytes(DAE_LINES.sub(b"", data).replace(b"PointsIndex", b"NoPolylines"))
        return _read_with_assimp(Path(folder, path.name), hidden, None if is_fbx and b"UpAxis" not in data else "y")


def _read_with_assimp(path: Path, hidden_names: set[bytes], up: str | None) -> Shape:
    """The root of a DAE or FBX scene turns its declared axis to y. Assimp's arrays last only as long as its scene."""
    import assimp_py as assimp

    try:
        scene = assimp.import_file(str(path), assimp.Process_Triangulate)
    except ValueError:
        raise UserError("lines or loose points among its faces are not supported; export it as OBJ or PLY") from None
    except RuntimeError:  # whose reason may be that of an earlier file
        raise UserError("it has no surfaces of a supported kind, or is incomplete; export it as OBJ or PLY") from None
    root, turned = np.array(scene.root_node.transformation), None
    if up and path.suffix.lower() in (".dae", ".fbx"):  # our own turn, since the other two axes may be declared wrongly
        turned = max(TURNS, key=lambda axis: direction(axis) @ root[1, :3])
        root[:3, :3] = upright(np.eye(3), turned).T * np.abs(root[1]).max()
    parts, nodes = [], [(scene.root_node, root, False)]
    for node, matrix, hidden in nodes:
        hidden = hidden or node.name.encode() in hidden_names or bool(COLLIDER.search(node.name))
        nodes += [(child, matrix @ child.transformation, hidden) for child in node.children]
        for mesh in (scene.meshes[index] for index in node.mesh_indices):
            colors = np.reshape(mesh.colors[0], (-1, 4)) if mesh.colors else ()
            parts.append((np.reshape(mesh.vertices, (-1, 3)), colors, mesh.indices, matrix, hidden))
    shape = _join(parts, up, turned)
    if np.abs(shape.points).max() > 1e4 * np.ptp(shape.points, axis=0).max():
        raise UserError("it is too far from the origin for float32; move it there, or export it as OBJ or PLY")
    return shape


def _join(parts: list[Any], up: str | None, turned: str | None = None) -> Shape:
    """One shape from the parts that are not hidden, or from all if all are. It has colours if they all have."""
    if not parts:
        raise UserError("it has no points")
    points, colors, faces, matrices, _ = zip(*([part for part in parts if not part[-1]] or parts), strict=True)
    starts = np.cumsum([0, *map(len, points)])
    check_size(max(starts[-1], sum(map(np.size, faces)) // 3))
    placed = [xyz @ matrix[:3, :3].T + matrix[:3, 3] for xyz, matrix in zip(points, matrices, strict=True)]
    joined = np.concatenate([np.reshape(part, (-1, 3)) + start for part, start in zip(faces, starts, strict=False)])
    rgb = unit_colors(np.concatenate(colors)) if all(map(len, colors)) else None
    return Shape(np.concatenate(placed), rgb, joined.astype(np.int64) if len(joined) else None, up, turned)

"""The named CC0 and CC-BY meshes of Debian's sweethome3d-furniture package."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

LICENCES = {
    "BlendSwap-CC-0": "CC0",
    "BlendSwap-CC-BY": "CC-BY-3.0",
    "KatorLegaz": "CC-BY-3.0-US",
    "Reallusion": "CC-BY-3.0-US",
    "Scopia": "CC-BY-3.0",
}


@dataclass
class Item:
    id: str
    name: str
    creator: str
    licence: str
    mesh: trimesh.Trimesh  # y up, in centimetres
    picture: Image.Image


def items(folder: Path) -> Iterator[Item]:
    for library, licence in LICENCES.items():
        with zipfile.ZipFile(folder / f"{library}.sh3f") as archive:
            entries: dict[str, dict[str, str]] = defaultdict(dict)
            text = archive.read("PluginFurnitureCatalog.properties").decode("unicode_escape")
            for key, number, value in re.findall(r"^(\w+)#(\d+)=(.*?)\s*$", text, re.MULTILINE):
                entries[number][key] = value
            for entry in entries.values():
                icon = Image.open(io.BytesIO(archive.read(entry["icon"].lstrip("/")))).convert("RGBA")
                picture = Image.alpha_composite(Image.new("RGBA", icon.size, "grey"), icon).convert("RGB")
                mesh = _mesh(archive.read(entry["model"].lstrip("/")), entry)
                yield Item(entry["id"], entry["name"].lower(), entry["creator"], licence, mesh, picture)


def _mesh(obj: bytes, entry: dict[str, str]) -> trimesh.Trimesh:
    """The mesh as the catalogue shows it: turned by its own matrix, then stretched to its stated size."""
    geometry = b"\n".join(re.findall(rb"^[vf] .*", re.sub(rb"/\S*", b"", obj), re.MULTILINE))
    mesh = trimesh.load_mesh(io.BytesIO(geometry), "obj", process=False)
    turn = np.array(entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split(), float).reshape(3, 3)
    vertices = mesh.vertices @ turn.T
    size = np.array([entry["width"], entry["height"], entry["depth"]], float)
    vertices = (vertices - vertices.min(0)) * size / np.ptp(vertices, axis=0).clip(1e-9)
    return trimesh.Trimesh(vertices, mesh.faces, process=False)

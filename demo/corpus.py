"""What pre-training learns from: points on catalogue meshes and procedural shapes, and CLIP embeddings to match."""

import inspect
import itertools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
import trimesh
from torch import Tensor

from ..harness.backbones.towers import Towers
from ..harness.clouds.sampling import normalize
from . import furniture, things

if TYPE_CHECKING:
    from .catalogue import Item

POINTS, SHAPES_PER_KIND, WORDINGS = 4096, 1500, 24
MAKERS: dict[str, Callable[[], np.ndarray]] = {
    name.replace("_", " "): maker
    for module in (furniture, things)
    for name, maker in inspect.getmembers(module, inspect.isfunction)
    if maker.__module__ == module.__name__ and not name.startswith("_") and name != "foliage"
}
# Model-written, like the templates below. No sentence of the shipped prompts is used.
OTHER_NAMES = {
    "airplane": "aircraft, jet",
    "bathtub": "tub, bath",
    "bookshelf": "bookcase, shelving unit",
    "building": "house",
    "can": "tin can, cylinder",
    "car": "automobile, sedan",
    "carton": "box, cardboard box",
    "chair": "armchair",
    "cone": "traffic cone",
    "cup": "mug, drinking glass, goblet",
    "curtain": "drape",
    "cutlery": "fork, spoon, knife",
    "desk": "writing desk, office desk",
    "dish": "plate",
    "dresser": "chest of drawers, bureau",
    "flower pot": "planter, plant pot",
    "fruit": "apple, pear, orange",
    "game console": "xbox, video game console",
    "glass box": "display case, glass tank",
    "hand tool": "hammer, screwdriver, wrench",
    "keyboard": "computer keyboard",
    "mantel": "fireplace, mantelpiece",
    "monitor": "computer screen, display",
    "night stand": "bedside table, nightstand",
    "pan": "cooking pot",
    "person": "human, pedestrian",
    "plant": "houseplant, shrub",
    "pole": "utility pole, lamp post",
    "radio": "radio receiver, boombox",
    "range hood": "cooker hood, kitchen extractor",
    "sink": "washbasin",
    "sofa": "couch",
    "sphere": "ball, ball",
    "stairs": "staircase",
    "stool": "bar stool",
    "trash can": "bin",
    "tv stand": "television cabinet, media console",
    "vase": "urn",
    "wardrobe": "closet, armoire",
}
TEMPLATES = ("A 3D point cloud of a {}", "A 3D point cloud of a {} with {}", "a 3D model of a {}.")
# Details that say nothing of the kind, so that the encoder learns to match the name however it is dressed.
DETAILS = "a plain shape", "smooth surfaces and edges", "a top and a base", "several small parts", "a wide front"


def surface(mesh: trimesh.Trimesh) -> np.ndarray:
    return normalize(trimesh.sample.sample_surface(mesh, POINTS, seed=0)[0]).astype(np.float16)


def wordings(name: str, count: int) -> list[str]:
    names = [name, *filter(None, OTHER_NAMES.get(name, "").split(", "))]
    draw = random.Random(name)
    return [
        draw.choices(TEMPLATES, (2, 3, 1))[0].format(each, draw.choice(DETAILS))
        for each in itertools.islice(itertools.cycle(names), count)
    ]


def from_catalogue(items: Sequence["Item"], towers: Towers) -> dict[str, Tensor]:
    """All that needs the meshes or CLIP. Labels count the procedural kinds first, then the catalogue's other names."""
    names = list(dict.fromkeys([*MAKERS, *(item.name for item in items)]))
    sentences = [wordings(name, WORDINGS) if name in MAKERS else wordings(name, 4) * (WORDINGS // 4) for name in names]
    return {
        "clouds": torch.from_numpy(np.stack([surface(item.mesh) for item in items])),
        "labels": torch.tensor([names.index(item.name) for item in items]),
        "z_image": towers.encode_image([item.picture for item in items]).cpu(),
        "z_text": towers.encode_text(list(itertools.chain(*sentences))).cpu().unflatten(0, (len(names), WORDINGS)),
    }


def _draw(kind: str) -> np.ndarray:
    random.seed(kind)
    np.random.seed(random.getrandbits(32))
    soups = (trimesh.triangles.to_kwargs(MAKERS[kind]()) for _ in range(SHAPES_PER_KIND))
    return np.stack([surface(trimesh.Trimesh(**soup, process=False)) for soup in soups])


def procedural() -> Tensor:
    """(kinds, SHAPES_PER_KIND, POINTS, 3)"""
    with ProcessPoolExecutor() as pool:
        return torch.from_numpy(np.stack(list(pool.map(_draw, MAKERS))))

"""The `demo` data: partial, noisy scans of catalogue meshes, as a depth camera would take them."""

import re
from collections.abc import Sequence

import numpy as np
import trimesh

from ..harness.clouds.sampling import normalize
from .catalogue import Item

# Each class, and the catalogue names that belong to it.
CLASSES = {
    "bed": r"(iron |child |hospital |day )?bed",
    "cabinet": r"(?!television|sink).*cabinet|cupboard|wardrobe|dresser with drawers",
    "car": r"concept sedan.*|car model|ford focus|vw new beetle|seat leon|peugeot.*|renault.*|suv|chevrolet|smart car",
    "chair": r"(oak |plastic |cafe |teck |osaka |folding )?chair( with cushion)?",
    "door": r"(exterior |screen |double |glass )?door( with panes)?",
    "lamp": r"(desk |little |pedestal vase )?lamp",
    "person": r"(holding |mannequin )?(male|female|boy|girl)",
    "plant": r"(little |decorative |indoor |spider |succulent )?plant|yucca|ficus|spathiphyllum|orchids",
    "sofa": r"(clear |burlap |rattan |winchester )?(sofa|couch)( \d seats)?",
    "table": r"(oak |round |black |glass |cafe |folding |coffee |wooden .*|wooden )?table",
}
SCANS_PER_CLASS = {"train": 24, "val": 20, "test": 30}


def split(items: Sequence[Item]) -> dict[str, dict[str, list[Item]]]:
    """Deal each class's meshes out to train, val and test. No mesh is in two of them."""
    splits: dict[str, dict[str, list[Item]]] = {name: {label: [] for label in CLASSES} for name in SCANS_PER_CLASS}
    for label, pattern in CLASSES.items():
        members = [item for item in items if re.fullmatch(pattern, item.name)]
        for index, item in enumerate(members):
            splits[("train", "test", "val", "train", "test")[index % 5]][label].append(item)
    return splits


def scan(mesh: trimesh.Trimesh, rng: np.random.Generator, count: int = 1024) -> np.ndarray:
    """What one camera sees of the mesh and often of some floor, with one part hidden behind something else."""
    points = normalize(trimesh.sample.sample_surface(mesh, 60_000, seed=rng.integers(2**31))[0])
    low, high = points.min(0), points.max(0)
    floor = rng.uniform(low - 0.05, high + 0.05, (rng.choice([0, 1000, 3000]), 3))
    floor[:, 1] = low[1]
    points = np.concatenate([points, floor])
    azimuth, elevation = rng.uniform(-1.2, 1.2), rng.uniform(0.2, 0.7)
    camera = trimesh.transformations.euler_matrix(-elevation, azimuth, 0)[:3, :3]
    seen = points @ camera
    pixel = ((seen[:, :2] + 2) * 32).astype(int) @ [1, 128]
    front = np.full(128 * 128, -np.inf)
    np.maximum.at(front, pixel, seen[:, 2])
    visible = seen[:, 2] > front[pixel] - 0.04
    visible &= np.linalg.norm(seen[:, :2] - rng.uniform(-0.6, 0.6, 2), axis=1) > rng.uniform(0.1, 0.3)
    return normalize(rng.choice(points[visible], count) + rng.normal(0, 0.012, (count, 3)))


def arrays(items: Sequence[Item]) -> dict[str, np.ndarray]:
    """The contents of scans.npz."""
    rng = np.random.default_rng(0)
    out = {"classes": np.array(list(CLASSES))}
    for name, members in split(items).items():
        chosen = [group[k % len(group)] for group in members.values() for k in range(SCANS_PER_CLASS[name])]
        out[f"{name}_points"] = np.stack([scan(item.mesh, rng) for item in chosen]).astype(np.float16)
        out[f"{name}_labels"] = np.arange(len(CLASSES)).repeat(SCANS_PER_CLASS[name])
        out[f"{name}_meshes"] = np.array([item.id for item in chosen])
    return out

"""`predict` with no flags on spoilt ModelNet40 shapes: `python -m tests.spoilt_shapes --data-root DIR`."""

from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import refine3d
from refine3d.harness.data.task import Task


def in_ball(rng, count, radius):
    directions = rng.normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) * radius * rng.random((count, 1)) ** (1 / 3)


def with_floor(xyz, rng):
    floor = rng.uniform(-1, 1, (700, 3)) * rng.uniform(1, 1.5)
    floor[:, 1] = xyz[:, 1].min()
    return np.vstack([xyz, floor])


def one_side(xyz, rng):
    """What a camera sees: on a grid of 6 pixels a radius, the points within 0.15 of the nearest in their pixel."""
    from scipy.spatial.transform import Rotation

    seen = Rotation.from_euler("yx", [rng.uniform(0, 360), rng.uniform(10, 40)], degrees=True).apply(xyz)
    pixel, front = ((seen[:, :2] + 2) * 6).astype(int) @ [24, 1], np.full(24 * 24, -np.inf)
    np.maximum.at(front, pixel, seen[:, 2])
    visible = seen[:, 2] > front[pixel] - 0.15
    return xyz[visible] if visible.sum() >= 32 else xyz


FAULTS = {
    "nothing": lambda xyz, rng: xyz,
    "one point 7 radii away": lambda xyz, rng: np.vstack([xyz, 7 * (far := rng.normal(size=3)) / np.linalg.norm(far)]),
    "50 strays within 3 radii": lambda xyz, rng: np.vstack([xyz, in_ball(rng, 50, 3)]),
    "30 strays within 1 radius": lambda xyz, rng: np.vstack([xyz, in_ball(rng, 30, 1)]),
    "700 points of floor": with_floor,
    "one side only": one_side,
    "128 points": lambda xyz, rng: rng.choice(xyz, 128, replace=False),
    "z up": lambda xyz, rng: xyz[:, [0, 2, 1]] * [1, -1, 1],
}


def main(
    data_root: Path, backbone: str = "small", split: Literal["val", "test"] = "val", every: int = 1, raw: bool = False
):
    """Zero-shot on all 40 classes, taking every n-th shape."""
    config = refine3d.Config(data="modelnet40", data_root=data_root, split=split, protocol="all-classes")
    (part,) = Task(config, training=False).parts
    model, names = refine3d.load(backbone), [part.classes[label] for label in part.labels[::every]]
    for fault, spoil in FAULTS.items():
        rng = np.random.default_rng(0)
        answers = model.predict([spoil(xyz.double().numpy(), rng) for xyz in part.clouds[::every, :, :3]], raw=raw)
        right = np.mean([answer["label"] == name for answer, name in zip(answers, names, strict=True)])
        upright = np.mean([answer["up"] == ("z" if fault == "z up" else "y") for answer in answers])
        print(f"{fault:28}{100 * right:6.1f}   up axis right: {upright:.0%}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

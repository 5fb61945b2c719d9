"""How well CLIP recognises single renders: `python -m refine3d.renders.score --data-root DIR`."""

from pathlib import Path
from typing import Literal

import torch
import tyro

import refine3d

from ..harness.data.task import Task
from .library import cameras_of, renders_of
from .scene import elevation_of


def score(data_root: Path, data: str = "modelnet40", renderer: Literal["builtin", "blender"] = "builtin") -> None:
    """Classify one render of each val shape with OpenAI CLIP and the shipped prompts."""
    config = refine3d.Config(data=data, data_root=data_root, split="val", protocol="all-classes")
    model, (part,) = refine3d.load("small"), Task(config, training=False).parts
    clouds = list(map(torch.from_numpy, part.dense()))
    z_image = model.encode_image(renders_of(clouds, 1, renderer))
    right = ((z_image @ model.encode_classes(part.prompts).T).argmax(1).cpu() == part.labels).float()
    print(f"{len(right)} renders: {right.mean():.1%}")
    elevations = torch.tensor([elevation_of(cameras_of(cloud, 1)[0]) for cloud in clouds])
    for elevation in elevations.unique():
        print(f"  from {elevation} degrees up: {right[elevations == elevation].mean():.1%}")


if __name__ == "__main__":
    tyro.cli(score)

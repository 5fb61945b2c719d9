"""Rebuilds what the demo ships: `small`, the compass, the scans, their renders and embeddings, and the credits.

apt-get install sweethome3d-furniture
python -m refine3d.demo.build
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import tyro

from ..harness import devices
from ..harness.backbones import towers, weights
from ..harness.clouds.compass import WEIGHTS as COMPASS
from ..harness.data import datasets, prompts
from ..harness.runs.predictions import write_csv
from ..harness.storage import atomic, write_tensors
from ..renders import library
from . import catalogue, compass, corpus, pretrain, scans

HERE = Path(__file__).parent


def build(furniture: Path = Path("/usr/share/sweethome3d/furniture"), steps: int = pretrain.STEPS) -> None:
    """Rebuild the shipped files in place.

    Args:
        furniture: The folder with the .sh3f libraries.
        steps: Steps of pre-training. With 0, the shipped backbone and compass stay.
    """
    items, clip = list(catalogue.items(furniture)), towers.openai_clip(torch.device("cpu"))
    role = {item.id: name for name, split in scans.split(items).items() for group in split.values() for item in group}
    credits = [(item.id, item.name, item.creator, item.licence, role.get(item.id, "")) for item in items]
    write_csv(HERE / "credits.csv", [("id", "name", "creator", "licence", "demo_split"), *credits])
    with atomic(datasets.DEMO) as scratch:
        np.savez_compressed(scratch, allow_pickle=False, **scans.arrays(items))
    if steps:
        meshes = corpus.from_catalogue([item for item in items if role.get(item.id) not in ("val", "test")], clip)
        drawn = corpus.procedural()
        encoder = pretrain.pretrain(meshes, drawn, steps, devices.pick())
        write_tensors(weights.BUNDLED["small"], encoder.half().cpu().state_dict(), shape=json.dumps(pretrain.SHAPE))
        with atomic(COMPASS) as scratch:
            np.savez(scratch, *compass.train(meshes["clouds"], drawn))
    ship_renders_and_embeddings(clip)


def ship_renders_and_embeddings(clip: towers.Towers) -> None:
    """All that `train --data demo` and a plain `predict` would ask of CLIP, so that they download nothing."""
    pool = datasets.open_dataset("demo", HERE, 1024).split("train")
    assert pool is not None
    clouds = list(map(torch.from_numpy, pool.dense(range(len(pool)))))
    shutil.rmtree(library.SHIPPED, ignore_errors=True)
    pictures = library.renders_of(clouds, 1)
    library.SHIPPED.mkdir()
    for cloud, picture in zip(clouds, pictures, strict=True):
        name = library.name_of(cloud, library.cameras_of(cloud, 1)[0], "builtin")
        picture.save(library.SHIPPED / name, optimize=True)
    lists = (prompts.read_prompts(prompts.SHIPPED / f"{name}.json") for name in ("demo", "modelnet40"))
    sentences = [sentence for each in lists for group in each.values() for sentence in group]
    embeddings = torch.cat([clip.encode_text(sentences), clip.encode_image(pictures)])
    keys = [*map(clip.key, sentences), *map(clip.key, pictures)]
    write_tensors(towers.SHIPPED, {key: row.clone() for key, row in zip(keys, embeddings, strict=True)})


if __name__ == "__main__":
    tyro.cli(build)

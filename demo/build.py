"""Rebuilds what the demo ships: the `tiny` backbone, the scans, their renders and embeddings, and the credits.

apt-get install sweethome3d-furniture
python -m refine3d.demo.build
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import tyro

from ..harness.backbones import towers
from ..harness.backbones import weights as backbones
from ..harness.data import datasets as data
from ..harness.runs.predictions import write_csv
from ..harness.storage import atomic, write_tensors
from ..prompts.lookup import read_prompts
from ..renders import library
from . import catalogue, pretrain, scans

HERE = Path(__file__).parent


def build(furniture: Path = Path("/usr/share/sweethome3d/furniture"), steps: int = 3000) -> None:
    """Rebuild the shipped files in place.

    Args:
        furniture: The folder with the .sh3f libraries.
        steps: Steps of pre-training. With 0, the shipped backbone stays.
    """
    items, clip = list(catalogue.items(furniture)), towers.openai_clip(torch.device("cpu"))
    role = {item.id: name for name, split in scans.split(items).items() for group in split.values() for item in group}
    credits = [(item.id, item.name, item.creator, item.licence, role.get(item.id, "")) for item in items]
    write_csv(HERE / "credits.csv", [("id", "name", "creator", "licence", "demo_split"), *credits])
    with atomic(data.DEMO) as scratch:
        np.savez_compressed(scratch, allow_pickle=False, **scans.arrays(items))
    if steps:
        encoder = pretrain.pretrain([item for item in items if role.get(item.id) not in ("val", "test")], clip, steps)
        write_tensors(backbones.TINY, encoder.state_dict(), shape=json.dumps(pretrain.SHAPE))
    ship_renders_and_embeddings(clip)


def ship_renders_and_embeddings(clip: towers.Towers) -> None:
    """All that `train --data demo` and a plain `predict` would ask of CLIP, so that they download nothing."""
    pool = data.open_dataset("demo", HERE, 1024).split("train")
    assert pool is not None
    clouds = pool.read(range(len(pool)))[..., :3]
    shutil.rmtree(library.SHIPPED, ignore_errors=True)
    pictures = library.renders_of(clouds, 1)
    library.SHIPPED.mkdir()
    for cloud, picture in zip(clouds, pictures, strict=True):
        picture.save(
            library.SHIPPED / library.name_of(cloud, library.cameras_of(cloud, 1)[0], "builtin"), optimize=True
        )
    lists = (read_prompts(HERE.parent / "prompts" / f"{name}.json") for name in ("demo", "modelnet40"))
    sentences = [sentence for prompts in lists for group in prompts.values() for sentence in group]
    embeddings = torch.cat([clip.encode_text(sentences), clip.encode_image(pictures)])
    keys = [*map(clip.key, sentences), *map(clip.key, pictures)]
    write_tensors(towers.SHIPPED, {key: row.clone() for key, row in zip(keys, embeddings, strict=True)})


if __name__ == "__main__":
    tyro.cli(build)

"""The picture of each shot: shipped, cached, or rendered now."""

import io
import itertools
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..harness.backbones import Backbone
from ..harness.errors import UserError
from ..harness.storage import cache_dir, cached, digest
from ..harness.terminal import progress
from . import builtin, scene, surface

if TYPE_CHECKING:
    from PIL.Image import Image

SHIPPED = Path(__file__).parent / "demo"
SOURCES = [Path(__file__).with_name(f"{name}.py") for name in ("blender", "builtin", "scene", "surface")]
IDENTITY = digest([path.read_text("utf-8") for path in SOURCES])  # in every picture's name, so that none goes stale

Job = tuple[Tensor, int]  # a cloud (n, 3), and a camera


def cameras_of(cloud: Tensor, count: int) -> list[int]:
    """The first camera is seeded by the cloud itself. Steps of 5 then visit all 12, far apart."""
    first = int(digest(cloud), 16)
    return [(first + 5 * k) % scene.CAMERAS for k in range(count)]


def name_of(cloud: Tensor, camera: int, renderer: str) -> str:
    return f"{digest(renderer, IDENTITY, cloud, camera)}.png"


def embeddings(clouds: Sequence[np.ndarray], count: int, renderer: str, backbone: Backbone) -> Tensor:
    """z_I of `count` pictures of each cloud. -> (S, R, D)"""
    pictures = renders_of(list(map(torch.from_numpy, clouds)), count, renderer)
    return backbone.towers.encode_image(pictures, backbone.quick).unflatten(0, (len(clouds), count))


def renders_of(clouds: Sequence[Tensor], count: int, renderer: str = "builtin") -> list["Image"]:
    """`count` pictures of each of the clouds (n, 3) on the CPU, cloud by cloud."""
    from PIL import Image

    def read(path: Path) -> "Image.Image":
        content = (SHIPPED / path.name if (SHIPPED / path.name).exists() else path).read_bytes()
        Image.open(io.BytesIO(content)).verify()
        return Image.open(io.BytesIO(content)).convert("L")

    def compute(places: list[int]) -> Iterator["Image.Image"]:
        todo = [jobs[place] for place in places]
        pictures = _with_blender(todo) if renderer == "blender" else _with_builtin(todo)
        return map(Image.fromarray, progress(pictures, "rendering", total=len(todo)))

    jobs = [(cloud, camera) for cloud in clouds for camera in cameras_of(cloud, count)]
    paths = [cache_dir() / "renders" / name_of(*job, renderer) for job in jobs]
    return cached(paths, read, compute, lambda path, picture: picture.save(path))


def _with_builtin(jobs: list[Job]) -> Iterator[np.ndarray]:
    for job in jobs:
        with torch.autocast("cpu", enabled=False):
            picture = builtin.render(*job)
        yield picture.mul(255).round().byte().numpy()


def _with_blender(jobs: list[Job]) -> Iterator[np.ndarray]:
    from PIL import Image

    if not (blender := shutil.which("blender")):
        raise UserError("--renderer blender needs `blender` on the PATH. Install it, or leave the flag out.")
    for some in itertools.batched(jobs, 32):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{index}.json") for index in range(len(some))]
            for file, (cloud, camera) in zip(files, some, strict=True):
                file.write_text(json.dumps({"points": surface.shell(cloud).tolist(), "camera": camera}))
            script = ["--python-exit-code", "1", "--python", str(Path(__file__).with_name("blender.py"))]
            command = [blender, "--background", "--factory-startup", *script, "--", *map(str, files)]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise UserError(f"Blender failed: {(done.stdout + done.stderr)[-600:]}")
            yield from (np.asarray(Image.open(file.with_suffix(".png")).convert("L")) for file in files)

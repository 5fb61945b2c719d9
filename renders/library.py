"""The picture of each shot: shipped, cached, or rendered now."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..harness.devices import slices
from ..harness.errors import UserError
from ..harness.storage import atomic, cache_dir, digest
from ..harness.terminal import progress
from . import builtin, scene, surface

if TYPE_CHECKING:
    from PIL.Image import Image

SHIPPED = Path(__file__).parent / "demo"
VERSION = 1  # part of every picture's name: raise it when the same cloud would get another picture
MOST_POINTS = 10_000  # Table 1


def cameras_of(cloud: Tensor, count: int) -> list[int]:
    """The first camera is seeded by the cloud itself. Steps of 5 then visit all 12, far apart."""
    first = int(digest(cloud), 16)
    return [(first + 5 * k) % scene.CAMERAS for k in range(count)]


def name_of(cloud: Tensor, camera: int, renderer: str) -> str:
    return f"{digest(renderer, VERSION, cloud, camera)}.png"


def renders_of(clouds: Tensor, count: int, renderer: str = "builtin") -> list["Image"]:
    """`count` pictures of each of the clouds (S, N, 3 or more), cloud by cloud."""
    from PIL import Image

    xyz = clouds[:, :MOST_POINTS, :3].cpu()
    wanted = [(cloud, camera) for cloud in xyz for camera in cameras_of(cloud, count)]
    names = [name_of(cloud, camera, renderer) for cloud, camera in wanted]
    paths = [SHIPPED / name if (SHIPPED / name).exists() else cache_dir() / "renders" / name for name in names]
    missing = {path: job for path, job in zip(paths, wanted, strict=True) if not path.exists()}
    if missing:
        device = clouds.device if clouds.is_cuda else "cpu"
        jobs = [(cloud.to(device), camera) for cloud, camera in missing.values()]
        pictures = _with_blender(jobs) if renderer == "blender" else _with_builtin(jobs)
        for path, picture in zip(progress(missing, "rendering"), pictures, strict=True):
            with atomic(path) as scratch:
                Image.fromarray(picture).save(scratch)
    return [Image.open(path).convert("L") for path in paths]


def _with_builtin(jobs: list[tuple[Tensor, int]]) -> Iterator[np.ndarray]:
    size = 16 if jobs[0][0].is_cuda else 1  # a CPU is fastest while one grid stays in its cache
    for rows in slices(len(jobs), size):
        clouds, cameras = zip(*jobs[rows], strict=True)
        yield from builtin.render(torch.stack(clouds), cameras).mul(255).round().byte().cpu().numpy()


def _with_blender(jobs: list[tuple[Tensor, int]]) -> Iterator[np.ndarray]:
    from PIL import Image

    if not (blender := shutil.which("blender")):
        raise UserError("--renderer blender needs `blender` on the PATH. Install it, or leave the flag out.")
    for rows in slices(len(jobs), 32):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{index}.json") for index in range(len(jobs[rows]))]
            for file, (cloud, camera) in zip(files, jobs[rows], strict=True):
                file.write_text(json.dumps({"points": surface.shell(cloud).tolist(), "camera": camera}))
            script = ["--python-exit-code", "1", "--python", str(Path(__file__).with_name("blender.py"))]
            command = [blender, "--background", "--factory-startup", *script, "--", *map(str, files)]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise UserError(f"Blender failed: {(done.stdout + done.stderr)[-600:]}")
            yield from (np.asarray(Image.open(file.with_suffix(".png")).convert("L")) for file in files)

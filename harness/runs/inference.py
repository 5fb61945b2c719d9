"""`predict` and `embed` from files to output. A bad file costs no other its result."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...prompts import lookup
from .. import settings
from ..backbones.weights import Backbone
from ..clouds.formats import SUFFIXES
from ..clouds.sampling import GREY, Cloud, load_cloud
from ..data.task import prompts_for
from ..devices import slices
from ..errors import UserError
from ..storage import atomic, digest
from ..terminal import progress, say
from .run import Saved

TOP = 5


def checked(clouds: Tensor, backbone: Backbone) -> Tensor:
    """A caller's clouds as the encoder takes them: (B, N, 6) in fp32 on its device."""
    clouds, fewest = torch.as_tensor(clouds), backbone.shape["group_size"]
    if clouds.ndim != 3 or clouds.shape[2] not in (3, 6) or not len(clouds):
        raise UserError(f"Expected clouds of shape (B, N, 3) or (B, N, 6), got {tuple(clouds.shape)}.")
    if not fewest <= clouds.shape[1] <= settings.MOST_POINTS:
        raise UserError(f"A cloud needs {fewest} to {settings.MOST_POINTS:,} points, got {clouds.shape[1]:,}.")
    clouds = clouds.to(device=backbone.device, dtype=torch.float32)
    if not (radius := clouds[..., :3].norm(dim=2).max().item()) <= 2:
        raise UserError(f"Clouds must be finite, centred and in the unit ball, but a point lies at radius {radius:g}.")
    return torch.nn.functional.pad(clouds, (0, 6 - clouds.shape[2]), value=GREY)


def classes_and_prompts(config: Any, run: Saved | None) -> tuple[list[str], list[list[str]]]:
    shipped = run.results["prompt_list"] if run else "modelnet40"
    if config.classes is not None:
        classes = [name.strip() for name in config.classes.split(",") if name.strip()]
    elif run:
        classes = run.classes
    else:
        file = Path(config.prompts)
        classes = list(
            lookup.read_prompts(file if file.is_file() else Path(lookup.__file__).with_name("modelnet40.json"))
        )
    known = {lookup.key(name): name for name in run.classes} if run else {}
    classes = [known.get(lookup.key(name), name) for name in classes]
    if len({lookup.key(name) for name in classes}) < max(2, len(classes)):
        raise UserError("--classes needs two or more different names with commas between them, such as chair,table.")
    # Shipped sentences are for the shipped list as a whole: among other names, their synonyms could name a rival.
    prompts = prompts_for(classes, shipped if run or config.classes is None else None, config, run)
    return classes, [sentences[: config.prompts_per_class] for sentences in prompts]


class Reader:
    """Yields batches of the files that load, and reports each that does not."""

    def __init__(self, config: Any) -> None:
        self.config, self.failed = config, 0
        self.paths = [
            file for path in map(Path, config.files) for file in (_shapes_in(path) if path.is_dir() else [path])
        ]
        if not self.paths:
            raise UserError(f"No files to read. Name some, or a folder that holds {' '.join(sorted(SUFFIXES))}.")

    def __iter__(self) -> Iterator[tuple[dict[int, Cloud], Tensor]]:
        numbered = list(enumerate(self.paths))
        for rows in progress(slices(len(numbered), 64), "files", unit_scale=64):
            clouds = {}
            for index, path in numbered[rows]:
                try:
                    clouds[index] = load_cloud(path, self.config.points, self.config.up)
                except UserError as error:
                    self.failed += 1
                    say(f"error: {error}")
            if clouds:
                yield clouds, torch.from_numpy(np.stack([cloud.points for cloud in clouds.values()]))

    def finish(self) -> None:
        if self.failed and len(self.paths) > 1:
            say(f"{self.failed} of {len(self.paths)} files could not be read.")
        if self.failed:
            raise SystemExit(1)


def _shapes_in(folder: Path) -> list[Path]:
    from ..data.folders import COMPANION
    from ..data.hub import Disk

    names = Disk(folder).files()
    return [folder / name for name in names if Path(name).suffix.lower() in SUFFIXES and not COMPANION.search(name)]


def _notes(cloud: Cloud) -> str:
    return f"{cloud.up} up" + (f", {cloud.dropped} rows of NaN dropped" if cloud.dropped else "")


def label_files(config: Any, classes: list[str], classify: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
    reader = Reader(config)
    for clouds, batch in reader:
        labels, probabilities = (tensor.tolist() for tensor in classify(batch))
        for (index, cloud), label, chances in zip(clouds.items(), labels, probabilities, strict=True):
            path, rivals = reader.paths[index], sorted(range(len(classes)), key=lambda c: (c != label, -chances[c]))
            top = [{"label": classes[c], "confidence": round(chances[c], 4)} for c in rivals[:TOP]]
            if config.json:
                print(json.dumps({"file": str(path), **top[0], "top": top, "up": cloud.up, "dropped": cloud.dropped}))
            else:
                others = ", ".join(f"{classes[c]} {chances[c]:.0%}" for c in rivals[1:3])
                print(f"{path}: {classes[label]} {chances[label]:.0%} (then {others}; {_notes(cloud)})")
            if config.pictures:
                from . import plots

                picture = config.pictures / f"{path.name}-{digest(str(path.resolve()))[:6]}.png"
                plots.prediction(cloud.points, top, f"{path.name} ({_notes(cloud)})", picture)
    reader.finish()


def embed_files(config: settings.Embedding, encode: Callable[[Tensor], Tensor]) -> None:
    """The row of a file that cannot be read is NaN, so that every other row keeps its place."""
    reader, rows = Reader(config), {}
    if config.out.suffix != ".npy" or config.out.resolve() in {path.resolve() for path in reader.paths}:
        raise UserError(f"--out must be a .npy file and none of the inputs, but it is {config.out}.")
    for clouds, batch in reader:
        for (index, cloud), embedding in zip(clouds.items(), encode(batch).cpu().numpy(), strict=True):
            rows[index] = embedding
            print(f"{index}\t{reader.paths[index]}\t{_notes(cloud)}")
    if rows:
        absent = np.full_like(next(iter(rows.values())), np.nan)
        with atomic(config.out) as scratch:
            np.save(scratch, np.stack([rows.get(index, absent) for index in range(len(reader.paths))]))
    reader.finish()

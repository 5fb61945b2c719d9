"""What `predict`, `embed` and `fit` take in, and the record that is made of each answer."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from refine3d import Config

from ..clouds import Cloud, Handling, prepare_all
from ..clouds.formats import SUFFIXES
from ..clouds.sampling import GREY
from ..data import prompts
from ..data.folders import files_in, is_shape
from ..data.task import Objects, Past, sentences_for
from ..errors import UserError
from ..settings import FEWEST_POINTS, MOST_POINTS
from ..terminal import progress, say

TOP, BATCH = 5, 256
NEARLY = 0.1  # how far a part or a noisy copy of a normalised cloud may be from centred and of radius 1


def checked(clouds: Tensor, device: torch.device) -> Tensor:
    """A caller's clouds as the encoder takes them: (B, N, 6) in fp32 on its device, centred in the unit ball."""
    clouds = torch.as_tensor(clouds)
    if clouds.ndim != 3 or clouds.shape[2] not in (3, 6) or not len(clouds):
        raise UserError(f"Expected clouds of shape (B, N, 3) or (B, N, 6), got {tuple(clouds.shape)}.")
    if not FEWEST_POINTS <= clouds.shape[1] <= MOST_POINTS:
        raise UserError(f"A cloud needs {FEWEST_POINTS} to {MOST_POINTS:,} points, got {clouds.shape[1]:,}.")
    clouds = clouds if clouds.dtype == torch.float64 else clouds.float()  # map coordinates need all their digits
    xyz, rgb = clouds[..., :3], F.pad(clouds[..., 3:], (0, 6 - clouds.shape[2]), value=GREY)
    centred = xyz - xyz.mean(1, keepdim=True)
    radius = centred.norm(dim=2).amax(1)
    if not (radius.isfinite() & (radius > 0)).all():
        raise UserError("Every cloud must be finite and have some extent. `predict` drops rows of NaN for you.")
    off_centre = torch.minimum(xyz.mean(1).norm(dim=1), (xyz.amin(1) + xyz.amax(1)).norm(dim=1) / 2)
    off_scale = (xyz.norm(dim=2).amax(1) - 1).abs()
    fine = (off_centre < NEARLY) & (off_scale < 2.5 * NEARLY)  # a view is up to 1.2 times as large
    xyz = xyz.where(fine[:, None, None], centred / radius[:, None, None])
    return torch.cat([xyz, rgb], dim=2).float().to(device)


def classes_and_prompts(given: Any, config: Config, past: Past | None) -> tuple[list[str], list[list[str]]]:
    if given is not None:
        names = given.split(",") if isinstance(given, str) else map(str, given)
        classes = [name.strip() for name in names if name.strip()]
    elif past:
        classes = list(past.sentences)
    else:
        file = Path(config.prompts)
        classes = list(prompts.read_prompts(file if file.is_file() else prompts.SHIPPED / "modelnet40.json"))
    known = {prompts.key(name): name for name in past.sentences} if past else {}
    classes = [known.get(prompts.key(name), name) for name in classes]
    if len(set(map(prompts.key, classes))) < max(2, len(classes)):
        raise UserError("--classes needs two or more different names with commas between them, such as chair,table.")
    # Shipped sentences are for the shipped list as a whole: among other names, their synonyms could name a rival.
    shipped = past.prompt_list if past else "modelnet40" if given is None else None
    sentences = sentences_for(classes, shipped, config.prompts, past)
    return classes, [each[: config.prompts_per_class] for each in sentences]


class Batch(NamedTuple):
    places: list[int]  # among the reader's sources
    files: list[Path | None]
    clouds: list[Cloud]
    objects: Objects


class Reader:
    """Files, folders of files and arrays, as batches of clouds.

    A bad one raises a UserError. In a `with` block it is reported and costs no other its result, and the status is 1.
    """

    def __init__(self, shapes: Sequence[Any], points: int, handling: Handling) -> None:
        if isinstance(shapes, str | os.PathLike) or getattr(shapes, "ndim", None) == 2:
            shapes = [shapes]
        self.points, self.handling = points, handling
        self.sources = [source for shape in shapes for source in _within(source_of(shape))]
        self.failed: int | None = None
        if not self.sources:
            raise UserError(f"No files to read. Name some, or a folder that holds {' '.join(sorted(SUFFIXES))}.")

    def batches(self, device: torch.device) -> Iterator[Batch]:
        for start in progress(range(0, len(self.sources), BATCH), "files", unit_scale=BATCH):
            sources, clouds = self.sources[start : start + BATCH], {}
            for place, cloud in enumerate(prepare_all(sources, self.points, self.handling), start):
                if isinstance(cloud, Cloud):
                    clouds[place] = cloud
                elif self.failed is None:
                    raise cloud if isinstance(self.sources[place], Path) else UserError(f"array {place}: {cloud}")
                else:
                    self.failed += 1
                    say(f"error: {cloud}")
            if clouds:
                files = [source if isinstance(source := self.sources[place], Path) else None for place in clouds]
                points = torch.from_numpy(np.stack([cloud.points for cloud in clouds.values()])).to(device)
                yield Batch(list(clouds), files, list(clouds.values()), Objects.of(points, list(clouds.values())))

    def __enter__(self) -> Self:
        self.failed = 0
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self.failed and not failure:
            if len(self.sources) > 1:
                say(f"{self.failed} of {len(self.sources)} files could not be read.")
            raise SystemExit(1)


def source_of(shape: Any) -> Path | np.ndarray:
    if isinstance(shape, str | os.PathLike):
        return Path(shape)
    try:
        return shape.detach().cpu().double().numpy() if isinstance(shape, Tensor) else np.asarray(shape)
    except ValueError as error:
        raise UserError("An array has rows of different lengths. Give each point as x, y and z.") from error


def _within(source: Path | np.ndarray) -> list[Path | np.ndarray]:
    if isinstance(source, Path) and source.is_dir():
        return [source / file for file in files_in(source) if is_shape(file)]
    return [source]


def labelled_sources(shapes: Any, labels: Any) -> tuple[list[Path | np.ndarray], list[str]]:
    """Shapes and their classes' names. Without `labels`, the shapes are pairs, as a torch Dataset gives them."""
    names = getattr(shapes, "classes", None)  # which a Dataset's numbers stand for
    if isinstance(shapes, str | os.PathLike):
        raise UserError("Give a list of files or arrays, and their labels. For a whole folder or table, use `train`.")
    items = list(shapes) if isinstance(shapes, Iterable) else [shapes[place] for place in range(len(shapes))]
    if labels is None:
        if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
            raise UserError("Give the labels too, or a Dataset or a list of (cloud, label) pairs.")
        items, labels = [cloud for cloud, _ in items], [label for _, label in items]
    labels = [labels] if isinstance(labels, str | int) else labels
    labels = [label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label for label in labels]
    if len(items) != len(labels) or not items:
        raise UserError(f"There are {len(items)} shapes and {len(labels)} labels. Give one label for each shape.")
    if odd := [label for label in labels if not (isinstance(label, str | int) and str(label).strip())]:
        raise UserError(f"A label must be a class's name or a whole number, and cannot be {odd[0]!r}.")
    labels = [names[label] if names is not None and isinstance(label, int) else label for label in labels]
    return list(map(source_of, items)), [str(label).strip() for label in labels]


class Labelled(NamedTuple):
    record: dict[str, Any]
    cloud: Cloud


def labelled(batch: Batch, classes: list[str], probabilities: Tensor, unknown: list[bool]) -> Iterator[Labelled]:
    chances, ranks = (each[:, :TOP].tolist() for each in probabilities.sort(dim=1, descending=True, stable=True))
    for row, (file, cloud) in enumerate(zip(batch.files, batch.clouds, strict=True)):
        top = [{"label": classes[c], "confidence": round(p, 4)} for c, p in zip(ranks[row], chances[row], strict=True)]
        record = {"file": file and str(file), **top[0], "unknown": unknown[row], "top": top}
        record |= {"up": cloud.up, "dropped": cloud.dropped, "removed": cloud.removed}
        yield Labelled(record | {"center": cloud.center.tolist(), "size": cloud.size.tolist()}, cloud)

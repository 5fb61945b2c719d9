"""What an experiment trains and tests on: the shots, and the test set cut into base and new classes."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import slices
from ..clouds import Cloud, Handling
from ..errors import UserError
from ..settings import Experiment, Naming, Reading, Training
from ..storage import digest
from ..terminal import progress, say
from .datasets import Split, open_dataset
from .own_files import copies_of
from .prompts import class_prompts

FEWEST_LEFT, FOLDS = 5, 4  # a class with fewer shapes left over from its shots calls for cross-validation
KEPT_POINTS = 2**25  # a part with no more points stays in memory, so that it is read once
PROBES = 256  # training shapes that stand for a benchmark's whole split in its identity


class Objects(NamedTuple):
    clouds: Tensor  # (B, N, 6)
    sizes: Tensor  # (B, 2): the logarithms of height and horizontal radius in the file's unit; NaN in a benchmark
    z: Tensor | None = None  # (models, B, D): the clouds' own embeddings, where they were needed already

    @staticmethod
    def of(clouds: Tensor, files: Sequence[Cloud] | None = None) -> "Objects":
        if not files:
            return Objects(clouds, clouds.new_full((len(clouds), 2), torch.nan))
        x, y, z = clouds[..., :3].unbind(2)
        extents = torch.stack([y.amax(1) - y.amin(1), x.hypot(z).amax(1)], dim=1).clamp(min=0.01)
        return Objects(clouds, (extents * clouds.new_tensor([[cloud.radius] for cloud in files])).log())

    def rows(self, which: Tensor | slice) -> "Objects":
        return Objects(self.clouds[which], self.sizes[which])


@dataclass(frozen=True)
class Past:
    """What a run remembers of its own task."""

    source: str  # of its prompts
    prompt_list: str | None
    sentences: dict[str, list[str]]
    handling: Handling
    shot_ids: list[str]
    signatures: np.ndarray | None  # of shots that were a user's files
    sized: bool


@dataclass(eq=False)
class Part:
    """Shapes that compete among the same classes. Labels count from 0 within the part."""

    name: str
    classes: list[str]
    prompts: list[list[str]]
    split: Split
    indices: list[int]
    labels: Tensor
    points: int

    @property
    def ids(self) -> list[str]:
        return [self.split.ids[index] for index in self.indices]

    @property
    def files(self) -> list[Cloud] | None:
        return [self.split.files[index] for index in self.indices] if self.split.files else None

    @cached_property
    def clouds(self) -> Tensor:
        return self.split.read(self.indices)

    def dense(self) -> list[np.ndarray]:
        return self.split.dense(self.indices)

    def objects(self, device: torch.device) -> Objects:
        return Objects.of(self.clouds.to(device), self.files)

    def batches(self, size: int, device: torch.device, verb: str = "testing") -> Iterator[Objects]:
        small, files = len(self.indices) * self.points <= KEPT_POINTS, self.files
        size = max(1, min(size, KEPT_POINTS // 4 // self.points))
        with progress(None, f"{verb} {self.name}", total=len(self.indices), unit="shape") as bar:
            for rows in slices(len(self.indices), size):
                clouds = self.clouds[rows] if small else self.split.read(self.indices[rows])
                yield Objects.of(clouds.to(device), files and files[rows])
                bar.update(len(clouds))

    @cached_property
    def identity(self) -> str:
        """Taking it finds a bad file before training starts."""
        batches = self.batches(256, torch.device("cpu"), "reading")
        return digest(
            self.ids,
            self.labels,
            [digest(batch.clouds, batch.sizes.nan_to_num().round(decimals=4)) for batch in batches],
        )


class Task:
    """`shots` is what `train` tunes on, and `parts` is what gets scored: base and new, all, or nothing."""

    def __init__(self, config: Experiment, past: Past | None = None) -> None:
        self.config, self.past = config, past
        self.training = config if isinstance(config, Training) else None
        own = handling_of(config, past), past.sized if past else config.sized
        self.data = open_dataset(config.data, config.data_root, config.points, config.up, config.peer_axes, *own)
        if config.sized and not self.data.own:
            raise UserError(f"The shapes of {config.data} have no real size. Leave out --use-size.")
        self.classes, self.protocol = self.data.classes, config.protocol or self.data.protocol
        count, half = len(self.classes), (len(self.classes) + 1) // 2
        halves = {"base": range(half), "new": range(half, count)}
        self.spans = halves if self.protocol == "base-to-new" else {"all": range(count)}
        if min(map(len, self.spans.values())) < 2:
            raise UserError(f"{config.data} has {count} classes, too few to halve. Use --protocol all-classes.")
        self.sentences = sentences_for(self.classes, self.data.prompts, config, past)
        self.prompts = [sentences[: config.prompts_per_class] for sentences in self.sentences]

    @cached_property
    def pool(self) -> Split:
        if (split := self.data.split("train")) is None:
            raise UserError(f"{self.config.data} has no training split. Train on other data, then use `eval --run`.")
        return split

    @cached_property
    def shots(self) -> Part:
        return self._shots_among(range(len(self.pool)))

    @cached_property
    def trials(self) -> list[tuple[Part, list[Part]]]:
        """Shots, and the parts that a model tuned on them is scored on.

        Where a folder has no test split and its shots leave too little, every shape is tested once, in folds.
        """
        if not self.cross_validated:
            return [(self.shots, self.parts)]
        assert self.training
        order = random.Random(self.training.seed).sample(range(len(self.pool)), len(self.pool))
        order.sort(key=self.pool.labels.tolist().__getitem__)
        folds = [sorted(order[fold::FOLDS]) for fold in range(min(FOLDS, len(order)))]
        return [(self._shots_among(sorted({*order} - {*fold})), self._parts(self.pool, fold)) for fold in folds]

    @cached_property
    def cross_validated(self) -> bool:
        if not self.training or self._held_out:
            return False
        counts = [self.pool.labels.tolist().count(label) for label in next(iter(self.spans.values()))]
        return min(counts) - self.training.shots < FEWEST_LEFT and max(counts) > 1

    @cached_property
    def parts(self) -> list[Part]:
        """The test split or else the training pool, less any shots. Under cross-validation, all of the pool."""
        split = self._held_out or self.pool
        used = set() if self.cross_validated else self._shots_in(split)
        if used:
            say(f"Not tested: {len(used)} of {len(split)} shapes that are shots, or copies of shots.")
        return self._parts(split, [index for index in range(len(split)) if index not in used])

    @property
    def official(self) -> bool:
        """Whether every split in use is the whole published one."""
        return (not self.training or self.pool.official) and all(part.split.official for part in self.parts)

    @cached_property
    def identity(self) -> str:
        """Of the data, whichever shots a seed draws from it."""
        if not self.training:
            return digest(self.classes, [part.identity for part in self.parts])
        step = 1 if self.data.own else -(-len(self.pool) // PROBES)
        probes = self._parts(self.pool, range(0, len(self.pool), step))
        parts = [*probes, *(self.parts if self._held_out else ())]
        return digest(self.classes, self.pool.labels, [part.identity for part in parts])

    @property
    def handling(self) -> Handling:
        """How the run that is trained here will treat later files."""
        return self.data.own.handling if self.data.own else Handling(self.config.up)

    @cached_property
    def _held_out(self) -> Split | None:
        split = self.data.split(self.config.split)
        if split is None and self.config.split == "val":
            raise UserError(f"{self.config.data} has no val split. Use --split test.")
        return split

    def _shots_in(self, split: Split) -> set[int]:
        if self.training:
            return set() if self._held_out else set(self.shots.indices)
        if not (self.past and split.files):
            return set()
        if self.past.signatures is None:  # a run of format 1 knows its shots only by name
            return {index for index, name in enumerate(split.ids) if name in self.past.shot_ids and not self._held_out}
        return copies_of(self.past.signatures, list(split.files), self.past.sized)

    def _shots_among(self, indices: Sequence[int]) -> Part:
        """Drawn over all classes before the cut into base and new. A small class gives all it has."""
        assert self.training
        draw, labels, chosen = random.Random(self.training.seed), self.pool.labels.tolist(), []
        members: list[list[int]] = [[] for _ in self.classes]
        for index in indices:
            members[labels[index]].append(index)
        for some in members:
            chosen += draw.sample(some, min(self.training.shots, len(some)))
        return self._part(next(iter(self.spans)), self.pool, sorted(chosen))

    def _parts(self, split: Split, indices: Sequence[int]) -> list[Part]:
        return [part for name in self.spans if (part := self._part(name, split, indices)).indices]

    def _part(self, name: str, split: Split, indices: Sequence[int]) -> Part:
        span, labels = self.spans[name], split.labels.tolist()
        inside, within = [index for index in indices if labels[index] in span], slice(span.start, span.stop)
        relative = torch.tensor([labels[index] - span.start for index in inside])
        return Part(name, self.classes[within], self.prompts[within], split, inside, relative, self.config.points)


def handling_of(config: Reading, past: Past | None) -> Handling:
    """A run's own, unless --up says otherwise."""
    return replace(past.handling, raw=config.raw) if past and not config.up else Handling(config.up, config.raw)


def sentences_for(classes: list[str], shipped: str | None, config: Naming, past: Past | None) -> list[list[str]]:
    """All of each class's sentences. A run remembers its own, so it needs no prompt file or WordNet again.

    A file that is named anew is read anew.
    """
    source = config.prompts
    known: dict[str, list[str]] = {}
    if past and source == past.source and not (config.states("prompts") and Path(source).is_file()):
        source = source if source in ("template", "wordnet") else "shipped"
        known = past.sentences if shipped == past.prompt_list else {}
    if not set(classes) <= set(known):
        known = dict(zip(classes, class_prompts(classes, shipped, source), strict=True)) | known
    return [known[name] for name in classes]

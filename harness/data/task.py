"""What an experiment trains and tests on: the shots, and the test set cut into base and new classes."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...prompts.lookup import class_prompts
from ..devices import slices
from ..errors import UserError
from ..storage import digest
from ..terminal import progress, say

if TYPE_CHECKING:
    from ..runs.run import Saved
    from .datasets import Split


@dataclass
class Part:
    """Shapes that compete among the same classes. Labels count from 0 within the part."""

    name: str
    classes: list[str]
    prompts: list[list[str]]
    split: "Split"
    indices: list[int]
    labels: Tensor

    @property
    def ids(self) -> list[str]:
        return [self.split.ids[index] for index in self.indices]

    @cached_property
    def clouds(self) -> Tensor:
        return self.split.read(self.indices)

    def batches(self, size: int, verb: str = "testing") -> Iterator[Tensor]:
        """The clouds in order. Only one batch is in memory at a time."""
        with progress(None, f"{verb} {self.name}", total=len(self.indices), unit="shape") as bar:
            for rows in slices(len(self.indices), size):
                yield self.split.read(self.indices[rows])
                bar.update(len(self.indices[rows]))


class Task:
    """`shots` is what `train` tunes on, and `parts` is what gets scored: base and new, all, or nothing."""

    def __init__(self, config: Any, run: "Saved | None" = None) -> None:
        from .datasets import open_dataset

        self.config, self.run = config, run
        self.data = open_dataset(config.data, config.data_root, config.points, config.up, config.peer_axes)
        self.classes, self.protocol = self.data.classes, config.protocol or self.data.protocol
        self.trains = hasattr(config, "shots")
        count, half = len(self.classes), (len(self.classes) + 1) // 2
        halves = {"base": range(half), "new": range(half, count)}
        self.spans = halves if self.protocol == "base-to-new" else {"all": range(count)}
        if min(map(len, self.spans.values())) < 2:
            raise UserError(f"{config.data} has {count} classes, too few to halve. Use --protocol all-classes.")
        self.sentences = prompts_for(self.classes, self.data.prompts, config, run)
        self.prompts = [sentences[: config.prompts_per_class] for sentences in self.sentences]

    @cached_property
    def pool(self) -> "Split":
        if (split := self.data.split("train")) is None:
            raise UserError(f"{self.config.data} has no training split. Train on other data, then use `eval --run`.")
        return split

    @cached_property
    def shots(self) -> Part:
        """Drawn over all classes before the cut into base and new. A small class gives all it has."""
        draw, chosen = random.Random(self.config.seed), []
        for label in range(len(self.classes)):
            members = (self.pool.labels == label).nonzero()[:, 0].tolist()
            chosen += draw.sample(members, min(self.config.shots, len(members)))
        return self._part(next(iter(self.spans)), self.pool, sorted(chosen))

    @cached_property
    def parts(self) -> list[Part]:
        split = self.data.split(self.config.split)
        if split is not None:
            indices = list(range(len(split)))
        elif self.config.split == "val":
            raise UserError(f"{self.config.data} has no val split. Use --split test.")
        else:  # a folder without a test split: hold out what the shots leave
            split, used = self.pool, set(self.shots.ids if self.trains else self.run.shot_ids if self.run else ())
            indices = [index for index, name in enumerate(split.ids) if name not in used]
            if len(indices) < len(split):
                say(f"No test split: {len(indices)} of {len(split)} shapes were not shots.")
        return [part for name in self.spans if (part := self._part(name, split, indices)).indices]

    @property
    def official(self) -> bool:
        """Whether every split in use is the whole published one."""
        trained = self.pool.official if self.trains else not self.run or self.run.results["official"]
        return trained and all(part.split.official for part in self.parts)

    @cached_property
    def identity(self) -> str:
        """A hash of every cloud and label in use. Taking it finds a bad file before training starts."""
        parts = [self.shots, *self.parts] if self.trains else self.parts
        clouds = [digest(batch) for part in parts for batch in part.batches(256, "reading")]
        return digest(self.classes, clouds, *(part.labels for part in parts))

    def _part(self, name: str, split: "Split", indices: list[int]) -> Part:
        span, labels = self.spans[name], split.labels.tolist()
        indices, within = [index for index in indices if labels[index] in span], slice(span.start, span.stop)
        relative = torch.tensor([labels[index] - span.start for index in indices])
        return Part(name, self.classes[within], self.prompts[within], split, indices, relative)


def prompts_for(classes: list[str], shipped: str | None, config: Any, run: "Saved | None") -> list[list[str]]:
    """All of each class's sentences. A run remembers its own, so it needs no prompt file or WordNet again."""
    source = config.prompts
    known: dict[str, list[str]] = {}
    if run and source == run.config["prompts"]:
        source = source if source in ("template", "wordnet") else "shipped"
        known = run.results["prompts"] if shipped == run.results["prompt_list"] else {}
    if not set(classes) <= set(known):
        known = dict(zip(classes, class_prompts(classes, shipped, source), strict=True)) | known
    return [known[name] for name in classes]

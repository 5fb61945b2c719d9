"""What an experiment trains and tests on: the shots, and the test set cut into base and new classes."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from refine3d import Config

from ...kernels.backend import slices
from ..clouds import Cloud, Handling
from ..errors import UserError
from ..storage import digest
from ..terminal import progress, say
from .datasets import Dataset, Split, is_own, open_dataset
from .listing import is_word
from .own_files import copies_of
from .prompts import class_prompts

FEWEST_LEFT, FOLDS = 5, 4  # a class with fewer shapes left over from its shots calls for cross-validation
KEPT_POINTS = 2**25  # a part with no more points stays in memory, so that it is read once
PROBES = 256  # training shapes that stand for a benchmark's whole split in its identity


class Objects(NamedTuple):
    clouds: Tensor  # (B, N, 6)
    radii: Tensor | None  # (B,): of each cloud's unit ball, in its file's unit; None in a benchmark

    @staticmethod
    def of(clouds: Tensor, files: Sequence[Cloud] | None = None) -> "Objects":
        return Objects(clouds, clouds.new_tensor([cloud.radius for cloud in files]) if files else None)


@dataclass(frozen=True)
class Past:
    """What a run remembers of its own task."""

    source: str | None  # of its prompts; None where the user has named others
    prompt_list: str | None
    sentences: dict[str, list[str]]
    handling: Handling
    shot_ids: list[str]
    shot_classes: list[str]
    signatures: np.ndarray | None  # of shots that were a user's files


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

    @property
    def groups(self) -> list[str]:
        return [_group(self.split, index) for index in self.indices]

    @cached_property
    def clouds(self) -> Tensor:
        return self.split.read(self.indices)

    def dense(self) -> list[np.ndarray]:
        return self.split.dense(self.indices)

    def objects(self, device: torch.device) -> Objects:
        return Objects.of(self.clouds.to(device), self.files)

    def batches(self, size: int, device: torch.device, verb: str = "testing") -> Iterator[Objects]:
        small, files = len(self.indices) * self.points <= KEPT_POINTS, self.files
        size = max(1, min(size, KEPT_POINTS // 8 // self.points))
        with progress(None, f"{verb} {self.name}", total=len(self.indices), unit="shape") as bar:
            for rows in slices(len(self.indices), size):
                clouds = self.clouds[rows] if small else self.split.read(self.indices[rows])
                yield Objects.of(clouds.to(device), files and files[rows])
                bar.update(len(clouds))

    @cached_property
    def identity(self) -> str:
        """Taking it finds a bad file before training starts."""
        clouds = [digest(batch.clouds) for batch in self.batches(256, torch.device("cpu"), "reading")]
        return digest(self.ids, self.labels, self.groups, clouds, [f"{each.radius:.4g}" for each in self.files or ()])


class Task:
    """`shots` is what `train` tunes on, and `parts` is what gets scored: base and new, all, or nothing."""

    def __init__(self, config: Config, training: bool, past: Past | None = None, data: Dataset | None = None) -> None:
        self.config, self.training, self.past = config, training, past
        self.points, self.sized = config.points or 1024, getattr(config, "use_size", False)
        handling = handling_of(config, past if is_own(config.data) else None)  # a benchmark knows its own axis
        options = self.points, handling, config.peer_axes, self.sized
        self.data = data or open_dataset(config.data, config.data_root, *options)
        self.classes, self.protocol = self.data.classes, config.protocol or self.data.protocol
        count, half = len(self.classes), (len(self.classes) + 1) // 2
        halves = {"base": range(half), "new": range(half, count)}
        self.spans = halves if self.protocol == "base-to-new" else {"all": range(count)}
        if min(map(len, self.spans.values())) < 2:
            raise UserError(f"{config.data} has {count} classes, too few to halve. Use --protocol all-classes.")
        self.sentences = sentences_for(self.classes, self.data.prompts, config.prompts, past)
        self.prompts = [sentences[: config.prompts_per_class] for sentences in self.sentences]

    @property
    def codes(self) -> list[str]:
        """The classes whose names are not words, and that no prompt file describes."""
        plain = sentences_for(self.classes, None, "template", None)
        described = zip(self.classes, self.sentences, plain, strict=True)
        return [name for name, sentences, template in described if sentences == template and not is_word(name)]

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
        order = sorted(range(len(self.pool)), key=self._luck)
        folds = folds_of(self.pool.labels[order], [_group(self.pool, index) for index in order])
        held = [sorted(torch.tensor(order)[folds == fold].tolist()) for fold in folds.unique()]
        return [(self._shots_among(sorted({*order} - {*some})), self._parts(self._tested, some)) for some in held]

    @cached_property
    def cross_validated(self) -> bool:
        if not self.training or self._held_out:
            return False
        labels, used = self.pool.labels.tolist(), self._shots_in(self.pool)
        left = Counter(label for index, label in enumerate(labels) if index not in used)
        groups = Counter(label for label, _ in {(label, _group(self.pool, i)) for i, label in enumerate(labels)})
        taught = next(iter(self.spans.values()))
        return min(left[label] for label in taught) < FEWEST_LEFT and max(groups[label] for label in taught) > 1

    @cached_property
    def parts(self) -> list[Part]:
        """The test split or else the training pool, less any shots. Under cross-validation, all of the pool."""
        split = self._tested
        used = set() if self.cross_validated else self._shots_in(split)
        if used:
            say(
                f"Not tested: {len(used)} of {len(split)} shapes that are shots, copies of shots, or in a shot's group."
            )
        return self._parts(split, [index for index in range(len(split)) if index not in used])

    @property
    def everything(self) -> list[Part]:
        """Each split of a user's own data, whole, and among all of the classes."""
        splits = filter(None, (self.data.split("train"), self.data.split("val"), self.data.split("test")))
        return [Part("all", self.classes, self.prompts, s, [*range(len(s))], s.labels, self.points) for s in splits]

    @property
    def official(self) -> bool:
        """Whether every split in use is the whole published one."""
        return (not self.training or self.pool.official) and all(part.split.official for part in self.parts)

    @cached_property
    def identity(self) -> str:
        """Of the data and how it is handled, whichever shots a seed draws from it."""
        parts = self.parts if self._held_out or not self.training else self._parts(self._tested, range(len(self.pool)))
        if self.training:
            step = 1 if self.data.own else -(-len(self.pool) // PROBES)
            parts = [*self._parts(self.pool, range(0, len(self.pool), step)), *parts]
        labels = self.pool.labels if self.training else None
        return digest(self.classes, labels, [part.identity for part in parts], asdict(self.handling))

    @property
    def handling(self) -> Handling:
        """How the run that is trained here will treat later files."""
        return self.data.own.handling if self.data.own else Handling(raw=self.config.raw)

    @cached_property
    def _held_out(self) -> Split | None:
        split = self.data.split(self.config.split)
        if split is None and self.config.split == "val":
            raise UserError(f"{self.config.data} has no val split. Use --split test.")
        return split or self.data.split("val")

    @cached_property
    def _tested(self) -> Split:
        return self._held_out or self.pool.corrupted or self.pool

    def _shots_in(self, split: Split) -> set[int]:
        """With all others of their groups."""
        if self.training:
            shots = set() if self._held_out else set(self.shots.indices)
        elif not (self.past and split.files):
            return set()
        elif self.past.signatures is None:  # a run of format 1 knows its shots only by name
            shots = {index for index, name in enumerate(split.ids) if name in self.past.shot_ids and not self._held_out}
        else:
            kinds = [self.classes[label] for label in split.labels.tolist()], self.past.shot_classes
            shots = copies_of(self.past.signatures, list(split.files), self.sized, kinds)
        groups = {_group(split, index) for index in shots}
        return {index for index in range(len(split)) if _group(split, index) in groups}

    def _shots_among(self, indices: Sequence[int]) -> Part:
        """Drawn over all classes before the cut into base and new. A small class gives all it has."""
        labels, members, count = self.pool.labels.tolist(), defaultdict(list), self.config.shots
        for index in indices:
            members[labels[index]].append(index)
        if files := self.pool.files:  # in the order of their content, so that equal shots train equal models
            chosen = [index for some in members.values() for index in self._luckiest(some)[:count]]
            chosen.sort(key=lambda index: (labels[index], digest(torch.from_numpy(files[index].points))))
        else:  # as Point-PRC: class by class as they first appear, with no draw for a class that has too few
            draw = random.Random(self.config.seed)
            drawn = [some if len(some) < count else draw.sample(some, count) for some in members.values()]
            chosen = sorted(index for some in drawn for index in some)
        return self._part(next(iter(self.spans)), self.pool, chosen)

    def _luck(self, index: int) -> tuple[str, str]:
        """A shape's place in the draw. No other shape changes it, and every class prefers the same groups."""
        return digest(self.config.seed, _group(self.pool, index)), digest(self.config.seed, self.pool.ids[index])

    def _luckiest(self, indices: list[int]) -> list[int]:
        """One of each group first, then a second of each, and so on."""
        turns, taken = {}, Counter[str]()
        for index in sorted(indices, key=self._luck):
            taken[group := _group(self.pool, index)] += 1
            turns[index] = taken[group]
        return sorted(turns, key=turns.__getitem__)

    def _parts(self, split: Split, indices: Sequence[int]) -> list[Part]:
        return [part for name in self.spans if (part := self._part(name, split, indices)).indices]

    def _part(self, name: str, split: Split, indices: Sequence[int]) -> Part:
        span, labels = self.spans[name], split.labels.tolist()
        inside, within = [index for index in indices if labels[index] in span], slice(span.start, span.stop)
        relative = torch.tensor([labels[index] - span.start for index in inside])
        return Part(name, self.classes[within], self.prompts[within], split, inside, relative, self.points)


def _group(split: Split, index: int) -> str:
    """A shape that is in no group is one of its own."""
    return (split.groups[index] if split.groups else None) or f"/{split.ids[index]}"


def folds_of(labels: Tensor, groups: Sequence[str]) -> Tensor:
    """Each shape's fold. The groups are dealt out in turn, class by class, so every class spreads over the folds."""
    order = dict.fromkeys(groups[place] for place in labels.argsort(stable=True).tolist())
    fold_of = {group: turn % FOLDS for turn, group in enumerate(order)}
    return torch.tensor([fold_of[group] for group in groups])


def handling_of(config: Config, past: Past | None) -> Handling:
    """A run's own, and whatever the user states."""
    before = past.handling if past else Handling()
    return replace(before, up=config.up or before.up, raw=config.raw)


def sentences_for(classes: list[str], shipped: str | None, source: str, past: Past | None) -> list[list[str]]:
    """All of each class's sentences. A run remembers its own, so it needs no prompt file or WordNet again."""
    known: dict[str, list[str]] = {}
    if past and source == past.source:
        source = source if source in ("template", "wordnet") else "shipped"
        known = past.sentences if shipped == past.prompt_list else {}
    if not set(classes) <= set(known):
        known = dict(zip(classes, class_prompts(classes, shipped, source), strict=True)) | known
    return [known[name] for name in classes]

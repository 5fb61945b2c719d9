"""A user's own data: a folder per class, with train/, val/ and test/ above the classes, inside each, or nowhere."""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..clouds.formats import SUFFIXES
from ..clouds.sampling import Cloud, load_cloud
from ..errors import UserError
from .hub import Disk

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")
# What lies beside shapes without being one. Any other file that is not a cloud gets a mention.
COMPANION = re.compile(
    r"(^|/)(read_?me[^/]*|licen[cs]e|copying|credits|notes|changelog)\.txt$"
    r"|\.(md|pdf|json|mtl|png|jpe?g|bmp|gif|tiff?|tga|webp|db|ini)$",
    re.IGNORECASE,
)


class ClassFolders:
    def __init__(self, top: Path, points: int, up: str | None) -> None:
        self.top, self.points, self.up = top, points, up
        self._clouds: dict[str, Cloud] = {}

    @cached_property
    def classes(self) -> list[str]:
        """The classes' names, in an order that is the same on every system."""
        filled = [(split, _key(name)) for split, name in self._shapes.values()]
        first = next((split for split in ("train", "test") if split in dict(filled)), "val")
        known = {key for split, key in filled if split == first}
        for folder, (split, name) in self._folders.items():
            if _key(name) in known:
                continue
            if any(key == _key(name) for _, key in filled):
                raise UserError(f"Class {name!r} in {self.top} has no {first} shapes. Give it some, or remove it.")
            if split in (None, first):
                raise UserError(
                    f"{self.top / folder} holds no shapes. Remove it, or add files: {' '.join(sorted(SUFFIXES))}."
                )
        names = {_key(name): name for split, name in self._shapes.values() if split == first}
        if len(names) < 2:
            found = f"only one class, {names.popitem()[1]!r}" if names else "no class folders"
            raise UserError(f"{self.top} has {found}. It needs two or more, each a folder of shapes: chair/a.ply.")
        return [names[key] for key in sorted(names)]

    @cached_property
    def labels(self) -> dict[str, dict[str, int]]:
        """For each split, the label of each file."""
        order = {_key(name): label for label, name in enumerate(self.classes)}
        splits = defaultdict[str, dict[str, int]](dict)
        for file in sorted(self._shapes, key=_key):
            split, name = self._shapes[file]
            splits[split][file] = order[_key(name)]
        return dict(splits)

    def load(self, split: str) -> list[np.ndarray]:
        """A split's clouds. Asking for train reads every split, so that no bad file turns up after the training."""
        if files := [f for f in (self._shapes if split == "train" else self.labels[split]) if f not in self._clouds]:
            problems = []
            for file in tqdm(files, "Reading", unit="file", leave=False, delay=1, disable=None):
                try:
                    self._clouds[file] = load_cloud(self.top / file, self.points, self.up)
                except UserError as error:
                    problems.append(f"\n  {error}")
            if problems:
                raise UserError(f"Cannot use {len(problems)} of the files. Mend or remove:{''.join(problems)}")
            print(self._summary([self._clouds[file] for file in files]), file=sys.stderr)
        return [self._clouds[file].points for file in self.labels[split]]

    def _summary(self, clouds: list[Cloud]) -> str:
        axes = ", ".join(f"{up} for {count:,}" for up, count in Counter(cloud.up for cloud in clouds).most_common())
        line = f"Read {len(clouds):,} shapes from {self.top}. Up axis: {axes}."
        line += f" NaN rows dropped: {sum(cloud.dropped for cloud in clouds):,}."
        if skipped := [file for file in self._files if file not in self._shapes]:
            line += f" Skipped {len(skipped):,} in no class or of an unknown format, such as {skipped[0]}."
        return line

    @cached_property
    def _files(self) -> list[str]:
        return [file for file in Disk(self.top).files() if not COMPANION.search(file)]

    @cached_property
    def _folders(self) -> dict[str, tuple[str | None, str]]:
        """Each class folder's path, its split if that stands above it, and its name."""
        tops = Disk(self.top).folders()
        splits = {top: SPLITS[_key(top)] for top in tops if _key(top) in SPLITS}
        if len(splits) < min(len(tops), 2):  # a lone train/ among other folders is the vehicle
            return {top: (None, _name(top)) for top in tops}
        return {
            f"{top}/{name}": (split, _name(name))
            for top, split in splits.items()
            for name in Disk(self.top / top).folders()
        }

    @cached_property
    def _shapes(self) -> dict[str, tuple[str, str]]:
        """Each cloud file's split and class."""
        shapes = {}
        for file in self._files:
            parts = file.split("/")[:-1]
            place = self._folders.get("/".join(parts[:1])) or self._folders.get("/".join(parts[:2]))
            if place and Path(file).suffix.lower() in SUFFIXES:
                split, name = place
                shapes[file] = (split or SPLITS.get(_key("".join(parts[1:2])), "train"), name)
        return shapes


def _name(folder: str) -> str:
    """macOS spells an accent as a second character."""
    return unicodedata.normalize("NFC", folder).strip()


def _key(name: str) -> str:
    return _name(name).casefold()

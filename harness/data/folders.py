"""The layout of a user's own data: a folder for each class, and train/, val/ and test/ above, inside or beside them."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from ..clouds.formats import SUFFIXES
from ..errors import UserError
from ..terminal import say
from .listing import Entry, Listing
from .prompts import key

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")
HIDDEN = (".", "__MACOSX")
# What lies beside shapes without being one. Any other file that is not a cloud gets a mention.
COMPANION = re.compile(
    r"(^|/)(read_?me[^/]*|licen[cs]e|copying|credits|notes|changelog)\.txt$"
    r"|\.(md|pdf|json|mtl|png|jpe?g|bmp|gif|tiff?|tga|webp|db|ini)$",
    re.IGNORECASE,
)


def files_in(top: Path) -> list[str]:
    """The relative paths of all files at any depth, less hidden ones and companions."""
    found = []
    for parent, folders, names in os.walk(top, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(HIDDEN)]
        buffers = {f"{Path(name).stem}.bin" for name in names if name.lower().endswith(".gltf")}
        here = Path(parent).relative_to(top)
        found += [(here / name).as_posix() for name in names if not name.startswith(HIDDEN) and name not in buffers]
    return sorted(file for file in found if not COMPANION.search(file))


def is_shape(file: str) -> bool:
    return Path(file).suffix.lower() in SUFFIXES


def _folders_in(top: Path) -> list[str]:
    return sorted(path.name for path in top.iterdir() if path.is_dir() and not path.name.startswith(HIDDEN))


def is_own(name: str) -> bool:
    """Whether this is the path of data that `read_listing` takes."""
    return bool(name) and Path(name).expanduser().is_dir()


def read_listing(top: Path) -> Listing:
    folders = ClassFolders(top)
    entries = [
        Entry(file, top / file, label, split) for split, some in folders.labels.items() for file, label in some.items()
    ]
    if skipped := [file for file in folders.files if file not in folders.shapes]:
        say(f"Skipped {len(skipped):,} in no class or of an unknown format, such as {skipped[0]}.")
    return Listing(str(top), folders.classes, entries)


class ClassFolders:
    def __init__(self, top: Path) -> None:
        self.top = top

    @cached_property
    def classes(self) -> list[str]:
        """The classes' names, in an order that is the same on every system."""
        filled = [(split, key(name)) for split, name in self.shapes.values()]
        first = next((split for split in ("train", "test") if split in dict(filled)), "val")
        known = {folded for split, folded in filled if split == first}
        for folder, (split, name) in self._folders.items():
            if key(name) in known:
                continue
            if any(folded == key(name) for _, folded in filled):
                raise UserError(f"Class {name!r} in {self.top} has no {first} shapes. Give it some, or remove it.")
            if split in (None, first):
                raise UserError(
                    f"{self.top / folder} holds no shapes. Remove it, or add files: {' '.join(sorted(SUFFIXES))}."
                )
        names = {key(name): name for split, name in self.shapes.values() if split == first}
        if len(names) < 2:
            found = f"only one class, {names.popitem()[1]!r}" if names else "no class folders"
            raise UserError(f"{self.top} has {found}. It needs two or more, each a folder of shapes: chair/a.ply.")
        return sorted(names.values(), key=str.casefold)

    @cached_property
    def labels(self) -> dict[str, dict[str, int]]:
        """For each split, the label of each file."""
        order = {key(name): label for label, name in enumerate(self.classes)}
        splits = defaultdict[str, dict[str, int]](dict)
        for file in sorted(self.shapes, key=lambda file: _name(file).casefold()):
            split, name = self.shapes[file]
            splits[split][file] = order[key(name)]
        return dict(splits)

    @cached_property
    def files(self) -> list[str]:
        return files_in(self.top)

    @cached_property
    def shapes(self) -> dict[str, tuple[str, str]]:
        """Each cloud file's split and class."""
        shapes = {}
        for file in filter(is_shape, self.files):
            parts = file.split("/")[:-1]
            if place := self._folders.get("/".join(parts[:1])) or self._folders.get("/".join(parts[:2])):
                split, name = place
                shapes[file] = (split or SPLITS.get(key("".join(parts[1:2])), "train"), name)
        return shapes

    @cached_property
    def _folders(self) -> dict[str, tuple[str | None, str]]:
        """Each class folder's path, its split if that stands above it, and its name."""
        tops = _folders_in(self.top)
        splits = {top: SPLITS[key(top)] for top in tops if key(top) in SPLITS}
        if len(splits) < len(tops):  # among other folders, a train/ with none of its own is the vehicle
            lone = list(splits.values()) == ["train"]
            splits = {
                top: split
                for top, split in splits.items()
                if split != "train" or (not lone and _folders_in(self.top / top))
            }
        beside = [] if "train" in splits.values() else [top for top in tops if top not in splits]
        folders: dict[str, tuple[str | None, str]] = {
            top: (None, name) for top, name in self._named("", beside).items()
        }
        for top, split in splits.items():
            inside = self._named(f"{top}/", _folders_in(self.top / top))
            if beside and not inside and any(file.startswith(f"{top}/") for file in filter(is_shape, self.files)):
                raise UserError(f"{self.top / top} has no class folders. Sort its files into some, or move it away.")
            folders |= {folder: (split, name) for folder, name in inside.items()}
        return folders

    def _named(self, parent: str, folders: list[str]) -> dict[str, str]:
        seen: dict[str, str] = {}
        for folder in folders:
            if (other := seen.setdefault(key(folder), folder)) != folder:
                raise UserError(
                    f"{other!r} and {folder!r} in {self.top / parent} are one name to the model. Merge or rename them."
                )
        return {parent + folder: _name(folder) for folder in folders}


def _name(folder: str) -> str:
    """macOS spells an accent as a second character."""
    return unicodedata.normalize("NFC", folder).strip()

"""A user's own labelled shapes, however they were kept: in folders, in a table, or in memory."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .prompts import key

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")
SERIAL = re.compile(r"[0-9a-fA-F-]{8,}\b|\b[A-Z]{3}[-_]?\d{2,}")  # a hash, or a number in a catalogue
PLACEHOLDERS = {"class", "cls", "label", "category", "type", "group", "cluster", "object", "obj", "item", "part"}


class Entry(NamedTuple):
    id: str  # a file's path within the folder or table, or an array's number
    source: Path | np.ndarray
    label: int
    split: str = "train"  # or val, or test
    group: str | None = None  # the object or the patient that it is a scan of


@dataclass(frozen=True)
class Listing:
    name: str  # for messages
    classes: list[str]  # in an order that is the same on every system
    entries: list[Entry]


def gather(name: str, top: Path, files: dict[str, tuple[str, str, str | None]]) -> Listing:
    """From the class, the split and the group of each file, whose path starts at `top`."""
    splits = {split for _, split, _ in files.values()}
    first = next((split for split in ("train", "test") if split in splits), "val")
    names = {key(kind): _composed(kind) for _, (kind, split, _) in sorted(files.items()) if split == first}
    for kind, _, _ in files.values():
        if key(kind) not in names:
            raise UserError(f"Class {kind!r} in {name} has no {first} shapes. Give it some, or remove it.")
    classes = sorted(names.values(), key=str.casefold)
    if len(classes) < 2:
        raise UserError(f"{name} has only one class, {classes[0]!r}. It needs two or more.")
    labels = {key(kind): label for label, kind in enumerate(classes)}
    entries = [Entry(file, top / file, labels[key(row[0])], *row[1:]) for file, row in sorted(files.items())]
    return Listing(name, classes, sorted(entries, key=lambda entry: _composed(entry.id).casefold()))


def _composed(name: str) -> str:
    """macOS spells an accent as a second character."""
    return unicodedata.normalize("NFC", name).strip()


def is_word(name: str) -> bool:
    """Whether a class's name can mean something to the text encoder, as `M6 bolt` does and `A17` or `class_3` not."""
    numbered = any(map(str.isdigit, name))
    runs = re.findall(r"[^\W\d_]+", SERIAL.sub(" ", name) if numbered else name)
    return any(  # in a script without capitals, one character may be a word
        run.upper() == run.lower() or (len(run) > 1 + numbered and run.lower() not in PLACEHOLDERS) for run in runs
    )

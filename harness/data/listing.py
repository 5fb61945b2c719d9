"""A user's own labelled shapes, however they were kept: in folders, in a table, or in memory."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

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


def is_word(name: str) -> bool:
    """Whether a class's name can mean something to the text encoder, as `M6 bolt` does and `A17` or `class_3` not."""
    numbered = any(map(str.isdigit, name))
    runs = re.findall(r"[^\W\d_]+", SERIAL.sub(" ", name) if numbered else name)
    return any(  # in a script without capitals, one character may be a word
        run.upper() == run.lower() or (len(run) > 1 + numbered and run.lower() not in PLACEHOLDERS) for run in runs
    )

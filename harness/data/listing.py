"""A user's own labelled shapes, however they were kept: in folders, in a table, or in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np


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

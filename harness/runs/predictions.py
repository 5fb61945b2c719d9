"""Each test shape's label and predictions: as accuracies and as a CSV."""

import csv
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

from torch import Tensor

from ..data.task import Part
from ..storage import atomic

# A spreadsheet would run a cell that starts like this, unless an apostrophe comes first.
FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
UNTESTED = "untested"  # the part of a shape that counts in no accuracy
COLUMNS = ("id", "part", "label", "prediction", "without_tta", "zero_shot", "confidence")


def csv_line(row: Iterable[object]) -> str:
    cells = [FORMULA.sub("'", cell) if isinstance(cell, str) else cell for cell in row]
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes("".join(f"{csv_line(row)}\r\n" for row in rows).encode(errors="backslashreplace"))


class Rows:
    def __init__(self) -> None:
        self.columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
        self.untested: list[list[Any]] = []  # a user's other files, with a held-out opinion of each

    def add(self, part: Part, **probabilities: Tensor) -> None:
        """The scores (B, C) of the part's next shapes. Its first call also takes the ids and labels of all."""
        if len(self.columns["id"]) == len(self.columns["prediction"]):
            self.columns["id"] += part.ids
            self.columns["part"] += [part.name] * len(part.indices)
            self.columns["label"] += [part.classes[label] for label in part.labels.tolist()]
        for column, chances in probabilities.items():
            self.columns[column] += [part.classes[label] for label in chances.argmax(1).tolist()]
        self.columns["confidence"] += [round(chance, 4) for chance in probabilities["prediction"].amax(1).tolist()]

    def tally(self, by: str, column: str = "prediction") -> dict[str, tuple[int, int]]:
        """How many shapes are right, and how many there are, for each part or each label."""
        right = defaultdict(list)
        for group, label, guess in zip(self.columns[by], self.columns["label"], self.columns[column], strict=True):
            right[group].append(label == guess)
        return {group: (sum(outcomes), len(outcomes)) for group, outcomes in right.items()}

    def accuracy(self, column: str) -> dict[str, float] | None:
        """In percent for each part, with the harmonic mean of base and new. None where nothing was tested."""
        tally = self.tally("part", column)
        return with_hm({part: 100 * right / count for part, (right, count) in tally.items()}) or None

    def results(self, classes: list[str], shots: list[str]) -> dict[str, Any]:
        """`shots` holds the class of each."""
        columns = {"accuracy": "prediction", "without_tta": "without_tta", "zero_shot": "zero_shot"}
        results: dict[str, Any] = {key: self.accuracy(column) for key, column in columns.items()}
        results["interval"] = {part: list(interval(*each)) for part, each in self.tally("part").items()}
        tally, counts = self.tally("label"), Counter(shots)
        each = {name: (*tally.get(name, (0, 0)), counts[name]) for name in classes}
        keys = "right", "tested", "shots"
        return results | {"classes": {name: dict(zip(keys, row, strict=True)) for name, row in each.items()}}

    def add_untested(self, opinions: list[dict[str, Any]]) -> None:
        tested = set(self.columns["id"])
        for each in (each for each in opinions if each["id"] not in tested):
            row = each["id"], UNTESTED, each["label"], each["opinion"], "", "", round(each["confidence"], 4)
            self.untested.append(list(row))

    def write(self, path: Path) -> None:
        write_csv(path, [COLUMNS, *zip(*self.columns.values(), strict=True), *self.untested])


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy, in percent."""
    z = 1.96
    middle, half = right + z**2 / 2, z * math.sqrt(right * (count - right) / count + z**2 / 4)
    return max(0, 100 * (middle - half) / (count + z**2)), min(100, 100 * (middle + half) / (count + z**2))


def with_hm(scores: dict[str, float]) -> dict[str, float]:
    if "base" in scores and "new" in scores:
        return scores | {"hm": float(harmonic_mean([scores["base"], scores["new"]]))}
    return scores

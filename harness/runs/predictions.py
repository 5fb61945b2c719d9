"""Each test shape's label and predictions: as accuracies, as a CSV, and against another CSV."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import harmonic_mean, mean

from torch import Tensor

from ...prompts.lookup import key
from ..data.task import Part
from ..errors import UserError
from ..storage import atomic

# A spreadsheet would run a cell that starts like this, unless an apostrophe comes first.
FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
COLUMNS = ("id", "part", "label", "prediction", "without_tta", "zero_shot")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            csv.writer(file).writerow(FORMULA.sub("'", cell) if isinstance(cell, str) else cell for cell in row)


class Rows:
    def __init__(self) -> None:
        self.columns: dict[str, list[str]] = {name: [] for name in COLUMNS}
        self._begun: set[str] = set()

    def add(self, part: Part, **predictions: Tensor) -> None:
        """The predictions for the part's next shapes."""
        if part.name not in self._begun:
            self._begun.add(part.name)
            self.columns["id"] += part.ids
            self.columns["part"] += [part.name] * len(part.indices)
            predictions["label"] = part.labels
        for column, labels in predictions.items():
            self.columns[column] += [part.classes[label] for label in labels.tolist()]

    def accuracy(self, column: str) -> dict[str, float] | None:
        """In percent for each part, with the harmonic mean of base and new. None where nothing was tested."""
        right = defaultdict(list)
        for part, label, guess in zip(self.columns["part"], self.columns["label"], self.columns[column], strict=True):
            right[part].append(label == guess)
        return with_hm({part: 100.0 * mean(outcomes) for part, outcomes in right.items()}) or None

    def write(self, path: Path) -> None:
        write_csv(path, [COLUMNS, *zip(*self.columns.values(), strict=True)])


def with_hm(scores: dict[str, float]) -> dict[str, float]:
    if "base" in scores and "new" in scores:
        return scores | {"hm": float(harmonic_mean([scores["base"], scores["new"]]))}
    return scores


def outcomes(path: Path, column: str = "prediction") -> dict[str, tuple[str, bool]]:
    """Each sample's label, and whether it was predicted. Without an id column, a sample is its row's number."""
    import pandas

    path = path / "predictions.csv" if path.is_dir() else path
    try:
        table = pandas.read_csv(path, sep=None, engine="python", dtype=str, na_filter=False, encoding="utf-8-sig")
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as a UTF-8 CSV: {error}") from error
    table = table.rename(columns=lambda name: name.strip().lower())
    if not {"label", column} <= set(table):
        raise UserError(f"{path} needs a first line with the columns label and {column}, and best also id.")
    table = table.fillna("").map(lambda cell: re.sub(r"^'(?='*[=+\-@])", "", cell.strip()))
    table = table[(table != "").any(axis=1)]
    ids = list(table["id"] if "id" in table else map(str, range(len(table))))
    labels, guesses = (list(map(key, table[name])) for name in ("label", column))
    if len(set(ids)) < len(ids):
        raise UserError(f"{path} has the id {Counter(ids).most_common(1)[0][0]!r} more than once.")
    if not all(labels) or not set(labels) & set(guesses):
        raise UserError(f"{path} must spell each row's label and {column} alike: both names, or both numbers.")
    return {name: (label, label == guess) for name, label, guess in zip(ids, labels, guesses, strict=True)}


def paired(first: dict[str, tuple[str, bool]], second: dict[str, tuple[str, bool]]) -> dict[str, float]:
    """Table 8's shares in percent, and Table 9's p-value by the exact two-sided McNemar test."""
    from scipy.stats import binomtest

    if strays := sorted(first.keys() ^ second.keys()):
        raise UserError(
            f"The files cover different samples: {len(strays)} ids, such as {strays[0]!r}, are in only one."
        )
    # One tool may write names and the other numbers, but each class must have one counterpart.
    labels = {(first[name][0], second[name][0]) for name in first}
    if any(len({pair[side] for pair in labels}) < len(labels) for side in (0, 1)):
        raise UserError("The files give different labels to the same ids, so their rows cannot be paired.")
    counts = Counter((first[name][1], second[name][1]) for name in first)
    wins, losses = counts[True, False], counts[False, True]
    shares = {"both right": counts[True, True], "first only": wins, "second only": losses}
    shares["both wrong"] = counts[False, False]
    return {name: 100 * count / len(first) for name, count in shares.items()} | {
        "win rate": 100 * wins / (wins + losses) if wins + losses else math.nan,
        "p": binomtest(wins, wins + losses).pvalue if wins + losses else 1.0,
    }

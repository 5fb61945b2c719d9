"""One file of predictions against another, shape by shape."""

import math
from collections import Counter
from pathlib import Path

from ..data.prompts import key
from ..data.table import read_rows
from ..errors import UserError
from ..runs.predictions import UNTESTED
from ..terminal import tell


def compare(first: Path, second: Path, /) -> None:
    """Paired disagreements and McNemar's test between two runs, or two CSVs with the columns id, label, prediction."""
    for name, value in paired(outcomes(first), outcomes(second)).items():
        tell(f"{name:12}{value:8.3g}" if name == "p" else f"{name:12}{value:8.2f} %")


def outcomes(path: Path, column: str = "prediction") -> dict[str, tuple[str, bool]]:
    """Each sample's label, and whether it was predicted. Without an id column, a sample is its row's number."""
    path = path / "predictions.csv" if path.is_dir() else path
    rows = [row for row in read_rows(path, ["label", column]) if row.get("part") != UNTESTED]
    if not rows:
        raise UserError(f"{path} holds no test. Make one with `eval --run`.")
    ids = [row.get("id", str(number)) for number, row in enumerate(rows)]
    labels, guesses = ([key(row[name]) for row in rows] for name in ("label", column))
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

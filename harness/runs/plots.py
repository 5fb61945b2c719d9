"""Every picture that a command writes. Names are drawn as they are, never read as mathematics."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..storage import atomic
from .predictions import Rows

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
MOST_NAMED = 60  # classes whose names fit along a confusion matrix


@contextmanager
def canvas(path: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks is no reason to complain
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with atomic(path) as scratch:
            figure.savefig(scratch, dpi=110)


def _short(name: str, length: int = 30) -> str:
    name = name.encode(errors="replace").decode()
    return name if len(name) <= length else name[: length - 1] + "…"


def run_summary(losses: Mapping[str, Sequence[float]], rows: Rows, classes: Sequence[str], path: Path) -> None:
    """Each term of the loss by epoch, and the confusion matrix, as far as the run has them."""
    labels, guesses = rows.columns["label"], rows.columns["prediction"]
    panels = max(1, bool(losses) + bool(labels))
    with canvas(path, 6.5 * panels, 6) as figure:
        axes = list(figure.subplots(1, panels, squeeze=False)[0])
        if losses:
            loss_curves(axes[0], losses)
        if labels:
            index, counts = {name: c for c, name in enumerate(classes)}, np.zeros((len(classes), len(classes)))
            np.add.at(counts, ([index[name] for name in labels], [index[name] for name in guesses]), 1)
            image = axes[-1].imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1)
            axes[-1].set(xlabel="prediction", ylabel="label")
            figure.colorbar(image, shrink=0.6, label="share of the label's shapes")
            if len(classes) <= MOST_NAMED:
                names, size = [_short(name) for name in classes], min(9, 280 / len(classes))
                axes[-1].set_xticks(range(len(classes)), names, rotation=90, size=size)
                axes[-1].set_yticks(range(len(classes)), names, size=size)


def loss_curves(axes: Any, losses: Mapping[str, Sequence[float]]) -> None:
    for name, means in losses.items():
        axes.plot(range(1, len(means) + 1), means, marker=".", label=name)
    axes.set(xlabel="epoch", ylabel="mean loss", ylim=(min(0, *map(min, losses.values())), None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)


def scatter(axes: Any, xyz: np.ndarray, colors: Any = None, size: float = 4, **options: Any) -> None:
    """A cloud from a little above and to one side, with y up."""
    x, y, z = xyz[:, :3].T
    across, away = 0.82 * x - 0.57 * z, 0.57 * x + 0.82 * z
    order = np.argsort(away)
    shade = (y if colors is None else np.asarray(colors))[order]
    axes.scatter(across[order], (0.94 * y - 0.34 * away)[order], size, shade, linewidths=0, **options)
    axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect=1)
    axes.axis("off")


def chances(axes: Any, names: Sequence[str], probabilities: Sequence[float], marked: Sequence[bool]) -> None:
    bars = axes.barh(range(len(names)), probabilities, color=["C0" if mark else "0.75" for mark in marked])
    axes.bar_label(bars, [f"{chance:.0%}" for chance in probabilities], padding=2)
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.set(xticks=[], xlim=(0, 1.15), ylim=(len(names) - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)


def prediction(
    cloud: np.ndarray, removed: np.ndarray, top: Sequence[Mapping[str, Any]], title: str, path: Path
) -> None:
    with canvas(path, 8, 4) as figure:
        left, right = figure.subplots(1, 2)
        reach = max(1, np.linalg.norm(removed, axis=1).clip(max=2).max(initial=0))
        near = removed * (2 / np.linalg.norm(removed, axis=1, keepdims=True).clip(2))  # far strays stand at the edge
        scatter(left, near / reach, np.full(len(near), "red"), alpha=0.5, label="removed")
        scatter(left, cloud / reach)
        if len(removed):
            left.legend(frameon=False, loc="lower left")
        names = [entry["label"] for entry in top]
        chances(right, names, [entry["confidence"] for entry in top], [name == names[0] for name in names])
        figure.suptitle(_short(title, 100))


def chart(series: Mapping[str, Mapping[str, tuple[float, float]]], title: str, path: Path) -> None:
    """Each series' mean and spread: as curves where the places along the axis are numbers, else as bars."""
    places = list(dict.fromkeys(place for points in series.values() for place in points))
    curves = all(place.isdigit() for place in places)
    places = sorted(places, key=int) if curves else places
    with canvas(path, 6.5 if curves else 9, 3.8) as figure:
        axes, width = figure.subplots(), 0.8 / len(series)
        for k, (name, points) in enumerate(series.items()):
            shown = [place for place in places if place in points]
            x, (y, spread) = np.array([places.index(p) for p in shown]), zip(*map(points.get, shown), strict=True)
            if curves:
                axes.errorbar(x, y, spread, marker="o", capsize=3, label=name)
            else:
                axes.bar(x + (k + 0.5) * width - 0.4, y, width, yerr=spread, label=name)
        axes.set_xticks(range(len(places)), places, rotation=0 if curves else 20)
        axes.set(title=title, ylabel="accuracy or HM, %")
        figure.legend(frameon=False, loc="outside right upper")

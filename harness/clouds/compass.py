"""A small PointNet that tells from a shape which of its axes points up. demo/pretrain.py trains it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .sampling import TURNS, direction, upright

WEIGHTS = Path(__file__).parents[2] / "demo" / "compass.npz"
POINTS = 512
# The inputs and outputs of each layer.
LAYERS = {
    "point": (3, 64),
    "wider": (64, 128),
    "context": (256, 128),
    "own": (128, 128),
    "widest": (128, 256),
    "shape": (512, 256),
    "axes": (256, 6),
}


def logits(clouds: Any, weights: Mapping[str, Any], library: Any = np) -> Any:
    """(B, N, 3) in the unit ball -> (B, 6), in the order of TURNS. `library` is NumPy, or for training torch."""

    def layer(name: str, x: Any) -> Any:
        return x @ weights[name][1:] + weights[name][0]

    def pooled(x: Any) -> Any:
        return library.concatenate([library.amax(x, 1), x.mean(1)], 1)

    x = layer("wider", layer("point", 4 * clouds).clip(0)).clip(0)
    x = (layer("own", x) + layer("context", pooled(x))[:, None]).clip(0)
    return layer("axes", layer("shape", pooled(layer("widest", x).clip(0))).clip(0))


@cache
def _weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS) as file:
        return {name: file[name].astype(np.float32) for name in LAYERS}


def opinion(cloud: np.ndarray) -> np.ndarray:
    """The log-probability that each axis of a cloud (N, 3) is up: the mean opinion of the cloud turned three ways."""
    axes = np.stack([direction(axis) for axis in TURNS])  # (6, 3)
    opinions = logits(np.stack([upright(cloud[:POINTS], turn) for turn in "xyz"]).astype(np.float32), _weights())
    back = np.stack([(upright(axes, turn) @ axes.T).argmax(1) for turn in "xyz"])
    mean = np.take_along_axis(opinions, back, axis=1).mean(0)
    return mean - np.logaddexp.reduce(mean)

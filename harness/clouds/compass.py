"""A small network that scores how upright a shape looks with each axis up. demo/compass.py trains it."""

import itertools
from functools import cache
from pathlib import Path

import numpy as np

from .sampling import TURNS

WEIGHTS = Path(__file__).parents[2] / "demo" / "compass.npz"
CELLS, LEVELS = 8, 32


def describe(xyz: np.ndarray) -> np.ndarray:
    """(N, 3) -> one vector: a coarse grid over the bounding box, and then for each axis a row of finer facts."""
    low, high = xyz.min(0), xyz.max(0)
    extent = np.maximum(high - low, 0.1 * (high - low).max())
    place = ((xyz - (low + high) / 2) / extent + 0.5).T.astype(np.float32, order="C")

    def shares(count: int) -> np.ndarray:
        """Each point's share in each of the levels along each axis: (3, count, N)."""
        return np.maximum(1 - np.abs(place[:, None] * (count - 1) - np.arange(count, dtype=np.float32)[:, None]), 0)

    x, y, z = shares(CELLS)
    counts = (x[:, None] * y).reshape(-1, len(xyz)) @ z.T
    grid = np.sqrt(counts * CELLS**3 / len(xyz)).reshape(CELLS, CELLS, CELLS) - 0.6
    profiles = np.sqrt(shares(LEVELS).mean(2) * LEVELS) - 1  # a shelf or a seat is a peak
    # Most things mirror from left to right, and few from top to bottom.
    lopsided = [np.log(np.mean((grid - np.flip(grid, axis)) ** 2) + 0.01) + 2 for axis in range(3)]
    rows = np.column_stack([profiles, 3 * extent / extent.max(), lopsided])
    return np.concatenate([grid.ravel(), 2 * rows.ravel()], dtype=np.float32)


@cache
def turns() -> np.ndarray:
    """Turning or mirroring a shape only reorders its description. (6, 8, length): the 8 ways to have each axis up."""
    grid = np.arange(CELLS**3).reshape(CELLS, CELLS, CELLS)
    rows = np.arange(grid.size, grid.size + 3 * (LEVELS + 2)).reshape(3, -1)
    orders = []
    for (a, up, b), (_, sign, _) in TURNS.values():
        for axes, signs in itertools.product([(a, up, b), (b, up, a)], itertools.product((1, -1), [sign], (1, -1))):
            turned = grid.transpose(axes)[:: signs[0], :: signs[1], :: signs[2]]
            facts = [[*rows[axis, :LEVELS][::way], *rows[axis, LEVELS:]] for axis, way in zip(axes, signs, strict=True)]
            orders.append(np.concatenate([turned.ravel(), *facts]))
    return np.reshape(orders, (len(TURNS), 8, -1))


@cache
def _layers() -> list[np.ndarray]:
    """Each is (outputs, inputs + 1), with the bias last."""
    with np.load(WEIGHTS) as file:
        return [layer.astype(np.float32) for layer in file.values()]


def opinion(xyz: np.ndarray) -> np.ndarray:
    """The log-probability that each axis of a cloud (N, 3) is up, in the order of TURNS."""
    x = describe(xyz)[turns()].reshape(len(TURNS) * 8, -1)
    for depth, layer in enumerate(_layers()):
        x = (x.clip(0) if depth else x) @ layer[:, :-1].T + layer[:, -1]
    scores = x.reshape(len(TURNS), 8).mean(1)
    return scores - np.logaddexp.reduce(scores)

"""Find the points of a scan that belong to nothing: rows that mean "no reading", lone points and small far clumps.

Every length is measured on the cloud itself, and every choice is made on its sorted, distinct points. So the unit, the
position, the order of the rows and their repeats do not matter.
"""

import itertools

import numpy as np

MIN_POINTS = 32
SAMPLE = 1024  # lengths are measured on about as many points as the model sees
BULK = 0.9  # the share of the points, nearest to the centre, that is surely the object


def strays(xyz: np.ndarray) -> np.ndarray:
    """Which of (N, 3) finite points are strays. None are, if too few points for a shape would be left."""
    stray = (xyz[:, 0] == 0) & (xyz[:, 1] == 0) & (xyz[:, 2] == 0)
    if not 1 < stray.sum() < len(xyz):  # a single point at the origin may be a true one
        stray[:] = False
    points, place = distinct(xyz.compress(~stray, axis=0))
    if len(points) < MIN_POINTS:
        return np.zeros(len(xyz), bool)
    points -= np.median(spread(points, SAMPLE), axis=0)
    lost = _lone(points)
    lost[~lost] = _far(np.sqrt(np.einsum("nd,nd->n", points, points))[~lost])
    stray[~stray] = lost[place] if (~lost).sum() >= MIN_POINTS else False
    return stray


def _lone(points: np.ndarray) -> np.ndarray:
    """Which of the centred points have too little company."""
    sample = spread(points, SAMPLE)
    spacing = np.median(np.partition(squared_distances(spread(sample, 64), sample), 3)[:, 3] ** 0.5)  # third neighbour
    radius = np.quantile(np.linalg.norm(sample, axis=1), BULK)
    width = max(1.4 * spacing, 0.1 * radius)  # the radius ties sparse walls and stems to a dense roof or shade
    speck = max(1, len(points) // 5000)  # in a dense scan, so many points weigh as one

    # A close look also costs legs and wires a few points, so it is kept for scans that a coarse one shows to be dirty.
    lone = _group_sizes(points / (2.2 * width), speck) <= speck
    if lone.sum() < 3:
        return lone
    extents = np.linalg.svdvals(points[lone] - np.median(points[lone], axis=0)) / lone.sum() ** 0.5
    if extents[1] < width / 2:  # they are in one line: a stem or a wire
        return np.zeros_like(lone)
    return _group_sizes(points / width, speck) < 5 * speck


def _group_sizes(points: np.ndarray, speck: int) -> np.ndarray:
    """The number of points in each point's group. Groups spread from cell to neighbouring cell of a unit grid."""
    steps = 4096 ** np.arange(3)
    points = (points + 1 / np.pi).clip(-2000, 2000)  # off the centre, where flat things would straddle two layers
    cells, cell, counts = np.unique(np.floor(points) @ steps, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(cell, axis) / counts for axis in points.T], axis=1)

    solid = counts >= speck  # fainter cells pass nothing on, or the haze around a dense scan would join up
    around = cells[solid] + (list(itertools.product((-1, 0, 1), repeat=3)) @ steps)[:, None]
    found = np.searchsorted(cells[:-1], around)
    exists = cells[found] == around
    pairs = np.stack([np.flatnonzero(solid)[exists.nonzero()[1]], found[exists]])
    a, b = pairs[:, np.linalg.norm(means[pairs[0]] - means[pairs[1]], axis=1) < 1.3]

    group = np.arange(len(cells)) + len(cells) * ~solid  # each cell takes the lowest number that reaches it
    while (group[a] < group[b]).any():
        np.minimum.at(group, b, group[a])
    return np.bincount(group, counts)[group][cell]


def _far(reach: np.ndarray) -> np.ndarray:
    """Which distances from the centre lie past an empty shell around the bulk, half as thick as its inner radius."""
    outer = np.sort(reach)[int(BULK * len(reach)) :]
    return reach > outer[:-1][outer[1:] > 1.5 * outer[:-1]].min(initial=np.inf)


def distinct(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct points, sorted along a direction that no lattice lines up with, and each row's place among them."""
    x, y, z = (xyz - np.median(spread(xyz, 63), axis=0)).T  # map coordinates would cost the keys their last digits
    keys, place = np.unique(x + y / np.e + z / np.pi, return_inverse=True)
    rows = np.empty(len(keys), int)
    rows[place] = np.arange(len(xyz))
    return xyz.take(rows, axis=0), place


def spread(points: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the points, at equal steps."""
    return points[np.linspace(0, len(points) - 1, min(count, len(points)), dtype=int)]


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """From each of (A, 3) points to each of (B, 3), as (A, B). They must be near the origin, or digits are lost."""
    total = -2 * a @ b.T
    total += np.einsum("nd,nd->n", b, b)
    total += np.einsum("nd,nd->n", a, a)[:, None]
    return np.abs(total, out=total)

"""Find the points of a scan that belong to nothing: rows that mean "no reading", lone points and small far clumps.

Every length is measured on the cloud itself, and every choice is made on its sorted, distinct points. So the unit, the
position, the order of the rows and their repeats do not matter.
"""

import itertools

import numpy as np

MIN_POINTS = 32
SAMPLE = 1024  # lengths are measured on about as many points as the model sees
BULK = 0.9  # the share of the points, nearest to the centre, that is surely the object
STEPS = 4096 ** np.arange(3)  # from a cell's number to the next along each axis
AROUND = list(itertools.product((-1, 0, 1), repeat=3)) @ STEPS


def strays(xyz: np.ndarray) -> np.ndarray:
    """Which of (N, 3) finite points are strays. None are, if too few points for a shape would be left."""
    stray = (xyz[:, 0] == 0) & (xyz[:, 1] == 0) & (xyz[:, 2] == 0)
    if not 1 < stray.sum() < len(xyz):  # a single point at the origin may be a true one
        stray[:] = False
    points, place = distinct(xyz.compress(~stray, axis=0))
    if len(points) < MIN_POINTS:
        return np.zeros(len(xyz), bool)
    points -= median(spread(points, SAMPLE))
    lost = _lost(points)
    stray[~stray] = lost[place] if (~lost).sum() >= MIN_POINTS else False
    return stray


def is_modelled(triangles: np.ndarray) -> bool:
    """Whether a mesh was drawn and not scanned, so that nothing in it is a stray or a floor.

    It then has few faces, or many that are the twin or the mirror image of another.
    """
    normals = np.abs(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]))
    largest = normals[np.argsort(np.linalg.norm(normals, axis=1))[-SAMPLE:]]
    return len(np.unique(np.rint(largest * 1e4 / (largest.max(initial=0) or 1)), axis=0)) < 0.8 * SAMPLE


def _lost(points: np.ndarray) -> np.ndarray:
    """Which of the centred points have too little company, or lie far off."""
    sample, reach = spread(points, SAMPLE), np.sqrt(np.einsum("nd,nd->n", points, points))
    spacing = median(np.partition(squared_distances(spread(sample, 64), sample), 3)[:, 3]) ** 0.5  # third neighbour
    radius = np.sort(spread(reach, SAMPLE))[int(BULK * len(sample))]
    width = max(1.4 * spacing, 0.1 * radius)  # the radius ties sparse walls and stems to a dense roof or shade
    speck = max(1, len(points) // 5000)  # in a dense scan, so many points weigh as one

    # A close look also costs legs a few points, so it is kept for scans that a coarse one shows to be dirty.
    lost, far = _group_sizes(points / (2.2 * width), speck) <= speck, _far(reach, 1.5)
    if not (lost | far).any():
        return lost
    small = _group_sizes(points / width, speck) < 5 * speck
    wire = _in_lines(points / width, small)
    lost &= ~wire
    if (lost & ~far).sum() >= 3:
        lost = small & ~wire
    lost[~lost] = _far(reach[~lost], np.where(wire, 3, 1.5)[~lost])
    return lost


def _in_lines(points: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Which of the asked points lie where five nearest cells of a unit grid are in line, as on a stem or a wire."""
    _, cell, _, means = _cells(points)
    suspects = np.unique(cell[asked])
    if len(suspects) > SAMPLE or len(means) < 6:  # nothing can be made out in so thick a haze
        return np.zeros_like(asked)
    fives = np.argpartition(squared_distances(means[suspects], means), [0, 4])[:, :5]
    near = means[fives] - means[fives[:, 1:]].mean(axis=1, keepdims=True)
    along = np.linalg.svd(near[:, 1:])[2][:, :1]  # of the four alone, or any lone point would line up with a far clump
    straight = np.linalg.norm(np.cross(near, along), axis=2).max(axis=1) < 0.4
    return asked & np.isin(cell, fives[straight])


def _cells(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """On a unit grid: the numbers of the cells in use, each point's place among them, and their counts and means."""
    points = (points + 1 / np.pi).clip(-2000, 2000)  # off the centre, where flat things would straddle two layers
    cells, cell, counts = np.unique(np.floor(points) @ STEPS, return_inverse=True, return_counts=True)
    return cells, cell, counts, np.stack([np.bincount(cell, axis) / counts for axis in points.T], axis=1)


def _group_sizes(points: np.ndarray, speck: int) -> np.ndarray:
    """The number of points in each point's group. Groups spread from cell to neighbouring cell of a unit grid."""
    cells, cell, counts, means = _cells(points)
    solid = counts >= speck  # fainter cells pass nothing on, or the haze around a dense scan would join up
    around = cells[solid] + AROUND[:, None]
    found = np.searchsorted(cells[:-1], around)
    exists = cells[found] == around
    pairs = np.stack([np.flatnonzero(solid)[exists.nonzero()[1]], found[exists]])
    a, b = pairs[:, np.linalg.norm(means[pairs[0]] - means[pairs[1]], axis=1) < 1.3]

    group = np.arange(len(cells)) + len(cells) * ~solid  # each cell takes the lowest number that reaches it
    while (group[a] < group[b]).any():
        np.minimum.at(group, b, group[a])
    return np.bincount(group, counts)[group][cell]


def _far(reach: np.ndarray, leap: np.ndarray | float) -> np.ndarray:
    """Which distances from the centre lie past an empty shell around the bulk, over `leap` times its inner radius."""
    outer = np.argsort(reach)[int(BULK * len(reach)) :]
    return reach > reach[outer[:-1]][(reach / leap)[outer[1:]] > reach[outer[:-1]]].min(initial=np.inf)


def distinct(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct points, sorted along a direction that no lattice lines up with, and each row's place among them."""
    x, y, z = (xyz - median(spread(xyz, 63))).T  # map coordinates would cost the keys their last digits
    keys, place = np.unique(x + y / np.e + z / np.pi, return_inverse=True)
    rows = np.empty(len(keys), int)
    rows[place] = np.arange(len(xyz))
    return xyz.T.take(rows, axis=1).T, place  # laid out by axis, which NumPy reduces several times as fast


def spread(points: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the points, at equal steps."""
    return points if len(points) <= count else points[np.arange(count) * (len(points) - 1) // (count - 1)]


def median(values: np.ndarray) -> np.ndarray:
    """Along the first axis, and without the checks that take most of numpy's time on so few values."""
    return np.sort(values, axis=0)[len(values) // 2]


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """From each of (A, 3) points to each of (B, 3), as (A, B). They must be near the origin, or digits are lost."""
    total = -2 * a @ b.T
    total += np.einsum("nd,nd->n", b, b)
    total += np.einsum("nd,nd->n", a, a)[:, None]
    return np.abs(total, out=total)

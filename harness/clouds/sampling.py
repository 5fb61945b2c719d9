"""A fixed number of points from a cloud or a mesh, and the turns and the scaling that the model expects.

The sample depends on the shape alone. Nothing is random and nothing reads the order of the rows: every choice is made
on a grid laid over the centred, scaled object, so its unit and position drop out too. Choices are local, so where
rounding tips one of them it changes a point or two and not, as in farthest-point sampling, all that follow.
"""

import numpy as np

from ..errors import UserError
from .strays import MIN_POINTS

GREY = 0.4  # the colour that the backbones expect of colourless points
# Transcendental, so that no lattice, plane or symmetry of an object lines up with it and makes a tie.
ASKEW = np.log([1.2, 1.3, 1.4])
# The axes of a file that become the model's x, y and z. Each is a rotation, never a mirror image.
TURNS = {
    "y": ((0, 1, 2), (1, 1, 1)),
    "-y": ((0, 1, 2), (1, -1, -1)),
    "z": ((0, 2, 1), (1, 1, -1)),
    "-z": ((0, 2, 1), (1, -1, 1)),
    "x": ((1, 0, 2), (-1, 1, 1)),
    "-x": ((1, 0, 2), (1, -1, 1)),
}


def sample(xyz: np.ndarray, rgb: np.ndarray, count: int) -> np.ndarray:
    """(count, 6) rows of xyz and rgb, where the shape is. It comes as points (N, 3) or triangles (F, 3, 3)."""
    xyz = np.asfortranarray(xyz) if xyz.ndim == 2 else xyz  # as `distinct` lays them out
    center, radius = ball_around(xyz.reshape(-1, 3))
    points = (_sample_points if xyz.ndim == 2 else _sample_surface)((xyz - center) / radius, rgb, count)

    # Grouping starts at row 0, so put there a point that any sample of this shape has nearby: an outermost one.
    first = int(np.argmax(points[:, :3] @ ASKEW))
    points[[0, first]] = points[[first, 0]]
    points[:, :3] = points[:, :3] * radius + center
    return np.resize(points, (count, 6))


def upright(xyz: np.ndarray, up: str) -> np.ndarray:
    """Turn (..., N, 3) points so that their `up` axis becomes y. For z, that is (x, z, -y)."""
    if up not in TURNS:
        raise UserError(f"{up!r} is not an up axis; choose from {', '.join(TURNS)}")
    axes, signs = TURNS[up]
    return xyz[..., axes] * np.array(signs, np.int8)


def direction(axis: str) -> np.ndarray:
    return upright(np.eye(3), axis)[:, 1]


def own_axes(xyz: np.ndarray) -> np.ndarray:
    """A rotation, as `xyz @ it`, that gives the same points however they were turned before."""
    points = xyz.reshape(-1, 3) - xyz.reshape(-1, 3).mean(axis=0)
    axes = np.linalg.eigh(points.T @ points)[1][:, 1:]
    axes *= np.copysign(1, ((points @ axes) ** 3).sum(axis=0))  # each towards the longer tail
    return np.column_stack([np.cross(*axes.T), axes])


def ball_around(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of (..., N, 3) points, and their largest distance from it, or 1 where that is 0."""
    center = xyz.mean(axis=-2, keepdims=True)
    radius = np.linalg.norm(xyz - center, axis=-1, keepdims=True).max(axis=-2, keepdims=True)
    return center, np.where(radius > 0, radius, 1)


def normalize(xyz: np.ndarray) -> np.ndarray:
    """Centre (..., N, 3) points on their mean and scale them into the unit ball."""
    center, radius = ball_around(xyz)
    return (xyz - center) / radius


def _sample_points(xyz: np.ndarray, rgb: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` distinct rows of xyz and rgb. Each cell of the grid gives its fair share of them."""
    places = _grid_places(xyz, count**0.5)
    order = np.argsort(places)
    distinct, _ = _runs(places[order])
    if len(distinct) < MIN_POINTS:
        raise UserError(f"it has only {len(distinct)} distinct points, and a shape needs at least {MIN_POINTS}")
    rgb = np.maximum.reduceat(rgb[order], distinct)  # coincident points agree on a colour, whichever came first
    order = order[distinct]

    # A cell of n points bids (luck + 0, 1, 2, ...) / n, and the lowest bids win: shares rounded at random.
    cells = places[order].astype(np.uint64)
    starts, sizes = _runs(cells)
    luck = _noise(cells[starts])
    cell, turn = _unroll(sizes)
    winners = np.argpartition((luck[cell] + turn) / sizes[cell], min(count, len(cell)) - 1)[:count]
    shares = np.bincount(cell[winners], minlength=len(sizes))

    cell, turn = _unroll(shares)
    chosen = starts[cell] + turn * sizes[cell] // shares[cell]
    chosen = chosen[np.argsort(_noise(cells[starts[cell]] + ((turn.astype(np.uint64) + 1) << 32)))]
    return np.hstack([xyz[order[chosen]], rgb[chosen]])


def _sample_surface(xyz: np.ndarray, rgb: np.ndarray, count: int) -> np.ndarray:
    """`count` rows of xyz and rgb, at equal steps of area through (F, 3 corners, 3) triangles."""
    order = np.argsort(_grid_places(xyz.mean(axis=1), 16))
    areas = np.linalg.norm(np.cross(xyz[:, 1] - xyz[:, 0], xyz[:, 2] - xyz[:, 0]), axis=1)[order].cumsum()
    if areas[-1] < 1e-12:
        raise UserError("its faces have no area")
    steps = np.argsort(_noise(np.arange(count, dtype=np.uint64)))
    chosen = order[np.searchsorted(areas, (steps + ASKEW[0]) / count * areas[-1])]
    corners = np.concatenate([xyz[chosen], rgb[chosen]], axis=2)
    corners = np.take_along_axis(corners, np.argsort(xyz[chosen] @ ASKEW)[..., None], axis=1)

    # The R2 sequence spreads successive steps evenly over a square, and the root folds that onto a triangle.
    u, v = np.outer([0.7548776662466927, 0.5698402909980532], steps + 1) % 1
    weights = np.stack([1 - u**0.5, u**0.5 * (1 - v), u**0.5 * v], axis=1)
    return np.einsum("nc,ncd->nd", weights, corners)


def _grid_places(xyz: np.ndarray, resolution: float) -> np.ndarray:
    """A sort key for points in the unit ball: their cell's number, plus under 1 for their distance from its centre."""
    offsets = xyz * resolution + (resolution + 1 + ASKEW)
    cells = np.rint(offsets)
    offsets -= cells
    return cells @ (2 * int(resolution) + 6.0) ** np.arange(3) + np.einsum("nd,nd->n", offsets, offsets)


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and the length of each run of equal values."""
    edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return edges[:-1], np.diff(edges)


def _unroll(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each member's group and its rank there: sizes [2, 0, 1] give [0, 0, 2] and [0, 1, 0]."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    return group, np.arange(len(group)) - (sizes.cumsum() - sizes)[group]


def _noise(keys: np.ndarray) -> np.ndarray:
    """A fixed, random-looking number in [0, 1) for each uint64, by SplitMix64's mixer."""
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return (keys >> 11) / 2.0**53

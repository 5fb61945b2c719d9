"""Tell a copy of a shape by its points, whatever its format, unit, pose, rounding or strays, and even if thinned.

Shapes of a like form are looked up in a tree. One of them is a copy if its outermost points can be laid on the other's,
point for point. Those of another scan of the same surface fall in between.
"""

from collections.abc import Sequence

import numpy as np

from .shapes import Shape
from .strays import distinct, squared_distances, strays

# Runs store signatures, so none of these may change. Those of format 2 stored only `posed`.
WAVES = np.random.RandomState(0).normal(0, 2, (4, 12)).astype(np.float32)  # a direction and a phase each
RIM = 256
FIELDS = np.dtype(
    [
        ("posed", float, 15),  # how far rounding may move the rest, the radius, the area, and each wave's mean
        ("unposed", float, 12),  # means of waves along its principal axes, whichever way they point
        ("count", float),  # of distinct points
        ("center", float, 3),  # from here on, the strays are left out
        ("radius", float),
        ("form", float, 11),  # the same in any pose
        ("rim", float, (RIM, 3)),  # the outermost points, centred and scaled, then zeros
    ]
)
NEIGHBOURS, TRIES, FEWEST = 6, 16, 20  # shapes to try, ways to lay each, and points that must meet


def signature(shape: Shape, finite: np.ndarray) -> np.ndarray:
    """A row of numbers with the FIELDS."""
    points, area = distinct(shape.points[finite])[0], 0.0
    if shape.faces is not None:
        a, b, c = shape.points[shape.faces].transpose(1, 0, 2)
        area = np.nansum(np.linalg.norm(np.cross(b - a, c - a), axis=1))
    unit, _, radius = _centred(points)
    waves = np.cos(unit.astype(np.float32) @ WAVES[:3] + WAVES[3]).mean(0, dtype=np.float64)
    posed = [min(0.1 / len(points) ** 0.5, 3e-3), np.log(radius), np.log1p(area / radius**2) / 4, *waves]
    along = _along_axes(_centred(shape.points[finite])[0]).T.astype(np.float32, order="C")
    unposed = [np.cos(3 * wave[:, None] * along).prod(0).mean(dtype=np.float64) for wave in WAVES[:3].T]

    unit, center, radius = _centred(points if area else points[~strays(points)])
    along = _along_axes(unit)
    variances = along.var(0) + 1e-4
    reaches = np.linalg.norm([unit, along / (3 * variances) ** 0.5], axis=2)  # as it is, and stretched to a ball
    form = [*np.log(variances) / 4, *(np.cos(k * reach).mean() for reach in reaches for k in (2, 3, 5, 7))]
    rim = np.zeros((RIM, 3))
    rim[: len(unit)] = unit[np.argsort(-reaches[0])[:RIM]]
    return np.array([*posed, *unposed, len(points), *center, radius, *form, *rim.flat])


def _centred(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.floating]:
    center = points.mean(0)
    radius = np.linalg.norm(points - center) / len(points) ** 0.5
    return (points - center) / radius, center, radius


def _along_axes(unit: np.ndarray) -> np.ndarray:
    return unit @ np.linalg.eigh(unit.T @ unit)[1]


def fields(signatures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(signatures, float).view(FIELDS)[:, 0]


def unplaced(signatures: np.ndarray) -> np.ndarray:
    """For a run to store. It may be shared, and must not say where on a map its shots were taken."""
    fields(copy := signatures.copy())["center"] = 0
    return copy


def pairs(first: np.ndarray, second: np.ndarray, sized: bool, kinds: Sequence[Sequence] = ()) -> list[tuple[int, int]]:
    """Which rows of two tables of signatures are the same shape. If `sized`, they must also be equally large.

    `kinds` has the classes of each table's rows. A mirror image is then a copy only within a class.
    """
    start = 1 if sized else 2
    ours, found = fields(first), nearest(first[:, start:15], second[:, start:15])
    if second.shape[1] == 15:
        return [(a, b) for a, b in found if np.abs(first[a, start:15] - second[b, start:]).max() < first[a, 0]]
    theirs = fields(second)
    found += nearest(ours["form"], theirs["form"])
    if first is second:
        found = [(min(a, b), max(a, b)) for a, b in found if a != b]
    mirrored = {(a, b): not kinds or kinds[0][a] == kinds[1][b] for a, b in found}
    return [(a, b) for a, b in sorted(mirrored) if _same(ours[a], theirs[b], sized, mirrored[a, b])]


def nearest(first: np.ndarray, second: np.ndarray) -> list[tuple[int, int]]:
    from scipy.spatial import KDTree

    near = KDTree(second).query(first, range(1, min(NEIGHBOURS, len(second)) + 1))[1]
    return [(row, other) for row, others in enumerate(near.tolist()) for other in others]


def _same(one: np.void, other: np.void, sized: bool, mirrored: bool) -> bool:
    from scipy.spatial import KDTree

    thin, dense = sorted([one, other], key=lambda row: row["count"])
    meshes = thin["posed"][2] > 0 and dense["posed"][2] > 0
    slack = 3e-3 if meshes else 0.03 + 4 * (1 / thin["count"] - 1 / dense["count"]) ** 0.5  # what thinning can move
    posed, growth = np.abs(thin["posed"] - dense["posed"]), thin["radius"] / dense["radius"]
    if max(*np.abs(thin["form"] - dense["form"]), meshes * posed[2], sized * abs(np.log(growth))) > slack:
        return False
    unposed = np.abs(thin["unposed"] - dense["unposed"]).max() if mirrored else np.inf
    if min(posed[2:].max(), unposed) < thin["posed"][0]:  # rounding averages out of a mean, however coarse
        return True

    points, onto = (row["rim"][row["rim"].any(axis=1)] for row in (thin, dense))
    shared = points[: max(8, int(RIM / 2 * thin["count"] / dense["count"]))]  # those likely to be in both rims
    in_place = points * growth + (thin["center"] - dense["center"]) / dense["radius"]
    placed = np.concatenate([[in_place], _placings(points, shared, onto, mirrored)])
    tree = KDTree(onto)
    limit = min(np.median(tree.query(onto, 2)[0][:, 1]) / 2, slack)
    known = np.linalg.norm(placed, axis=2) > np.linalg.norm(dense["rim"][-1]) + limit
    met = (known & np.isfinite(tree.query(placed, distance_upper_bound=limit)[0])).sum(1)
    return bool((met >= np.maximum(known.sum(1) * (1 if meshes else 0.9), min(FEWEST, len(points)))).any())


def _placings(points: np.ndarray, shared: np.ndarray, onto: np.ndarray, mirrored: bool) -> np.ndarray:
    """The points, moved so that a wide triangle abc of the `shared` ones lies on each of the likest ijk in `onto`."""
    a = shared[0]
    b = shared[np.linalg.norm(shared - a, axis=1).argmax()]
    c = shared[np.linalg.norm(np.cross(shared - a, b - a), axis=1).argmax()]
    ab, ac, bc = np.linalg.norm([a - b, a - c, b - c], axis=1)
    sides, reach = squared_distances(onto, onto) ** 0.5, np.linalg.norm(onto, axis=1)
    i, j = _least(abs(reach[:, None] - np.linalg.norm(a)) + abs(reach - np.linalg.norm(b)) + abs(sides - ab), 2 * RIM)
    scale = (sides[i, j, None] / ab).clip(0.75, 1.33)
    side, k = _least(abs(sides[i] / ac - scale) + abs(sides[j] / bc - scale), TRIES)
    frames = _frame(onto[i[side]], onto[j[side]], onto[k])
    sound = np.linalg.det(frames) > 0.5  # a triangle with no area would lay all points in one line
    turns, starts = (frames * scale[side, None])[sound], onto[i[side], None][sound]
    local = (points - a) @ _frame(a, b, c).T
    return np.concatenate([local * (1, 1, hand) @ turns + starts for hand in (1, -1)[: 1 + mirrored]])


def _least(table: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    return np.unravel_index(np.argpartition(table, min(count, table.size) - 1, axis=None)[:count], table.shape)


def _frame(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """A triangle's right-handed axes, as rows."""
    normal = np.cross(b - a, c - a)
    axes = np.stack([b - a, np.cross(normal, b - a), normal], axis=-2)
    return axes / (np.linalg.norm(axes, axis=-1, keepdims=True) + 1e-30)

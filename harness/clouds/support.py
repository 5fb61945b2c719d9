"""Find the floor or table that a scanned object stands on.

Many objects have a flat face with all the rest to one side of it. A floor differs in being one thin sheet that reaches
well past the object. In doubt there is none, since a false floor cuts off a part of the object and turns it over.
Lengths are in radii of the whole cloud.
"""

import numpy as np

from .strays import MIN_POINTS, SAMPLE, distinct, median, spread, squared_distances

SEEDS = 24  # planes grow from this many patches in the outer half of the points, which a floor reaches into
SLAB = 0.03  # a growing plane takes in the points this near to it
MAX_NOISE = 0.05  # anything rougher is a board or a curved face
OVERHANG = 0.15  # a floor reaches at least this far past the object, and farther if it is noisy
AROUND = np.stack([wave(np.arange(24) * np.pi / 12) for wave in (np.cos, np.sin)])  # directions along a plane
MAX_TILT = np.cos(np.radians(65))  # the cosine, from the up direction where that is known


def support(
    xyz: np.ndarray, up: np.ndarray | None = None, expected: bool = False
) -> tuple[np.ndarray, np.ndarray] | None:
    """Which of (N, 3) points are the floor, and its unit normal towards the object. None if there is no floor.

    Where one is `expected`, a floor that is mostly hidden will do.
    """
    xyz = xyz - xyz.mean(axis=0)
    sample = spread(distinct(xyz)[0], SAMPLE)
    if len(sample) < 2 * MIN_POINTS:
        return None
    reach = np.linalg.norm(sample, axis=1)
    sample /= (radius := reach.max())

    to_seeds = squared_distances(spread(sample[reach >= median(reach)], SEEDS), sample)
    planes = to_seeds <= np.partition(to_seeds, 12)[:, 12, None]
    terms = np.column_stack([sample, np.ones(len(sample)), (sample[:, :, None] * sample[:, None]).reshape(-1, 9)])
    rough = terms.astype(np.float32)
    for _ in range(4):
        heights, frames = _fit(rough, planes)
        planes = np.abs(heights) < SLAB
    sizes = planes.sum(axis=1)
    hopeful = (sizes > 0.07 * len(sample)) & ((heights < -2 * SLAB).mean(axis=1) < 0.02)  # large, and outermost
    if up is not None:
        hopeful &= frames[:, :, 0] @ up > MAX_TILT * np.linalg.norm(up)

    while hopeful.any():
        largest = (hopeful * sizes).argmax()
        plane = planes[largest]
        hopeful &= planes[:, plane].sum(axis=1) < sizes / 2  # the others that found the same plane
        if _sides_past(sample @ frames[largest, :, 1:], plane) < (1 if expected else 3):
            continue
        for _ in range(4):  # narrow or widen it to three standard deviations of its own noise
            (height,), (frame,) = _fit(terms, plane[None])
            noise = max(4.5 * float(median(np.abs(height[plane]))), 0.004)
            plane = np.abs(height) < noise
        if _is_floor(sample @ frame[:, 1:], height, noise, expected):
            normal = frame[:, 0]
            return xyz @ normal / radius < (sample @ normal - height).mean() + noise, normal
    return None


def is_base(xyz: np.ndarray, on: np.ndarray, normal: np.ndarray) -> bool:
    """Whether a floor may be the object's own. A piece cut from a real one seldom surrounds it so evenly.

    A brim or a saucer is round, around something round. A base plate is about square, under something taller.
    """
    reach = xyz @ np.linalg.svd(normal[None])[2][1:].T @ AROUND
    edge, outline = (np.quantile(reach[part], 0.99, axis=0) for part in (on, ~on))
    widths, height = edge[:12] + edge[12:], np.ptp(np.quantile(xyz @ normal, [0.01, 0.99]))
    oblong, uneven = (1.35, 0.17) if height > widths.min() else (1.2, 0.085)
    return bool(widths.max() < oblong * widths.min() and np.ptp(edge - outline) < uneven * widths.mean())


def _fit(terms: np.ndarray, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a plane to each of (P, N) masks. Gives the (P, N) heights, and (P, 3, 3) axes as columns, normal first.

    `terms` (N, 13) are each point's x, y, z, a 1, and the nine products of its coordinates.
    """
    sums = planes.astype(terms.dtype) @ terms
    means = sums / sums[:, 3:4].clip(min=1)
    centres, moments = means[:, :3], means[:, 4:].reshape(-1, 3, 3)
    _, frames = np.linalg.eigh(moments - centres[:, :, None] * centres[:, None])
    middle = np.ones(len(terms), terms.dtype) @ terms[:, :3] / len(terms)
    frames *= np.copysign(1, (middle - centres)[:, None] @ frames[:, :, :1])  # towards most of the points
    normals = frames[:, :, 0]
    return np.column_stack([normals, -(normals * centres).sum(axis=1)]) @ terms[:, :4].T, frames


def _sides_past(plan: np.ndarray, on: np.ndarray) -> int:
    """A quick look that rules out most faces of an object: on how many of 8 sides does the plane pass the rest?"""
    reach = AROUND[:, ::3].T @ plan.T
    rest = np.sort(reach.compress(~on, axis=1))
    return rest.size and (reach.compress(on, axis=1).max(axis=1) - rest[:, int(0.95 * rest.shape[1])] > OVERHANG).sum()


def _is_floor(plan: np.ndarray, height: np.ndarray, noise: float, expected: bool) -> bool:
    """Whether a plane is a floor, from the points' (N, 2) places on it and their heights over it."""
    on, above, below = np.abs(height) < noise, height > 1.5 * noise, height < -1.5 * noise
    if noise > MAX_NOISE or above.sum() < MIN_POINTS or below.sum() > 0.03 * above.sum():
        return False
    reach = plan @ AROUND  # of each point, in each direction along the plane
    edge, outline = (np.quantile(reach[part], 0.99, axis=0) for part in (on, above))
    # It must reach past the object more than half of the way round, which a laptop's base does not.
    if expected and np.sort(edge - outline)[-4] > OVERHANG:
        return True
    if np.sort(edge - outline)[11] < max(OVERHANG, 8 * noise):
        return False

    widths = edge[:12] + edge[12:]
    rim, top = height[on & (reach > outline).any(axis=1)], np.quantile(height[above], 0.98)
    broad = widths.min() > 0.45  # unlike the crossarm of a pole
    one_sheet = np.abs(rim - rim.mean()).mean() < 0.88 * max(rim.std(), 1e-3)  # noise gives 0.8, a board's two faces 1
    touched = height[above].min() < top / 4  # a table seen from above hides the top of its pedestal
    table_top = on.mean() > 0.75 and top > 0.35 * widths.max()  # what is tall, yet has so few points, is its legs
    return bool(broad and one_sheet and touched and not table_top)

"""Farthest point sampling of one cloud in NumPy, with exactly the picks of the plain loop in `fps.py`.

That loop costs a few calls and a pass over the whole cloud for every pick. Gaps never grow, which saves on both:
the next dozens of picks can be found among the widest gaps alone, and a point with a narrow gap can be forgotten.
"""

import numpy as np

from .backend import rows_per_chunk
from .distance import INDEX, pack, squared_distances

OPENING = 32  # So many picks are made one by one. Until then each pick changes most of the widest gaps.
SHORTLIST = 80  # So many of the widest gaps compete for the next picks.


@np.errstate(all="ignore")  # Distances overflow in silence, as they do in PyTorch.
def fps_numpy(planes: np.ndarray, count: int) -> list[int]:
    """(3, N) -> `count` indices."""
    picks, gaps = [], np.full_like(planes[0], np.inf)
    for _ in range(count if count <= 2 * OPENING else OPENING):
        pick = int(gaps.argmax())
        picks.append(pick)
        np.minimum(gaps, squared_distances(planes, planes[:, pick, None]), out=gaps)

    # On a surface the widest gap falls about as 1 / picks, and faster as the points run out. That foretells the gap
    # of the last pick. If the guess is too high, the picks so far are still right, and a lower floor finds the rest.
    if len(picks) < count:
        guess = 0.8 * gaps.max() * OPENING / count * max(0, 1 - count / len(gaps))
        for floor in (guess, guess / 3, 0):
            picks = pick_above(floor, planes, gaps, picks, count)
    return picks + [0] * (count - len(picks))


def pick_above(floor: float, planes: np.ndarray, gaps: np.ndarray, picks: list[int], count: int) -> list[int]:
    """Adds picks until there are `count`, or no gap is wider than `floor`. `gaps` are as the opening left them."""
    index, points, applied = np.arange(len(gaps)), planes, OPENING
    while len(picks) < count and len(wide := np.flatnonzero(gaps > floor)):
        index, points, gaps = index[wide], points.take(wide, axis=1), gaps[wide]
        if applied == len(picks):
            picks = picks + index[next_picks(points, gaps, count - len(picks))].tolist()
        centers = planes.take(picks[applied:][: rows_per_chunk(len(gaps))], axis=1)
        gaps = np.minimum(gaps, squared_distances(points[:, None], centers[..., None]).min(axis=0))
        applied += centers.shape[1]
    return picks


def next_picks(points: np.ndarray, gaps: np.ndarray, most: int) -> np.ndarray:
    """Samples among the widest gaps, for as long as the winner surely beats every point that is not on that list."""
    # With the index counted from the end, the largest key is the widest gap, and the lowest index wins a tie.
    keys = pack(gaps, np.arange(len(gaps))[::-1])
    size = min(SHORTLIST, len(keys))
    keys = np.partition(keys, -size)[-size:]
    weakest, from_end = keys[0], keys & INDEX
    index = len(gaps) - 1 - from_end

    listed = points.take(index, axis=1)
    lowered = pack(squared_distances(listed[:, None], listed[..., None]), from_end)
    winners = []
    for _ in range(most):
        best = keys.argmax()
        if keys[best] < weakest:
            break
        winners.append(best)
        np.minimum(keys, lowered[best], out=keys)
    return index.take(winners)

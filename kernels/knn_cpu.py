"""The nearest points in one cloud, in NumPy, with exactly the result of ranking them all.

The cloud is cut into compact buckets, and a centre ranks only the points of the buckets whose boxes are nearest.
Rounding never reverses an order, so even in fp32 no point is nearer than its box. That tells when a result is sure.
"""

import math

import numpy as np

from .backend import rows_per_chunk, slices
from .distance import INDEX, pack, squared_distances

FEW_PAIRS = 2**16  # Up to so many pairs of a centre and a point, buckets cost more than they save.
REACH = 8  # A centre first looks at so many points for each one that it needs.


@np.errstate(all="ignore")  # Distances overflow in silence, as they do in PyTorch.
def knn_numpy(planes: np.ndarray, centers: np.ndarray, size: int) -> np.ndarray:
    """(3, N), (3, G) -> (G, size) indices."""
    points, groups = planes.shape[1], centers.shape[1]
    keys, unsure = np.empty((groups, size), np.int64), np.arange(groups)

    if groups * points > FEW_PAIRS:
        buckets, reach = Buckets(planes), REACH * size
        while len(unsure) and 2 * reach < points:
            sure = np.zeros(groups, bool)
            for rows in chunks(unsure, max(reach, len(buckets.index))):
                keys[rows], sure[rows] = buckets.search(centers[:, rows, None], size, reach)
            unsure, reach = unsure[~sure[unsure]], 2 * reach

    for rows in chunks(unsure, points):
        keys[rows] = smallest(pack(squared_distances(planes[:, None], centers[:, rows, None]), np.arange(points)), size)
    return np.minimum(keys & INDEX, points - 1)  # Only a NaN can lose to the padding.


def chunks(rows: np.ndarray, length: int) -> list[np.ndarray]:
    step = rows_per_chunk(8 * length)  # A pair takes about eight words. Large arrays would be paged in afresh.
    return [rows[some] for some in slices(len(rows), step)]


def smallest(keys: np.ndarray, size: int) -> np.ndarray:
    """The `size` smallest keys of each row, in order. The rows get shuffled."""
    keys.partition(size - 1)
    return np.sort(keys[..., :size])


class Buckets:
    """The leaves of a k-d tree: equally many points in each, and the box around them."""

    def __init__(self, planes: np.ndarray) -> None:
        points = planes.shape[1]
        count = 2 ** round(math.log2(points) / 2 + 0.5)  # Near sqrt(N), ranking boxes costs as much as ranking points.
        # Padding lies where the last point does while the boxes are made, and then infinitely far away.
        padded = planes.take(np.arange(points + -points % count), axis=1, mode="clip")
        self.index = np.arange(padded.shape[1])[None]  # (buckets, points of a bucket)
        while len(self.index) < count:
            self.index = split(padded, self.index, min(4, count // len(self.index)))
        columns = padded.take(self.index.T, axis=1)
        self.low, self.high = columns.min(axis=1, keepdims=True), columns.max(axis=1, keepdims=True)
        padded[:, points:] = np.inf
        self.planes = padded.take(self.index, axis=1)

    def search(self, centers: np.ndarray, size: int, reach: int) -> tuple[np.ndarray, np.ndarray]:
        """(3, G, 1) -> the best (G, size) keys of about `reach` points, and whether they surely beat all the others."""
        (count, length), groups = self.index.shape, centers.shape[1]
        to_boxes = squared_distances(np.minimum(np.maximum(centers, self.low), self.high), centers)
        boxes = smallest(pack(to_boxes, np.arange(count)), math.ceil(reach / length) + 1)
        visited, first_skipped = boxes[:, :-1] & INDEX, boxes[:, -1]

        points = self.planes.take(visited, axis=1).reshape(3, groups, -1)
        index = self.index.take(visited, axis=0).reshape(groups, -1)
        keys = smallest(pack(squared_distances(points, centers), index), size)
        return keys, keys[:, -1] >> 32 < first_skipped >> 32


def split(planes: np.ndarray, index: np.ndarray, parts: int) -> np.ndarray:
    """Cuts each row of `index` into equal parts across its longest side, as judged from a few of its points."""
    count, length = index.shape
    few = planes.take(index[:, :: math.ceil(length / 16)].T, axis=1)
    longest = np.ptp(few, axis=1).argmax(axis=0)
    order = planes.take(index + planes.shape[1] * longest[:, None]).argsort()
    return index.take(order + length * np.arange(count)[:, None]).reshape(count * parts, -1)

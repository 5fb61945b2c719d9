"""Squared distances that are equal to the last bit in NumPy, PyTorch and Triton, and keys that rank them.

All compute (dx * dx + dy * dy) + dz * dz in fp32 and round after every operation. Then equal distances are
equal everywhere, and one rule for ties, that the lowest index wins, makes every index agree.

A point's *key* is an int64 with the bits of its squared distance above its index. No two keys are equal, the smallest
belong to the nearest points with ties going to the lowest index, and the index can be read back from the low half.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .backend import jit, tl

# A launch option. A fused multiply-add rounds once where PyTorch rounds twice, which reorders near ties.
EXACT = {"enable_fp_fusion": False}
INDEX = 0xFFFFFFFF  # The low half of a key.


def to_planes(clouds: Tensor) -> Tensor:
    """(B, N, C) -> (B, 3, N) in fp32: all the x, all the y, all the z, so that each is read in one run."""
    return clouds[..., :3].mT.float().contiguous()


def squared_distances[Array: (np.ndarray, Tensor)](points: Array, centers: Array) -> Array:
    """(3, ...) and (3, ...) -> (...), broadcast."""
    squares = points - centers
    squares *= squares
    total = squares[0]
    total += squares[1]
    total += squares[2]
    return total


def pack[Array: (np.ndarray, Tensor)](distances: Array, index: Array) -> Array:
    """Keys, from fp32 distances and their indices. Floats that are not negative sort as their bits do."""
    if isinstance(distances, Tensor):
        keys: Any = distances.view(torch.int32).long()
    else:
        keys = distances.view(np.int32).astype(np.int64)
    keys <<= 32
    keys |= index
    return keys


@jit
def load_points(planes: tl.tensor, points: tl.tensor, index: tl.tensor) -> tl.tuple:
    """x, y and z at one index or a block of them. Past the end of the cloud they are arbitrary."""
    inside = index < points
    x = tl.load(planes + index, inside)
    y = tl.load(planes + points + index, inside)
    z = tl.load(planes + 2 * points + index, inside)
    return x, y, z


@jit
def distance_bits(point: tl.tuple, center: tl.tuple) -> tl.tensor:
    """The squared distance's bits as an int32. Floats that are not negative sort as their bits do."""
    dx, dy, dz = point[0] - center[0], point[1] - center[1], point[2] - center[2]
    return (dx * dx + dy * dy + dz * dz).to(tl.int32, bitcast=True)

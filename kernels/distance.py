"""Squared distances that are equal to the last bit in PyTorch and in Triton, and keys that rank them.

Both sides compute (dx * dx + dy * dy) + dz * dz in fp32 and round after every operation. Then equal distances are
equal everywhere, and one rule for ties, that the lowest index wins, makes every index agree.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import jit, tl

# A launch option. A fused multiply-add rounds once where PyTorch rounds twice, which reorders near ties.
EXACT = {"enable_fp_fusion": False}


def to_planes(clouds: Tensor) -> Tensor:
    """(B, N, C) -> (B, 3, N) in fp32: all the x, all the y, all the z, so that each is read in one run."""
    return clouds[..., :3].mT.float().contiguous()


def squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    """(3, ...) and (3, ...) of one shape -> (...). An unreduced MSE subtracts and squares in a single pass."""
    x, y, z = torch.ops.aten.mse_loss.default(points, centers, 0).unbind()
    return x.add_(y).add_(z)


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

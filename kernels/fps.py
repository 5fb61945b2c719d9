"""Farthest point sampling."""

import torch
from torch import Tensor


@torch.no_grad()
def farthest_points(xyz: Tensor, count: int) -> Tensor:
    """(B, N, 3) -> (B, count) indices. Starts at index 0; the lowest index wins a tie."""
    planes = xyz.float().permute(2, 0, 1).contiguous()
    gaps = torch.full_like(planes[0], torch.inf)
    picks = xyz.new_zeros(len(xyz), count, dtype=torch.int64)
    for step in range(1, count):
        x, y, z = (planes - planes.gather(2, picks[None, :, step - 1 : step].expand(3, -1, 1))).square_()
        torch.minimum(gaps, x.add_(y).add_(z), out=gaps)
        picks[:, step] = gaps.argmax(1)
    return picks

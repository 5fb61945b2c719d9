"""Layer normalisation for frozen layers under autocast.

PyTorch writes its result in fp32, and the linear layer that follows reads that back to round it. The kernel writes the
rounded result at once, which moves less than half of the bytes.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .backend import is_traced, jit, tl, use_triton

ROWS = 4  # a program's


class LayerNorm(nn.LayerNorm):
    """For the last axis, before a linear layer."""

    def forward(self, x: Tensor) -> Tensor:
        mixed = x.is_cuda and torch.is_autocast_enabled("cuda") and not torch.is_grad_enabled()
        if not mixed or is_traced() or not use_triton(x.device):
            return super().forward(x)
        return norm_triton(x.contiguous(), self.weight, self.bias, self.eps, torch.get_autocast_dtype("cuda"))


@jit(do_not_specialize=["count"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    inside = (row < count) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0).to(tl.float32)
    values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    values = values * tl.load(weight + column, column < WIDTH) + tl.load(bias + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, values, inside)


def norm_triton(x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    out, width = torch.empty_like(x, dtype=dtype), x.shape[-1]
    count, tile = x.numel() // width, 1 << (width - 1).bit_length()
    with torch.cuda.device_of(x):
        norm_kernel[(math.ceil(count / ROWS),)](x, weight, bias, out, count, eps, width, tile, ROWS, num_warps=4)
    return out

"""A sum and its layer norm in one pass over memory, forwards and backwards. PyTorch takes up to four."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .backend import jit, tl

WIDEST = 2048  # values for a program, which takes whole rows


@jit
def rows(count: tl.int32, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """This program's values: their columns, their places, and whether they exist."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    return column, row * WIDTH + column, (row < count) & (column < WIDTH)


@jit
def standardised(x: tl.tensor, inside: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr) -> tl.tuple:
    x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    return x * scale, scale


@jit(do_not_specialize=["count"])
def forward_kernel(
    tensors: tl.tuple, count: tl.int32, eps: tl.float32, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    total, normed, weight, bias, terms = tensors
    column, at, inside = rows(count, WIDTH, TILE, ROWS)
    x = tl.zeros((ROWS, TILE), tl.float32)
    for term in tl.static_range(len(terms)):
        x += tl.load(terms[term] + at, inside, 0)
    tl.store(total + at, x, inside)
    x, _ = standardised(x, inside, eps, WIDTH)
    tl.store(normed + at, x * tl.load(weight + column, column < WIDTH) + tl.load(bias + column, column < WIDTH), inside)


@jit(do_not_specialize=["count"])
def backward_kernel(
    tensors: tl.tuple, count: tl.int32, eps: tl.float32, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    total, weight, d_total, d_normed, d_terms, shares = tensors
    column, at, inside = rows(count, WIDTH, TILE, ROWS)
    x, scale = standardised(tl.load(total + at, inside, 0), inside, eps, WIDTH)
    d = tl.load(d_normed + at, inside, 0).to(tl.float32)
    share = shares + tl.program_id(0).to(tl.int64) * 2 * WIDTH + column  # of the weight's gradient, then the bias's
    tl.store(share, tl.sum(d * x, 0)[None, :], column < WIDTH)
    tl.store(share + WIDTH, tl.sum(d, 0)[None, :], column < WIDTH)
    d *= tl.load(weight + column, column < WIDTH, 0)
    d -= (tl.sum(d, 1)[:, None] + x * tl.sum(d * x, 1)[:, None]) / WIDTH
    d = d * scale + tl.load(d_total + at, inside, 0)
    for term in tl.static_range(len(d_terms)):
        tl.store(d_terms[term] + at, d, inside)


def programs(x: Tensor) -> tuple[int, int, int]:
    """How many there are, the columns of each one's tile, and its rows."""
    tile = 1 << (x.shape[-1] - 1).bit_length()
    return math.ceil(x.shape[:-1].numel() * tile / WIDEST), tile, WIDEST // tile


def launch(kernel: Any, eps: float, total: Tensor, *others: Any) -> None:
    count, *tile = programs(total)
    with torch.cuda.device_of(total):
        kernel[(count,)]((total, *others), total.shape[:-1].numel(), eps, total.shape[-1], *tile, enable_fp_fusion=True)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, weight: Tensor, bias: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(terms[0], dtype=torch.float32)
        normed = torch.empty_like(total, dtype=torch.get_autocast_dtype(total.device.type))
        launch(forward_kernel, eps, total, normed, weight, bias, terms)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.dtypes = eps, [term.dtype for term in terms]
        return total, normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        """All terms have the same gradient, which is written once in each of their types."""
        total, weight = ctx.saved_tensors
        d = {dtype: torch.empty_like(total, dtype=dtype) for dtype in ctx.dtypes}
        shares = total.new_empty(programs(total)[0], 2, len(weight))
        given = weight, d_total.contiguous(), d_normed.contiguous()
        launch(backward_kernel, ctx.eps, total, *given, tuple(d.values()), shares)
        return None, *shares.sum(0), *map(d.get, ctx.dtypes)


def add_norm(norm: nn.LayerNorm, *terms: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of tensors of one shape in fp32, and `norm` of it in autocast's type."""
    return AddNorm.apply(norm.eps, *(each.contiguous() for each in (norm.weight, norm.bias, *terms)))

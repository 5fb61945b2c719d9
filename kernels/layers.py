"""Quicker routes for two of PyTorch's functions, on a GPU under autocast, where no gradient is wanted.

PyTorch writes a layer norm in fp32, and the linear layer that follows reads that back to round it. The kernel writes
the rounded result at once. And PyTorch's attention pads 513 tokens to 640, where the kernel pads them to 528.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .backend import jit, tl, use_triton

WIDEST, HEAD_WIDTH = 2048, 64  # of the rows that are normalised, and of a head


def quicker(device: torch.device) -> AbstractContextManager[Any]:
    """A context for any model's layers."""
    return Routes() if use_triton(device) else nullcontext()


class Routes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            if func is F.layer_norm:
                result = norm(*args, **kwargs)
            elif func is F.scaled_dot_product_attention and len(args) == 3 and not kwargs:
                result = attention(*args)
        return func(*args, **kwargs) if result is None else result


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


def norm(x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor | None:
    """Over the last axis, in autocast's type. None where that is not what was asked."""
    if weight is None or bias is None or not torch.is_autocast_enabled(x.device.type):
        return None
    if not (weight.shape == bias.shape == x.shape[-1:] == tuple(shape) and x.numel() and len(weight) <= WIDEST):
        return None
    out, tile = x.new_empty(x.shape, dtype=torch.get_autocast_dtype(x.device.type)), 1 << (len(bias) - 1).bit_length()
    count, rows, given = x.numel() // len(bias), WIDEST // tile, map(Tensor.contiguous, (x, weight, bias))
    with torch.cuda.device_of(x):
        norm_kernel[(math.ceil(count / rows),)](*given, out, count, eps, len(bias), tile, rows, enable_fp_fusion=True)
    return out


# A softmax can be taken a tile of keys at a time. Each query carries its largest logit so far, and relative to that,
# the sum of its weights and of its weighted values. Logits are in base 2.


@jit
def attend(state: tl.tuple, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, real: tl.tensor) -> tl.tuple:
    largest, total, mixed = state
    logits = tl.dot(queries, keys.T) * (1.4426950408889634 / queries.shape[1] ** 0.5)
    if real is not None:
        logits = tl.where(real[None, :], logits, -float("inf"))
    new = tl.maximum(largest, tl.max(logits, 1))
    weights, fade = tl.exp2(logits - new[:, None]), tl.exp2(largest - new)
    return new, total * fade + tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])


@jit(do_not_specialize=["heads", "tokens"])
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    heads: tl.int32,
    tokens: tl.int32,
    D: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program has a tile of one head's queries. It takes whole tiles of keys, and then the rest by sixteens."""
    tiles = tl.cdiv(tokens, TILE)
    cloud, head = (tl.program_id(0) // tiles // heads).to(tl.int64), tl.program_id(0) // tiles % heads
    rows, columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, D)[None, :]
    first = cloud * strides[0] + head * strides[1] + columns
    queries = tl.load(q + first + rows * strides[2], rows < tokens, 0)

    state = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32), tl.zeros((TILE, D), tl.float32)
    for start in range(0, tokens // KEYS * KEYS, KEYS):
        at = first + (start + tl.arange(0, KEYS))[:, None] * strides[2]
        state = attend(state, queries, tl.load(k + at), tl.load(v + at), None)
    for start in tl.range(tokens // KEYS * KEYS, tokens, 16, num_stages=1):
        index = start + tl.arange(0, 16)
        rest = first + tl.minimum(index, tokens - 1)[:, None] * strides[2]
        state = attend(state, queries, tl.load(k + rest), tl.load(v + rest), index < tokens)
    tl.store(out + ((cloud * tokens + rows) * heads + head) * D + columns, state[2] / state[1][:, None], rows < tokens)


LAUNCH = 64, 64, 4, 3


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Among one set of tokens (B, heads, T, HEAD_WIDTH), in 16 bits. None for any other."""
    alike = len({(each.shape, each.stride(), each.dtype) for each in (q, k, v)}) == 1
    if not (alike and q.shape[3:] == (HEAD_WIDTH,) and q.stride(3) == 1 and q.element_size() == 2 and q.numel()):
        return None
    batch, heads, tokens, width = q.shape
    tile, keys, warps, stages = LAUNCH
    out, grid = q.new_empty(batch, tokens, heads, width), (batch * heads * math.ceil(tokens / tile),)
    with torch.cuda.device_of(q):
        attention_kernel[grid](
            q,
            k,
            v,
            out,
            q.stride()[:3],
            heads,
            tokens,
            width,
            tile,
            keys,
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=True,
        )
    return out.transpose(1, 2)

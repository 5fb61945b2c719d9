"""Self-attention in 16 bits, forwards and backwards, which never stores its (T, T) weights.

PyTorch's pads 513 tokens to 640, and takes 1.8 times as long on an H100. cuDNN's is refused in deterministic mode.
Logits are in base 2. A program owns a tile of one head's tokens, and goes through all the others a tile at a time.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .backend import jit, tl

HEAD_WIDTH, TOKENS = 64, 64  # of a tile


@jit
def owned(T: tl.int32, HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's tokens. Then its head's first token in (B, T, 3, W), in (B, T, W) and in (B, HEADS, T)."""
    head, tile = tl.program_id(0) // tl.cdiv(T, TILE), tl.program_id(0) % tl.cdiv(T, TILE)
    start, columns = (head // HEADS).to(tl.int64) * T * HEADS * D, head % HEADS * D + tl.arange(0, D)[None, :]
    return tile * TILE + tl.arange(0, TILE), 3 * start + columns, start + columns, head.to(tl.int64) * T


@jit
def read(first: tl.tensor, stride: tl.constexpr, tokens: tl.tensor, T: tl.int32) -> tl.tensor:
    return tl.load(first + tokens[:, None] * stride, tokens[:, None] < T, 0)


@jit
def logits(products: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return products * (1.4426950408889634 / D**0.5)  # log2(e)


@jit
def attend(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """A query carries its largest logit so far, and relative to that, the sums of its weights and weighted values."""
    largest, total, mixed = state
    new = tl.maximum(largest, logits(tl.max(scores, 1), values.shape[1]))
    weights, fade = tl.exp2(logits(scores, values.shape[1]) - new[:, None]), tl.exp2(largest - new)
    return new, total * fade + tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])


@jit(do_not_specialize=["T"])
def forward_kernel(tensors: tl.tuple, T: tl.int32, HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr) -> None:
    qkv, out, log_sums = tensors
    W: tl.constexpr = HEADS * D
    own, in_qkv, in_out, in_sums = owned(T, HEADS, D, TILE)
    qkv += in_qkv
    q = read(qkv, 3 * W, own, T)
    state = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32), tl.zeros((TILE, D), tl.float32)
    for start in range(0, T // TILE * TILE, TILE):
        whole = qkv + (start + tl.arange(0, TILE))[:, None] * 3 * W
        state = attend(state, tl.dot(q, tl.load(whole + W).T), tl.load(whole + 2 * W))
    for start in tl.range(T // TILE * TILE, T, 16, num_stages=1):  # with a class token, T is just over a round number
        rest = start + tl.arange(0, 16)
        scores = tl.where(rest[None, :] < T, tl.dot(q, read(qkv + W, 3 * W, rest, T).T), -float("inf"))
        state = attend(state, scores, read(qkv + 2 * W, 3 * W, rest, T))
    largest, total, mixed = state
    tl.store(out + in_out + own[:, None] * W, mixed / total[:, None], own[:, None] < T)
    tl.store(log_sums + in_sums + own, largest + tl.log2(total), own < T)


@jit(do_not_specialize=["T"])
def queries_kernel(tensors: tl.tuple, T: tl.int32, HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr) -> None:
    """The queries' gradient. It also leaves each one's `out . d_out` in `means`, for the keys."""
    qkv, out, log_sums, d_out, means, d_qkv = tensors
    W: tl.constexpr = HEADS * D
    own, in_qkv, in_out, in_sums = owned(T, HEADS, D, TILE)
    q, d = read(qkv + in_qkv, 3 * W, own, T), read(d_out + in_out, W, own, T)
    mean = tl.sum(d.to(tl.float32) * read(out + in_out, W, own, T), 1)
    tl.store(means + in_sums + own, mean, own < T)
    log_sum, d_q = tl.load(log_sums + in_sums + own, own < T, 0), tl.zeros((TILE, D), tl.float32)
    for start in range(0, T, TILE):
        keys = start + tl.arange(0, TILE)
        k, v = read(qkv + in_qkv + W, 3 * W, keys, T), read(qkv + in_qkv + 2 * W, 3 * W, keys, T)
        # Past T a key is 0 and adds nothing, as long as its weight is finite.
        weights = tl.exp2(tl.minimum(logits(tl.dot(q, k.T), D) - log_sum[:, None], 0))
        d_q = tl.dot((weights * (tl.dot(d, v.T) - mean[:, None])).to(k.dtype), k, d_q)
    tl.store(d_qkv + in_qkv + own[:, None] * 3 * W, d_q / D**0.5, own[:, None] < T)


@jit(do_not_specialize=["T"])
def keys_kernel(tensors: tl.tuple, T: tl.int32, HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr) -> None:
    """The gradients of the keys and values. No two programs add to one place, so they repeat exactly."""
    qkv, _, log_sums, d_out, means, d_qkv = tensors
    W: tl.constexpr = HEADS * D
    own, in_qkv, in_out, in_sums = owned(T, HEADS, D, TILE)
    k, v = read(qkv + in_qkv + W, 3 * W, own, T), read(qkv + in_qkv + 2 * W, 3 * W, own, T)
    d_k, d_v = tl.zeros((TILE, D), tl.float32), tl.zeros((TILE, D), tl.float32)
    for start in range(0, T, TILE // 2):  # with two sums, a whole tile would take too many registers
        queries = start + tl.arange(0, TILE // 2)
        q, d = read(qkv + in_qkv, 3 * W, queries, T), read(d_out + in_out, W, queries, T)
        at, real = in_sums + queries[None, :], queries[None, :] < T
        weights = tl.exp2(logits(tl.dot(k, q.T), D) - tl.load(log_sums + at, real, 0))
        d_v = tl.dot(weights.to(d.dtype), d, d_v)
        d_k = tl.dot((weights * (tl.dot(v, d.T) - tl.load(means + at, real, 0))).to(q.dtype), q, d_k)
    tl.store(d_qkv + in_qkv + W + own[:, None] * 3 * W, d_k / D**0.5, own[:, None] < T)
    tl.store(d_qkv + in_qkv + 2 * W + own[:, None] * 3 * W, d_v, own[:, None] < T)


def launch(kernel: Any, *tensors: Tensor) -> None:
    batch, heads, tokens = tensors[2].shape
    with torch.cuda.device_of(tensors[0]):
        grid = (batch * heads * math.ceil(tokens / TOKENS),)
        kernel[grid](tensors, tokens, heads, HEAD_WIDTH, TOKENS, num_warps=4, num_stages=3, enable_fp_fusion=True)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> Tensor:
        batch, tokens, width = *qkv.shape[:2], qkv.shape[2] // 3
        out = qkv.new_empty(batch, tokens, width)
        log_sums = qkv.new_empty(batch, width // HEAD_WIDTH, tokens, dtype=torch.float32)
        launch(forward_kernel, qkv, out, log_sums)
        ctx.save_for_backward(qkv, out, log_sums)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        qkv, out, log_sums = ctx.saved_tensors
        tensors = qkv, out, log_sums, d_out.contiguous(), torch.empty_like(log_sums), torch.empty_like(qkv)
        launch(queries_kernel, *tensors)
        launch(keys_kernel, *tensors)
        return tensors[-1]


def attention(qkv: Tensor) -> Tensor:
    """Queries, keys and values side by side (B, T, 3W), in heads of HEAD_WIDTH -> (B, T, W)"""
    return Attention.apply(qkv.contiguous())

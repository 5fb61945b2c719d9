"""Augmentation: a random turn about the vertical, a random scale and Gaussian jitter, for a whole batch at once.

There is no generator to advance. Philox (Salmon et al., 2011) scrambles a seed and a 64-bit offset into four random
words, so any draw can be had directly, in any order, on any device. A view's *stream* is the high half of the offset.
In the low half, 0 draws the turn and the scale, and 1 + i draws the jitter of point i.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .backend import check_clouds, jit, numpy_on_cpu, rows_per_chunk, tl, use_triton
from .operators import operator

WORD = 0xFFFFFFFF


def augment(clouds: Tensor, streams: Tensor, seed: int, scale: float = 0.2, jitter: float = 0.01) -> Tensor:
    """(B, N, C) -> (B, N, C) in fp32: one view of each cloud. Channels after xyz pass through.

    Cloud b is turned about y, scaled by a factor within 1 ± `scale`, and given noise of deviation `jitter`. The draws
    depend on nothing but `seed` (modulo 2^64), `streams[b]` (modulo 2^32) and the point's index.
    """
    signed_seed = (seed + 2**63) % 2**64 - 2**63  # An operator's integers are int64.
    return augment_operator(clouds.detach(), streams.to(clouds.device), signed_seed, float(scale), float(jitter))


def empty_views(clouds: Tensor, streams: Tensor, seed: int, scale: float, jitter: float) -> Tensor:
    check_clouds(clouds)
    if streams.shape != clouds.shape[:1]:
        raise ValueError(f"Expected one stream for each of {len(clouds)} clouds, got shape {tuple(streams.shape)}.")
    return clouds.new_empty(clouds.shape, dtype=torch.float32)


@operator("augment", "(Tensor clouds, Tensor streams, SymInt seed, float scale, float jitter)", empty_views)
def augment_operator(views: Tensor, clouds: Tensor, streams: Tensor, seed: int, scale: float, jitter: float) -> None:
    draw = augment_triton if use_triton(clouds.device) else augment_torch
    draw(clouds.float().contiguous(), streams.long().contiguous(), views, seed % 2**64, scale, jitter)


def uniforms(seed: int, high: Tensor, low: Tensor) -> Tensor:
    """Offsets (...) in two halves -> (4, ...) in [0, 1): Philox 4x32-10 with words held in int64, as `tl.rand4x`."""
    a, b = map(numpy_on_cpu, torch.broadcast_tensors(low, high & WORD))
    c = d = 0 * a
    for turn in range(10):
        key_a, key_c = (seed + turn * 0x9E3779B9) & WORD, ((seed >> 32) + turn * 0xBB67AE85) & WORD
        p, q = c * 0xCD9E8D57, a * 0xD2511F53
        a, c = (p >> 32 ^ b ^ key_a) & WORD, (q >> 32 ^ d ^ key_c) & WORD
        b, d = p, q  # Their high halves are dropped by the next round's mask, or by the cast below.
    words = torch.stack([torch.as_tensor(word).int() for word in (a, b, c, d)])
    return words.bitwise_xor_(words >> 31).float().mul_(4.6566127342e-10)


def augment_torch(clouds: Tensor, streams: Tensor, views: Tensor, seed: int, scale: float, jitter: float) -> None:
    """Fills views (B, N, C). Clouds of a chunk that share a stream, as they do at test time, share the draws."""
    offsets = torch.arange(1 + clouds.shape[1], device=clouds.device)
    rows = rows_per_chunk(4 * len(offsets), clouds.is_cpu)
    for chunk, ids, out in zip(clouds.split(rows), streams.split(rows), views.split(rows), strict=True):
        distinct, which = ids.unique(return_inverse=True)
        draws = uniforms(seed, distinct[:, None], offsets)
        angle, factor = math.tau * draws[0, which, :1], 1 + scale * (2 * draws[1, which, :1] - 1)
        cos, sin = factor * angle.cos(), factor * angle.sin()

        # Box-Muller: two uniform draws are the radius and the phase of two Gaussian ones.
        radius = draws[0::2, :, 1:].clamp_min(1e-7).log_().mul_(-2).sqrt_().mul_(jitter)
        phase = math.tau * draws[1::2, :, 1:]
        (dx, dz), dy = (radius * phase.cos()).index_select(1, which), (radius[0] * phase[0].sin())[which]

        x, y, z = chunk[..., :3].permute(2, 0, 1).contiguous()
        out[..., 0] = cos * x + sin * z + dx
        out[..., 1] = factor * y + dy
        out[..., 2] = cos * z - sin * x + dz
        out[..., 3:] = chunk[..., 3:]


# On a GPU that is some 140 launches, most of them to push Philox's state through memory and back, round after round.
# In the kernel the state never leaves the registers: a point is read once and written once.


@jit(do_not_specialize=["seed", "points"])
def augment_kernel(
    clouds: tl.tensor,
    streams: tl.tensor,
    views: tl.tensor,
    seed: tl.uint64,
    scale: tl.float32,
    jitter: tl.float32,
    points: tl.int32,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(points, TILE)
    cloud = (tl.program_id(0) // tiles).to(tl.int64)
    index = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = index < points
    at = (cloud * points + index) * CHANNELS

    offset = tl.load(streams + cloud) << 32
    turn, stretch, _, _ = tl.rand4x(seed, offset)
    angle, factor = 6.283185307179586 * turn, 1 + scale * (2 * stretch - 1)
    cos, sin = factor * tl.cos(angle), factor * tl.sin(angle)
    dx, dy, dz, _unused = tl.randn4x(seed, offset + 1 + index)

    x, y, z = tl.load(clouds + at, inside), tl.load(clouds + at + 1, inside), tl.load(clouds + at + 2, inside)
    tl.store(views + at, cos * x + sin * z + jitter * dx, inside)
    tl.store(views + at + 1, factor * y + jitter * dy, inside)
    tl.store(views + at + 2, cos * z - sin * x + jitter * dz, inside)
    for c in tl.static_range(3, CHANNELS):
        tl.store(views + at + c, tl.load(clouds + at + c, inside), inside)


TILE = 512


def augment_triton(clouds: Tensor, streams: Tensor, views: Tensor, seed: int, scale: float, jitter: float) -> None:
    """Fills views (B, N, C), with one program for each tile of each cloud."""
    batch, points, channels = clouds.shape
    grid = (batch * math.ceil(points / TILE),)
    with torch.cuda.device_of(clouds):
        augment_kernel[grid](clouds, streams, views, seed, scale, jitter, points, channels, TILE, enable_fp_fusion=True)

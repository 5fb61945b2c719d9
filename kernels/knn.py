"""Grouping: the k nearest points of each centre.

A point's *key* is an int64 with the bits of its squared distance above its index. No two keys are equal, the smallest
belong to the nearest points with ties going to the lowest index, and the index can be read back from the low half.
"""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..harness.devices import slices
from .backend import check_clouds, jit, rows_per_chunk, tl, use_triton
from .distance import EXACT, distance_bits, load_points, squared_distances, to_planes

WARP = 32  # The kernel keeps one neighbour in each lane of a warp, so larger groups go to PyTorch.


@torch.no_grad()
def nearest(xyz: Tensor, centers: Tensor, size: int) -> Tensor:
    """(B, N, 3), (B, G, 3) -> (B, G, size) indices, nearest first. The lowest index wins a tie."""
    check_shapes(xyz, centers, size)
    index = xyz.new_empty(*centers.shape[:2], size, dtype=torch.int64)
    if index.numel():
        search = knn_triton if size <= WARP and use_triton(xyz.device) else knn_torch
        search(to_planes(xyz), centers.float().contiguous(), index)
    return index


@torch.no_grad()
def group(clouds: Tensor, centers: Tensor, size: int) -> Tensor:
    """(B, N, C), (B, G, 3) -> (B, G, size, C) in fp32: each centre's nearest points, with xyz relative to it."""
    check_shapes(clouds, centers, size)
    clouds, centers = clouds.float().contiguous(), centers.float().contiguous()
    patches = clouds.new_empty(*centers.shape[:2], size, clouds.shape[2])
    if patches.numel() and size <= WARP and use_triton(clouds.device):
        knn_triton(to_planes(clouds), centers, patches, clouds)
    else:
        index = nearest(clouds, centers, size).flatten(1)[..., None].expand(-1, -1, clouds.shape[2])
        torch.gather(clouds, 1, index, out=patches.flatten(1, 2))
        patches[..., :3] -= centers[:, :, None]
    return patches


def check_shapes(clouds: Tensor, centers: Tensor, size: int) -> None:
    check_clouds(clouds)
    if centers.ndim != 3 or len(centers) != len(clouds) or centers.shape[2] != 3:
        raise ValueError(f"Expected centres of shape ({len(clouds)}, G, 3), got {tuple(centers.shape)}.")
    if not 0 < size <= clouds.shape[1]:
        raise ValueError(f"Cannot make groups of {size} from a cloud of {clouds.shape[1]} points.")


def smallest(bits: Tensor, index: Tensor, size: int) -> Tensor:
    """The indices in the `size` smallest keys of each row, in order."""
    keys = bits.long().bitwise_left_shift_(32).bitwise_or_(index)
    if keys.is_cpu:  # NumPy selects with SIMD, in place, and several times faster than topk.
        keys.numpy().partition(size - 1)
        keys[..., :size].numpy().sort()
    else:
        keys = keys.topk(size, largest=False).values
    return keys[..., :size] & 0xFFFFFFFF


def knn_torch(planes: Tensor, centers: Tensor, out: Tensor) -> None:
    """Fills out (B, G, size) from planes (B, 3, N) and centers (B, G, 3).

    Ranking costs far more than a minimum does. So cut the cloud into runs of consecutive points and rank the runs by
    their nearest point. The best `size` runs hold `size` points that beat every point of any other run, so only their
    points need ranking. Runs of sqrt(N / size) points make the two rankings equally long.
    """
    (batch, groups, size), points = out.shape, planes.shape[2]
    length = math.isqrt(points // size)
    runs = math.ceil(points / length)
    # Each run is laid out as a column, so that the minima come from comparing whole rows.
    columns = F.pad(planes, (0, runs * length - points), value=torch.inf).view(batch, 3, 1, runs, length)
    columns = columns.permute(1, 0, 2, 4, 3).contiguous()  # (3, B, 1, length, runs)
    centers = centers.permute(2, 0, 1).contiguous()[..., None, None]  # (3, B, G, 1, 1)

    rows = rows_per_chunk(points, planes.device)
    for b, g in itertools.product(slices(batch, max(1, rows // groups)), slices(groups, rows)):
        out[b, g] = search_runs(columns[:, b], centers[:, b, g], size)
    out.clamp_max_(points - 1)  # Only a NaN can lose to the padding.


def search_runs(columns: Tensor, centers: Tensor, size: int) -> Tensor:
    bits = squared_distances(*torch.broadcast_tensors(columns, centers)).view(torch.int32)  # (B, G, length, runs)
    length, runs = bits.shape[2:]
    best_runs = smallest(bits.amin(2), torch.arange(runs, device=bits.device), size)[:, :, None]
    index = best_runs * length + torch.arange(length, device=bits.device)[:, None]  # (B, G, length, size)
    return smallest(bits.gather(3, best_runs.expand_as(index)).flatten(2), index.flatten(2), size)


# On a GPU that still writes all B x G x N distances to memory and reads them back, several times over: 2.6 billion
# of them for 512 clouds of 10,000 points, to keep one in 300. The kernel stores none. One warp serves one centre and
# keeps the 32 best keys so far, sorted, one in each lane. It takes the cloud 1,024 points at a time, as a 32 x 32
# tile with a column in each lane, and looks only at each column's best point. Soon few of those beat the kept keys,
# and most tiles are done with after a merge or two.


@jit(do_not_specialize=["points", "groups"])
def knn_kernel(
    planes: tl.tensor,
    centers: tl.tensor,
    out: tl.tensor,
    clouds: tl.tensor,
    points: tl.int32,
    groups: tl.int32,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    NEVER: tl.constexpr = 0x7FFFFFFF  # Distance bits that lose to those of any point.
    row = tl.program_id(0).to(tl.int64)
    cloud = row // groups
    planes += cloud * 3 * points
    center = (tl.load(centers + 3 * row), tl.load(centers + 3 * row + 1), tl.load(centers + 3 * row + 2))
    lanes = tl.arange(0, 32)
    wanted = lanes < SIZE

    kept = tl.full((32,), NEVER << 32, tl.int64)
    start = 0
    while start < points:
        # Loading flat and then reshaping is what puts each column in one lane, where its minimum needs no shuffle.
        index = start + tl.arange(0, 1024)
        bits = tl.where(index < points, distance_bits(load_points(planes, points, index), center), NEVER)
        bits = tl.reshape(bits, (32, 32))
        depth, keys = column_minima(bits, start)
        while tl.min(keys) < tl.max(tl.where(wanted, kept, 0)):
            # Lay a falling list over a rising one and take the smaller of each pair: these are the best 32 of the
            # 64. They rise and then fall, which is the one shape that a bitonic merge sorts.
            kept = tl.bitonic_merge(tl.minimum(kept, tl.sort(keys, descending=True)))
            bits = tl.where(lanes[:, None] == depth[None, :], NEVER, bits)
            depth, keys = column_minima(bits, start)
        start += 1024

    found = kept.to(tl.int32)
    if clouds is None:
        tl.store(out + row * SIZE + lanes, found, wanted)
    else:
        for c in tl.static_range(CHANNELS):
            value = tl.load(clouds + (cloud * points + found) * CHANNELS + c, wanted)
            if c < 3:
                value -= center[c]
            tl.store(out + (row * SIZE + lanes) * CHANNELS + c, value, wanted)


@jit
def column_minima(bits: tl.tensor, start: tl.tensor) -> tl.tuple:
    """How far down each column of a tile its best point lies, and that point's key."""
    best, depth = tl.min(bits, 0, return_indices=True)
    return depth, (best.to(tl.int64) << 32) | (start + 32 * depth + tl.arange(0, 32))


def knn_triton(planes: Tensor, centers: Tensor, out: Tensor, clouds: Tensor | None = None) -> None:
    """Fills out with indices (B, G, size) or, given the clouds (B, N, C) to gather from, patches (B, G, size, C)."""
    batch, groups, size = out.shape[:3]
    points, channels = planes.shape[2], 0 if clouds is None else clouds.shape[2]
    with torch.cuda.device_of(planes):
        knn_kernel[(batch * groups,)](
            planes, centers, out, clouds, points, groups, size, channels, num_warps=1, **EXACT
        )

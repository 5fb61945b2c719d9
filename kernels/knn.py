"""Grouping: the k nearest points of each centre, found by ranking the keys that `distance.py` describes."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .backend import check_clouds, jit, rows_per_chunk, slices, tl, use_triton
from .distance import EXACT, INDEX, distance_bits, load_points, pack, squared_distances, to_planes
from .knn_cpu import FEW_PAIRS, knn_numpy, smallest
from .operators import operator

WARP = 32  # The kernel keeps one neighbour in each lane of a warp, so larger groups go to PyTorch.


def nearest(xyz: Tensor, centers: Tensor, size: int) -> Tensor:
    """(B, N, 3), (B, G, 3) -> (B, G, size) indices, nearest first. The lowest index wins a tie."""
    return nearest_operator(xyz.detach(), centers.detach(), size)


def group(clouds: Tensor, centers: Tensor, size: int) -> Tensor:
    """(B, N, C), (B, G, 3) -> (B, G, size, C) in fp32: each centre's nearest points, with xyz relative to it."""
    return group_operator(clouds.detach(), centers.detach(), size)


def check_shapes(clouds: Tensor, centers: Tensor, size: int) -> None:
    check_clouds(clouds)
    if centers.ndim != 3 or centers.shape[0] != clouds.shape[0] or centers.shape[2] != 3:
        raise ValueError(f"Expected centres of shape ({len(clouds)}, G, 3), got {tuple(centers.shape)}.")
    if not 0 < size <= clouds.shape[1]:
        raise ValueError(f"Cannot make groups of {size} from a cloud of {clouds.shape[1]} points.")


def empty_index(xyz: Tensor, centers: Tensor, size: int) -> Tensor:
    check_shapes(xyz, centers, size)
    return xyz.new_empty(*centers.shape[:2], size, dtype=torch.int64)


def empty_patches(clouds: Tensor, centers: Tensor, size: int) -> Tensor:
    check_shapes(clouds, centers, size)
    return clouds.new_empty(*centers.shape[:2], size, clouds.shape[2], dtype=torch.float32)


@operator("nearest", "(Tensor xyz, Tensor centers, SymInt size)", empty_index)
def nearest_operator(index: Tensor, xyz: Tensor, centers: Tensor, size: int) -> None:
    planes, (batch, points, _) = to_planes(xyz), xyz.shape
    many_small_clouds = batch >= 3 and points * centers.shape[1] <= 3 * FEW_PAIRS // 2  # They share calls and threads.
    if size <= WARP and use_triton(xyz.device):
        knn_triton(planes, centers.float().contiguous(), index)
    elif xyz.is_cpu and not many_small_clouds:
        for cloud, queries, out in zip(planes.numpy(), to_planes(centers).numpy(), index.numpy(), strict=True):
            out[:] = knn_numpy(cloud, queries, size)
    else:
        knn_torch(planes, to_planes(centers), index)


@operator("group", "(Tensor clouds, Tensor centers, SymInt size)", empty_patches)
def group_operator(patches: Tensor, clouds: Tensor, centers: Tensor, size: int) -> None:
    clouds, centers = clouds.float().contiguous(), centers.float().contiguous()
    if size <= WARP and use_triton(clouds.device):
        knn_triton(to_planes(clouds), centers, patches, clouds)
    else:
        starts = clouds.shape[1] * torch.arange(len(clouds), device=clouds.device)[:, None, None]
        rows = (nearest_operator(clouds, centers, size) + starts).flatten()
        torch.index_select(clouds.flatten(0, 1), 0, rows, out=patches.flatten(0, 2))
        for axis in range(3):  # All at once, a CPU would loop over rows of three.
            patches[..., axis] -= centers[:, :, axis, None]


def knn_torch(planes: Tensor, centers: Tensor, out: Tensor) -> None:
    """Fills out (B, G, size) from planes (B, 3, N) and centers (B, 3, G), a chunk of clouds or centres at a time."""
    (batch, groups, size), points = out.shape, planes.shape[2]
    planes, centers = planes.transpose(0, 1)[:, :, None], centers.transpose(0, 1)[..., None]
    index, rows = torch.arange(points, device=out.device), rows_per_chunk(points, out.is_cpu)
    for b, g in itertools.product(slices(batch, max(1, rows // groups)), slices(groups, rows)):
        keys = pack(squared_distances(planes[:, b], centers[:, b, g]), index)
        best = torch.from_numpy(smallest(keys.numpy(), size)) if keys.is_cpu else keys.topk(size, largest=False).values
        out[b, g] = best & INDEX


# On a GPU that writes all B x G x N distances to memory and reads them back, several times over: 2.6 billion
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
    # Without a stated limit, the assembler spills a few registers so as to fit more programs on a multiprocessor.
    options = {"num_warps": 1, "maxnreg": 128, **EXACT}
    with torch.cuda.device_of(planes):
        knn_kernel[(batch * groups,)](planes, centers, out, clouds, points, groups, size, channels, **options)

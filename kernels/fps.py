"""Farthest point sampling: again and again, pick the point that is farthest from all those picked so far.

A point's *gap* is its squared distance to the nearest pick. A step lowers the gaps around the latest pick, and the
widest gap that remains is the next pick.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .backend import check_clouds, jit, numpy_on_cpu, rows_per_chunk, tl, use_triton
from .distance import EXACT, distance_bits, load_points, squared_distances, to_planes
from .fps_cpu import fps_numpy
from .operators import operator

TILE, MOST_TILES = 2048, 6  # A seventh tile would not fit the kernel's registers, so larger clouds go to PyTorch.


def farthest_points(xyz: Tensor, count: int) -> Tensor:
    """(B, N, 3) -> (B, count) indices, starting at index 0. The lowest index wins a tie.

    Once every distinct point is picked, all gaps are zero and index 0 repeats.
    """
    return fps_operator(xyz.detach(), count)


def empty_picks(xyz: Tensor, count: int) -> Tensor:
    check_clouds(xyz)
    if xyz.shape[1] == 0:
        raise ValueError("Cannot pick points from an empty cloud.")
    return xyz.new_zeros(xyz.shape[0], count, dtype=torch.int64)


@operator("farthest_points", "(Tensor xyz, SymInt count)", empty_picks)
def fps_operator(picks: Tensor, xyz: Tensor, count: int) -> None:
    planes, (batch, points, _) = to_planes(xyz), xyz.shape
    many_small_clouds = batch >= 8 and points <= 2048  # They share the cost of each call by stepping together.
    if points <= MOST_TILES * TILE and use_triton(xyz.device):
        fps_triton(planes, picks)
    elif xyz.is_cpu and not many_small_clouds:
        picks.numpy()[:] = [fps_numpy(cloud, count) for cloud in planes.numpy()]
    else:
        fps_torch(planes, picks)


@torch.inference_mode()  # Lighter on each call than no_grad, which counts when steps take microseconds.
def fps_torch(planes: Tensor, picks: Tensor) -> None:
    """Fills picks (B, count) from planes (B, 3, N), taking a chunk of clouds through all the steps together."""
    rows = rows_per_chunk(planes.shape[2], planes.is_cpu)
    for chunk, out in zip(planes.split(rows), picks.split(rows), strict=True):
        xyz = chunk.transpose(0, 1).contiguous()
        gaps = torch.full_like(xyz[0], torch.inf)
        pick, center = torch.zeros_like(out[:, 0]), torch.empty_like(xyz[..., :1])
        # A step is so short that making its views would be a good part of it, so they are made once.
        pick_per_axis = pick[:, None].expand_as(center)
        gaps_view, pick_view, out_view = map(numpy_on_cpu, (gaps, pick, out))
        for step in range(1, out.shape[1]):
            torch.gather(xyz, 2, pick_per_axis, out=center)
            gaps.clamp_max_(squared_distances(xyz, center))
            out_view[:, step] = pick_view[:] = gaps_view.argmax(1)


# On a GPU each line of that loop is a launch or three, so 512 picks take about 4,000 launches, one after another, and
# each step drags the whole cloud through memory again. Yet a cloud is small: 10,000 points and their gaps are 160 kB,
# and one multiprocessor has 256 kB of registers. So the kernel gives each cloud one program, which loads it once and
# never lets go. A step is then a little arithmetic and one reduction.


@jit
def widest(gaps: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The index of the widest gap. With the inverted index packed below the gap, one max also settles ties."""
    return ~tl.max((gaps.to(tl.int64) << 32) | (~index).to(tl.uint32).to(tl.int64)).to(tl.int32)


@jit(do_not_specialize=["points", "count"])
def fps_kernel(
    planes: tl.tensor, picks: tl.tensor, points: tl.int32, count: tl.int32, TILE: tl.constexpr, TILES: tl.constexpr
) -> None:
    cloud = tl.program_id(0).to(tl.int64)
    planes += cloud * 3 * points
    lanes = tl.arange(0, TILE)

    # A block's size must be a power of two, and 10,000 points padded to 16,384 would not fit: hold a tuple of tiles.
    xyz: tl.tuple = ()
    gaps: tl.tuple = ()
    for t in tl.static_range(TILES):
        xyz += (load_points(planes, points, t * TILE + lanes),)
        # Gaps are kept as their bits. A point starts with the largest int32 and padding with the smallest.
        gaps += (tl.where(t * TILE + lanes < points, 0x7FFFFFFF, -0x80000000),)

    pick, step = 0, 1
    while step < count:
        center = load_points(planes, points, pick)
        lowered: tl.tuple = (tl.minimum(gaps[0], distance_bits(xyz[0], center)),)
        # Each lane's widest gap, and where its tile starts. Tiles come in order, so the earlier one keeps a tie.
        best, start = lowered[0], tl.zeros_like(lanes)
        for t in tl.static_range(1, TILES):
            lowered += (tl.minimum(gaps[t], distance_bits(xyz[t], center)),)
            best, start = tl.maximum(lowered[t], best), tl.where(lowered[t] > best, t * TILE, start)
        gaps = lowered
        pick = widest(best, start + lanes)
        tl.store(picks + cloud * count + step, pick)
        step += 1


def fps_triton(planes: Tensor, picks: Tensor) -> None:
    """Fills picks (B, count), which start as zeros, from planes (B, 3, N)."""
    (batch, count), points = picks.shape, planes.shape[2]
    tiles = math.ceil(points / TILE)
    tile, warps = (max(128, 1 << (points - 1).bit_length()), 4) if tiles == 1 else (TILE, 16)
    with torch.cuda.device_of(planes):
        fps_kernel[(batch,)](planes, picks, points, count, tile, tiles, num_warps=warps, **EXACT)

"""A solid from sparse points. CLIP knows pictures of objects, and makes little of pictures of dots."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.knn import group
from . import scene

GRID, EXTENT = 96, 0.8  # voxels along each axis, which runs from -EXTENT to EXTENT
VOXEL = 2 * EXTENT / GRID
MOST_CLOSING = 8  # voxels


def framed(cloud: Tensor) -> Tensor:
    """(N, 3), centred on its bounding box and as large as the camera can see."""
    cloud = cloud - (cloud.amin(0) + cloud.amax(0)) / 2
    return cloud * scene.RADIUS / cloud.norm(dim=1).max().clamp(min=1e-9)


def solid(cloud: Tensor) -> Tensor:
    """A framed cloud (N, 3) -> occupancy (GRID, GRID, GRID), indexed by x, y and z.

    A symmetric shape first gets more points from its mirror image, and a round one from turned copies. Closing then
    fills faces and interiors. It leaves a thin leg dotted, which short segments between neighbours mend.
    """
    some = cloud[:: len(cloud) // 512 + 1]
    fits = 1.15 * _neighbours(cloud, some, 2)[:, 1].norm(dim=1).mean()
    mirrors = [cloud.new_tensor((-1, 1, 1)), cloud.new_tensor((1, 1, -1))]
    copies = [some * mirrors[0], some * mirrors[1], _turned(some, 0.7)]
    misfits = torch.stack([_neighbours(cloud, copy, 1).norm(dim=2).mean() for copy in copies])
    if misfits[:2].min() < fits:
        cloud = torch.cat([cloud, cloud * mirrors[misfits[:2].argmin()]])
    points = torch.cat([_turned(cloud, 0.7 * k) for k in range(24)]) if misfits[2] < fits else cloud

    offsets = _neighbours(cloud, cloud, 9)
    gap = min(MOST_CLOSING, round(2.2 * offsets[:, 8].norm(dim=1).median().item() / VOXEL))
    segments = (cloud[:, None] + offsets[:, 1:5] * torch.linspace(0, 1, 8)[:, None, None, None]).flatten(0, 2)
    return (_closed(_voxels(points), gap) | _closed(_voxels(segments), 1)).float()


def _neighbours(cloud: Tensor, points: Tensor, count: int) -> Tensor:
    """From each of the points (P, 3) to its nearest in the cloud: (P, count, 3)."""
    return group(cloud[None], points[None], count)[0]


def _turned(cloud: Tensor, angle: float) -> Tensor:
    cos, sin = math.cos(angle), math.sin(angle)
    return cloud @ cloud.new_tensor([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])


def _voxels(points: Tensor) -> Tensor:
    grid = points.new_zeros(GRID, GRID, GRID, dtype=torch.bool)
    grid[((points + EXTENT) / VOXEL).long().unbind(1)] = True
    return grid


def grown(grid: Tensor, radius: int) -> Tensor:
    return _any_in_cube(F.pad(grid, [radius] * 6), 2 * radius + 1)


def _closed(grid: Tensor, radius: int) -> Tensor:
    """Grow by a cube, then shrink by it. Gaps narrower than the cube fill, and flat faces stay flat."""
    return ~_any_in_cube(~grown(F.pad(grid, [radius] * 6), radius), 2 * radius + 1)


def _any_in_cube(grid: Tensor, side: int) -> Tensor:
    """For each place where the cube fits in the grid. Along each axis, the stretch that is covered doubles."""
    for axis in range(3):
        covered = 1
        while step := min(covered, side - covered):
            length, covered = grid.shape[axis] - step, covered + step
            grid = grid.narrow(axis, 0, length) | grid.narrow(axis, step, length)
    return grid


def blurred(grid: Tensor, sigma: float) -> Tensor:
    """A Gaussian filter, as one matrix product for each axis. Empty slices add nothing, and are left out."""
    offsets = torch.arange(GRID)[:, None] - torch.arange(GRID)
    weights = torch.exp(-0.5 * (offsets / sigma) ** 2) * (offsets.abs() <= 4 * sigma)
    weights /= weights.sum(1).max()
    used = [grid.sum(others).nonzero() for others in ((1, 2), (0, 2), (0, 1))]
    x, y, z = (slice(each[0], each[-1] + 1) for each in used)
    along_z_and_y = weights[:, y] @ (grid[x, y, z] @ weights[z])
    return (weights[:, x] @ along_z_and_y.flatten(1)).view_as(grid)


def shell(cloud: Tensor) -> Tensor:
    """The centres of the solid's outermost voxels, (n, 3)."""
    grid = solid(framed(cloud))[None]
    outermost = grid * F.max_pool3d(1 - grid, 3, stride=1, padding=1)
    return (outermost[0].nonzero() + 0.5) * VOXEL - EXTENT

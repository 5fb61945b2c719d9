"""A solid from sparse points. CLIP knows pictures of objects, and makes little of pictures of dots."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import scene

GRID, EXTENT = 96, 0.8  # voxels along each axis, which runs from -EXTENT to EXTENT
VOXEL = 2 * EXTENT / GRID
MOST_CLOSING = 8  # voxels


def framed(clouds: Tensor) -> Tensor:
    """(B, N, 3), centred on its bounding box and as large as the camera can see."""
    clouds = clouds - (clouds.amin(1, keepdim=True) + clouds.amax(1, keepdim=True)) / 2
    return clouds * scene.RADIUS / clouds.norm(dim=2).amax(1).clamp(min=1e-9)[:, None, None]


def solid(cloud: Tensor) -> Tensor:
    """A framed cloud (N, 3) -> occupancy (GRID, GRID, GRID), indexed by x, y and z.

    A symmetric shape first gets more points from its mirror image, and a round one from turned copies. Closing then
    fills faces and interiors. It leaves a thin leg dotted, which short segments between neighbours mend.
    """
    fits = 1.15 * torch.cdist(cloud, cloud).topk(2, largest=False).values[:, 1].mean()
    copies = [cloud * cloud.new_tensor((-1, 1, 1)), cloud * cloud.new_tensor((1, 1, -1)), _turned(cloud, 0.7)]
    misfits = torch.stack([torch.cdist(copy, cloud).amin(1).mean() for copy in copies])
    if misfits[:2].min() < fits:
        cloud = torch.cat([cloud, copies[misfits[:2].argmin()]])
    points = torch.cat([_turned(cloud, 0.7 * k) for k in range(24)]) if misfits[2] < fits else cloud

    distance, neighbours = torch.cdist(cloud, cloud).topk(9, largest=False)
    gap = min(MOST_CLOSING, round(2.2 * distance[:, 8].median().item() / VOXEL))
    along = torch.linspace(0, 1, 8, device=cloud.device)[:, None, None, None]
    segments = torch.lerp(cloud[:, None], cloud[neighbours[:, 1:5]], along).flatten(0, 2)
    return torch.maximum(_closed(_voxels(points), gap), _closed(_voxels(segments), 1))


def _turned(cloud: Tensor, angle: float) -> Tensor:
    cos, sin = math.cos(angle), math.sin(angle)
    return cloud @ cloud.new_tensor([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])


def _voxels(points: Tensor) -> Tensor:
    grid = points.new_zeros(GRID, GRID, GRID)
    grid[((points + EXTENT) / VOXEL).long().unbind(1)] = 1
    return grid


def _closed(grid: Tensor, radius: int) -> Tensor:
    """Grow by a cube, then shrink by it. Gaps narrower than the cube fill, and flat faces stay flat."""
    band = (_offsets(grid.device, margin=radius).abs() <= radius).float()
    empty = _filtered(grid, band) == 0
    return (_filtered(empty.float(), band.T) == 0).float()


def blurred(grids: Tensor, sigma: float) -> Tensor:
    offsets = _offsets(grids.device)
    weights = torch.exp(-0.5 * (offsets / sigma) ** 2) * (offsets.abs() <= 4 * sigma)
    return _filtered(grids, weights / weights.sum(1).max())


def _offsets(device: torch.device, margin: int = 0) -> Tensor:
    return torch.arange(-margin, GRID + margin, device=device)[:, None] - torch.arange(GRID, device=device)


def _filtered(grids: Tensor, matrix: Tensor) -> Tensor:
    """A separable filter, as one matrix product for each axis."""
    along_z_and_y = matrix @ (grids @ matrix.T)
    return (matrix @ along_z_and_y.flatten(-2)).unflatten(-1, (len(matrix), -1))


def shell(cloud: Tensor) -> Tensor:
    """The centres of the solid's outermost voxels, (n, 3)."""
    grid = solid(framed(cloud[None])[0])[None]
    outermost = grid * F.max_pool3d(1 - grid, 3, stride=1, padding=1)
    return (outermost[0].nonzero() + 0.5) * VOXEL - EXTENT

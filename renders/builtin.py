"""Table 1's scene in PyTorch: rays march through each cloud's solid, and Lambert's law shades what they hit."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import scene
from .surface import EXTENT, VOXEL, blurred, framed, solid

SIZE, STEPS = 224, 72  # rays across the picture, and steps along each
LEVEL = 0.28  # the density at which a ray has hit


def render(clouds: Sequence[Tensor], cameras: Sequence[int], device: torch.device) -> Tensor:
    """Clouds (n, 3) on the CPU, with y up -> grey pictures (B, SIZE, SIZE) from 0 to 1, on the device."""
    clouds = [framed(cloud) for cloud in clouds]
    grids = torch.stack([solid(cloud, device) for cloud in clouds])
    axes = torch.tensor([scene.camera_axes(camera) for camera in cameras])  # (B, 3, 3)
    pixels, rays = _rays(torch.cat([cloud @ each.T for cloud, each in zip(clouds, axes, strict=True)]))
    sun = torch.tensor([scene.towards_sun(camera) for camera in cameras])[:, None]
    axes, pixels, rays, sun = (tensor.to(device) for tensor in (axes, pixels, rays, sun))
    covered, points = _march(blurred(grids, 0.75), scene.DISTANCE * axes[:, None, 2], rays @ axes)

    smooth, steps = blurred(grids, 1.5), VOXEL * torch.eye(3, device=device)
    normals = F.normalize(_sample(smooth, points, -steps) - _sample(smooth, points, steps), dim=-1)
    crowding = _sample(blurred(grids, 4), points, 4 * VOXEL * normals[:, :, None])[..., 0]
    openness = (1 - 2 * (crowding - 0.12)).clamp(0, 1)  # corners and hollows get less light
    sky = 1 + normals[..., 1] / 2  # evenly lit, an underside would be as grey as the background
    light = scene.SUN * (normals * sun).sum(-1).clamp(min=0) + scene.AMBIENT * sky
    grey = (scene.ALBEDO * light * openness).clamp(0, 1) ** (1 / 2.2)
    pictures = grids.new_zeros(len(clouds), SIZE * SIZE).index_copy(1, pixels, covered * (grey - scene.BACKGROUND))
    return pictures.view(-1, SIZE, SIZE) + scene.BACKGROUND


def _rays(seen: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels (P,) in a rectangle around the points, which are given in the camera's axes, and their rays (P, 3)."""
    across = torch.linspace(-0.5, 0.5, SIZE) * scene.SENSOR_MM / scene.FOCAL_MM
    xy = torch.stack(torch.meshgrid(across, -across, indexing="xy"), dim=-1).flatten(0, 1)
    low, high = (seen[:, :2] / (scene.DISTANCE - seen[:, 2:])).aminmax(dim=0)
    pixels = ((xy > low - 0.08) & (xy < high + 0.08)).all(-1).nonzero()[:, 0]
    return pixels, F.pad(xy[pixels], (0, 1), value=-1)


def _march(density: Tensor, eye: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """How much of each pixel the solid covers (B, P), and where its ray meets it (B, P, 3)."""
    depths = scene.DISTANCE + torch.linspace(-EXTENT, EXTENT, STEPS, device=rays.device)
    met = torch.cat([_sample(density, eye, some[:, :, None] * depths[:, None]) for some in rays.split(2048, 1)], dim=1)
    densest = met.amax(-1, keepdim=True)
    first = (met >= densest.clamp(max=LEVEL)).max(-1, keepdim=True).indices.clamp(min=1)
    before, after = met.gather(-1, first - 1), met.gather(-1, first)
    back = ((after - LEVEL) / (after - before).clamp(min=1e-6)).clamp(0, 1) * (depths[1] - depths[0])
    return ((densest[..., 0] - LEVEL) * 8 + 1).clamp(0, 1), eye + rays * (depths[first] - back)


def _sample(grids: Tensor, points: Tensor, offsets: Tensor) -> Tensor:
    """The grids' values (B, P, n) at n offsets from each of the points (B, P, 3)."""
    where = (points[:, :, None] + offsets).mul_(1 / EXTENT)
    return F.grid_sample(grids.transpose(1, 3)[:, None], where[:, None], align_corners=False)[:, 0, 0]

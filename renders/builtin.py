"""Table 1's scene in PyTorch: rays march through a cloud's solid, and Lambert's law shades what they hit."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import scene
from .surface import EXTENT, VOXEL, blurred, framed, grown, solid

SIZE, STEPS = 224, 72  # rays across the picture, and steps along each
TILE = 4  # the side of a square of rays that skip empty space together
LEVEL, FADE = 0.28, 0.125  # the density at which a ray has hit; one that falls short by FADE shows nothing


def render(cloud: Tensor, camera: int) -> Tensor:
    """A cloud (n, 3) with y up -> a grey picture (SIZE, SIZE) from 0 to 1."""
    grid, axes = solid(framed(cloud)), torch.tensor(scene.camera_axes(camera))
    across = torch.linspace(-0.5, 0.5, SIZE) * scene.SENSOR_MM / scene.FOCAL_MM
    rays = F.pad(torch.cartesian_prod(-across, across).flip(1), (0, 1), value=-1) @ axes  # (SIZE * SIZE, 3)
    pixels, covered, points = _march(blurred(grid, 0.75), scene.DISTANCE * axes[2], rays)

    smooth, steps = blurred(grid, 1.5), VOXEL * torch.eye(3)
    normals = F.normalize(_sample(smooth, points[:, None] - steps) - _sample(smooth, points[:, None] + steps), dim=1)
    crowding = _sample(blurred(grid, 4), (points + 4 * VOXEL * normals)[:, None])[:, 0]
    openness = (1 - 2 * (crowding - 0.12)).clamp(0, 1)  # corners and hollows get less light
    sky = 1 + normals[:, 1] / 2  # evenly lit, an underside would be as grey as the background
    light = scene.SUN * (normals @ torch.tensor(scene.towards_sun(camera))).clamp(min=0) + scene.AMBIENT * sky
    grey = (scene.ALBEDO * light * openness).clamp(0, 1) ** (1 / 2.2)
    picture = torch.zeros(SIZE * SIZE).index_copy(0, pixels, covered * (grey - scene.BACKGROUND))
    return picture.view(SIZE, SIZE) + scene.BACKGROUND


def _march(density: Tensor, eye: Tensor, rays: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels (P,) that show the solid, how much of each it covers (P,), and where their rays meet it (P, 3)."""
    depths = scene.DISTANCE + torch.linspace(-EXTENT, EXTENT, STEPS)
    tiles = torch.arange(SIZE * SIZE).view(-1, TILE, SIZE // TILE, TILE).transpose(1, 2).reshape(-1, TILE * TILE)
    # Every voxel that a tile's rays read at a step is within two of the one at the tile's centre.
    centres = eye + rays[tiles].mean(1, keepdim=True) * depths[:, None]
    tile, step = _sample(grown(density > LEVEL - FADE, 2).float(), centres, "nearest").nonzero().unbind(1)
    met = _sample(density, eye + rays[tiles][tile] * depths[step, None, None])  # (such steps, rays of a tile)

    tile = tile[:, None].expand_as(met)
    densest = torch.zeros(tiles.shape).scatter_reduce(0, tile, met, "amax")
    arrived = step[:, None].where(met >= densest.gather(0, tile).clamp(max=LEVEL), STEPS)
    first = torch.full_like(tiles, STEPS).scatter_reduce(0, tile, arrived, "amin")
    pixels, densest, first = (each[densest > LEVEL - FADE] for each in (tiles, densest, first.clamp(min=1)))

    last_two = depths[torch.stack([first - 1, first], dim=1)]
    before, after = _sample(density, eye + rays[pixels, None] * last_two[..., None]).unbind(1)
    back = ((after - LEVEL) / (after - before).clamp(min=1e-6)).clamp(0, 1) * (depths[1] - depths[0])
    return pixels, (1 + (densest - LEVEL) / FADE).clamp(max=1), eye + rays[pixels] * (depths[first] - back)[:, None]


def _sample(grid: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """The grid's values at points (P, n, 3). As a batch of P, since that is what PyTorch shares among its threads."""
    grids = grid.transpose(0, 2).expand(len(points), 1, -1, -1, -1)
    return F.grid_sample(grids, points[:, None, None] / EXTENT, mode, align_corners=False)[:, 0, 0, 0]

"""What scanning does to a shape, drawn at random for a batch of clouds (B, P, 3) with y up."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = 1024


def uniform(clouds: Tensor, low: float, high: float, *shape: int) -> Tensor:
    """Draws of shape (B, *shape), or by default one for each cloud as (B, 1)."""
    return clouds.new_empty(len(clouds), *shape or (1,)).uniform_(low, high)


def sometimes(clouds: Tensor, chance: float) -> Tensor:
    return uniform(clouds, 0, 1) < chance


def in_unit_ball(clouds: Tensor) -> Tensor:
    clouds = clouds - clouds.mean(1, keepdim=True)
    return clouds / clouds.norm(dim=2).amax(1).clamp(min=1e-6)[:, None, None]


def turned(clouds: Tensor, angle: Tensor, axis: int) -> Tensor:
    columns, i, j = list(clouds.unbind(2)), (axis + 1) % 3, (axis + 2) % 3
    cos, sin = angle.cos(), angle.sin()
    columns[i], columns[j] = cos * columns[i] - sin * columns[j], sin * columns[i] + cos * columns[j]
    return torch.stack(columns, dim=2)


def reshaped(clouds: Tensor) -> Tensor:
    """Another object of the same kind: its proportions shifted along each axis, and a little tapered."""
    clouds = clouds + uniform(clouds, -0.05, 0.05, 1, 3) * (clouds * 4 + uniform(clouds, 0, math.tau, 1, 3)).sin()
    taper = 1 + clouds[..., 1:2] * uniform(clouds, -0.12, 0.12, 1, 1) * clouds.new_tensor([1, 0, 1])
    return in_unit_ball(clouds * taper * uniform(clouds, 0.85, 1.15, 1, 3))


def whole(clouds: Tensor) -> Tensor:
    """A sample of the whole surface. It is often denser in places, as where a CAD model has several skins."""
    waves = (clouds @ uniform(clouds, -4, 4, 3, 3) + uniform(clouds, 0, math.tau, 1, 3)).sin().sum(2)
    luck = torch.rand_like(waves).log() * (waves * uniform(clouds, -0.4, 0.4) * sometimes(clouds, 0.5)).exp()
    return in_unit_ball(clouds.take_along_dim(luck.topk(POINTS).indices[..., None], dim=1))


def scanned(clouds: Tensor) -> Tensor:
    """Any mixture of a floor, one side only, a hole, few points, noise and strays."""
    count = clouds.shape[1]
    rank = torch.arange(count, device=clouds.device)
    low, high = clouds.aminmax(dim=1, keepdim=True)
    floor = (low + high) / 2 + uniform(clouds, -1, 1, count, 3) * ((high - low) / 2 + uniform(clouds, 0, 0.6, 1, 1))
    floor[..., 1] = low[..., 1]
    clouds = floor.where((rank < count * uniform(clouds, 0.03, 0.45) * sometimes(clouds, 0.15))[..., None], clouds)

    seen = turned(turned(clouds, uniform(clouds, 0, math.tau), 1), 1.5 * uniform(clouds, 0, 1) ** 2, 0)
    kept = visible(seen) | sometimes(clouds, 0.6)
    kept &= (seen[..., 2] > uniform(clouds, -0.2, 0.05)) | sometimes(clouds, 0.85)
    hole = (seen[..., :2] - uniform(clouds, -0.6, 0.6, 1, 2)).norm(dim=2) < uniform(clouds, 0.1, 0.35)
    kept &= ~hole | sometimes(clouds, 0.8)

    # Few points are repeated to make up the number, as a small file's are.
    few = (POINTS * uniform(clouds, -2.6, 0).exp()).where(sometimes(clouds, 0.4), POINTS)
    distinct = few.minimum(kept.sum(1, keepdim=True)).long().clamp(min=32)
    clouds = clouds.take_along_dim((kept + uniform(clouds, 0, 1, count)).topk(POINTS).indices[..., None], dim=1)
    clouds = clouds + torch.randn_like(clouds) * 0.03 * uniform(clouds, 0, 1, 1, 1) ** 3
    strays = rank[:POINTS] < distinct * uniform(clouds, 0, 0.04) * sometimes(clouds, 0.15)
    anywhere = F.normalize(torch.randn_like(clouds), dim=2) * uniform(clouds, 0, 1, POINTS, 1) ** (1 / 3)
    clouds = anywhere.where(strays[..., None], clouds)
    return in_unit_ball(clouds.take_along_dim((rank[:POINTS] % distinct)[..., None], dim=1))


def visible(seen: Tensor) -> Tensor:
    """Which points a camera on the z axis sees: those near the front of their pixel. -> (B, P)"""
    side = 64
    cells = ((seen[..., :2] + 2) * uniform(seen, 7, 15, 1, 1)).long().clamp(0, side - 1)
    pixel, depth = cells[..., 0] * side + cells[..., 1], seen[..., 2]
    front = seen.new_full((len(seen), side * side), -math.inf).scatter_reduce(1, pixel, depth, "amax")
    return depth > front.gather(1, pixel) - uniform(seen, 0.04, 0.15)

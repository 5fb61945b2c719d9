"""The nearest points of each centre."""

import torch
from torch import Tensor


@torch.no_grad()
def nearest(xyz: Tensor, centers: Tensor, size: int) -> Tensor:
    """(B, N, 3), (B, G, 3) -> (B, G, size) indices, nearest first. The lowest index wins a tie."""
    points = xyz.shape[1]
    if points < size:
        raise ValueError(f"A group of {size} needs at least {size} points, and the cloud has {points}.")
    found = xyz.new_empty(*centers.shape[:2], size, dtype=torch.int64)
    index = torch.arange(points, device=xyz.device)
    for cloud, queries, out in zip(xyz.float(), centers.float(), found, strict=True):
        planes = cloud.T.contiguous()[:, None]
        for part, rows in zip(queries.split(64), out.split(64), strict=True):
            x, y, z = (planes - part.T[..., None]).square_()
            keys = x.add_(y).add_(z).view(torch.int32).long() << 32 | index
            rows.copy_(keys.topk(size, largest=False).indices)
    return found


def group(clouds: Tensor, centers: Tensor, size: int) -> Tensor:
    """(B, N, C), (B, G, 3) -> (B, G, size, C): each centre's nearest points, with xyz relative to it."""
    index = nearest(clouds[..., :3], centers, size)
    patches = clouds.float()[torch.arange(len(clouds), device=clouds.device)[:, None, None], index]
    patches[..., :3] -= centers.float()[:, :, None]
    return patches

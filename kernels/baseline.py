"""Grouping and augmentation in plain PyTorch, as research code writes them. It shares no code with the kernels."""

import torch
from torch import Tensor


def take(clouds: Tensor, indices: Tensor) -> Tensor:
    rows = torch.arange(len(clouds), device=clouds.device).view(-1, *[1] * (indices.ndim - 1))
    return clouds[rows, indices]


def farthest_points(xyz: Tensor, count: int) -> Tensor:
    chosen = torch.zeros(len(xyz), count, dtype=torch.long, device=xyz.device)
    distance = torch.full(xyz.shape[:2], 1e10, device=xyz.device)
    rows = torch.arange(len(xyz), device=xyz.device)
    farthest = torch.zeros_like(rows)
    for step in range(count):
        chosen[:, step] = farthest
        distance = torch.minimum(distance, ((xyz - xyz[rows, farthest, None]) ** 2).sum(-1))
        farthest = distance.max(-1).indices
    return chosen


def group(clouds: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    with torch.autocast(clouds.device.type, enabled=False):
        xyz = clouds[..., :3]
        centers = take(xyz, farthest_points(xyz, count))
        distance = -2 * centers @ xyz.mT
        distance += (centers**2).sum(-1)[:, :, None]
        distance += (xyz**2).sum(-1)[:, None, :]
        patches = take(clouds, distance.topk(size, largest=False, sorted=False).indices)
        patches[..., :3] -= centers[:, :, None]
    return patches, centers


def augment(clouds: Tensor) -> Tensor:
    angle = torch.rand(len(clouds), device=clouds.device) * 2 * torch.pi
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    turn = torch.stack([cos, zero, sin, zero, zero + 1, zero, -sin, zero, cos], -1).view(-1, 3, 3)
    scale = torch.empty_like(angle).uniform_(0.8, 1.2)[:, None, None]
    return clouds @ turn * scale + 0.01 * torch.randn_like(clouds)

"""Random views of clouds."""

import math

import torch
from torch import Tensor

LOW = 0xFFFFFFFF


def philox(seed: int, streams: Tensor, counters: Tensor) -> Tensor:
    """Four uniform numbers for each stream and counter."""
    a, b = torch.broadcast_tensors(counters, streams & LOW)
    c = d = torch.zeros_like(a)
    for turn in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        k0, k1 = (seed + turn * 0x9E3779B9) & LOW, ((seed >> 32) + turn * 0xBB67AE85) & LOW
        a, b, c, d = (q >> 32 & LOW) ^ b ^ k0, q & LOW, (p >> 32 & LOW) ^ d ^ k1, p & LOW
    return ((torch.stack([a, b, c, d]) >> 9).float() + 0.5) * 2.0**-23


def augment(clouds: Tensor, streams: Tensor, seed: int, scale: float = 0.2, jitter: float = 0.01) -> Tensor:
    """(B, N, C) -> (B, N, C): each cloud turned about y, scaled and jittered."""
    draws = philox(seed, streams.to(clouds.device)[:, None], torch.arange(clouds.shape[1] + 1, device=clouds.device))
    angle, factor = 2 * math.pi * draws[0, :, :1], 1 + scale * (2 * draws[1, :, :1] - 1)
    cos, sin = factor * angle.cos(), factor * angle.sin()
    radius, phase = jitter * (-2 * draws[::2, :, 1:].log()).sqrt(), 2 * math.pi * draws[1::2, :, 1:]
    views = clouds.to(torch.float32, copy=True)
    x, y, z = clouds[..., :3].float().unbind(2)
    views[..., 0] = cos * x + sin * z + radius[0] * phase[0].cos()
    views[..., 1] = factor * y + radius[0] * phase[0].sin()
    views[..., 2] = cos * z - sin * x + radius[1] * phase[1].cos()
    return views

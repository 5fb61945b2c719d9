"""What the kernels must compute, in slow and obvious code, and clouds that make it hard."""

import numpy as np
import torch
from torch import nn


def distances(xyz, center):
    dx, dy, dz = (xyz[:, :3].astype(np.float32) - center[:3].astype(np.float32)).T
    return dx * dx + dy * dy + dz * dz


def farthest_points(clouds, count):
    picks = np.zeros((len(clouds), count), np.int64)
    for cloud, row in zip(clouds, picks, strict=True):
        gaps = np.inf
        for step in range(1, count):
            gaps = np.minimum(gaps, distances(cloud, cloud[row[step - 1]]))
            row[step] = np.flatnonzero(gaps == gaps.max()).min()
    return picks


def nearest(clouds, centers, size):
    index = np.zeros((*centers.shape[:2], size), np.int64)
    for b, g in np.ndindex(centers.shape[:2]):
        index[b, g] = np.argsort(distances(clouds[b], centers[b, g]), kind="stable")[:size]
    return index


def group(clouds, centers, size):
    patches = clouds[np.arange(len(clouds))[:, None, None], nearest(clouds, centers, size)].astype(np.float32)
    patches[..., :3] -= centers[:, :, None].astype(np.float32)
    return patches


def philox(key, counter):
    """Philox 4x32-10 on Python integers."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        (high0, low0), (high2, low2) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def augment(clouds, streams, seed, scale=0.2, jitter=0.01):
    views = clouds.astype(np.float64)
    key = seed % 2**32, seed // 2**32 % 2**32
    for view, stream in zip(views, streams, strict=True):
        words = np.array([philox(key, (i, int(stream) % 2**32, 0, 0)) for i in range(len(view) + 1)])
        draws = np.minimum(words, 2**32 - 1 - words) / 2**31
        cos, sin = np.cos(2 * np.pi * draws[0, 0]), np.sin(2 * np.pi * draws[0, 0])
        turn = np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
        pairs = np.sqrt(-2 * np.log(draws[1:, 0::2])) * np.exp(2j * np.pi * draws[1:, 1::2])
        noise = np.stack([pairs[:, 0].real, pairs[:, 0].imag, pairs[:, 1].real], axis=1)
        view[:, :3] = (1 - scale + 2 * scale * draws[0, 1]) * view[:, :3] @ turn.T + jitter * noise
    return views


KINDS = {
    "random": lambda x: x,
    # Tenths are not exact in binary, so near ties abound, and any change of rounding reorders them.
    "snapped": lambda x: np.round(x * 4) / 10,
    "lattice": np.round,
    "duplicates": lambda x: x[:, np.arange(x.shape[1]) % 7],
    "all equal": np.ones_like,
    "mostly at the origin": lambda x: x * (x[..., :1] > 1),
    "far from the origin": lambda x: x + 1e4,
    "overflowing": lambda x: x * 1e19,
    "on a line": lambda x: x * [1, 0, 0, 1, 1, 1][: x.shape[2]],
    "dense at the core": lambda x: x**5,
    "sorted": lambda x: np.sort(x, axis=1),
    "neighbours in one column": lambda x: x + 100.0 * (np.arange(x.shape[1]) % 32 != 0)[:, None],
}


def make_clouds(kind, batch, points, channels=3, seed=0):
    return KINDS[kind](np.random.default_rng(seed).normal(size=(batch, points, channels))).astype(np.float32)


def pointnet_layers(channels, hidden):
    """Frozen, in the order that the kernel takes them, with BatchNorms that are far from doing nothing."""
    torch.manual_seed(0)
    first = nn.Linear(channels, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, 2 * hidden)
    second = nn.Linear(4 * hidden, 4 * hidden), nn.BatchNorm1d(4 * hidden), nn.Linear(4 * hidden, 2 * hidden)
    layers = nn.ModuleList([*first, *second]).eval().requires_grad_(False)
    for norm in first[1], second[1]:
        norm.weight.normal_(), norm.bias.normal_(), norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return layers


def pointnet(patches, fc1, bn1, fc2, fc3, bn3, fc4):
    """A patch at a time, as the layers are written."""
    pooled = []
    for patch in torch.from_numpy(patches):
        f = fc2(bn1(fc1(patch)).relu())
        pooled.append(fc4(bn3(fc3(torch.cat([f.amax(0).expand_as(f), f], dim=1))).relu()).amax(0))
    return torch.stack(pooled).numpy()

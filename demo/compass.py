"""Training of the compass, on the same shapes and simulated scans as `small`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from ..harness.clouds import compass
from . import spoil

DRAWS, STEPS, BATCH = 1500, 12_000, 128


def descriptions(meshes: Tensor, procedural: Tensor) -> Tensor:
    """Of upright shapes, whole and scanned. Most are square to the axes, as in CAD files, and the rest face any way."""
    rows: list[np.ndarray] = []
    for _ in trange(DRAWS, desc="drawing", mininterval=20):
        chosen = [pool[torch.randint(len(pool), (count,))] for pool, count in ((meshes, 16), (procedural, 48))]
        shapes = spoil.reshaped(torch.cat(chosen).float())
        views = torch.cat([spoil.whole(shapes), spoil.scanned(shapes)])
        views = spoil.turned(views, spoil.uniform(views, 0, math.tau) * spoil.sometimes(views, 0.35), 1)
        rows += map(compass.describe, views.numpy())
    return torch.from_numpy(np.stack(rows))


def train(meshes: Tensor, procedural: Tensor) -> list[np.ndarray]:
    """The layers, as `compass` reads them. A shape must score higher with y up than with any other axis."""
    torch.manual_seed(0)
    examples, turns = descriptions(meshes, procedural.flatten(0, 1)), torch.from_numpy(compass.turns())
    layers = [nn.Linear(examples.shape[1], 256), nn.Linear(256, 128), nn.Linear(128, 1)]
    network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.05)
    for _ in trange(STEPS, desc="compass", mininterval=20):
        orders = turns[range(len(turns)), torch.randint(turns.shape[1], (len(turns),))]  # one for each axis
        scores = network(examples[torch.randint(len(examples), (BATCH,))][:, orders])[..., 0]
        F.cross_entropy(scores, torch.zeros(BATCH, dtype=torch.int64), label_smoothing=0.02).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [torch.column_stack([layer.weight, layer.bias]).detach().half().numpy() for layer in layers]

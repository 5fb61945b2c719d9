"""Pre-training of `tiny`: align a small PointBERT with frozen CLIP, on meshes and procedural shapes."""

import random
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
import trimesh
from torch import Tensor
from tqdm import trange

from refine3d import PointBERT

from ..harness.backbones.towers import Towers
from ..kernels.augment import augment
from .catalogue import Item
from .procedural import MAKERS

SHAPE = {"channels": 3, "groups": 32, "group_size": 32, "hidden": 32, "width": 128, "depth": 6, "dim": 512}
TEMPLATES = ("A 3D point cloud of a {}", "a 3D model of a {}.")
STORED_POINTS, SHAPES_PER_MAKER = 2048, 250
MESHES_PER_STEP, PROCEDURAL_PER_STEP = 24, 40
TAU = 0.03


def surface(mesh: trimesh.Trimesh) -> Tensor:
    return torch.tensor(trimesh.sample.sample_surface(mesh, STORED_POINTS, seed=0)[0], dtype=torch.float32)


def views(clouds: Tensor, step: int) -> Tensor:
    """Half of each cloud's points, stretched along each axis, put in the unit ball and augmented."""
    clouds = clouds[:, torch.randperm(STORED_POINTS)[:1024]] * torch.empty(len(clouds), 1, 3).uniform_(0.8, 1.2)
    clouds = clouds - clouds.mean(1, keepdim=True)
    clouds = clouds / clouds.norm(dim=2).amax(1)[:, None, None]
    return augment(clouds, torch.arange(len(clouds)), step, jitter=random.uniform(0, 0.015))


def soft_contrast(z: Tensor, own: Tensor, candidates: Tensor) -> Tensor:
    """InfoNCE that forgives a candidate for being close to the right one, as "couch" is to "sofa"."""
    return F.cross_entropy(z @ candidates.T / TAU, (own @ candidates.T / 0.015).softmax(1))


def pretrain(items: Sequence[Item], towers: Towers, steps: int) -> PointBERT:
    random.seed(0)
    torch.manual_seed(0)
    drawn = [name for name in MAKERS for _ in range(SHAPES_PER_MAKER)]
    soups = (trimesh.Trimesh(**trimesh.triangles.to_kwargs(MAKERS[name]()), process=False) for name in drawn)
    clouds = torch.stack([*(surface(item.mesh) for item in items), *map(surface, soups)])
    names, labels = np.unique([*(item.name for item in items), *drawn], return_inverse=True)
    z_text = towers.encode_text([template.format(name) for name in names for template in TEMPLATES]).cpu()
    z_text = F.normalize(z_text.unflatten(0, (len(names), -1)).mean(1), dim=-1)
    z_image = towers.encode_image([item.picture for item in items]).cpu()

    encoder = PointBERT(**SHAPE).train()
    optimizer = torch.optim.AdamW(encoder.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, steps, pct_start=0.05, cycle_momentum=False)
    for step in (bar := trange(steps, desc="pre-training", mininterval=10)):
        meshes = torch.randint(len(items), (MESHES_PER_STEP,))
        batch = torch.cat([meshes, torch.randint(len(items), len(clouds), (PROCEDURAL_PER_STEP,))])
        z = encoder(views(clouds[batch], step))
        loss = soft_contrast(z, z_text[labels[batch]], z_text)
        loss = loss + 0.5 * soft_contrast(z[: len(meshes)], z_image[meshes], z_image)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(encoder.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)
    return encoder.eval()

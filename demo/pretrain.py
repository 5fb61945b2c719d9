"""Pre-training of `small`, a PointBERT aligned with frozen CLIP."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

from refine3d import PointBERT

from ..harness.clouds.sampling import TURNS, upright
from ..kernels.augment import augment
from . import spoil

SHAPE = {"channels": 3, "groups": 64, "group_size": 32, "hidden": 32, "width": 128, "depth": 6, "dim": 512}
MESHES_PER_STEP, PROCEDURAL_PER_STEP = 64, 192
STEPS, TAU = 1500, 0.03


def soft_contrast(z: Tensor, own: Tensor, candidates: Tensor) -> Tensor:
    """InfoNCE that forgives a candidate for being close to the right one, as "couch" is to "sofa"."""
    return F.cross_entropy(z @ candidates.T / TAU, (own @ candidates.T / 0.015).softmax(1))


def toppled(clouds: Tensor) -> Tensor:
    """The clouds with any axis taken as up, as when the compass is wrong."""
    turns = clouds.new_tensor(np.stack([upright(np.eye(3), axis) for axis in TURNS]))
    angle = spoil.uniform(clouds, 0, 4)
    clouds = spoil.turned(clouds, angle.floor().where(spoil.sometimes(clouds, 0.6), angle) * math.pi / 2, 1)
    return clouds @ turns[torch.randint(len(turns), (len(clouds),), device=clouds.device)].mT


def encoder_loss(
    encoder: PointBERT, views: Tensor, labels: Tensor, z_text: Tensor, z_image: Tensor, step: int
) -> Tensor:
    """`views` holds each shape whole and then each scanned. The first shapes are the meshes, which have pictures."""
    for axis in 0, 2:
        views = spoil.turned(views, spoil.uniform(views, -0.3, 0.3) * spoil.sometimes(views, 0.15), axis)
    views = toppled(views).where(spoil.sometimes(views, 0.06)[..., None], views)
    views = augment(views, torch.arange(len(views)), step, jitter=0.012 * (step % 4) / 3)
    with torch.autocast(views.device.type, torch.bfloat16):
        z = encoder(views)
    whole, scanned = z.chunk(2)
    names = F.normalize(z_text[:, torch.randperm(z_text.shape[1])[:3]].mean(1), dim=-1)
    loss = soft_contrast(z, names[labels].repeat(2, 1), names)
    loss = loss + 0.5 * soft_contrast(whole[: len(z_image)], z_image, z_image)
    # A scan must find its own shape among the others, so that an embedding keeps more than the name.
    return loss + 0.3 * F.cross_entropy(scanned @ whole.T / 0.05, torch.arange(len(whole), device=z.device))


def pretrain(catalogue: dict[str, Tensor], procedural: Tensor, steps: int, device: torch.device) -> PointBERT:
    torch.manual_seed(0)
    meshes, kinds = len(catalogue["clouds"]), torch.arange(len(procedural)).repeat_interleave(procedural.shape[1])
    clouds = torch.cat([catalogue["clouds"], procedural.flatten(0, 1)]).to(device)
    labels, z_text, z_image = torch.cat([catalogue["labels"], kinds]), catalogue["z_text"], catalogue["z_image"]
    labels, z_text, z_image = labels.to(device), z_text.float().to(device), z_image.float().to(device)

    encoder = PointBERT(**SHAPE).to(device).train()
    parameters = list(encoder.parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05, cycle_momentum=False)
    for step in trange(steps, desc="pre-training", mininterval=20):
        pictured = torch.randint(meshes, (MESHES_PER_STEP,), device=device)
        batch = torch.cat([pictured, torch.randint(meshes, len(clouds), (PROCEDURAL_PER_STEP,), device=device)])
        shapes = spoil.reshaped(clouds[batch].float())
        views = torch.cat([spoil.whole(shapes), spoil.scanned(shapes)])
        optimizer.zero_grad()
        encoder_loss(encoder, views, labels[batch], z_text, z_image[pictured], step).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
    return encoder.eval()

"""Seeded weights in ULIP's layout, and cheap towers. They have the released shapes and none of their knowledge."""

import argparse
import tempfile
import warnings
from pathlib import Path, PosixPath
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import refine3d
from refine3d.harness import devices
from refine3d.harness.backbones.towers import Towers
from refine3d.harness.quick import Quick

SMALL = {"hidden": 8, "width": 64}


def ulip_state(channels=3, hidden=128, width=384, depth=12, dim=512):
    generator, state = torch.Generator().manual_seed(0), {}

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def linear(name, rows, *columns, bias=True):
        state[f"{name}.weight"] = noise(rows, *columns) / columns[0] ** 0.5
        state.update({f"{name}.bias": 0.1 * noise(rows)} if bias else {})

    def norm(name, size):
        state[f"{name}.weight"], state[f"{name}.bias"] = 1 + 0.1 * noise(size), 0.1 * noise(size)

    for name, first, middle in ("encoder.first_conv", channels, hidden), ("encoder.second_conv", *[4 * hidden] * 2):
        linear(f"{name}.0", middle, first, 1)
        norm(f"{name}.1", middle)
        state[f"{name}.1.running_mean"], state[f"{name}.1.running_var"] = 0.1 * noise(middle), noise(middle).sigmoid()
        state[f"{name}.1.num_batches_tracked"] = torch.tensor(1)
        linear(f"{name}.3", 2 * hidden, middle, 1)
    linear("reduce_dim", width, 2 * hidden)
    linear("pos_embed.0", 128, 3)
    linear("pos_embed.2", width, 128)
    for block in (f"blocks.blocks.{index}" for index in range(depth)):
        norm(f"{block}.norm1", width)
        linear(f"{block}.attn.qkv", 3 * width, width, bias=False)
        linear(f"{block}.attn.proj", width, width)
        norm(f"{block}.norm2", width)
        linear(f"{block}.mlp.fc1", 4 * width, width)
        linear(f"{block}.mlp.fc2", width, 4 * width)
    norm("norm", width)
    state |= {"cls_token": 0.1 * noise(1, 1, width), "cls_pos": 0.1 * noise(1, 1, width)}
    state = {f"module.point_encoder.{key}": value for key, value in state.items()}
    return state | {"module.pc_projection": noise(2 * width, dim) / (2 * width) ** 0.5}


def save_checkpoint(state, path):
    """As ULIP and SLIP do: with arguments that hold a path, and an optimizer whose rate is a scalar of NumPy 1."""
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": np.float64(3e-3)}]}
    arguments = argparse.Namespace(npoints=8192, output_dir=PosixPath("/checkpoint/experiments/%j"))
    saved = {"epoch": "last", "state_dict": state, "optimizer": optimizer, "args": arguments}
    path.parent.mkdir(parents=True, exist_ok=True)
    scalar = np.float64().__reduce__()[0]
    module, scalar.__module__ = scalar.__module__, "numpy.core.multiarray"
    with warnings.catch_warnings(action="ignore"):
        torch.save(saved, path)
    scalar.__module__ = module
    return path


def load_state(state, groups=512, device="cpu", precision="fp32"):
    """A model that came through the real loader."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = refine3d.load(save_checkpoint(state, Path(folder, "stand-in.pt")), device=device, precision=precision)
    model.encoder.groups = model.backbone.shape["groups"] = groups
    return model


def sphere(batch, points, seed=0):
    """Lumpy, different clouds in the unit ball."""
    generator = torch.Generator().manual_seed(seed)
    directions = F.normalize(torch.randn(batch, points, 3, generator=generator), dim=2)
    clouds = directions * torch.empty(batch, 1, 3).uniform_(0.3, 1, generator=generator)
    clouds -= clouds.mean(1, keepdim=True)
    return clouds / clouds.norm(dim=2).amax(1)[:, None, None]


def shots_of(clouds, device="cpu", renders=1):
    """The clouds as shots of four classes, with random embeddings for their sentences and renders."""
    z = F.normalize(torch.randn(4 + len(clouds) * renders, 512, generator=torch.Generator().manual_seed(1)), dim=1)
    z, labels = z.to(device), torch.arange(len(clouds), device=device) % 4
    return refine3d.Shots(clouds.to(device), labels, z[:4], z[4:].view(-1, renders, 512))


def fine_tuned(model, shots, config):
    """What `tune` gives for the model's encoder, as the harness runs it."""
    with devices.repeatable(model.backbone.device):
        return refine3d.tune(Quick(model.encoder, model.backbone.quick), shots, config)


class HashTowers(Towers):
    """Each sentence and picture gets a random direction that follows from its content."""

    def _cached(self, items, *_):
        generators = [torch.Generator().manual_seed(int(self.key(item)[:15], 16)) for item in items]
        return [F.normalize(torch.randn(512, generator=each), dim=0) for each in generators]


def cheap_towers():
    return mock.patch(
        "refine3d.harness.backbones.weights.openai_clip", lambda device: HashTowers("hash", "hash", device)
    )

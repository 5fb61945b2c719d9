"""Pre-trained weights: where each backbone's files are, and how a released checkpoint becomes our tensors."""

import argparse
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..errors import UserError
from ..settings import Source
from ..storage import digest, read_tensors
from .towers import SlipTowers, Towers, openai_clip

TINY = Path(__file__).parents[2] / "demo" / "tiny.safetensors"
# Data set repository, the folder to search first, and file name.
RELEASED = {
    "ulip2": ("auniquesun/Point-PRC", "pretrained-weights/ulip-2", "pointbert_ulip2.pt"),
    "ulip": ("auniquesun/Point-PRC", "pretrained-weights/ulip", "pointbert_ulip1.pt"),
    "ulip2-rgb": (
        "SFXX/ulip",
        "ULIP-2/pretrained_models",
        "ULIP-2-PointBERT-10k-xyzrgb-pc-vit_g-objaverse_shapenet-pretrained.pt",
    ),
}
SLIP = ("auniquesun/Point-PRC", "pretrained-weights/ulip", "slip_base_100ep.pt")
NAMES = (*RELEASED, "tiny")

# ULIP's name for each part of the point encoder, and ours.
RENAMED = {
    r"encoder\.first_conv\.0": "patches.fc1",
    r"encoder\.first_conv\.1": "patches.bn1",
    r"encoder\.first_conv\.3": "patches.fc2",
    r"encoder\.second_conv\.0": "patches.fc3",
    r"encoder\.second_conv\.1": "patches.bn3",
    r"encoder\.second_conv\.3": "patches.fc4",
    r"reduce_dim": "patches.out",
    r"pos_embed": "position",
    r"cls_pos": "cls_position",
    r"blocks\.(blocks\.\d+\.)(?:attn\.|mlp\.)?": r"\1",
}
TOWER_KEYS = (
    *("visual.", "image_projection"),
    *("token_embedding.", "positional_embedding", "transformer.", "ln_final.", "text_projection"),
)


@dataclass
class Backbone:
    name: str  # one of NAMES, or an absolute path
    shape: dict[str, int]  # the arguments of PointBERT
    state: dict[str, Tensor]
    towers: Towers
    device: torch.device
    precision: str

    @cached_property
    def identity(self) -> str:
        return digest(self.shape, self.towers.identity, *(self.state[key] for key in sorted(self.state)))

    def autocast(self) -> AbstractContextManager[object]:
        return devices.autocast(self.device, self.precision)

    def fill(self, encoder: torch.nn.Module, tuned: dict[str, Tensor]) -> None:
        """Load every tensor of the encoder, and leave none of the checkpoint's over."""
        try:
            encoder.load_state_dict(self.state | tuned)
        except RuntimeError as error:
            cause = " ".join(str(error).split()[6:])[:300]
            raise UserError(f"{self.name} is not a whole PointBERT of ULIP's: {cause}") from error


def open_backbone(name: str, source: Source) -> Backbone:
    device = devices.pick(source.device)
    if name in NAMES:
        path = TINY if name == "tiny" else _fetch(RELEASED[name], source.data_root)
    else:
        path = Path(name).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"{name!r} is neither a checkpoint file nor a backbone. Those are {', '.join(NAMES)}.")
        name = str(path)
    if path.suffix == ".safetensors":
        return Backbone(name, *_read_tiny(path), openai_clip(device), device, source.precision)

    checkpoint = read_checkpoint(path)
    state = _point_encoder(checkpoint, path)
    shape = _shape(state, path)

    @cache
    def slip() -> dict[str, Tensor]:
        """The towers inside the checkpoint, or else those of the SLIP file beside it or on the hub."""
        if own := _towers(checkpoint):
            return own
        beside = path.with_name(SLIP[2])
        return _towers(read_checkpoint(beside if beside.exists() else _fetch(SLIP, source.data_root)))

    towers: dict[int, Callable[[], Towers]] = {
        512: lambda: SlipTowers(slip, device),
        1280: lambda: Towers("ViT-bigG-14", "laion2b_s39b_b160k", device),
    }
    if shape["dim"] not in towers:
        raise UserError(f"{path} embeds in {shape['dim']} dimensions. ULIP's checkpoints use 512 or 1280.")
    return Backbone(name, shape, state, towers[shape["dim"]](), device, source.precision)


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The tensors of a file that ULIP or SLIP saved. Nothing in the file can run code."""
    scalar = np.float64().__reduce__()[0]  # the learning rate is a NumPy scalar, pickled under NumPy 1's name
    harmless = [argparse.Namespace, scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, np.dtypes.Float64DType]
    try:
        with torch.serialization.safe_globals(harmless):  # type: ignore[arg-type]
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a checkpoint of plain tensors, and loading it could run code.") from error
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or a tensor, each in its own way
        raise UserError(f"{path} is damaged or is not a checkpoint. Download it again. ({error})") from error
    state = saved.get("state_dict", saved) if isinstance(saved, dict) else None
    tensors = state.items() if isinstance(state, dict) else ()
    return {str(key).removeprefix("module."): value for key, value in tensors if isinstance(value, Tensor)}


def _fetch(file: tuple[str, str, str], root: Path) -> Path:
    from ..data.hub import fetch_file

    repo, under, filename = file
    return fetch_file(repo, filename, root.expanduser(), under)


def _read_tiny(path: Path) -> tuple[dict[str, int], dict[str, Tensor]]:
    """A backbone that demo/build.py wrote. The file states its own shape."""
    state, metadata = read_tensors(path)
    if "shape" not in metadata:
        raise UserError(f"{path} is not a backbone. For a tuned model, name its folder with --run.")
    return json.loads(metadata["shape"]), state


def _towers(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.float() for key, tensor in checkpoint.items() if key.startswith(TOWER_KEYS)}


def _point_encoder(checkpoint: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    if "pc_projection" not in checkpoint:
        what = "holds only SLIP's towers" if _towers(checkpoint) else "has no point encoder that is aligned with text"
        raise UserError(f"{path} {what}. Give a ULIP checkpoint such as {RELEASED['ulip2'][2]}.")
    state = {"projection.weight": checkpoint["pc_projection"].T}
    for key, tensor in checkpoint.items():
        if key.startswith("point_encoder."):
            ours = key.removeprefix("point_encoder.")
            for pattern, replacement in RENAMED.items():
                ours = re.sub(f"^{pattern}", replacement, ours)
            state[ours] = tensor.squeeze(2) if "_conv." in key and tensor.ndim == 3 else tensor
    return {key: (tensor.float() if tensor.is_floating_point() else tensor).clone() for key, tensor in state.items()}


def _shape(state: dict[str, Tensor], path: Path) -> dict[str, int]:
    """Variants differ in their input channels, their depth and their embedding's width."""
    if "patches.fc1.weight" not in state:
        raise UserError(f"{path} is ULIP with another point encoder than PointBERT. Give a PointBERT checkpoint.")
    (hidden, channels), (dim, pooled) = state["patches.fc1.weight"].shape, state["projection.weight"].shape
    depth = max(12, sum(key.endswith("qkv.weight") for key in state))
    sizes = {"channels": channels, "hidden": hidden, "width": pooled // 2, "depth": depth, "dim": dim}
    return sizes | {"groups": 512, "group_size": 32}


def downloads(names: Iterable[str], root: Path) -> list[str]:
    """A line for each file that these backbones would fetch. Touches no network."""
    from ..data.hub import local_file

    files = [RELEASED[name] for name in sorted(names) if name in RELEASED]
    files += [SLIP] if {"ulip", "ulip2"} & set(names) else []
    lines = [f"{name} from {repo}" for repo, _, name in files if not local_file(repo, name, root)]
    clip = {"tiny": "OpenAI CLIP ViT-B/16 (0.6 GB)", "ulip2-rgb": "OpenCLIP ViT-bigG/14 (10 GB)"}
    return lines + [f"{clip[name]}, unless it is cached" for name in names if name in clip]

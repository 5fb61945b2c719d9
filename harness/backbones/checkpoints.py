"""How a file that ULIP or SLIP saved becomes our tensors. Nothing in the file can run code."""

import pickle
import re
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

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
TOWER_TENSORS = 300  # SLIP's text tower has 149, and its image tower 151
# All that a pickle may really call: what rebuilds a dict of tensors.
TRUSTED = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class Inert:
    """Stands in for any other class or function that a training script pickled. It takes anything and does nothing."""

    def __init__(self, *_: object, **__: object) -> None: ...

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in TRUSTED:
            return type(name, (Inert,), {})
        real = super().find_class(module, name)  # wrapped, so that the pickle can call it but not alter it
        return type(name, (Inert,), {"__new__": lambda _, *arguments: real(*arguments)})


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """torch's `weights_only` would refuse the whole file for one unknown object, such as a path among its arguments."""
    pickles = SimpleNamespace(__name__="", Unpickler=TensorsOnly, load=lambda file, **_: TensorsOnly(file).load())
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        if zipped and any(name.endswith("constants.pkl") for name in zipfile.ZipFile(path).namelist()):
            raise ValueError("it is a TorchScript program")  # which torch.load would go on to run
        if not zipped and tarfile.is_tarfile(path):
            raise ValueError("it is a tar archive")
        saved = torch.load(path, "cpu", pickles, weights_only=False, mmap=zipped)
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or a tensor, each in its own way
        raise UserError(f"{path} is damaged or is not a checkpoint. Delete it and fetch it again. ({error})") from error
    state = saved.get("state_dict", saved) if isinstance(saved, dict) else None
    tensors = state.items() if isinstance(state, dict) else ()
    return {str(key).removeprefix("module."): value for key, value in tensors if isinstance(value, Tensor)}


def towers_in(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in checkpoint.items() if key.startswith(TOWER_KEYS)}


def point_encoder(checkpoint: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    if "pc_projection" not in checkpoint:
        what = "holds only SLIP's towers" if towers_in(checkpoint) else "has no point encoder that is aligned with text"
        raise UserError(f"{path} {what}. Give a ULIP checkpoint such as pointbert_ulip2.pt.")
    state = {"projection.weight": checkpoint["pc_projection"].T}
    for key, tensor in checkpoint.items():
        if key.startswith("point_encoder."):
            ours = key.removeprefix("point_encoder.")
            for pattern, replacement in RENAMED.items():
                ours = re.sub(f"^{pattern}", replacement, ours)
            state[ours] = tensor.squeeze(2) if "_conv." in key and tensor.ndim == 3 else tensor
    return {key: tensor.clone() for key, tensor in widened(state).items()}


def widened(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in state.items()}


def shape_of(state: dict[str, Tensor], path: Path) -> dict[str, int]:
    """Variants differ in their input channels, their depth and their embedding's width."""
    if "patches.fc1.weight" not in state:
        raise UserError(f"{path} is ULIP with another point encoder than PointBERT. Give a PointBERT checkpoint.")
    (hidden, channels), (dim, pooled) = state["patches.fc1.weight"].shape, state["projection.weight"].shape
    depth = max(12, sum(key.endswith("qkv.weight") for key in state))
    sizes = {"channels": channels, "hidden": hidden, "width": pooled // 2, "depth": depth, "dim": dim}
    return sizes | {"groups": 512, "group_size": 32}

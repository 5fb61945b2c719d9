"""Where each backbone's files are, and what is loaded from them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from refine3d import Encoder, PointBERT

from .. import devices, hub
from ..errors import UserError
from ..storage import digest_tensors, read_tensors, remembered, write_tensors
from . import checkpoints
from .towers import SlipTowers, Towers, big_clip, openai_clip

BUNDLED = {name: Path(__file__).parents[2] / "demo" / f"{name}.safetensors" for name in ("small", "tiny")}
# A data set repository, and the file's path there.
RELEASED = {
    "ulip2": ("auniquesun/Point-PRC", "pretrained-weights/ulip-2/pointbert_ulip2.pt"),
    "ulip": ("auniquesun/Point-PRC", "pretrained-weights/ulip/pointbert_ulip1.pt"),
    "ulip2-rgb": (
        "SFXX/ulip",
        "ULIP-2/pretrained_models/ULIP-2-PointBERT-10k-xyzrgb-pc-vit_g-objaverse_shapenet-pretrained.pt",
    ),
}
SLIP = ("auniquesun/Point-PRC", "pretrained-weights/ulip/slip_base_100ep.pt")
NAMES = (*RELEASED, *BUNDLED)
ENCODERS: dict[str, type[Encoder]] = {"PointBERT": PointBERT}


@dataclass
class Backbone:
    name: str  # one of NAMES, or an absolute path
    path: Path
    architecture: str  # the encoder's name in refine3d.ENCODERS
    shape: dict[str, int]  # its arguments
    state: dict[str, Tensor]
    towers: Towers
    device: torch.device
    precision: str  # for testing
    quick: str  # for training, which is most of the work and needs few digits
    points: int = 1024  # how many it expects in a cloud

    @cached_property
    def encoder_identity(self) -> str:
        return self._digest(self.shape)

    @cached_property
    def identity(self) -> str:
        """Of the encoder and the towers together."""
        return self._digest(self.shape, self.towers.identity)

    def _digest(self, *context: object) -> str:
        return remembered(str(context), [self.path], lambda: digest_tensors(self.state, *context))

    def build(self, tuned: dict[str, Tensor] | None = None) -> Encoder:
        """A frozen encoder. Every one of its tensors is loaded, and none of the checkpoint's is left over."""
        if self.architecture not in ENCODERS:
            raise UserError(f"{self.name} needs the encoder {self.architecture!r}. Add it to refine3d.ENCODERS.")
        with torch.random.fork_rng(devices=[]):
            encoder = ENCODERS[self.architecture](**self.shape)
        try:
            encoder.load_state_dict(self.state | (tuned or {}))
        except RuntimeError as error:
            cause = " ".join(str(error).split()[6:])[:300]
            raise UserError(f"{self.name} is not a whole {self.architecture}: {cause}") from error
        return encoder.to(self.device).eval().requires_grad_(False)


def open_backbone(name: str, data_root: Path, where: str, precision: str) -> Backbone:
    ours = name in BUNDLED or name.endswith(".safetensors")
    device = devices.pick(where, heavy=not ours)
    devices.keep_freed_memory()
    if name in NAMES:
        path = BUNDLED.get(name) or hub.fetch_file(*RELEASED[name], data_root)
    elif (path := Path(name).expanduser().resolve()).is_file():
        name = str(path)
    else:
        raise UserError(f"{name!r} is neither a checkpoint file nor a backbone. Those are {', '.join(NAMES)}.")
    quick = devices.quickest_precision(device) if precision == "auto" else precision
    # Small encoders are fast on any CPU, so there they give the same answer on all.
    engine = device, "fp32" if ours and device.type == "cpu" and precision == "auto" else quick, quick

    if ours:
        state, metadata = read_tensors(path)
        if "shape" not in metadata:
            raise UserError(f"{path} is not a backbone. For a tuned model, name its folder with --run.")
        architecture, shape = metadata.get("encoder", "PointBERT"), json.loads(metadata["shape"])
        return Backbone(name, path, architecture, shape, checkpoints.widened(state), openai_clip(device), *engine)

    checkpoint = checkpoints.read_checkpoint(path)
    state = checkpoints.point_encoder(checkpoint, path)
    shape = checkpoints.shape_of(state, path)
    if shape["dim"] == 1280:
        return Backbone(name, path, "PointBERT", shape, state, big_clip(device, quick), *engine, points=10_000)
    if shape["dim"] != 512:
        raise UserError(f"{path} embeds in {shape['dim']} dimensions. ULIP's checkpoints use 512 or 1280.")

    def tower_files() -> list[Path]:
        """As in Point-PRC, a tensor comes from the point file if it is there, and else from SLIP's."""
        if len(checkpoints.towers_in(checkpoint)) >= checkpoints.TOWER_TENSORS:
            return [path]
        beside = path.with_name(Path(SLIP[1]).name)
        return [beside if beside.exists() else hub.fetch_file(*SLIP, data_root), path]

    return Backbone(name, path, "PointBERT", shape, state, SlipTowers(tower_files, device), *engine)


def save_backbone(path: Path, encoder: nn.Module, shape: dict[str, int]) -> None:
    """Write an encoder that is aligned with OpenAI CLIP ViT-B/16, for --backbone. `shape` holds its arguments."""
    state = {key: tensor.cpu().contiguous() for key, tensor in encoder.state_dict().items()}
    write_tensors(Path(path), state, encoder=type(encoder).__name__, shape=json.dumps(shape))

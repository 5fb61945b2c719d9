"""What differs between a CPU and a GPU: whether it works, its precision, chunk sizes and where big tensors live."""

import ctypes
import math
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..kernels import onednn
from .errors import UserError
from .storage import cache_dir
from .terminal import say

HOST_BUDGET = 2 * 2**30  # bytes of stored features, or of activations, that may stay in host memory
# The values in a chunk's widest activation. A CPU is fastest while that stays in its cache, and a GPU when it is large.
CHUNK_VALUES = {"cpu": 2**22, "cuda": 2**29}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REMEDY = (
    "This torch may be too new for the card or its driver: update the driver, or install a torch built for an older "
    "CUDA, such as 12.6, as pytorch.org describes"
)

Tensors = tuple[Tensor, ...]


def pick(name: str = "auto") -> torch.device:
    """The device of that name. "auto" is a GPU that works if there is one; under torchrun, this process's own."""
    if name != "auto":
        return _probed(name)
    with warnings.catch_warnings(action="ignore"):  # about the driver, which the probe reports in fewer words
        gpus = torch.cuda.device_count()  # counts even those that this torch cannot use
    try:
        if gpus:
            return _probed(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}")
        if shutil.which("nvidia-smi") and not torch.version.cuda and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise UserError("this torch was built without CUDA. To use the GPU, install one that has it.")
    except UserError as error:
        say(f"Running on the CPU, which is far slower, because {error}")
    return _probed("mps" if torch.backends.mps.is_available() else "cpu")


def _probed(name: str) -> torch.device:
    """Allocating succeeds on a card that torch has no kernels for, so compute something."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(2, 2, device=name)
            (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().splitlines()[0].partition(". ")[0].rstrip(".")
        if "out of memory" in cause:
            raise torch.OutOfMemoryError(cause) from error
        remedy = REMEDY if name.startswith("cuda") and "ordinal" not in cause else "Name another with --device"
        raise UserError(f"torch {torch.__version__} cannot use device {name!r}: {cause}. {remedy}.") from error
    return ones.device


@cache
def quickest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    return "bf16" if device.type == "cpu" and onednn.has_bf16() else "fp32"


def keep_freed_memory() -> None:
    """Tell glibc not to hand each activation's pages back to the system, only to fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the option numbers in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@dataclass
class Engine:
    """Runs an encoder's layers on one device, in one of DTYPES."""

    device: torch.device
    precision: str
    quick: str  # for training, which is most of the work and needs few digits

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else str(self.device)

    @contextmanager
    def training(self) -> Iterator[None]:
        """The quick precision. CUDA also sums gradients in a fixed order, as a CPU does anyway."""
        precision, repeatable = self.precision, torch.are_deterministic_algorithms_enabled()
        self.precision = self.quick
        if self.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            self.precision = precision
            if self.device.type == "cuda":
                torch.use_deterministic_algorithms(repeatable)

    def map(self, function: Callable[[Tensors], Tensors], inputs: Tensors, encoder: Any) -> Tensors:
        """`function` on the rows of the inputs, a chunk at a time, with gradients as if it had taken all at once.

        Activations are kept for the backward pass as far as memory allows. The other chunks are computed again then.
        """
        depth = _depth_of_gradients(encoder) if torch.is_grad_enabled() else 0
        size = max(1, CHUNK_VALUES.get(self.device.type, 2**25) // (encoder.widest * max(1, depth)))
        room = _room_for_activations(self.device) if depth else 0

        def mixed(*some: Tensor) -> Tensors:
            # Gradients underflow in fp16, so there only frozen layers use it.
            enabled = self.precision == "bf16" or (self.precision == "fp16" and not depth)
            dtype = DTYPES[self.precision] if enabled else None
            with torch.autocast(self.device.type, dtype, enabled), onednn.quicker(self.device):
                return function(some)

        def counted(activation: Tensor) -> Tensor:
            nonlocal room
            room -= activation.numel() * activation.element_size()
            return activation.detach()

        def run(*some: Tensor) -> Tensors:
            if not depth:
                return mixed(*some)
            if room < 0:
                return checkpoint(mixed, *some, use_reentrant=False)
            with torch.autograd.graph.saved_tensors_hooks(counted, lambda activation: activation):
                return mixed(*some)

        outputs = [run(*some) for some in zip(*(tensor.split(size) for tensor in inputs), strict=True)]
        return tuple(map(torch.cat, zip(*outputs, strict=True))) if outputs[1:] else outputs[0]


def _depth_of_gradients(encoder: Any) -> int:
    """How many blocks the backward pass goes through. Layers before the blocks count for as much again."""
    tuned = [any(parameter.requires_grad for parameter in block.parameters()) for block in encoder.blocks]
    if all(parameter.requires_grad for parameter in encoder.parameters()):
        return 2 * len(tuned)
    return len(tuned) - tuned.index(True) if any(tuned) else 0


def _room_for_activations(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else HOST_BUDGET


def views_at_once(clouds: Tensor) -> int:
    """How many views of such clouds (B, N, channels) to draw and keep at a time."""
    return min(512, 2**22 // clouds.shape[1])


class Stash:
    """Several tensors' rows for each (shot, view), joined from chunks: on their device if they fit, else on disk."""

    def __init__(self, chunks: Iterable[Tensors], shape: tuple[int, ...]) -> None:
        self.wholes: list[Tensor] = []
        filled = 0
        for chunk in chunks:
            self.device = chunk[0].device
            self.wholes = self.wholes or [_allocate((*shape, *part.shape[1:]), self.device) for part in chunk]
            for whole, part in zip(self.wholes, chunk, strict=True):
                whole.flatten(0, 1)[filled : filled + len(part)] = part
            filled += len(chunk[0])

    def __getitem__(self, shots: Tensor) -> Tensors:
        rows = (whole.index_select(0, shots.to(whole.device)) for whole in self.wholes)
        return tuple(each.flatten(0, 1).to(self.device) for each in rows)


def _allocate(shape: tuple[int, ...], device: torch.device) -> Tensor:
    size = 4 * math.prod(shape)
    if device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] // 3:
        return torch.empty(shape, device=device)
    if size <= HOST_BUDGET:
        return torch.empty(shape, device="cpu" if device.type == "cuda" else device)
    cache_dir().mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(cache_dir()).free:
        raise UserError(f"views drawn once need {size / 1e9:.1f} GB free in {cache_dir()}. Set REFINE3D_CACHE.")
    with tempfile.TemporaryFile(dir=cache_dir()) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))

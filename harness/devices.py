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

from .errors import UserError
from .storage import cache_dir
from .terminal import say

HOST_BUDGET = 2 * 2**30  # bytes of stored features, or of activations, that may stay in host memory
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
    native = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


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

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else str(self.device)

    def map(self, function: Callable[[Tensors], Tensors], inputs: Tensors, encoder: Any) -> Tensors:
        """`function` on the rows of the inputs, a chunk at a time, with gradients as if it had taken all at once.

        Activations are kept for the backward pass as far as memory allows. The other chunks are computed again then.
        """
        tuned = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in encoder.parameters())
        depth = len(encoder.blocks)
        size = chunk_size(self.device, encoder.widest)

        def mixed(*some: Tensor) -> Tensors:
            # Gradients underflow in fp16, so there only frozen layers use it.
            enabled = self.precision == "bf16" or (self.precision == "fp16" and not tuned)
            with torch.autocast(self.device.type, DTYPES[self.precision] if enabled else None, enabled):
                return function(some)

        raise NotImplementedError(depth, size)

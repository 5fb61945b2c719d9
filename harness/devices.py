"""What differs between a CPU and a GPU: whether it works, its precision, chunk sizes and where big tensors live."""

import ctypes
import math
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..kernels import onednn
from .errors import UserError
from .storage import cache_dir
from .terminal import say

HOST_BUDGET = 2 * 2**30  # bytes of stored features, or of activations, that may stay in host memory
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REMEDY = (
    "This torch may be too new for the card or its driver: update the driver, or install torch 2.14, which is the last "
    "with builds for CUDA 12.6 and for older cards, as pytorch.org describes"
)


def pick(name: str = "auto", heavy: bool = False) -> torch.device:
    """The device of that name. "auto" is a GPU if there is one; under torchrun, this process's own.

    Where that GPU does not work, light work goes to the CPU. For `heavy` work the user has to say so.
    """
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
        if heavy:
            raise UserError(f"{error} Or give --device cpu, on which this backbone takes hours to train.") from error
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


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """CUDA sums gradients in a fixed order, as a CPU does anyway."""
    before = torch.are_deterministic_algorithms_enabled()
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.use_deterministic_algorithms(before)


def chunk_values(device: torch.device) -> int:
    """The values in a chunk's widest activation. A CPU is fastest while that fits its cache, a GPU when it is large.

    With the activations beside it, each takes about 8 bytes, so this comes to an eighth of a GPU at most.
    """
    if device.type == "cuda":
        return min(2**29, torch.cuda.get_device_properties(device).total_memory // 64)
    return 2**22 if device.type == "cpu" else 2**25


def room_for_activations(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else HOST_BUDGET


def allocate(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """On the device if it fits there with ease, else in host memory, else on disk."""
    size = 4 * math.prod(shape)
    if device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] // 4:
        return torch.empty(shape, device=device)
    if size <= HOST_BUDGET:
        return torch.empty(shape, device="cpu" if device.type == "cuda" else device)
    cache_dir().mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(cache_dir()).free:
        raise UserError(f"views drawn once need {size / 1e9:.1f} GB free in {cache_dir()}. Set REFINE3D_CACHE.")
    with tempfile.TemporaryFile(dir=cache_dir()) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))

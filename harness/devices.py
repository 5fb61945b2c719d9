"""What differs between a CPU and a GPU: precision, chunk sizes, the matrix product and where big tensors live."""

import ctypes
import math
import os
import platform
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import UserError
from .storage import cache_dir

HOST_BUDGET = 2 * 2**30  # bytes of stored features that may stay in host memory
ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def pick(name: str = "auto") -> torch.device:
    """The device of that name. "auto" is the GPU if there is one; under torchrun, this process's own."""
    if name == "auto" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use device {name!r}: {str(error).splitlines()[0]}. Try --device cpu.") from error


def keep_freed_memory() -> None:
    """Tell glibc not to hand each activation's pages back to the system, only to fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the option numbers in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Mixed precision where it was asked for, and by default on CUDA."""
    if precision == "auto" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        # These GPUs have no bf16, and fp16 gradients underflow, so only layers without gradients use it.
        return torch.autocast("cuda", torch.float16, enabled=not torch.is_grad_enabled())
    mixed = precision == "bf16" or (precision == "auto" and device.type == "cuda")
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Make CUDA sum gradients in a fixed order, as a CPU does anyway."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def chunk_size(device: torch.device, values_each: int) -> int:
    """How many items to work on at once, when the widest activation has `values_each` values for an item.

    A CPU is fastest while that activation stays in its cache. A GPU wants it as large as memory allows.
    """
    return max(1, {"cpu": 2**21, "cuda": 2**27}.get(device.type, 2**25) // values_each)


def slices(total: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, total, step)]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. In fp32 on a CPU with AVX-512, oneDNN computes it, because MKL uses that only on Intel's processors."""
    if ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() > 2**14 and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            _product(gradient, weight.T.contiguous()) if wanted[0] else None,
            _weight_gradient(gradient.contiguous(), x.contiguous()) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """gradient.T @ x. oneDNN reads its second factor transposed for free, so only the narrower one is copied."""
    if gradient.shape[1] <= x.shape[1]:
        return _product(gradient.T, x.T)
    return _product(x.T, gradient.T).T


class FastLinear(torch.overrides.TorchFunctionMode):
    """Inside this context, other libraries' models use `linear` too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))


class Stash:
    """Rows of several tensors, joined from chunks: on their device if they fit the budget there, else on disk."""

    def __init__(self, chunks: Iterable[tuple[Tensor, ...]], rows: int) -> None:
        self.wholes: list[Tensor] = []
        filled = 0
        for chunk in chunks:
            self.device = chunk[0].device
            self.wholes = self.wholes or [_allocate((rows, *part.shape[1:]), self.device) for part in chunk]
            for whole, part in zip(self.wholes, chunk, strict=True):
                whole[filled : filled + len(part)] = part
            filled += len(chunk[0])

    def __getitem__(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(whole.index_select(0, rows.to(whole.device)).to(self.device) for whole in self.wholes)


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

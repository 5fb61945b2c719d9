"""Chooses between a Triton kernel and its PyTorch twin, and holds what the twins need to be quick on a CPU."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

try:
    import triton.language as tl
    from triton import jit
except ImportError:
    tl = None

    def jit(kernel: Any = None, **options: Any) -> Any:
        """Leaves a kernel as a plain function, which nothing calls."""
        return kernel or jit


@jit
def probe_kernel(out: tl.tensor) -> None:
    tl.store(out, 1)


@functools.cache
def use_triton(device: torch.device) -> bool:
    """Whether Triton's kernels run on this device: an NVIDIA GPU from Ampere on, with a working tool chain."""
    if tl is None or device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    out = torch.empty(1, dtype=torch.int32, device=device)
    try:
        with torch.cuda.device_of(out):
            probe_kernel[(1,)](out, enable_fp_fusion=False)
    except Exception as error:  # A missing compiler, Python.h or libcuda each raise a different type.
        warnings.warn(f"Triton cannot launch kernels, so slower PyTorch code runs instead: {error}", stacklevel=2)
        return False
    return True


def check_clouds(clouds: Tensor) -> None:
    """A kernel believes the shape it is given, and would read past the end of a tensor of another."""
    if clouds.ndim != 3 or clouds.shape[2] < 3:
        raise ValueError(f"Expected clouds of shape (B, N, 3 or more), got {tuple(clouds.shape)}.")


def rows_per_chunk(length: int, on_cpu: bool = True) -> int:
    """How many rows of this length to work on at once: enough to hide the cost of a call, and on a CPU, in cache."""
    return max(1, (2**18 if on_cpu else 2**24) // max(1, length))


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def numpy_on_cpu(tensor: Tensor) -> Any:
    """A NumPy view of a CPU tensor, or else the tensor. NumPy's argmax and sort use SIMD, and PyTorch's do not."""
    return tensor.numpy() if tensor.is_cpu else tensor

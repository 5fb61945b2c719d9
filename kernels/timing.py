"""Time and peak memory of competing functions, taken in one run so that the machine treats them alike."""

import platform
import re
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .backend import use_triton


class Measurement(NamedTuple):
    seconds: float  # The median of the timed calls.
    peak: int  # The most bytes of tensors alive at once, beyond those that existed before the call.


def compare(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device | str,
    seconds: float = 1.0,
    rounds: int = 1,
    warm_ups: Mapping[str, Callable[[], object]] | None = None,
) -> dict[str, Measurement]:
    """Warms each function up, then calls them in turn, for at least this many seconds and rounds.

    Memory is measured in the warm-up. For a long function, `warm_ups` gives a shorter one that needs as much.
    """
    device = torch.device(device)
    peaks = {name: peak_memory(function, device) for name, function in (warm_ups or contenders).items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        for name, function in contenders.items():
            times[name].append(time_call(function, device))
        rounds -= 1
    return {name: Measurement(statistics.median(times[name]), peaks[name]) for name in contenders}


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Wall-clock seconds from an idle device to an idle device, launch costs included."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    function()
    return now() - start


def peak_memory(function: Callable[[], object], device: torch.device) -> int:
    if device.type != "cuda":
        with TensorBytes() as counter:
            function()
        return counter.peak
    function()  # The first call also compiles kernels and sets up workspaces.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    function()
    return torch.cuda.max_memory_allocated(device) - before


class TensorBytes(TorchDispatchMode):
    """Adds up the storage that operators return until it is freed. Scratch space inside an operator is not seen."""

    alive = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self.count(storage.nbytes())
            weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, change: int) -> None:
        self.alive += change
        self.peak = max(self.peak, self.alive)


def storages(tree: Any) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


def matmul_rate(device: torch.device | str, dtype: torch.dtype = torch.float32, seconds: float = 0.5) -> float:
    """Floating-point operations a second in a large square matrix product: about the best this machine can do."""
    device = torch.device(device)
    side = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    timing = compare({"matmul": lambda: matrix @ matrix}, device, seconds)["matmul"]
    return 2 * side**3 / timing.seconds


def machine(device: torch.device | str) -> str:
    """The hardware and versions that a figure was measured with."""
    device, cpuinfo = torch.device(device), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = f"{model[1] if model else platform.processor() or platform.machine()}, {torch.get_num_threads()} threads"
    if device.type != "cpu":
        hardware = f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type} on {hardware}"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}"
    if use_triton(device):
        import triton

        versions += f", Triton {triton.__version__}"
    return f"{hardware}; {versions}"

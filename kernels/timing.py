"""Times competing functions in turns, so that the machine treats them alike."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Contenders = Mapping[str, Callable[[], object]]


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Wall-clock seconds from an idle device to an idle device, launch costs included."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    function()
    return now() - start


def compare(
    contenders: Contenders, device: torch.device, seconds: float, warm_ups: Contenders | None = None
) -> dict[str, float]:
    """Each one's median time, over at least one round and so many seconds. A long one can have a shorter warm-up."""
    for function in (warm_ups or contenders).values():
        function()
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < deadline:
        rounds.append({name: time_call(function, device) for name, function in contenders.items()})
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def machine(device: torch.device) -> str:
    """The hardware and versions that a figure was measured with."""
    hardware = f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
    if device.type != "cpu":
        hardware = f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type} on {hardware}"
    return f"{hardware}; Python {platform.python_version()}, torch {torch.__version__}"

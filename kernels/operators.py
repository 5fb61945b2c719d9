"""Registers a function as a PyTorch operator, which `torch.compile` and `torch.export` record as one opaque step."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Tensor]

# Named after the package, as in `torch.ops.refine3d_kernels`, so that a copy of this folder runs its own code.
NAMESPACE = re.sub(r"\W|^(?=\d)", "_", str(__package__), flags=re.ASCII)


def operator(name: str, signature: str, empty: Function) -> Callable[[Callable[..., None]], Function]:
    """Turns `fill(out, *arguments)` into an operator that takes the arguments and returns `out`.

    `empty(*arguments)` checks shapes and allocates `out`. It reads no values, so it is all that a fake tensor needs.
    `torch.library.custom_op` would do as well, but it costs more on each call, and imports the compiler on the first.
    """

    def register(fill: Callable[..., None]) -> Function:
        def run(*arguments: Any) -> Tensor:
            out = empty(*arguments)
            if out.numel():
                fill(out, *arguments)
            return out

        operators, full_name = getattr(torch.ops, NAMESPACE), f"{NAMESPACE}::{name}"
        if not hasattr(operators, name):  # A name can be defined only once, but a module can be imported again.
            torch.library.define(full_name, f"{signature} -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
            torch.library.impl(full_name, "Meta", empty)
            torch.library.impl(full_name, ["cpu", "cuda"], run)
            torch.library.impl(full_name, "default", functools.partial(by_way_of_cpu, run))
        return getattr(operators, name).default

    return register


def by_way_of_cpu(run: Function, *arguments: Any) -> Tensor:
    """Keys and random words need all 64 bits of an int64. On Apple GPUs `topk`, for one, silently drops half."""
    on_cpu = [argument.cpu() if isinstance(argument, Tensor) else argument for argument in arguments]
    return run(*on_cpu).to(arguments[0].device)

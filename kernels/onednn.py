"""Quicker routes for two of PyTorch's functions, on a CPU with AVX-512 and bf16.

In fp32 a linear layer goes through MKL, which is half as fast as oneDNN on AMD's processors. In bf16 the fused
attention takes almost three times as long as its formula does.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEW_PRODUCTS = 2**22  # below this, the detour costs more than it saves


@cache
def has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)


def quicker(device: torch.device) -> AbstractContextManager[Any]:
    """A context for any model's layers."""
    return Routes() if device.type == "cpu" and has_bf16() else nullcontext()


class Routes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a compiler chooses its own routes
            return func(*args, **kwargs)
        if func is F.linear and not kwargs and not torch.is_grad_enabled():
            return linear(*args)
        if func is F.scaled_dot_product_attention and len(args) == 3 and args[0].dtype == torch.bfloat16:
            options = {name for name, value in kwargs.items() if isinstance(value, Tensor) or value}
            if options <= {"scale"}:
                return attention(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    in_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not in_fp32 or weight.ndim != 2 or x.numel() * len(weight) < FEW_PRODUCTS:
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """bf16 has the range of fp32, so a softmax seldom needs its maximum taken off, and can be divided afterwards."""
    scale, k = q.shape[-1] ** -0.5 if scale is None else scale, k.contiguous().mT
    if not torch.is_grad_enabled():
        weights = ((q * (scale / math.log(2))).contiguous() @ k).exp2_()
        total = weights.sum(-1, keepdim=True)
        if total.log2().abs().max() < 100:
            return (weights @ v).div_(total)
    return ((q * scale).contiguous() @ k).softmax(-1) @ v

"""Quicker routes for two of PyTorch's functions, on a CPU with AVX-512 and bf16.

A linear layer lays its weight out for the processor anew at every call, which is a third of its time, and in fp32 it
goes through MKL, which is half as fast as oneDNN on AMD's processors. The fused attention takes almost three times as
long in bf16 as its formula does.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

FEW_PRODUCTS = 2**22  # below this, the detour costs more than it saves
_PACKED = WeakIdKeyDictionary()  # for each weight: a checksum of its rows, and its copy in oneDNN's layout


@cache
def has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def quicker(device: torch.device) -> AbstractContextManager[Any]:
    """A context for any model's layers. Their weights must not change inside it, but may before it is made again."""
    return Routes() if device.type == "cpu" and has_bf16() else nullcontext()


class Routes(TorchFunctionMode):
    def __init__(self) -> None:
        self.checked = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and not torch.is_grad_enabled():
            return self.linear(*args)
        if func is F.scaled_dot_product_attention and len(args) == 3 and args[0].dtype == torch.bfloat16:
            options = {name for name, value in kwargs.items() if isinstance(value, Tensor) or value}
            if options <= {"scale"}:
                return attention(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if dtype not in (torch.float32, torch.bfloat16) or weight.ndim != 2 or x.numel() * len(weight) < FEW_PRODUCTS:
            return F.linear(x, weight, bias)
        if (packed := self.checked.get(weight)) is None or packed.dtype != dtype:
            packed = self.checked[weight] = _packed(weight, dtype)
        bias = bias if bias is None else bias.to(dtype)
        return torch.ops.mkldnn._linear_pointwise(x.to(dtype).contiguous(), packed, bias, "none", [], "")


def _packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """An edit through `.data` leaves no trace in a tensor's version, so it is the values that are compared."""
    checksum = torch.cat([weight.sum(1), weight[0]])
    known, packed = _PACKED.get(weight, (None, None))
    if packed is None or packed.dtype != dtype or not checksum.equal(known):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 512)
        _PACKED[weight] = checksum, packed
    return packed


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (q.contiguous() @ k.contiguous().mT).softmax(-1) @ v

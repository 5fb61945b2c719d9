"""A stack of refine3d.py's blocks on a GPU under autocast, with fewer passes over memory.

Each sum waits for the layer norm that reads it, and without gradients the GELU is part of the product before it.
"""

import functools
import inspect
import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import HEAD_WIDTH, attention
from .backend import use_triton
from .norm import WIDEST, add_norm

FUSED = 3899098064  # `checksum` of the block that `fused` repeats, so that whoever edits that block runs their own code


def suits(blocks: nn.ModuleList, x: Tensor) -> bool:
    """Whether `fused` can stand in for these blocks."""
    if torch.compiler.is_compiling() or not (use_triton(x.device) and torch.is_autocast_enabled(x.device.type)):
        return False
    return x.shape[2] <= WIDEST and all(map(unchanged, blocks))


def unchanged(block: Any) -> bool:
    """Nothing that `fused` would pass over has been edited, replaced or hooked."""
    if checksum(type(block).forward, getattr(type(block), "attention", None)) != FUSED:
        return False
    layers = block.norm1, block.norm2, block.fc1
    usual = [type(layer).forward for layer in layers] == [nn.LayerNorm.forward, nn.LayerNorm.forward, nn.Linear.forward]
    usual = usual and block.HEAD_WIDTH == HEAD_WIDTH and all(layer.bias is not None for layer in layers)
    return usual and not any(map(hooked, (block, *layers)))


@functools.cache
def checksum(*methods: Any) -> int | None:
    try:
        return zlib.crc32("".join(map(inspect.getsource, methods)).encode())
    except (OSError, TypeError):  # it has no source
        return None


def hooked(layer: nn.Module) -> bool:
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return any(hooks) or "forward" in vars(layer)


def fused(blocks: Any, x: Tensor, position: Tensor) -> Tensor:
    """(B, T, W) -> (B, T, W), with the position added before each block."""
    terms = [x]
    for block in blocks:
        x, normed = add_norm(block.norm1, *terms, position)
        x, normed = add_norm(block.norm2, x, block.proj(attention(block.qkv(normed))))
        terms = [x, block.fc2(gelu_of(block.fc1, normed))]
    return sum(terms[1:], terms[0])


def gelu_of(layer: nn.Linear, x: Tensor) -> Tensor:
    """cuBLAS has the GELU's tanh form, which is within 0.0005 of the exact one."""
    if torch.is_grad_enabled():
        return F.gelu(layer(x))
    weight, bias = layer.weight.to(x.dtype), layer.bias.to(x.dtype)
    return torch._addmm_activation(bias, x.flatten(0, 1), weight.T, use_gelu=True).unflatten(0, x.shape[:2])

"""CUDA graphs. For a few clouds, launching the encoder's 300 kernels takes longer than running them."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from refine3d import PointBERT

from ..kernels.backend import use_triton
from ..kernels.transformer import hooked

MOST_CLOUDS, MOST_GRAPHS = 16, 8
GRAPHS: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()  # outside each encoder, since `tune` copies it


def replayed(encoder: Any, embed: Callable[[Tensor], Tensor], clouds: Tensor) -> Tensor:
    """From its third call on the same encoder and sizes, `embed` is one launch. It still reads the current weights."""
    if len(clouds) > MOST_CLOUDS or not use_triton(clouds.device) or not (key := _key(encoder, clouds)):
        return embed(clouds)
    known = GRAPHS.setdefault(encoder.inner, {})
    if isinstance(calls := known.get(key, 0), int):
        known[key] = calls + 1
        if calls < 2 or sum(map(callable, known.values())) >= MOST_GRAPHS:
            return embed(clouds)
        known[key] = _record(embed, clouds)
    return known[key](clouds)


def _key(encoder: Any, clouds: Tensor) -> object:
    """All that a recording takes for granted. None where it would skip gradients, or Python code that is not ours."""
    if type(encoder.inner) is not PointBERT or torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    facts = [clouds.shape, encoder.precision, *(each for each in vars(encoder.inner).values() if isinstance(each, int))]
    for module in encoder.inner.modules():
        if hooked(module):
            return None
        facts += [tensor.data_ptr() for tensor in module._parameters.values() if tensor is not None]
    return tuple(facts)


def _record(function: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    graph, given = torch.cuda.CUDAGraph(), example.clone()
    with torch.cuda.device(example.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = function(given)

    def replay(clouds: Tensor) -> Tensor:
        given.copy_(clouds)
        graph.replay()
        return result.clone()

    return replay

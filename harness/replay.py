"""CUDA graphs. For a few clouds, launching the encoder's 300 kernels takes longer than running them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..kernels.backend import use_triton

MOST_CLOUDS, MOST_GRAPHS = 16, 8
Embed = Callable[[Sequence[Any], Tensor], Tensor]


def replayed(embed: Embed) -> Embed:
    """From its third call on the same models and sizes, `embed` is one launch. It still reads the current weights."""
    graphs: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()

    @functools.wraps(embed)
    def wrapper(models: Sequence[Any], clouds: Tensor) -> Tensor:
        if len(clouds) > MOST_CLOUDS or not use_triton(clouds.device) or not (key := _key(models, clouds)):
            return embed(models, clouds)
        known = graphs.setdefault(models[0], {})
        if isinstance(calls := known.get(key, 0), int):
            known[key] = calls + 1
            if calls < 2 or sum(map(callable, known.values())) >= MOST_GRAPHS:
                return embed(models, clouds)
            known[key] = _record(lambda given: embed(models, given), clouds)
        return known[key](clouds)

    return wrapper


def _key(models: Sequence[Any], clouds: Tensor) -> object:
    """All that a recording takes for granted. None where it would skip Python code that is not ours."""
    facts: list[object] = [clouds.shape, models[0].frozen, models[0].backbone.engine.precision]
    for model in models:
        if type(model.encoder).__name__ != "PointBERT" or torch.is_inference_mode_enabled():
            return None
        facts += [value for value in vars(model.encoder).values() if isinstance(value, int)]
        for module in model.encoder.modules():
            if module._forward_hooks or module._forward_pre_hooks:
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

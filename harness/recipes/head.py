"""A head that describes each class by its shots, and the cross-validation that says how far to trust it."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from refine3d import Config, Encoder

from . import poses

WEIGHTS = (0, 0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)  # that a source of logits can be given
LEAD = 5  # by how many logits a typical class leads its nearest rival, at a weight of 1
ROUNDING = 0.02  # differences under this share of a feature may be no more than bf16's
STRAYING = 3  # nats that it costs to give a source a weight that is 1 off its usual one
MISLABELLED = 0.05  # the share of shots that may be wrong, so that none of them decides alone
# Features, by the hash of their view. The folds, the test, `unknown` and the check of labels look at the same views.
MEMORY: ContextVar[dict[int, Tensor]] = ContextVar("features")
MOST_REMEMBERED = 2**26  # values, or 256 MB


@contextmanager
def remembering() -> Iterator[None]:
    """For the length of one run, which has one untuned encoder."""
    token = MEMORY.set({})
    try:
        yield
    finally:
        MEMORY.reset(token)


@contextmanager
def listening(encoder: Encoder) -> Iterator[list[list[Tensor]]]:
    """For each block, the mean and the maximum over its tokens of each batch that goes through it meanwhile."""

    def hear(heard: list[Tensor], block: object, inputs: object, x: object) -> None:
        if isinstance(x, Tensor):
            tokens = F.layer_norm(x.float(), x.shape[-1:]).reshape(len(x), -1, x.shape[-1])
            heard.append(torch.cat([tokens.mean(1), tokens.amax(1)], dim=1))

    each: list[list[Tensor]] = [[] for _ in encoder.blocks]
    with ExitStack() as hooks:
        for block, heard in zip(encoder.blocks, each, strict=True):
            hooks.enter_context(block.register_forward_hook(partial(hear, heard)))
        yield each


def joined(heard: list[list[Tensor]], views: Tensor, z: Tensor) -> Tensor:
    """All that the head reads of each view: every block that gave it a row, then the embedding. -> (B, F)"""
    features = torch.cat([*(torch.cat(each) for each in heard if sum(map(len, each)) == len(z)), z], dim=1)
    if len(memory := MEMORY.get({})) * features.shape[1] < MOST_REMEMBERED:
        memory |= zip(_hashes(views), features.cpu(), strict=True)
    return features


def _hashes(views: Tensor) -> list[int]:
    return [hash(view.tobytes()) for view in views.cpu().numpy()]


@torch.no_grad()
def features_of(untuned: Encoder, clouds: Tensor, views: int, upright: bool, config: Config) -> Tensor:
    """Of the first K views of the clouds, once they stand in that way. -> (S, K, F) on the CPU"""
    rows, found = [], ChainMap[int, Tensor]({}, MEMORY.get({}))
    for k, some in itertools.product(range(views), poses.stood(clouds, upright).split(256)):
        keys = _hashes(seen := poses.view(some, k, upright, config))
        if new := {key: row for row, key in enumerate(keys) if key not in found}:
            with listening(untuned) as heard:
                z = untuned(seen := seen[[*new.values()]])
            found.update(zip(new, joined(heard, seen, z).cpu(), strict=True))
        rows += [found[key] for key in keys]
    return torch.stack(rows).unflatten(0, (views, -1)).transpose(0, 1)


def scale_of(features: Tensor) -> Tensor:
    """The mean and the deviation of each feature over the shots (S, K, F). -> (2, F)"""
    deviation, mean = torch.std_mean(features, (0, 1), correction=0)
    return torch.stack([mean, deviation + ROUNDING * mean.abs() + 1e-6])


def scaled(features: Tensor, scale: Tensor) -> Tensor:
    """Standardised and then brought to one length, since the way in which a shape is odd says more than how odd."""
    return F.rms_norm((features - scale[0]) / scale[1], features.shape[-1:], eps=0.1)


def gaussians(x: Tensor, labels: Tensor, classes: int, floor: float | None = None) -> Tensor:
    """Each class as a Gaussian around its shots x (S, K, F). All share a covariance, so the logits are linear in x.

    Returns those maps (C, F + 1), with the bias last. They are log-likelihoods if `floor` gives the least variance.
    Otherwise x is `scaled`, and the logits, which would be far too sure of themselves, are tempered.
    """
    center, width = x.mean((0, 1)), x.shape[2]
    x = x - center
    means = F.normalize(F.one_hot(labels, classes).float(), p=1, dim=0).T @ x.mean(1)  # (C, F)
    # An answer rests on one view or on the mean of several, so views count at half their distance from that mean.
    spread = ((x + x.mean(1, keepdim=True)) / 2 - means[labels, None]).flatten(0, 1)
    spread /= math.sqrt(len(spread))
    ball = floor or spread.square().sum() / width / 4 + 0.01  # there are few shots, so shrink towards a ball
    if len(spread) < width:  # the same by Woodbury's identity, with the smaller matrix
        inner = torch.linalg.solve(spread @ spread.T + ball * torch.eye(len(spread)), spread @ means.T)
        weight = (means - inner.T @ spread) / ball
    else:
        weight = torch.linalg.solve(spread.T @ spread + ball * torch.eye(width), means.T).T
    bias = -(weight * means).sum(1) / 2
    maps = torch.column_stack([weight, bias - weight @ center])
    at_means = means @ weight.T + bias  # (C, C)
    leads = (at_means.diagonal()[:, None] - at_means).fill_diagonal_(math.inf).amin(1)
    return maps if floor else maps * LEAD / leads.median().clamp(min=1)


def logits(x: Tensor, maps: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1) @ maps.T


def held_out(x: Tensor, labels: Tensor, folds: Tensor, classes: int, floor: float | None = None) -> Tensor:
    """Each shot's logits (S, C), from a head that was fitted to the other folds."""
    out = x.new_zeros(len(x), classes)
    for here in (folds == fold for fold in folds.unique()):
        if not here.all():
            out[here] = logits(x[here].mean(1), gaussians(x[~here], labels[~here], classes, floor))
    return out


def judged(labels: Tensor, folds: Tensor) -> Tensor:
    """Which shots have a fellow of their class in another fold. Cross-validation can say nothing of the others."""
    counts = F.one_hot(labels).T.float() @ F.one_hot(folds).float()  # (C, folds)
    return counts.sum(1)[labels] > counts[labels, folds]


def weigh(sources: Sequence[tuple[Tensor, float]], labels: Tensor) -> tuple[float, list[float]]:
    """The weights under which a sum of held-out logits (S, C) best explains the labels, and its cost in nats.

    Each source comes with its usual weight. Straying from that costs a little too, so few shots leave it there.
    """
    each, usual = torch.stack([logits for logits, _ in sources], dim=2), torch.tensor([weight for _, weight in sources])
    trials = []
    for weights in itertools.product(*(WEIGHTS if logits.any() else [0] for logits, _ in sources)):
        right = (each @ each.new_tensor(weights)).softmax(1)[torch.arange(len(labels)), labels]
        cost = -((1 - MISLABELLED) * right + MISLABELLED / each.shape[1]).log().sum()
        trials.append((float(cost + STRAYING * (torch.tensor(weights) - usual).square().sum()), list(weights)))
    return min(trials)

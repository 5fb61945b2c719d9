"""A second opinion on the label of each of a user's files, from a head that was fitted to the others."""

from typing import Any

import torch
from torch import Tensor

from refine3d import Encoder

from ..data.task import Task, folds_of
from ..recipes import head, plus, poses

PASSES = 600  # through the encoder, that may be spent on further views where there are few files
ODDS, MOST = 3, 15  # another class must be so many times as probable as the label; and so many files are named


def opinions(task: Task, encoder: Encoder, upright: bool, z_text: Tensor) -> list[dict[str, Any]]:
    """For each file: its id and label, the likeliest class, that one's probability, and its odds against the label."""
    parts, device = task.everything, next(encoder.parameters()).device
    labels, ids = torch.cat([part.labels for part in parts]), [name for part in parts for name in part.ids]
    folds = folds_of(labels, [group for part in parts for group in part.groups])
    views, features, sizes = max(1, min(plus.VIEWS, PASSES // len(ids))), [], []
    for clouds, radii in (batch for part in parts for batch in part.batches(512, device, "checking")):
        features.append(head.features_of(encoder, clouds, views, upright, task.config).mean(1, keepdim=True))
        sizes.append(plus.log_sizes(poses.stood(clouds, upright), radii, upright).cpu()[:, None])
    sources = plus.held_out(torch.cat(features), torch.cat(sizes), z_text, labels, folds, upright, task.config)
    judged = head.judged(labels, folds)
    weights = head.weigh([(each[judged], usual) for each, usual in sources], labels[judged])[1]
    chances = torch.stack([w * each for w, (each, _) in zip(weights, sources, strict=True)]).sum(0).log_softmax(1)
    best, classes = chances.max(1)
    odds = ((best - chances[torch.arange(len(ids)), labels]) * judged).exp()
    rows = zip(ids, labels.tolist(), classes.tolist(), best.exp().tolist(), odds.tolist(), strict=True)
    names = task.classes
    return [{"id": i, "label": names[y], "opinion": names[c], "confidence": p, "odds": o} for i, y, c, p, o in rows]


def most_doubted(opinions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((each for each in opinions if each["odds"] > ODDS), key=lambda each: -each["odds"])[:MOST]

"""Tip-Adapter (Zhang et al., 2022): nothing is trained, and each shot speaks for its class as far as it is near."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import refine3d

from . import head
from .baseline import Baseline, merit
from .paper import Learned, Lesson, Question, Verdict
from .plus import reordered

USUAL = 1.17, 1.0  # alpha and beta, where no shot has a fellow to be judged by


@dataclass(frozen=True, kw_only=True)
class Cache(Baseline):
    """Add to each class's logit what a cache of its shots says, then test that."""

    reads: ClassVar[set[str]] = {"views", "scale", "jitter"}

    recipe: str = "cache"  # Tip-Adapter; a name without shots is zero-shot
    views: int = 10  # of each shot, whose mean embedding is its key; 0 takes the clouds as they are
    temperature: float = 0.01  # it divides the cosine to a class's sentences
    most_alpha: float = 50.0  # the cache's weight is searched in 20 steps from 0.1 to this
    most_beta: float = 50.0  # its sharpness is searched in 200 steps from 0.1 to this

    @torch.no_grad()
    def learn(self, lesson: Lesson) -> Learned:
        shots, labels, folds = lesson.shots, lesson.shots.labels.cpu(), lesson.folds
        z = refine3d.embed_views(lesson.encoder, shots.clouds, range(1 + self.views), self).cpu()  # (S, 1 + K, D)
        keys, values = F.normalize(z[:, -max(1, self.views) :].mean(1), dim=1), F.one_hot(labels).float()

        (alpha, beta), chosen = USUAL, "Nothing was chosen by the shots"
        if (judged := head.judged(labels, folds)).any():
            by_text = z[judged, 0] @ shots.z_text.cpu().T / self.temperature
            cosines = (z[judged, 0] @ keys.T).masked_fill(folds[judged, None] == folds, -torch.inf)  # other folds only
            alphas = torch.linspace(0.1, self.most_alpha, 21)[:-1].tolist()
            trials: dict[tuple[float, float], tuple[int, float]] = {}
            for beta in torch.linspace(0.1, self.most_beta, 201)[:-1].tolist():
                by_shots = recalled(cosines, values, beta)
                trials |= {(alpha, beta): merit(by_text + alpha * by_shots, labels[judged]) for alpha in alphas}
            (alpha, beta), chosen = max(trials, key=trials.__getitem__), "The shots chose"
        tensors = {"keys": keys, "values": alpha * values, "beta": torch.tensor(beta)}
        return Learned(lesson.encoder, tensors, chosen=f"{chosen}: alpha = {alpha:.3g}, beta = {beta:.3g}.")

    def answer(self, learned: Learned, question: Question) -> Verdict:
        z, known, tensors = question.untuned(question.clouds), question.taught >= 0, learned.tensors
        by_text = z @ question.z_text.T / self.temperature
        by_shots = recalled(z @ tensors["keys"].T, tensors["values"], tensors["beta"])
        probabilities = reordered(by_text, known, by_text[:, known] + by_shots[:, question.taught[known]]).softmax(1)
        return Verdict(probabilities, probabilities[:, None], z)


def recalled(cosines: Tensor, values: Tensor, beta: Tensor | float) -> Tensor:
    """The cosines (B, S) to the keys -> for each class, the sum over its shots of exp(-beta (1 - cosine)). (B, C)"""
    return (-beta * (1 - cosines)).exp() @ values

"""The linear probe of CLIP (Radford et al., 2021), with the search for its penalty from CoOp (Zhou et al., 2022)."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from . import head
from .baseline import Baseline, merit
from .paper import Learned, Lesson, Question, Verdict
from .plus import reordered

POWERS = -2.0, 0.0, 2.0, 4.0, 6.0  # of 10, for C. On unit embeddings, less only shrinks the logits into rounding.
USUAL = 2.0  # where no shot has a fellow to be judged by


@dataclass(frozen=True, kw_only=True)
class Probe(Baseline):
    """Fit a logistic regression to the frozen embeddings of the shots, then test it."""

    recipe: str = "probe"  # a linear probe; a name without shots is zero-shot

    def learn(self, lesson: Lesson) -> Learned:
        with torch.no_grad():
            z, labels, folds = lesson.encoder(lesson.shots.clouds).cpu(), lesson.shots.labels.cpu(), lesson.folds
        judged, (distinct, own) = head.judged(labels, folds), folds.unique(return_inverse=True)

        @cache
        def held_out(power: float) -> tuple[int, float]:
            maps = regressions(z, labels, distinct[:, None] != folds, 10**power)
            logits = (F.pad(z, (0, 1), value=1) @ maps.mT)[own, torch.arange(len(z))]
            return merit(logits[judged], labels[judged])

        power, chosen = USUAL, "Nothing was chosen by the shots"
        if judged.any():
            power, chosen = max(POWERS, key=held_out), "The shots chose"
            ends = [power - 1.0, power + 1.0]
            for _ in range(8):  # the worse end moves to the middle
                power = max(ends, key=held_out)
                ends = [power, sum(ends) / 2]
        maps = regressions(z, labels, torch.ones(1, len(z)), 10**power)[0]
        return Learned(lesson.encoder, {"probe": maps}, chosen=f"{chosen}: C = {10**power:.3g}.")

    def answer(self, learned: Learned, question: Question) -> Verdict:
        z, known = question.untuned(question.clouds), question.taught >= 0
        ranks = head.logits(z, learned.tensors["probe"])[:, question.taught[known]]
        probabilities = reordered(z @ question.z_text.T / self.temperature, known, ranks).softmax(1)
        return Verdict(probabilities, probabilities[:, None], z)


def regressions(z: Tensor, labels: Tensor, subsets: Tensor, c: float) -> Tensor:
    """For each subset (F, S) of the shots z (S, D), the map (F, C, D + 1) with its bias last that minimises

    c * (the sum of the cross-entropies) + |weights|^2 / 2.
    """
    # L-BFGS needs far fewer steps on the shots' principal axes, each scaled by about the objective's curvature there.
    center, members = z.mean(0), F.one_hot(labels).float()
    _, spreads, axes = torch.linalg.svd(z - center, full_matrices=False)
    axes = axes / (spreads[:, None].square() / len(z) + 100 / c / len(z)).sqrt()
    x, penalty = F.pad((z - center) @ axes.T, (0, 1), value=1), F.pad(axes.square().sum(1), (0, 1)) / c
    maps = torch.zeros(len(subsets), members.shape[1], x.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([maps], max_iter=1000, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        entropies = -((maps @ x.T).log_softmax(1) * members.T).sum(1)  # (F, S)
        loss = ((entropies * subsets).sum() + (maps.square() * penalty).sum() / 2) / len(z)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    weights = maps.detach()[..., :-1] @ axes
    return torch.cat([weights, maps.detach()[..., -1:] - weights @ center[:, None]], dim=2)

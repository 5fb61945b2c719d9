"""`plus`, which is ours and not the paper's: the shots describe their classes too, and say what is to be trusted."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

import refine3d
from refine3d import Batch, Config

from ..errors import UserError
from . import head, poses
from .paper import Learned, Lesson, Question, Recipe, Verdict, under_both

VIEWS = 4  # of each shot, for the head
FEWEST = 8  # shots that cross-validation can judge. With fewer, nothing is chosen.
TUNED = 2  # how much more the text weighs after tuning than cross-validation, which comes before, found it to
SIZE_VARIANCE = 0.05**2  # the least that is assumed of a class's log-size


class Trial(NamedTuple):
    cost: float
    weights: list[float]  # of the text, the head and the size
    upright: bool
    features: Tensor  # (S, K, F)
    sizes: Tensor


@dataclass(frozen=True, kw_only=True)
class Plus(Recipe):
    """Adapt a backbone by our own recipe, then test it."""

    recipe: str = "plus"  # the default for your own data; for the published one, see --recipe paper --help
    # 1. Let the shots describe their classes too. They choose how objects stand, and how far the text is trusted.
    head: float = 1.0  # a factor on the weight that the shots give the Gaussian head; 0 turns it off
    use_size: bool = False  # all files are in the same real unit, so the head may use each object's size
    # 2. Stay close to the untuned encoder. That replaces the renders, and allows a short schedule with Adam.
    distill: float = 5.0  # weight of the cosine distance to the untuned encoder's embedding of the same view
    alpha: float = 0.0  # weight of the image loss
    views: int = 8  # K, views of each shot; 0 trains on the clouds as they are
    views_once: bool = True  # draw the views once, so that the frozen layers run once and not every epoch
    epochs: int = 6  # passes over the shots
    batch_size: int = 8  # B, objects in a step, each with all its views
    lr: float = 0.001  # Adam's first learning rate
    momentum: float = 0.9  # Adam's beta 1
    # 3. Average the views, since a vote throws away how sure each one is, and stop when the answer is clear.
    test_views: int = 4  # the most views of a test shape, the cloud itself among them
    top: int = 1024  # how many of the most confident views are kept; by default all
    aggregate: Literal["vote", "mean"] = "mean"  # how the kept views decide
    sure: float = 5.0  # no more views once the best class is this many times as probable as the next; 0 takes them all

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, self.lr, (self.momentum, 0.999), weight_decay=self.weight_decay)

    def losses(self, z: Tensor, batch: Batch) -> dict[str, Tensor]:
        return super().losses(z, batch) | {"distillation": self.distill * (1 - (z * batch.z_untuned()).sum(2)).mean()}

    def learn(self, lesson: Lesson) -> Learned:
        labels, classes = lesson.shots.labels.cpu(), len(lesson.names)
        if self.use_size and lesson.radii is None:
            raise UserError(f"The shapes of {self.data} have no real size. Leave out --use-size.")
        choosing = self.head > 0 and int(head.judged(labels, lesson.folds).sum()) >= FEWEST
        ways = [False] if self.up == "any" else [True, False] if choosing and lesson.radii is not None else [True]
        trials = [self._tried(lesson, way, choosing) for way in ways]
        _, weights, upright, features, sizes = min(trials, key=lambda trial: trial.cost)

        tuning = upright and weights[0] > 0  # tuning only serves the text, which knows only upright objects
        encoder = super().learn(lesson).encoder if tuning else lesson.encoder
        text = weights[0] * (TUNED if tuning and choosing and self.epochs else 1.0)
        tensors = {"text": torch.tensor(float(text)), "scale": (scale := head.scale_of(features))}
        tensors["head"] = self.head * weights[1] * head.gaussians(head.scaled(features, scale), labels, classes)
        if tuning:  # the text can then stand in for the head on a class whose few shots say little of how it varies
            trust = (labels.bincount() - 0.9) / (labels.bincount() + 3)
            tensors["trust"] = trust / trust.max()
        if self.use_size:
            tensors["size"] = weights[2] * head.gaussians(sizes, labels, classes, SIZE_VARIANCE)
        chosen = "The shots chose" if choosing else "Nothing was chosen by the shots"
        chosen += f": objects {'upright' if upright else 'on their principal axes, in any pose'}; "
        chosen += f"the text weighs {text:g}, the head {self.head * weights[1]:g}"
        chosen += f", size {weights[2]:g}" * self.use_size + ("." if tuning else ". The encoder is not tuned.")
        return Learned(encoder, tensors, upright, chosen)

    def _tried(self, lesson: Lesson, upright: bool, choosing: bool) -> Trial:
        """How well the untuned encoder tells the classes of held-out shots that stand in this way."""
        clouds, labels, z_text = lesson.shots.clouds, lesson.shots.labels.cpu(), lesson.shots.z_text.cpu()
        features = head.features_of(lesson.encoder, clouds, VIEWS, upright, self)
        sizes = log_sizes(poses.stood(clouds, upright), lesson.radii, upright).cpu()[:, None]
        if not choosing:
            by_text = lesson.meaningful and (upright or not self.head)
            return Trial(0, [by_text * 1, 1 - by_text, 1], upright, features, sizes)
        rows = head.judged(labels, lesson.folds)
        sources = held_out(features, sizes, z_text * lesson.meaningful, labels, lesson.folds, upright, self)
        cost, weights = head.weigh([(logits[rows], usual) for logits, usual in sources], labels[rows])
        return Trial(cost, weights, upright, features, sizes)

    def answer(self, learned: Learned, question: Question) -> Verdict:
        """One view after another. Once the answer for an object is clear, the mean so far stands in for the rest."""
        first, z_untuned = self.look(learned, question, 0)
        seen = first.softmax(1)[:, None]  # (B, K, C)
        for k in range(1, self.test_views):
            view = seen.mean(1)
            best, next_best = view.topk(2).values.unbind(1)
            unsure = (best < self.sure * next_best) | (not self.sure or self.aggregate == "vote")
            if len(rows := unsure.nonzero()[:, 0]):
                radii = None if question.radii is None else question.radii[rows]
                some = question._replace(clouds=question.clouds[rows], radii=radii)
                view[rows] = self.look(learned, some, k)[0].softmax(1)
            seen = torch.cat([seen, view[:, None]], dim=1)
        return Verdict(refine3d.decide(seen, self), seen, z_untuned)

    def look(self, learned: Learned, question: Question, k: int) -> tuple[Tensor, Tensor]:
        """The logits (B, C) of view k, and its untuned embedding."""
        known, tensors, upright = question.taught >= 0, learned.tensors, learned.upright
        clouds = poses.stood(question.clouds, upright)
        with head.listening(question.untuned) as heard:
            z, z_untuned = under_both(learned.encoder, question, views := poses.view(clouds, k, upright, self))
        by_shots = head.logits(head.scaled(head.joined(heard, views, z_untuned), tensors["scale"]), tensors["head"])
        by_shots = tensors.get("trust", 1) * (by_shots - by_shots.amax(1, keepdim=True))
        if "size" in tensors and question.radii is not None:
            by_shots += head.logits(log_sizes(clouds, question.radii, upright), tensors["size"])
        by_text, zero_shot = (each @ question.z_text.T / self.temperature for each in (z, z_untuned))
        ranks = tensors["text"] * by_text[:, known] + by_shots[:, question.taught[known]]
        if not (upright or known.all()):  # the text knows only upright objects
            z = question.untuned(poses.view(question.clouds, k, True, self))
            by_text = zero_shot = z @ question.z_text.T / self.temperature
        # Tuning favours the names that had shots, so it has a say only among the others, and only half of one.
        others = (by_text + zero_shot)[:, ~known] / 2
        return reordered(reordered(zero_shot, known, ranks), ~known, others), z_untuned


def held_out(
    features: Tensor, sizes: Tensor, z_text: Tensor, labels: Tensor, folds: Tensor, upright: bool, config: Config
) -> list[tuple[Tensor, float]]:
    """What the text, the head and the size say of each shot that they have not seen (S, C), and their usual weights."""
    by_text = features[..., -z_text.shape[1] :].mean(1) @ z_text.T / config.temperature
    by_head = head.held_out(head.scaled(features, head.scale_of(features)), labels, folds, len(z_text))
    by_size = head.held_out(sizes, labels, folds, len(z_text), SIZE_VARIANCE)
    sized = getattr(config, "use_size", False)
    return [(by_text, float(upright)), (by_head, 1), (by_size * sized, sized)]


def reordered(logits: Tensor, some: Tensor, ranks: Tensor) -> Tensor:
    """Some classes take these ranks. Their best logit stays, so any other name competes with them as before."""
    if some.any():
        logits[:, some] = ranks - ranks.amax(1, keepdim=True) + logits[:, some].amax(1, keepdim=True)
    return logits


def log_sizes(clouds: Tensor, radii: Tensor | None, upright: bool) -> Tensor:
    """(B, 2), in the files' unit: each object's spread about its centre, and along its height or else its length."""
    variances = clouds[..., :3].var(1)
    spreads = torch.stack([variances.sum(1), variances[:, int(upright)].clamp(min=1e-3)], dim=1).sqrt()
    return (spreads if radii is None else spreads * radii[:, None]).log()

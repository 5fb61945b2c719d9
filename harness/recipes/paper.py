"""What a recipe is given and gives back, and the paper's recipe, from which every other is derived."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

import refine3d
from refine3d import Answer, Config, Encoder, Epochs, Shots

from ..backbones.towers import Towers
from ..quick import Quick


class Lesson(NamedTuple):
    """All that there is to learn from. Every class has a shot."""

    encoder: Quick  # a copy of the backbone's
    shots: Shots
    epochs: Epochs  # stands in for `range`, once: it shows progress, and saves and restores the optimizer's tensors
    folds: Tensor  # (S,): for choices by cross-validation; shots of one group share a fold
    names: list[str]  # of the classes
    meaningful: bool  # whether their sentences mean anything to the text encoder, as those for "03001627" do not
    radii: Tensor | None  # (S,): of each cloud's unit ball, in its file's unit; None on a benchmark
    towers: Towers
    protocol: str  # all-classes, or base-to-new, where the test also has classes that are not taught


@dataclass
class Learned:
    encoder: Encoder  # with the backbone's layers, tuned or not
    tensors: dict[str, Tensor] = field(default_factory=dict)  # whatever else was learned; the run stores it
    upright: bool = True  # False where the recipe lays clouds on their principal axes, which `embed` then does too
    chosen: str = ""  # what the shots decided, as a sentence for the user


class Question(NamedTuple):
    clouds: Tensor  # (B, N, 6)
    z_text: Tensor  # (C, D): the classes on offer
    taught: Tensor  # (C,), on the CPU: each one's label in the lesson, or -1 for a name that had no shots
    radii: Tensor | None  # (B,)
    untuned: Quick  # the backbone's encoder
    frozen: int | None  # how many blocks, and all before them, the tuned encoder shares with it


class Verdict(NamedTuple):
    """An `Answer`, and what the harness would otherwise spend another pass on."""

    probabilities: Tensor
    views: Tensor
    z_untuned: Tensor  # (B, D): of the clouds with no augmentation, standing as the recipe has them


@dataclass(frozen=True, kw_only=True)
class Recipe(Config):
    """Tune a backbone on a few shots of each class, then test it."""

    def learn(self, lesson: Lesson) -> Learned:
        return Learned(refine3d.tune(lesson.encoder, lesson.shots, self, lesson.epochs).encoder)

    def describe(self, learned: Learned, names: list[str], z_text: Tensor, towers: Towers) -> Tensor:
        """The embeddings (C, D) that stand for these classes in a question. `z_text` is what their sentences give."""
        return z_text

    def answer(self, learned: Learned, question: Question) -> Answer | Verdict:
        z, z_untuned = under_both(learned.encoder, question, question.clouds)
        encoder = Knowing(learned.encoder, question.clouds, z)
        return Verdict(*refine3d.classify(encoder, question.clouds, question.z_text, self), z_untuned)


def under_both(tuned: Encoder, question: Question, clouds: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings under the tuned and the untuned encoder. The layers that they share run once."""
    untuned, frozen = question.untuned, question.frozen
    if frozen is None:
        return tuned(clouds), untuned(clouds)
    if frozen == len(untuned.blocks):
        return (z := untuned(clouds)), z
    features = untuned.below(clouds, frozen)
    return tuned.above(features, frozen), untuned.above(features, frozen)


class Knowing(Encoder):
    """An encoder that does not embed these clouds again when they lead a batch, as they lead that of their views."""

    def __init__(self, encoder: Encoder, clouds: Tensor, z: Tensor) -> None:
        super().__init__()
        self.encoder, self.clouds, self.z = encoder, clouds, z

    def forward(self, views: Tensor) -> Tensor:
        first, rest = views.tensor_split([len(self.clouds)])
        if not first.equal(self.clouds):
            return self.encoder(views)
        return torch.cat([self.z, self.encoder(rest)]) if len(rest) else self.z

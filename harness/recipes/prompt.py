"""Deep prompts (Khattak et al., 2023): both encoders stay frozen, and read a few learned tokens in each early block."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refine3d import Encoder, Features, PointBERT, Steps, seed_of

from ..backbones.prompted import PromptedText
from ..backbones.towers import Towers
from ..data.prompts import key
from ..errors import UserError
from ..quick import Quick
from .baseline import Baseline
from .paper import Learned, Lesson, Question, Verdict

EPOCHS = {"base-to-new": 20, "all-classes": 50}
WARM_UP = 1e-5  # the first epoch's learning rate
WORDS = ["a", "point", "cloud", "of", "a"]  # before a class's name. The text prompts take the place of the first.


@dataclass(frozen=True, kw_only=True)
class Prompt(Baseline):
    """Learn prompts for the point and text encoders by cross-entropy, then test them."""

    reads: ClassVar[set[str]] = {"epochs", "batch_size", "lr", "momentum", "weight_decay"}

    recipe: str = "prompt"  # plain prompt tuning
    prompt_depth: int = 9  # how many of 12 blocks get prompts of their own; as large a share of a shallower encoder
    point_tokens: int = 4  # learned tokens after the patches
    text_tokens: int = 5  # learned tokens at the start of a sentence
    temperature: float = 0.01  # it divides every cosine before a softmax
    epochs: int | None = None  # type: ignore[assignment]
    """passes over the shots; by default 20 for base-to-new, and 50 for all-classes"""
    batch_size: int = 4  # objects in a step
    lr: float = 0.0025  # SGD's learning rate after one epoch of warming up; it falls along a cosine
    momentum: float = 0.9  # SGD's
    weight_decay: float = 5e-4  # on the prompts

    def terms(self, lesson: Lesson, rows: Tensor, features: Features, z: Tensor, z_text: Tensor) -> dict[str, Tensor]:
        """The losses of these shots, from their prompted embeddings z (B, D) and those of the classes (C, D)."""
        return {"text": F.cross_entropy(z @ z_text.T / self.temperature, lesson.shots.labels[rows])}

    def shares(self, epochs: int) -> list[float]:
        """For each epoch that is run, its share in the prompts that are kept so far. Here the last is all."""
        return [1.0] * epochs

    def learn(self, lesson: Lesson) -> Learned:
        encoder, clouds = lesson.encoder.inner, lesson.shots.clouds
        if not isinstance(encoder, PointBERT):
            raise UserError(f"The recipe {self.recipe} adds tokens to a PointBERT, which this encoder is not.")
        text = PromptedText(lesson.towers, self.sentences(lesson.names), lesson.encoder.precision)
        prompts = self.drawn(encoder, text)
        prompted = Quick(PromptedPoints(encoder, prompts), lesson.encoder.precision)
        kept = {name: prompt.detach().clone() for name, prompt in prompts.items()}
        optimizer = self.optimizer([*prompts.values()])
        optimizer.add_param_group({"params": [*kept.values()]})  # never stepped, but restored when a run resumes

        epochs = EPOCHS[lesson.protocol] if self.epochs is None else self.epochs
        shares = self.shares(epochs)
        steps: Steps = []
        for epoch in lesson.epochs(len(shares), optimizer, steps):
            rate = self.lr * (1 + math.cos(math.pi * (epoch - 1) / epochs)) / 2
            optimizer.param_groups[0]["lr"] = rate if epoch else WARM_UP
            generator = torch.Generator().manual_seed(seed_of(self, epoch))
            for rows in torch.randperm(len(clouds), generator=generator).split(self.batch_size):
                with torch.no_grad():
                    features = lesson.encoder.below(stretched(clouds[rows], generator), 0)
                terms = self.terms(lesson, rows, features, prompted.above(features, 0), text(prompts["text"]))
                torch.stack([*terms.values()]).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                steps.append({name: term.detach() for name, term in terms.items()})
            for name, prompt in prompts.items():
                kept[name].lerp_(prompt.detach(), shares[epoch])
        return Learned(encoder, kept | self.embedded(lesson.names, kept["text"], lesson.towers))

    def drawn(self, encoder: PointBERT, text: PromptedText) -> dict[str, nn.Parameter]:
        def depth(blocks: nn.ModuleList) -> int:
            return math.ceil(min(self.prompt_depth, self.prompt_depth * len(blocks) / 12, len(blocks)))

        points, device = (self.point_tokens, encoder.cls_token.shape[2]), encoder.cls_token.device
        shapes = {"points": (depth(encoder.blocks), *points), "positions": (1, *points)}
        shapes["text"] = depth(text.blocks), self.text_tokens, text.tokens.shape[2]
        noise = partial(torch.randn, generator=torch.Generator().manual_seed(self.seed))
        return {name: nn.Parameter(0.02 * noise(shape).to(device)) for name, shape in shapes.items()}

    def sentences(self, names: list[str]) -> list[str]:
        opening = " ".join(["x"] * self.text_tokens + WORDS[self.text_tokens :])
        return [f"{opening} {name.replace('_', ' ')}." for name in names]

    @torch.no_grad()
    def embedded(self, names: list[str], prompts: Tensor, towers: Towers) -> dict[str, Tensor]:
        z_text = PromptedText(towers, self.sentences(names), towers.precision)(prompts)
        return {f"class.{key(name)}": z for name, z in zip(names, z_text, strict=True)}

    def describe(self, learned: Learned, names: list[str], z_text: Tensor, towers: Towers) -> Tensor:
        """The run has stored the classes that it was taught. Only other names need the text encoder."""
        tensors = learned.tensors
        if new := [name for name in names if f"class.{key(name)}" not in tensors]:
            tensors = tensors | self.embedded(new, tensors["text"], towers)
        return torch.stack([tensors[f"class.{key(name)}"] for name in names])

    def answer(self, learned: Learned, question: Question) -> Verdict:
        untuned, features = question.untuned, question.untuned.below(question.clouds, 0)
        z = Quick(PromptedPoints(untuned.inner, learned.tensors), untuned.precision).above(features, 0)
        probabilities = (z @ question.z_text.T / self.temperature).softmax(1)
        return Verdict(probabilities, probabilities[:, None], untuned.above(features, 0))


class PromptedPoints(Encoder):
    """A PointBERT from its first block on, with learned tokens after the patches. They join the final maximum."""

    def __init__(self, encoder: Any, prompts: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.encoder, self.blocks, self.widest = encoder, encoder.blocks, encoder.widest
        self.prompts, self.positions = prompts["points"], prompts["positions"]  # (depth, n, W) and (1, n, W)

    def above(self, features: Features, frozen: int) -> Tensor:
        x, centers = features
        B, T = x.shape[:2]
        positions = [self.encoder.cls_position, self.encoder.position(centers), self.positions]
        position = torch.cat([each.expand(B, -1, -1) for each in positions], dim=1)
        x = torch.cat([x, self.prompts[0].expand(B, -1, -1)], dim=1)  # (B, T + n, W)
        for depth, block in enumerate(self.blocks):
            x = x + position
            if 0 < depth < len(self.prompts):
                x = torch.cat([x[:, :T], self.prompts[depth].expand(B, -1, -1)], dim=1)
            x = block(x)
        return self.encoder.above((x, centers), len(self.blocks))


def stretched(clouds: Tensor, generator: torch.Generator) -> Tensor:
    """Each axis of each cloud is scaled by 2/3 to 3/2 and shifted by up to 0.2, and the points are shuffled."""
    scale, shift = torch.rand(2, len(clouds), 1, 3, generator=generator).to(clouds.device)
    xyz = clouds[..., :3] * (2 / 3 + (3 / 2 - 2 / 3) * scale) + 0.2 * (2 * shift - 1)
    return torch.cat([xyz, clouds[..., 3:]], dim=2)[:, torch.randperm(clouds.shape[1], generator=generator)]

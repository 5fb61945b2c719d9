"""Point-PRC (Sun et al., 2024): prompts that must agree with the unprompted model, averaged over epochs."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from refine3d import Features

from .paper import Lesson
from .prompt import Prompt


@dataclass(frozen=True, kw_only=True)
class PointPRC(Prompt):
    """Learn prompts under Point-PRC's three regularisers, then test them."""

    recipe: str = "point-prc"  # prompt tuning with mutual agreement, text diversity and an ensemble
    point_tokens: int = 2  # learned tokens after the patches
    text_tokens: int = 2  # learned tokens at the start of a sentence
    agree_points: float = 10.0  # weight of the distance to the unprompted embedding of the same cloud
    agree_text: float = 25.0  # weight of the distance to the mean of a class's unprompted sentences
    agree_logits: float = 1.0  # weight of the divergence from the unprompted model's probabilities
    ensemble_mean: float = 15.0  # the epoch that weighs most in the average of the prompts
    ensemble_spread: float = 1.0  # the standard deviation of those weights, in epochs

    def terms(self, lesson: Lesson, rows: Tensor, features: Features, z: Tensor, z_text: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            z_frozen, z_text_frozen = lesson.encoder.above(features, 0), lesson.shots.z_text
        prompted = (z @ z_text.T / self.temperature).log_softmax(1)
        frozen = (z_frozen @ z_text_frozen.T / self.temperature).log_softmax(1)
        return super().terms(lesson, rows, features, z, z_text) | {
            "point agreement": self.agree_points * F.l1_loss(z, z_frozen),
            "text agreement": self.agree_text * F.l1_loss(z_text, z_text_frozen),
            "logit agreement": self.agree_logits * (frozen.exp() * (frozen - prompted)).mean(),  # over classes too
        }

    def shares(self, epochs: int) -> list[float]:
        """A running mean with Gaussian weights. No epoch past five deviations could move it, so those are not run."""
        numbers = torch.arange(1, 1 + min(epochs, math.ceil(self.ensemble_mean + 5 * self.ensemble_spread)))
        log_weights = -(((numbers.double() - self.ensemble_mean) / self.ensemble_spread) ** 2) / 2
        return (log_weights - log_weights.logcumsumexp(0)).exp().tolist()

"""What the paper's rivals share: no renders, no views at test time, and no flag that does nothing."""

from dataclasses import dataclass, fields
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from .paper import Recipe

# The settings of the paper's method. A baseline inherits them all, and reads few.
INHERITED = {"tune", "lora_rank", "lora_on", "reestimate_bn", "views", "views_once", "scale", "jitter", "alpha"}
INHERITED |= {"renders", "epochs", "batch_size", "lr", "momentum", "weight_decay", "test_views", "top", "aggregate"}


@dataclass(frozen=True, kw_only=True)
class Baseline(Recipe):
    reads: ClassVar[set[str]] = set()  # of INHERITED

    alpha: float = 0.0  # this recipe has no image loss
    test_views: int = 1  # this recipe looks only at the cloud itself

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name in INHERITED - self.reads and getattr(self, field.name) != field.default:
                raise UserError(
                    f"The recipe {self.recipe} has no use for --{field.name.replace('_', '-')}. Leave it out."
                )


def merit(logits: Tensor, labels: Tensor) -> tuple[int, float]:
    """Of the logits (S, C) of held-out shots: how many are right. Few shots often tie, and then the loss decides."""
    return int((logits.argmax(1) == labels).sum()), -float(F.cross_entropy(logits, labels))

"""Whether an object is like any of a run's shots. Nothing but the shots decides where the line is drawn.

It goes by the untuned encoder. Tuning draws the shots together, so they would set a line that new objects miss.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

DOUBTED = 0.08  # the share of a run's own kinds that may be called unknown


def fit(z: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """From the shots' embeddings (S, D): each class's mean, and the least cosine to one that counts as known."""
    members = F.one_hot(labels.unique(return_inverse=True)[1]).float()  # (S, C)
    sums = members.T @ z
    means = F.normalize(sums, dim=1)
    # Each shot is judged as a stranger would be, by the mean of the others.
    own = (z * F.normalize(members @ sums - z, dim=1)).sum(1, keepdim=True)
    nearest = torch.where(members > 0, own, z @ means.T).amax(1)
    return {"means": means, "threshold": nearest.quantile(DOUBTED, interpolation="lower")}


def unknown(z: Tensor, known: dict[str, Tensor]) -> Tensor:
    return (z @ known["means"].T).amax(1) < known["threshold"]

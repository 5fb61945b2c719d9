"""Whether an object is like any of a run's shots. Nothing but the shots decides where the line is drawn.

It goes by the untuned encoder. Tuning draws the shots together, so they would set a line that new objects miss.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.task import Objects
from ..recipes.plus import log_sizes

OTHER_SIZE = math.log(1.5)  # from that of every shot


def fit(z: Tensor, labels: Tensor, sized: Objects | None) -> dict[str, Tensor]:
    """From the shots' embeddings (S, D): each class's mean, and the least cosine to one that counts as known."""
    members = F.one_hot(labels.unique(return_inverse=True)[1]).float()  # (S, C)
    sums = members.T @ z
    means = F.normalize(sums, dim=1)
    # Each shot is judged as a stranger would be, by the mean of the others.
    own = (z * F.normalize(members @ sums - z, dim=1)).sum(1, keepdim=True)
    nearest = torch.where(members > 0, own, z @ means.T).amax(1)
    deviations = 1.6 + 2.3 / math.sqrt(len(z))  # few shots place the line less well, so it gives them more room
    known = {"means": means, "threshold": nearest.mean() - deviations * nearest.std(correction=0)}
    return known | ({"sizes": log_sizes(*sized, True)[:, 0].cpu()} if sized else {})


def unknown(z: Tensor, objects: Objects, known: dict[str, Tensor]) -> list[bool]:
    """Only a run that kept a record of its shots can tell."""
    if not known:
        return [False] * len(z)
    strange = (z.cpu() @ known["means"].T).amax(1) < known["threshold"]
    if "sizes" in known:
        strange |= (log_sizes(*objects, True)[:, :1].cpu() - known["sizes"]).abs().amin(1) > OTHER_SIZE
    return strange.tolist()

"""The two ways in which an object can stand: upright, or on its principal axes, where its pose no longer matters."""

import torch
from torch import Tensor

from refine3d import Config, make_views

from ..clouds.sampling import ASKEW

FLIPS = [[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]  # the half turns. None mirrors, so left stays left.
# The views of a shape on its principal axes, as the axis and the sign that each coordinate is taken from. Where two
# axes are about as long or a shape is about even, another of its kind may lie in any of these ways.
TURNS = [([0, 1, 2], FLIPS[0]), ([0, 2, 1], [-1, -1, -1]), ([0, 1, 2], FLIPS[1]), ([0, 2, 1], [-1, 1, 1])]


def principal(clouds: Tensor) -> Tensor:
    """Each cloud (B, N, channels) with its longest axis along x, its shortest up, and its tails the positive way."""
    xyz = clouds[..., :3] - clouds[..., :3].mean(1, keepdim=True)
    shortest, _, longest = torch.linalg.eigh((xyz.mT @ xyz).cpu())[1].to(xyz.device).unbind(2)
    xyz = xyz @ torch.stack([longest, shortest, torch.linalg.cross(longest, shortest)], dim=2)
    skew = xyz.pow(3).mean(1) / xyz.square().mean(1).clamp(min=1e-6) ** 1.5  # (B, 3)
    flips = xyz.new_tensor(FLIPS)
    xyz = xyz * flips[(skew @ flips.T).argmax(1), None]
    # Grouping starts at row 0, so that must not depend on the pose either.
    order = (xyz @ xyz.new_tensor(ASKEW)).argsort(dim=1, descending=True)
    return torch.cat([xyz, clouds[..., 3:]], dim=2).take_along_dim(order[..., None], dim=1)


def stood(clouds: Tensor, upright: bool) -> Tensor:
    return clouds if upright else principal(clouds)


def flipped(clouds: Tensor, signs: list[int]) -> Tensor:
    return clouds * clouds.new_tensor([*signs, 1, 1, 1][: clouds.shape[2]])


def view(clouds: Tensor, k: int, upright: bool, config: Config) -> Tensor:
    """View k of clouds that stand in that way. View 0 is each cloud itself."""
    if not upright:
        k, turn = divmod(k, len(TURNS))
        axes, signs = TURNS[turn]
        clouds = flipped(clouds[..., [*axes, *range(3, clouds.shape[2])]], signs)
    return make_views(clouds, torch.full((len(clouds),), k, device=clouds.device), 0, config) if k else clouds

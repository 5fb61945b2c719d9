"""Which way is up, where neither the user, the file nor a floor says: from the shape, and from where it lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from . import compass
from .sampling import TURNS, direction

AXES = list(TURNS)
DIRECTIONS = np.stack([direction(axis) for axis in AXES])
USUAL = {".obj": "y", ".off": "z", ".stl": "z"}  # a habit of the programs that write these formats, and no rule
# Log-odds of each axis before the shape is seen. A depth camera has -y up.
PRIOR = np.array([{"y": 0, "z": -1, "-y": -4}.get(axis, -6) for axis in AXES])
HINT = 3  # what a habit or a telling position adds to them
ANY = "*"


@dataclass(frozen=True)
class Handling:
    """How files are treated. A run keeps that of its shots for all later files."""

    up: str | None = None  # stated, for every file; "any" where the objects have no up
    raw: bool = False
    # Learned from shots: one axis for ANY file, or where they differed, one for each suffix. A floor overrules it.
    axes: Mapping[str, str] = field(default_factory=dict)
    floors: bool = False  # most shots stood on one


def evidence(xyz: np.ndarray) -> np.ndarray:
    """For each of AXES, how much speaks for its being up. xyz (N, 3) is a sample in the file's coordinates."""
    low, high = xyz.min(0), xyz.max(0)
    middle, radius = (low + high) / 2, np.linalg.norm(high - low) / 2
    scores = compass.opinion(xyz).clip(-7)
    scores += HINT * (DIRECTIONS @ (np.abs(low) < 0.02 * radius) > 0)  # it rests on the zero of that axis
    nearest, *others = np.argsort(np.abs(middle))
    if (np.abs(middle[others]) > 4 * max(abs(middle[nearest]), radius)).all():  # map coordinates
        scores += HINT * (DIRECTIONS[:, nearest] > 0)
    elif low[2] > radius and (np.abs(middle[:2]) < middle[2]).all():  # in front of a camera
        scores += HINT * (np.array(AXES) == "-y")
    return scores


def likeliest(evidences: Sequence[np.ndarray], suffix: str) -> str:
    """The one axis that is up in all of these files."""
    return AXES[np.argmax(PRIOR + HINT * (np.array(AXES) == USUAL.get(suffix)) + sum(evidences))]


def is_unsure(evidence: np.ndarray, suffix: str) -> bool:
    second, best = np.sort(PRIOR + HINT * (np.array(AXES) == USUAL.get(suffix)) + evidence)[-2:]
    return bool(best - second < 2)


def levelling(normal: np.ndarray) -> tuple[str, np.ndarray]:
    """The axis nearest to a floor's normal, and the least rotation that takes the normal there, as `xyz @ it`."""
    nearest = int(np.argmax(DIRECTIONS @ normal))
    skew = np.outer(normal, DIRECTIONS[nearest]) - np.outer(DIRECTIONS[nearest], normal)
    return AXES[nearest], np.eye(3) + skew + skew @ skew / (1 + DIRECTIONS[nearest] @ normal)

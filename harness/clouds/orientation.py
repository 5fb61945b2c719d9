"""Which way is up. The user's word beats the file's, which beats what a run learned, which beats any guess."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from . import compass
from .sampling import TURNS, direction, upright

AXES = list(TURNS)
DIRECTIONS = np.stack([direction(axis) for axis in AXES])
USUAL = {".obj": "y", ".off": "z", ".stl": "z"}  # a habit of the programs that write these formats, and no rule
# Log-odds of each axis before the shape is seen. A depth camera has -y up.
PRIOR = np.array([{"y": 0, "z": -1, "-y": -4}.get(axis, -6) for axis in AXES])
HINT, CLOSE, CERTAIN = 3, 2, 7  # in log-odds: what a hint adds, a lead that is unsure, and the most that a file says
LEVEL = np.cos(np.radians(5))  # a floor this near to an axis is no accident of how a camera was held
ANY = "*"


@dataclass(frozen=True)
class Handling:
    """How files are treated. A run keeps what it learned from its shots for all later files."""

    up: str | None = None  # stated by the user, for every file; "any" where the objects have no up
    raw: bool = False
    axes: Mapping[str, str] = field(default_factory=dict)  # one for ANY file, or else for each suffix that had one
    floors: bool | None = None  # whether the shots stood on floors. Until they have said, clear ones are removed
    overruled: list[str] = field(default_factory=list)  # suffixes whose files declare an axis that the user denied
    floor_says: Literal["nothing", "tilt", "up"] = "tilt"  # beside `axes`; "up" where the shots lay at any angle

    @classmethod
    def stored(cls, fields: dict[str, Any]) -> "Handling":
        """What a run's folder holds. Formats 1 and 2 lack the last two fields, and meant this by the others."""
        if "floor_says" in fields:
            return cls(**fields)
        axes = {ANY: fields["up"]} if fields["up"] else fields["axes"]
        overruled, floors = [ANY] if ANY in axes else [], fields.get("floors") or None
        return cls(None, fields["raw"], axes, floors, overruled, "nothing" if fields["up"] else "up")

    def axis_of(self, suffix: str, declared: str | None) -> tuple[str | None, str]:
        """A file's up axis, or None if that must be guessed, and what says so."""
        if self.up:
            return self.up, "stated"
        if declared and not {suffix, ANY} & {*self.overruled}:
            return declared, "file"
        if learned := self.axes.get(suffix, self.axes.get(ANY)):
            return learned, "shots"
        return (USUAL.get(suffix, "y"), "habit") if self.raw else (None, "shape")

    def is_firm(self, reason: str) -> bool:
        """Whether an axis holds against a floor that faces another way."""
        return reason != "shots" or self.floor_says != "up"


def evidence(xyz: np.ndarray, down: np.ndarray | None) -> np.ndarray:
    """For each of AXES, how much speaks for its being up. `down` is what a top or a base of its own suggests."""
    if down is not None:
        return HINT * (DIRECTIONS @ -down).clip(0)
    east, north, height = np.abs(middle := xyz.mean(axis=0))
    on_a_map = min(east, north) > max(4 * height, 10 * np.linalg.norm(xyz - middle, axis=1).max())
    return compass.opinion(xyz).clip(-CERTAIN) + HINT * on_a_map * (np.array(AXES) == "z")


def likeliest(evidence: np.ndarray, suffix: str) -> tuple[str, bool]:
    """The best axis, and whether the next is close behind."""
    scores = PRIOR + HINT * (np.array(AXES) == USUAL.get(suffix)) + evidence
    return AXES[scores.argmax()], bool(np.ptp(np.sort(scores)[-2:]) < CLOSE)


def stands_on(xyz: np.ndarray, normal: np.ndarray, prior: bool) -> bool:
    """Whether an object stands on the sheet with this normal. If not it hangs from it, as from a rotor or a top."""
    up, turn = levelling(normal)
    above, below = (prior * PRIOR[AXES.index(axis)] for axis in (up, levelling(-normal)[0]))
    head_start = HINT + (above - below) * (direction(up) @ normal > LEVEL)
    return bool(head_start >= CERTAIN or head_start > np.diff(compass.opinion(xyz @ turn).clip(-CERTAIN)[:2]))


def levelling(normal: np.ndarray) -> tuple[str, np.ndarray]:
    """The axis nearest to a floor's normal, and a rotation that takes the normal there and on to y, as `xyz @ it`."""
    nearest = int(np.argmax(DIRECTIONS @ normal))
    skew = np.outer(normal, DIRECTIONS[nearest]) - np.outer(DIRECTIONS[nearest], normal)
    return AXES[nearest], upright(np.eye(3) + skew + skew @ skew / (1 + DIRECTIONS[nearest] @ normal), AXES[nearest])

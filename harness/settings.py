"""The settings that the harness acts on, and the check of every setting. The method's own are in refine3d.py.

A field without a default here gets one there, in Table 1.
"""

import copy
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from .errors import UserError

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]

FEWEST_POINTS, MOST_POINTS = 32, 100_000
# The lowest and the highest value of each number.
LIMITS: dict[str, tuple[float, float]] = {
    "points": (FEWEST_POINTS, MOST_POINTS),
    "seed": (0, 2**32 - 1),
    "scale": (0, 0.99),
    "momentum": (0, 0.9999),
    "temperature": (1e-4, math.inf),
    "renders": (1, 12),
    "lora_rank": (0, 1024),
    "views": (0, 1024),
    "test_views": (1, 1024),
    **dict.fromkeys(["shots", "prompts_per_class", "top", "batch_size"], (1, math.inf)),
    **dict.fromkeys(["jitter", "alpha", "epochs", "lr", "weight_decay", "distill", "head", "sure"], (0, math.inf)),
}
# These say where a run happens. They never make it a different run.
PLACES = {"out", "out_root", "data_root", "device", "run"}


@dataclass(frozen=True, kw_only=True)
class Source:
    """Which model, and where it runs."""

    # ulip2 (the default; small for the demo), ulip, ulip2-rgb, small, tiny, or a checkpoint
    backbone: str | None = None
    data_root: Path = Path("data")  # where benchmarks and checkpoints/ are looked for before any download
    device: str = "auto"  # cpu, cuda, cuda:1, mps, ...
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is mixed precision where the hardware has it

    def __new__(cls, **given: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["_given"] = frozenset(given)
        return config

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind, flag = getattr(self, field.name), field.type, "--" + field.name.replace("_", "-")
            if kind in (Path, Path | None) and value is not None:
                vars(self)[field.name] = Path(value)
            elif isinstance(value, Path):
                vars(self)[field.name] = str(value)
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise UserError(f"{flag} cannot be {value!r}. Choose from {', '.join(get_args(kind))}.")
            low, high = LIMITS.get(field.name, (None, math.inf))
            if low is not None and not (low <= value <= high and math.isfinite(value)):
                span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{flag} cannot be {value}. Give a number {span}.")

    def with_defaults(self, **defaults: Any) -> Self:
        """These values, except where the user or a run has given others."""
        config = copy.copy(self)
        config._fill(defaults)
        return config

    def _fill(self, defaults: dict[str, Any]) -> None:
        state = vars(self)
        settled = state.get("_settled", state["_given"])
        state |= {name: value for name, value in defaults.items() if name not in settled}
        state["_settled"] = settled.union(defaults)

    def states(self, name: str) -> bool:
        """Whether the user gave this setting, even if at its default."""
        return name in vars(self)["_given"]

    def backbone_name(self) -> str:
        return self.backbone or "ulip2"

    def as_json(self) -> dict[str, Any]:
        return {key: str(value) if isinstance(value, Path) else value for key, value in asdict(self).items()}

    def changed(self) -> dict[str, Any]:
        """The recipe unless it is the paper's, and the settings that differ from that recipe's defaults."""
        defaults = {field.name: field.default for field in fields(self)} | {"recipe": "paper"}
        return {name: value for name, value in self.as_json().items() if name not in PLACES and value != defaults[name]}


@dataclass(frozen=True, kw_only=True)
class Reading(Source):
    """How a file becomes a cloud."""

    points: int = 1024  # points in a cloud; 10,000 for ulip2-rgb
    up: Axis | None = None  # the axis that points up; by default a benchmark's own, and worked out for your files
    raw: bool = False  # leave your files as they are: remove no stray points or floor, and do not look for the up axis


@dataclass(frozen=True, kw_only=True)
class Naming(Reading):
    """How a class becomes sentences."""

    prompts: str
    prompts_per_class: int


@dataclass(frozen=True, kw_only=True)
class Experiment(Naming):
    """What is scored, and where the results go."""

    data: str  # demo, modelnet40, shapenet, sonn_pb, sonn_bg, sonn_only, ... or your own folder of class folders
    protocol: Literal["base-to-new", "all-classes"] | None = None  # base-to-new on the paper's sets, else all-classes
    split: Literal["test", "val"] = "test"  # what to score on; choose settings on val
    peer_axes: bool = False  # leave the benchmarks' axes as Point-PRC does, upright or not
    out: Path | None = None  # the folder for the results; by default one in --out-root, named after the settings
    out_root: Path = Path("runs")  # where such folders are made

    @property
    def sized(self) -> bool:
        """Whether two objects that differ only in size are different to the model."""
        return False

    def backbone_name(self) -> str:
        return self.backbone or ("small" if self.data.partition("+")[0] == "demo" else "ulip2")


@dataclass(frozen=True, kw_only=True)
class Training(Experiment):
    """Which shots are drawn."""

    recipe: str
    shots: int
    seed: int

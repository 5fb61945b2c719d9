"""The flags that say where things are, and the check of every setting. The method's own are in refine3d.py."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from .errors import UserError

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]

MOST_POINTS = 100_000
# The lowest and the highest value of each number.
LIMITS: dict[str, tuple[float, float]] = {
    "points": (32, MOST_POINTS),
    "seed": (0, 2**32 - 1),
    "scale": (0, 0.99),
    "momentum": (0, 0.9999),
    "temperature": (1e-4, math.inf),
    "renders": (1, 12),
    "lora_rank": (0, 1024),
    "views": (0, 1024),
    "test_views": (1, 1024),
    **dict.fromkeys(["shots", "prompts_per_class", "top", "batch_size"], (1, math.inf)),
    **dict.fromkeys(["jitter", "alpha", "epochs", "lr", "weight_decay", "distill", "head"], (0, math.inf)),
}
# These say where a run happens. They never make it a different run.
PLACES = {"out", "data_root", "device", "run"}


@dataclass(frozen=True, kw_only=True)
class Source:
    backbone: str | None = None  # ulip2 (the default; tiny for --data demo), ulip, ulip2-rgb, tiny, or a checkpoint
    data_root: Path = Path("data")  # where benchmarks and checkpoints/ are looked for before any download
    device: str = "auto"  # cpu, cuda, cuda:1, mps, ...
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is mixed precision on CUDA and fp32 elsewhere

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind, flag = getattr(self, field.name), field.type, "--" + field.name.replace("_", "-")
            if kind in (Path, Path | None) and value is not None:
                object.__setattr__(self, field.name, Path(value))
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise UserError(f"{flag} cannot be {value!r}. Choose from {', '.join(get_args(kind))}.")
            low, high = LIMITS.get(field.name, (None, math.inf))
            if low is not None and not (low <= value <= high and math.isfinite(value)):
                span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{flag} cannot be {value}. Give a number {span}.")


@dataclass(frozen=True, kw_only=True)
class SavedModel(Source):
    run: Path | None = None  # a folder that `train` wrote; its settings become the defaults


@dataclass(frozen=True, kw_only=True)
class Experiment(Source):
    data: str  # demo, modelnet40, shapenet, sonn_pb, sonn_bg, sonn_only, ... or your own folder of class folders
    protocol: Literal["base-to-new", "all-classes"] | None = None  # base-to-new on the paper's sets, else all-classes
    split: Literal["test", "val"] = "test"  # what to score on; choose settings on val
    up: Axis | None = None  # the axis that points up in the data; by default the set's or the format's own
    peer_axes: bool = False  # leave the benchmarks' axes as Point-PRC does, upright or not
    out: Path | None = None  # the folder for the results; by default a new one in runs/


@dataclass(frozen=True, kw_only=True)
class Files(SavedModel):
    files: tuple[Path, ...]  # clouds or meshes, or folders of them
    up: Axis | None = None  # the axis that points up in the files; by default the format's own


@dataclass(frozen=True, kw_only=True)
class Labelling(Files):
    classes: str | None = None  # names with commas between them; by default the run's, or ModelNet40's
    json: bool = False  # print one JSON object a line
    pictures: Path | None = None  # a folder for a picture of each cloud as the model sees it, with the top classes


@dataclass(frozen=True, kw_only=True)
class Embedding(Files):
    """Write one unit-length embedding for each file, in the files' order."""

    out: Path = Path("embeddings.npy")
    points: int = 1024  # points in a cloud


def as_json(config: Any) -> dict[str, Any]:
    return {key: str(value) if isinstance(value, Path) else value for key, value in asdict(config).items()}


def changed(config: Any) -> dict[str, Any]:
    """The recipe unless it is the paper's, and the settings that differ from that recipe's defaults."""
    defaults = {field.name: field.default for field in fields(config)} | {"recipe": "paper"}
    return {name: value for name, value in as_json(config).items() if name not in PLACES and value != defaults[name]}


def backbone_name(config: Source) -> str:
    return config.backbone or ("tiny" if getattr(config, "data", "").partition("+")[0] == "demo" else "ulip2")

"""The settings of the commands that use a model, and the check of every setting. Training's are `refine3d.Config`."""

import json
import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from refine3d import Config

from .errors import UserError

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
    "text_tokens": (1, 64),
    **dict.fromkeys(["prompt_depth", "point_tokens", "ensemble_mean"], (1, math.inf)),
    **dict.fromkeys(["ensemble_spread", "most_alpha", "most_beta"], (0.1, math.inf)),
    **dict.fromkeys(["agree_points", "agree_text", "agree_logits"], (0, math.inf)),
    **dict.fromkeys(["shots", "prompts_per_class", "top", "batch_size"], (1, math.inf)),
    **dict.fromkeys(["jitter", "alpha", "epochs", "lr", "weight_decay", "distill", "head", "sure"], (0, math.inf)),
}
# These say where a run happens. They never make it a different run.
PLACES = {"out", "out_root", "data_root", "device"}


@dataclass(frozen=True, kw_only=True)
class Source:
    """Which model, and where it runs. Here and below, a setting that is left out is the run's, or else `train`'s."""

    run: str | Path | None = None  # a folder that `train` wrote; its settings become the defaults
    backbone: str | None = None  # ulip2 (the default; tiny for the demo), ulip, ulip2-rgb, small, tiny, or a checkpoint
    data_root: str | Path | None = None  # where benchmarks and checkpoints/ are looked for before any download
    device: str = "auto"  # cpu, cuda, cuda:1, mps, ...
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is mixed precision where the hardware has it


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a file becomes a cloud."""

    points: int | None = None  # points in a cloud
    up: Literal["x", "y", "z", "-x", "-y", "-z", "any"] | None = None  # the axis that is up, if you know; any for none
    raw: bool = False  # leave your files as they are: remove no stray points or floor, and do not look for the up axis


@dataclass(frozen=True, kw_only=True)
class Asking(Reading):
    """How a cloud is classified."""

    prompts: str | None = None  # where each class's sentences come from: shipped, template, wordnet or a JSON file
    prompts_per_class: int | None = None  # the most sentences that describe a class
    temperature: float | None = None  # it divides every cosine before a softmax
    scale: float | None = None  # a view is scaled by a factor within 1 ± this
    jitter: float | None = None  # standard deviation of the noise on a view's points
    test_views: int | None = None  # views of each cloud, itself among them
    top: int | None = None  # how many of the most confident views are kept
    aggregate: Literal["vote", "mean"] | None = None  # how the kept views decide


@dataclass(frozen=True, kw_only=True)
class Labelling(Asking):
    classes: str | None = None  # names with commas between them; by default the run's, or ModelNet40's
    pictures: Path | None = None  # a folder for a picture of each cloud as the model sees it, with the top classes


@dataclass(frozen=True, kw_only=True)
class Evaluation(Asking, Source):
    """Test a tuned run or a backbone on any data."""

    data: str  # demo, modelnet40, shapenet, sonn_pb, sonn_bg, sonn_only, ... or your own folder or table
    protocol: Literal["base-to-new", "all-classes"] | None = None  # on other data than the run's, all-classes
    split: Literal["test", "val"] = "test"  # what to score on; choose settings on val
    peer_axes: bool = False  # leave the benchmarks' axes as Point-PRC does, upright or not
    out: str | Path | None = None  # the folder for the results; by default one in --out-root
    out_root: str | Path = "runs"  # where such folders are made
    code: str | None = None  # a name for the code; a finished evaluation is reused only under the same one


def from_keywords[Settings](kind: type[Settings], keywords: dict[str, Any], caller: str) -> Settings:
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    if strays := keywords.keys() - {*names}:
        raise UserError(f"{caller} takes no {', '.join(sorted(strays))}. Its keywords are {', '.join(names)}.")
    return kind(**keywords)


def given(settings: Any) -> dict[str, Any]:
    """Those of a command's settings that the user gave, and that a config has too."""
    values = {field.name: getattr(settings, field.name, None) for field in fields(Config)}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def checked[Settings: Config](config: Settings, **changes: Any) -> Settings:
    """The config with these changes, and with no Path or NumPy number, if every value is possible."""
    values = {field.name: _plain(changes.get(field.name, getattr(config, field.name))) for field in fields(config)}
    for field in fields(config):
        value, flag = values[field.name], "--" + field.name.replace("_", "-")
        choices = _choices(field.type)
        if choices and value not in (*choices, field.default):
            raise UserError(f"{flag} cannot be {value!r}. Choose from {', '.join(map(str, choices))}.")
        if field.name in LIMITS and (value, field.default) != (None, None):
            (low, high), whole = LIMITS[field.name], field.type in (int, int | None)
            if not (isinstance(value, int if whole else int | float) and low <= value <= high and math.isfinite(value)):
                span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{flag} cannot be {value!r}. Give a {'whole ' * whole}number {span}.")
    return replace(config, **values)


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value.item() if isinstance(value, np.generic) else value


def _choices(kind: Any) -> list[str]:
    """Of a Literal, which may be optional."""
    return [each for part in get_args(kind) for each in ([part] if isinstance(part, str) else _choices(part))]


def as_json(config: Config) -> dict[str, Any]:
    """A field of a user's own that JSON cannot hold, such as a function, is given by its repr."""
    return json.loads(json.dumps({field.name: getattr(config, field.name) for field in fields(config)}, default=repr))


def changed(config: Config) -> dict[str, Any]:
    """The settings that differ from their recipe's defaults, less those that only say where and by what code."""
    names = [field.name for field in fields(config) if getattr(config, field.name) != field.default]
    return {name: value for name, value in as_json(config).items() if name in names and name not in {*PLACES, "code"}}


def backbone_name(backbone: str | None, data: str = "") -> str:
    return backbone or ("tiny" if data.partition("+")[0] == "demo" else "ulip2")

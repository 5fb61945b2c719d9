"""What makes two runs the same run, and what makes them seeds of one experiment.

`train`, `eval`, `sweep` and `report` all go by this: the settings, the data, the prompts, the backbone, the precision
and one name for the code. No program is inspected: only a command or the caller can vouch that the code is the same.
Files count by their content, so a run survives being moved together with its data.
"""

import platform
import re
import uuid
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import recipes, settings
from ..backbones import Backbone
from ..data.task import Task
from ..storage import digest
from .folder import FORMAT, SOURCE, Results

BY_CONTENT = {"backbone", "data", "prompts", "precision", "seed", "code"}


def hash_of_sources() -> str:
    """The name that a command gives its code, since a fresh process runs no other."""
    top = Path(__file__).parents[2]
    rooms = [path for room in ("harness", "kernels", "renders") for path in sorted((top / room).rglob("*.py"))]
    return digest(SOURCE, [path.read_text(encoding="utf-8") for path in rooms])


def describe(config: recipes.Recipe, task: Task, backbone: Backbone, source: Results | None = None) -> Results:
    """Everything about a run that is known before it starts. `source` is the run that an evaluation tests."""
    values = settings.as_json(config) | {"protocol": task.protocol, "points": task.points}
    hashes = {
        "code": config.code or uuid.uuid4().hex,
        "data": task.identity,
        "prompts": digest(task.prompts),
        "backbone": source["hashes"]["backbone"] if source else backbone.identity,
    }
    device, precision = backbone.device, backbone.precision
    if task.training and backbone.quick != precision:
        precision = f"{backbone.quick}, tested in {precision}"
    counted = {name: value for name, value in values.items() if name not in BY_CONTENT | settings.PLACES}
    experiment: list[object] = [counted, recipes.label_of(config), precision, hashes]
    if source:
        experiment.append(source.get("experiment", source["setting"]))
    own = source["hashes"] if source else [config.seed, task.shots.identity] if task.training else None
    return {
        "format": FORMAT,
        **dict.fromkeys(["accuracy", "without_tta", "zero_shot", "interval"]),
        "setting": _setting(config, task, backbone, source),
        "official": task.official and (not source or source["official"]),
        "own_files": bool(task.data.own),
        "cross_validated": task.cross_validated,
        "backbone": backbone.name,
        "seed": config.seed if task.training or source else None,
        "config": values | {"data_root": str(Path(config.data_root).expanduser().resolve())},
        "experiment": digest(experiment),  # shared by seeds
        "identity": digest(experiment, own),
        "hashes": hashes,
        "versions": {"refine3d": _version(), "python": platform.python_version(), "torch": torch.__version__},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "precision": precision,
        "seconds": {},
    }


def is_other_seed(run: Results, other: Results) -> bool:
    """Whether two runs of one setting may be averaged. Of format 1, which knew no code, only the rest is compared."""

    def experiment(results: Results) -> object:
        return results.get("experiment", [results["hashes"]["prompts"], results["hashes"]["backbone"]])

    return run["seed"] != other["seed"] and experiment(run) == experiment(other)


def _setting(config: recipes.Recipe, task: Task, backbone: Backbone, source: Results | None) -> dict[str, Any]:
    """The experiment in brief, for people: its recipe unless that is the paper's, and how it departs from that."""
    setting = settings.changed(config) | {"backbone": backbone.name, "protocol": task.protocol}
    setting.pop("seed", None)
    if task.points == backbone.points:
        setting.pop("points", None)
    if source:
        before, asked = source["setting"], {field.name for field in fields(settings.Evaluation)}
        overridden = sorted(before.keys() & asked - {"data", "protocol", "backbone"})
        trained = {key: value for key, value in before.items() if key not in asked}
        trained |= {f"trained_{key}": before[key] for key in overridden if before[key] != setting.get(key)}
        trained |= {key: value for key, value in setting.items() if key in asked}
        return trained | {"trained_on": before["data"], "trained_protocol": before["protocol"]}
    if not task.training:
        return setting | {"shots": 0}
    return setting | ({"recipe": label} if (label := recipes.label_of(config)) != "paper" else {})


def folder_of(config: recipes.Recipe, task: Task, about: Results) -> Path:
    """--out, or else a folder in --out-root that is named after the settings."""
    setting, named = about["setting"], {"data", "backbone", "protocol", "shots", "recipe", "trained_protocol"}
    words = [Path(config.data).resolve().name[:40], Path(setting["backbone"]).stem[:40], setting["protocol"]]
    words += [f"{config.shots}shot", recipes.label_of(config)] if task.training else ["eval"]
    changes = [f"{name}={Path(str(value)).name}" for name, value in setting.items() if name not in named]
    words += [re.sub(r"[^\w=.+-]", "_", "-".join(changes), flags=re.ASCII)[:90]]
    words += [f"seed{about['seed']}" if about["seed"] is not None else "", about["identity"][:6]]
    return Path(config.out or Path(config.out_root, "-".join(filter(None, words))))


def _version() -> str:
    return next((found.version for found in metadata.distributions(name="refine3d")), "checkout")

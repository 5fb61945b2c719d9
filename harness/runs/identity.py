"""What makes two runs the same run, and what makes them seeds of one experiment.

`train`, `eval`, `sweep` and `report` all go by this: the method's code, its settings, the data, the prompts, the
backbone and the precision. Files count by their content, so a run survives being moved together with its data.
"""

import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from ...kernels import augment
from .. import fingerprints, settings
from ..backbones import Backbone
from ..data.task import Task
from ..storage import digest
from .folder import Results, Saved

# Read now, as Python has just done: the files may be edited while this process trains.
_METHOD = sys.modules["refine3d"]
SOURCE = Path(_METHOD.__file__ or "").read_text(encoding="utf-8")
_AUGMENT = Path(augment.__file__).read_text(encoding="utf-8")
BY_CONTENT = {"backbone", "data", "prompts", "precision", "seed"}


def identify(
    config: settings.Experiment, task: Task, backbone: Backbone, source: Saved | None, pictures: str | None
) -> Results:
    """`experiment` is shared by seeds, and `identity` is this run's alone."""
    method = vars(_METHOD)
    pieces = [*type(config).__mro__, *method.values(), *method["ENCODERS"].values()]
    additions, their_names = fingerprints.foreign(pieces, method)
    hashes = {
        "code": digest(fingerprints.fingerprint(SOURCE), fingerprints.fingerprint(_AUGMENT), additions),
        "data": task.identity,
        "prompts": digest(task.prompts),
        "backbone": source.results["hashes"]["backbone"] if source else backbone.identity,
        "pictures": pictures,
    }
    # A setting at its default counts only if the method reads it, so a new field changes nothing until it is used.
    read = (fingerprints.attributes_in(SOURCE) | their_names) - {field.name for field in fields(settings.Experiment)}
    values = {name: value for name, value in config.as_json().items() if name in read} | config.changed()
    values = {name: value for name, value in values.items() if name not in BY_CONTENT | settings.PLACES}
    values |= {"protocol": task.protocol, "precision": precision_of(task, backbone)}

    if source:
        trained = source.results
        experiment = digest(values, hashes, trained.get("experiment", trained["setting"]))
        return {"experiment": experiment, "identity": digest(experiment, trained["hashes"]["tuned"]), "hashes": hashes}
    experiment = digest(values, hashes)
    own = [task.training.seed, task.shots.identity] if task.training else []
    return {"experiment": experiment, "identity": digest(experiment, own), "hashes": hashes}


def precision_of(task: Task, backbone: Backbone) -> str:
    engine = backbone.engine
    return (
        f"{engine.quick}, tested in {engine.precision}"
        if task.training and engine.quick != engine.precision
        else engine.precision
    )


def is_other_seed(run: Results, other: Results) -> bool:
    """Whether two runs of one setting may be averaged. Of format 1, which knew no code, only the rest is compared."""

    def experiment(results: Results) -> object:
        return results.get("experiment", [results["hashes"]["prompts"], results["hashes"]["backbone"]])

    return run["seed"] != other["seed"] and experiment(run) == experiment(other)


def setting_of(config: settings.Experiment, task: Task, backbone: Backbone, source: Saved | None) -> dict[str, Any]:
    """The experiment in brief, for people: how it departs from Table 1."""
    setting = config.changed() | {"backbone": backbone.name, "protocol": task.protocol}
    if source:
        before, shared = source.results["setting"], config.as_json().keys()
        overridden = sorted(before.keys() & shared - {"data", "protocol", "backbone"})
        trained = {key: value for key, value in before.items() if key not in shared}
        trained |= {f"trained_{key}": before[key] for key in overridden if before[key] != setting.get(key)}
        setting = trained | setting | {"trained_on": before["data"], "trained_protocol": before["protocol"]}
    elif not task.training:
        setting["shots"] = 0
    setting.pop("seed", None)
    return setting


def folder_name(config: settings.Experiment, results: Results) -> str:
    setting, named = results["setting"], {"data", "backbone", "protocol", "shots", "recipe", "seed"}
    words = [Path(config.data).resolve().name[:40], Path(setting["backbone"]).stem[:40], setting["protocol"]]
    words += [f"{config.shots}shot", config.recipe] if isinstance(config, settings.Training) else ["eval"]
    changes = [f"{name}={Path(str(value)).name}" for name, value in config.changed().items() if name not in named]
    words += [re.sub(r"[^\w=.+-]", "_", "-".join(changes), flags=re.ASCII)[:90]]
    words += [f"seed{results['seed']}" if results["seed"] is not None else "", results["identity"][:6]]
    return "-".join(filter(None, words))

"""`load`, `train` and `evaluate`, for Python and for the commands alike."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from refine3d import Config

from ..kernels.timing import time_call
from . import recipes, settings
from .backbones import ENCODERS, NAMES, Backbone, open_backbone
from .data.datasets import is_own, open_dataset
from .data.task import Objects, Part, Task
from .errors import UserError
from .model import Model
from .quick import Quick
from .recipes import Learned, Plus, Recipe, head
from .runs import Results, doubts, folder, identity
from .runs.journal import Journal
from .runs.predictions import Rows
from .settings import Evaluation
from .terminal import say

__all__ = ["ENCODERS", "Evaluation", "Model", "Plus", "Recipe", "UserError", "evaluate", "load", "train"]


def load(source: str | Path = "ulip2", **options: Any) -> Model:
    """A backbone by its name or its checkpoint's path, or a tuned model by its run's folder.

    The options are the fields of `harness.settings.Source`, such as device="cpu".
    """
    is_run = str(source) not in NAMES and Path(source).is_dir()
    return opened(settings.from_keywords(settings.Source, options | {"run" if is_run else "backbone": source}, "load"))


def opened(source: settings.Source | Config) -> Model:
    data, run = getattr(source, "data", None), getattr(source, "run", None)
    results = folder.read_results(Path(run)) if run else None
    if results and "shots" not in results:
        raise UserError(f"{run} holds an evaluation, not a tuned model. Name a folder that `train` wrote.")
    kind = recipes.answering(results["recipe"], results["rule"]) if results else Recipe
    stored = results["config"] | {"backbone": results["backbone"], "out": None, "code": None} if results else {}
    config = kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})
    where = {field.name: getattr(source, field.name, None) for field in fields(settings.Source)}
    config = settings.checked(config, **{name: value for name, value in where.items() if value and name != "run"})
    if data is not None:  # a mistyped name is worth knowing before any download
        open_dataset(str(data), config.data_root, 1024)
    name = settings.backbone_name(config.backbone, str(data))
    backbone = open_backbone(name, Path(config.data_root), config.device, config.precision)
    config = replace(config, backbone=backbone.name, points=config.points or backbone.points)
    if not (run and results):
        return Model(backbone, config, Learned(backbone.build()))
    return _restored(Path(run), results, config, backbone)


def _restored(run: Path, results: Results, config: Recipe, backbone: Backbone) -> Model:
    files, hashes = folder.read_checked(run, results), results["hashes"]
    # The towers may be a large download, so they are checked only once a new name needs them.
    ours = backbone.encoder_identity if "encoder" in hashes else backbone.identity
    if ours != hashes.get("encoder", hashes["backbone"]):
        raise UserError(
            f"{run} was tuned from other weights than those of {backbone.name}. "
            f"Name its own with --backbone; they were at {results['backbone']}."
        )
    tuned, known = files["tuned"], files.get("classes", {})
    # Before format 3, one file held these too.
    own = files.get("learned", {}) | {key: tuned.pop(key) for key in tuned.keys() - backbone.state.keys()}
    if known:
        sentences = [sentence for group in results["prompts"].values() for sentence in group]
        backbone.towers.known = dict(zip(sentences, known["sentences"], strict=True))
        backbone.towers.expected = hashes["towers"]
    own = {key: tensor.to(backbone.device) for key, tensor in own.items()}
    learned = Learned(backbone.build(tuned), own, results["upright"], results.get("chosen", ""))
    return Model(backbone, config, learned, results["taught"], results, known)


@head.remembering()
def train(config: Config) -> Results:
    """Adapt a backbone to a few shots of each class, then test it. Returns what results.json holds."""
    config = settings.checked(recipes.as_recipe(config))
    untuned = opened(config)
    config = replace(config, points=config.points or untuned.backbone.points)
    task = Task(config, training=True)
    about = identity.describe(config, task, untuned.backbone)
    path, rows, started = _announced(config, task, about), Rows(), time.perf_counter()
    with folder.claimed(path, about) as results:
        if not results:
            whose = {key: about[key] for key in ("format", "identity", "setting", "seed", "hashes")}
            model = untuned.trained(config, task, about, Journal(path / folder.PROGRESS, whose))
            results = model.results or {}
            for shots, parts in task.trials:  # just these shots, unless so few shapes are left that folds take turns
                if parts and shots.indices:
                    tested = model if shots is task.shots else untuned.taught_by(config, task, shots, Journal())
                    _test(tested, parts, config, rows, results["seconds"])
            results |= rows.results(task.classes, [task.classes[label] for label in task.shots.labels.tolist()])
            if task.data.own:
                z_text = untuned.encode_classes(task.prompts).cpu() * (not task.codes)
                encoder = Quick(untuned.encoder, untuned.backbone.quick)
                rows.add_untested(opinions := doubts.opinions(task, encoder, model.learned.upright, z_text))
                results["doubted"] = doubts.most_doubted(opinions)
            results["seconds"]["total"] = time.perf_counter() - started
            folder.write(path, results, model.tensors(), rows)
    return results | {"folder": str(path)}


def evaluate(options: Evaluation) -> Results:
    """Test a run or a backbone on any data. Returns what results.json holds."""
    model = opened(options)
    config, past = model.asked(options)
    if model.results:  # what describes the run's data carries over only to the same data
        trained_on = Path(model.config.data)
        if Path(config.data) != trained_on:
            config = replace(config, protocol=options.protocol or "all-classes")
        if trained_on in (Path(config.data), Path(config.data.rpartition("+")[0])) and not is_own(config.data):
            config = replace(config, up=config.up or model.config.up)
    task = Task(config, training=False, past=past)
    about = identity.describe(config, task, model.backbone, model.results)
    path, rows, started = _announced(config, task, about), Rows(), time.perf_counter()
    with folder.claimed(path, about) as results:
        if not results:
            _test(model, task.parts, config, rows, about["seconds"])
            about["seconds"]["total"] = time.perf_counter() - started
            folder.write(path, results := about | rows.results(task.classes, []), {}, rows)
    return results | {"folder": str(path)}


def _announced(config: Recipe, task: Task, about: Results) -> Path:
    counts = [f"{len(task.shots.indices)} shots"] if task.training else []
    scored = "shapes to cross-validate" if task.cross_validated else "shapes to test"
    counts += [f"{len(part.indices)} {part.name} {scored}".replace(" all ", " ") for part in task.parts]
    where = f"on {about['device']} in {about['precision']}"
    say(f"{about['backbone']} on {config.data}, {task.protocol}: {', '.join(counts)}; {where}")
    return identity.folder_of(config, task, about)


@torch.no_grad()
def _test(model: Model, parts: Sequence[Part], config: Recipe, rows: Rows, seconds: dict[str, float]) -> None:
    """Section 4.1. Under base-to-new there are two parts, and a shape competes only among the classes of its own.

    Zero-shot is the untuned backbone on the cloud itself, whatever the recipe.
    """
    device = model.backbone.device
    for part in parts:
        z_text = model.encode_classes(part.prompts)
        ask = partial(model.answer, names=part.classes, z_text=model.described(part.classes, z_text), config=config)
        for objects in part.batches(min(512, 2560 // config.test_views), device):
            probabilities, views, z = ask(objects)
            z = z if model.learned.upright else model.untuned(objects.clouds)
            rows.add(part, prediction=probabilities, without_tta=views[:, 0], zero_shot=z @ z_text.T)
        if "one_sample" not in seconds:  # Table 21's latency
            one = partial(ask, Objects.of(objects.clouds[:1], part.files and part.files[:1]))
            times = [time_call(one, device) for _ in range(3 if device.type == "cpu" else 15)]
            seconds["one_sample"] = statistics.median(times)

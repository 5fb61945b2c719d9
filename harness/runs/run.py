"""A run's folder: what it holds, how a killed run resumes in it, and how it is opened again.

results.json is written last, so a folder that has one is finished.
"""

import json
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...kernels.timing import time_call
from .. import devices, settings
from ..backbones.weights import NAMES, Backbone, open_backbone
from ..data.task import Part, Task
from ..errors import UserError
from ..storage import atomic, digest, read_tensors, write_tensors, write_text
from ..terminal import progress, say
from . import predictions

FORMAT = 1
HEAD = "head"  # its key among the tuned tensors
RESULTS, TUNED, PROGRESS, PREDICTIONS = "results.json", "tuned.safetensors", "progress.pt", "predictions.csv"
Results = dict[str, Any]


def read_results(folder: Path) -> Results:
    path = folder / RESULTS
    if not path.exists():
        state = "is unfinished. Repeat its `train` command" if (folder / PROGRESS).exists() else "is not a run's folder"
        raise UserError(f"{folder} {state}: it has no {RESULTS}.")
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        newer = results["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or ReFine3D did not write it: {error!r}") from error
    if newer:
        raise UserError(f"{path} has format {results['format']}, from a later ReFine3D. Upgrade to open it.")
    return results


@dataclass
class Saved:
    """What tuning left: the tensors that differ from the backbone's, and the record of how they came about."""

    tuned: dict[str, Tensor]
    results: Results
    head: Tensor | None = None  # the classifier that `plus` fits to the shots

    @property
    def config(self) -> dict[str, Any]:
        return self.results["config"]

    @property
    def classes(self) -> list[str]:
        return list(self.results["prompts"])

    @property
    def shot_ids(self) -> list[str]:
        return self.results["shots"]["ids"]

    def first_layer(self, depth: int) -> int:
        """The first layer that tuning changed, or the last if it changed none."""
        blocks = [re.match(r"blocks\.(\d+)", key) for key in self.tuned]
        return min((int(block[1]) + 1 if block else 0 for block in blocks), default=depth)


def open_source(source: str | Path | settings.Source, **options: Any) -> tuple[Backbone, Saved | None]:
    if not isinstance(source, settings.Source):
        is_run = str(source) not in NAMES and Path(source).is_dir()
        source = settings.SavedModel(**{"run" if is_run else "backbone": str(source)}, **options)  # type: ignore[arg-type]
    if not (folder := getattr(source, "run", None)):
        return open_backbone(settings.backbone_name(source), source), None
    results = read_results(folder)
    if "shots" not in results:
        raise UserError(f"{folder} holds an evaluation, not a tuned model. Name a folder that `train` wrote.")
    tuned = read_tensors(folder / TUNED)[0]
    if _digest(tuned) != results["hashes"]["tuned"]:
        raise UserError(f"{folder / TUNED} is not the file that this run wrote. Restore it, or train again.")
    backbone = open_backbone(source.backbone or results["backbone"], source)
    if backbone.identity != results["hashes"]["backbone"]:
        raise UserError(
            f"{folder} was tuned from other weights than those of {backbone.name}. "
            f"Name its own with --backbone; they were at {results['backbone']}."
        )
    return backbone, Saved(tuned, results, tuned.pop(HEAD, None))


def _digest(tensors: dict[str, Tensor]) -> str:
    return digest(sorted(tensors), *(tensors[key] for key in sorted(tensors)))


class Log:
    """The training loop's losses. Given a path, it also shows progress, saves each epoch and resumes."""

    def __init__(self, path: Path | None = None, identity: str = "") -> None:
        self.path, self.identity = path, identity
        self.losses: list[float] = []
        self.seconds, self._started = 0.0, time.perf_counter()
        self._pending: list[Tensor] = []

    def step(self, loss: Tensor) -> None:
        self._pending.append(loss)  # read at the end of the epoch, so that a GPU is never kept waiting

    def epochs(self, count: int, optimizer: torch.optim.Optimizer) -> Iterator[int]:
        """The epochs that are still to do. Each is saved when the loop comes back for the next."""
        tuned, done = optimizer.param_groups[0]["params"], 0
        if self.path and self.path.exists():
            saved = _read_progress(self.path)
            done, self.losses, self._started = saved["epochs"], saved["losses"], self._started - saved["seconds"]
            optimizer.load_state_dict(saved["optimizer"])
            for parameter, value in zip(tuned, saved["tuned"], strict=True):
                parameter.data.copy_(value)
            say(f"Resuming after epoch {done}.")
        bar: Any = progress(range(done, count), "training", total=count, initial=done) if self.path else range(count)
        for epoch in bar:
            yield epoch
            losses, self._pending = torch.stack(self._pending).tolist(), []
            if not (all(map(math.isfinite, losses)) and torch.stack([p.isfinite().all() for p in tuned]).all()):
                raise UserError(f"The loss stopped being finite in epoch {epoch + 1}. Lower --lr or --momentum.")
            self.losses += losses
            if self.path:
                bar.set_postfix(loss=statistics.mean(losses), refresh=False)
                state: dict[str, Any] = {"tuned": [p.detach() for p in tuned], "optimizer": optimizer.state_dict()}
                state |= {"identity": self.identity, "epochs": epoch + 1, "losses": self.losses}
                with atomic(self.path) as scratch:
                    torch.save(state | {"seconds": self.elapsed()}, scratch)

    def elapsed(self) -> float:
        return time.perf_counter() - self._started


def _read_progress(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)


class Run:
    """Claims a folder for one experiment, collects its predictions, and writes them when the block ends."""

    def __init__(self, config: Any, task: Task, backbone: Backbone, source: Saved | None = None) -> None:
        self.task, self.backbone, self.rows = task, backbone, predictions.Rows()
        self.results = _describe(config, task, backbone, source)
        setting = self.results["setting"]
        words = [Path(config.data).name, Path(backbone.name).stem, task.protocol]
        words += [f"{config.shots}shot", config.recipe, f"seed{config.seed}"] if task.trains else ["eval"]
        self.folder = config.out or Path("runs") / "-".join([*filter(None, words), self.results["identity"][:6]])
        self.results["folder"] = str(self.folder)
        self.finished, self._milliseconds = False, 0.0
        counts = [("shots", task.shots)] if task.trains else []
        counts += [(f"{part.name} {config.split} shapes", part) for part in task.parts]
        sizes = ", ".join(f"{len(part.indices)} {what}" for what, part in counts)
        say(f"{setting['backbone']} on {config.data}, {task.protocol}: {sizes}")

    def __enter__(self) -> "Run":
        from filelock import FileLock, Timeout

        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout as error:
            raise UserError(f"Another process is writing to {self.folder}. Wait, or choose another --out.") from error
        try:
            self._claim()
        except UserError:
            self._lock.release()
            raise
        self._started = time.perf_counter()
        return self

    def _claim(self) -> None:
        if (self.folder / RESULTS).exists():
            earlier, self.finished = read_results(self.folder), True
        elif (self.folder / PROGRESS).exists():
            earlier = _read_progress(self.folder / PROGRESS)
        else:
            earlier = self.results
        if earlier["identity"] != self.results["identity"]:
            raise UserError(f"{self.folder} holds a run with other settings or other data. Choose another --out.")
        if self.finished:
            self.results = earlier | {"folder": str(self.folder)}
            say(f"{self.folder} already holds this run.")
        for leftover in self.folder.glob(".partial-*"):
            leftover.unlink()

    @contextmanager
    def training(self) -> Iterator[Log]:
        self.backbone.towers.unload()
        log = Log(self.folder / PROGRESS, self.results["identity"])
        with devices.repeatable(self.backbone.device):
            yield log
        self.results["losses"], self.results["seconds"]["train"] = log.losses, log.elapsed()

    def keep(self, state: dict[str, Tensor], head: Tensor | None) -> Saved:
        """Save the tensors that differ from the backbone's."""
        state = state if head is None else state | {HEAD: head}
        original, state = self.backbone.state, {key: tensor.cpu().contiguous() for key, tensor in state.items()}
        tuned = {key: value for key, value in state.items() if key not in original or not value.equal(original[key])}
        write_tensors(self.folder / TUNED, tuned, refine3d=str(FORMAT))
        self.results["hashes"]["tuned"] = _digest(tuned)
        return Saved(tuned, self.results, tuned.pop(HEAD, None))

    def record(self, part: Part, prediction: Tensor, without_tta: Tensor, zero_shot: Tensor) -> None:
        self.rows.add(part, prediction=prediction, without_tta=without_tta, zero_shot=zero_shot)

    def time_one_sample(self, classify: Callable[..., object], *arguments: object) -> None:
        """Table 21's latency."""
        times = [time_call(lambda: classify(*arguments), self.backbone.device) for _ in range(3)]
        self.results["seconds"]["one_sample"] = statistics.median(times)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not (failure or self.finished):
                self._write()
            if not failure:
                (self.folder / PROGRESS).unlink(missing_ok=True)
        finally:
            self._lock.release()

    def _write(self) -> None:
        from . import plots

        columns = {"accuracy": "prediction", "without_tta": "without_tta", "zero_shot": "zero_shot"}
        self.results |= {key: self.rows.accuracy(column) for key, column in columns.items()}
        self.results["seconds"]["total"] = time.perf_counter() - self._started
        self.rows.write(self.folder / PREDICTIONS)
        plots.run_summary(self.results.get("losses", []), self.rows, self.task.classes, self.folder / "summary.png")
        results = {key: value for key, value in self.results.items() if key != "folder"}
        write_text(self.folder / RESULTS, json.dumps(results, indent=1) + "\n")


def _describe(config: Any, task: Task, backbone: Backbone, source: Saved | None) -> Results:
    """Everything about a run that is known before it starts."""
    hashes = {"data": task.identity, "prompts": digest(task.prompts), "backbone": backbone.identity}
    resolved = {"backbone": backbone.name, "protocol": task.protocol}
    # `setting` is the experiment in brief: how it departs from Table 1. Runs that share it differ only in their seed.
    setting = settings.changed(config) | resolved
    if source:
        hashes["run"] = source.results["identity"]
        trained = {key: value for key, value in source.results["setting"].items() if not hasattr(config, key)}
        overridden = source.results["setting"].keys() - {*trained, "data", "protocol", "backbone"}
        before = {key: source.results["setting"][key] for key in sorted(overridden)}
        trained |= {f"trained_{key}": value for key, value in before.items() if value != setting.get(key)}
        setting = trained | setting | {"trained_on": source.results["setting"]["data"]}
        setting["trained_protocol"] = source.results["setting"]["protocol"]
    elif not task.trains:
        setting["shots"] = 0
    setting.pop("seed", None)
    # Files count by their content, so a run survives being moved together with its data.
    by_content = {*settings.PLACES, "backbone", "data", "prompts"}
    choices = {key: value for key, value in (settings.as_json(config) | resolved).items() if key not in by_content}
    gpu = torch.cuda.get_device_name(backbone.device) if backbone.device.type == "cuda" else None
    results = {
        "format": FORMAT,
        "identity": digest(choices, hashes),
        **dict.fromkeys(["accuracy", "without_tta", "zero_shot"]),
        "setting": setting,
        "official": task.official,
        "backbone": backbone.name,
        "seed": config.seed if task.trains else source and source.results["seed"],
        "config": settings.as_json(config) | {"protocol": task.protocol, "data_root": str(config.data_root.resolve())},
        "hashes": hashes,
        "versions": {"refine3d": _version(), "python": platform.python_version(), "torch": torch.__version__},
        "device": gpu or str(backbone.device),
        "seconds": {},
    }
    if task.trains:
        results["shots"] = {"indices": task.shots.indices, "ids": task.shots.ids}
        results["prompt_list"] = task.data.prompts
        results["prompts"] = dict(zip(task.classes, task.sentences, strict=True))
    return results


def _version() -> str:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name="refine3d")), "checkout")

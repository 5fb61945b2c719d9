"""A run in the making: it claims a folder, collects the predictions, and writes them when its block ends."""

import json
import platform
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.timing import time_call
from ..backbones import Backbone
from ..clouds import signatures_of
from ..data.task import Part, Task
from ..errors import UserError
from ..settings import Experiment
from ..storage import atomic, write_tensors, write_text
from ..terminal import say
from . import familiarity, identity, predictions
from .folder import (
    CODE,
    FORMAT,
    PREDICTIONS,
    PROGRESS,
    RESULTS,
    SUMMARY,
    TENSORS,
    Results,
    Saved,
    hash_of,
    read_checked,
    read_results,
)
from .journal import Journal, read_progress

EARLIER = "earlier"  # the sub-folder for runs that the same command made with other code, weights or precision
FILES = (*TENSORS.values(), PREDICTIONS, SUMMARY, CODE, PROGRESS, RESULTS)


class Run:
    def __init__(
        self,
        config: Experiment,
        task: Task,
        backbone: Backbone,
        source: Saved | None = None,
        pictures: str | None = None,
    ) -> None:
        self.task, self.backbone, self.rows = task, backbone, predictions.Rows()
        self.has_tuning, self.finished = bool(task.training or source), False
        self.results = _describe(config, task, backbone, source, pictures)
        self.folder = config.out or config.out_root / identity.folder_name(config, self.results)
        self.results["folder"] = str(self.folder)
        about = {key: self.results[key] for key in ("identity", "setting", "seed", "hashes")}
        self.journal = Journal(self.folder / PROGRESS, about)

        counts = [f"{len(task.shots.indices)} shots"] if task.training else []
        scored = "shapes to cross-validate" if task.cross_validated else f"{config.split} shapes"
        counts += [f"{len(part.indices)} {part.name} {scored}".replace(" all ", " ") for part in task.parts]
        where = f"on {backbone.engine.hardware} in {self.results['precision']}"
        say(f"{backbone.name} on {config.data}, {task.protocol}: {', '.join(counts)}; {where}")

    def __enter__(self) -> "Run":
        from filelock import FileLock, Timeout

        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.folder / ".lock", timeout=0))
            except Timeout as error:
                raise UserError(
                    f"Another process is writing to {self.folder}. Wait, or choose another --out."
                ) from error
            self._claim()
            self._lock = stack.pop_all()
        self._started = time.perf_counter()
        return self

    def _claim(self) -> None:
        whole = (self.folder / RESULTS).exists()
        earlier = read_results(self.folder) if whole else read_progress(self.folder / PROGRESS)
        if earlier and earlier["identity"] != self.results["identity"]:
            if not _same_command(earlier, self.results):
                raise UserError(f"{self.folder} holds a run with other settings or other data. Choose another --out.")
            place = self._set_aside(earlier)
            say(f"{self.folder} held a run of other code, prompts, weights or precision. It is now in {place}.")
        elif earlier and whole:
            try:
                read_checked(self.folder, earlier)
                if not (self.folder / PREDICTIONS).exists():
                    raise UserError(f"{self.folder / PREDICTIONS} is gone.")
            except UserError:
                say(f"{self.folder} has a damaged or missing file, so the run is made again.")
                (self.folder / RESULTS).unlink()
            else:
                self.results, self.finished = earlier | {"folder": str(self.folder)}, True
                say(f"{self.folder} already holds this run.")
        for leftover in self.folder.glob(".partial-*"):
            leftover.unlink()

    def _set_aside(self, earlier: Results) -> Path:
        """Copy first and results.json last, then remove in the other order, so that a kill loses nothing."""
        target = self.folder / EARLIER / earlier["identity"][:12]
        present = [name for name in FILES if (self.folder / name).exists()]
        for name in present:
            with atomic(target / name) as scratch:
                shutil.copyfile(self.folder / name, scratch)
        for name in reversed(present):
            (self.folder / name).unlink()
        return target

    def keep(self, state: dict[str, Tensor], extras: dict[str, Tensor], untuned: Callable[[Tensor], Tensor]) -> None:
        """Save the tensors that differ from the backbone's, and all that the run needs to stand alone."""
        original, shots = self.backbone.state, self.task.shots
        state = {key: tensor.cpu() for key, tensor in (state | extras).items()}
        tuned = {key: value for key, value in state.items() if key not in original or not value.equal(original[key])}
        known = familiarity.fit(untuned(shots.clouds).cpu(), shots.labels)
        known["sentences"] = self.backbone.towers.encode_text([each for group in self.task.sentences for each in group])
        if shots.files:
            known["signatures"] = torch.from_numpy(signatures_of(shots.files))
        for name, tensors in {"tuned": tuned, "classes": known}.items():
            tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
            write_tensors(self.folder / TENSORS[name], tensors, refine3d=str(FORMAT))
            self.results["hashes"][name] = hash_of(tensors)
        self.results["hashes"] |= {"encoder": self.backbone.encoder_identity, "towers": self.backbone.towers.identity}
        self.results["losses"], self.results["seconds"]["train"] = self.journal.losses, self.journal.seconds

    def record(self, part: Part, prediction: Tensor, without_tta: Tensor, zero_shot: Tensor) -> None:
        self.rows.add(part, prediction=prediction, without_tta=without_tta, zero_shot=zero_shot)

    def time_one_sample(self, classify: Callable[..., object], *arguments: object) -> None:
        """Table 21's latency."""
        if "one_sample" not in self.results["seconds"]:
            repeats = 3 if self.backbone.device.type == "cpu" else 15
            times = [time_call(lambda: classify(*arguments), self.backbone.device) for _ in range(repeats)]
            self.results["seconds"]["one_sample"] = statistics.median(times)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if not (failure or self.finished):
                self._write()
            if not failure:
                (self.folder / PROGRESS).unlink(missing_ok=True)

    def _write(self) -> None:
        from . import plots

        columns = {"accuracy": "prediction", "without_tta": "without_tta", "zero_shot": "zero_shot"}
        self.results |= {key: self.rows.accuracy(column) for key, column in columns.items()}
        self.results["interval"] = {part: predictions.interval(*each) for part, each in self.rows.tally("part").items()}
        tally, shots = self.rows.tally("label"), Counter[int]()
        shots.update(self.task.shots.labels.tolist() if self.task.training else ())
        self.results["classes"] = {
            name: dict(zip(("right", "tested", "shots"), (*tally.get(name, (0, 0)), shots[label]), strict=True))
            for label, name in enumerate(self.task.classes)
        }
        self.results["seconds"]["total"] = time.perf_counter() - self._started
        self.rows.write(self.folder / PREDICTIONS)
        plots.run_summary(self.results.get("losses", []), self.rows, self.task.classes, self.folder / SUMMARY)
        write_text(self.folder / CODE, identity.SOURCE)
        results = {key: value for key, value in self.results.items() if key != "folder"}
        write_text(self.folder / RESULTS, json.dumps(results, indent=1) + "\n")


def _same_command(earlier: Results, results: Results) -> bool:
    """Whether the user asked for the same: no other flag, and no other data. Format 1 hashed its data another way."""

    def flags(run: Results) -> object:
        return run["seed"], {key: value for key, value in run["setting"].items() if key not in ("precision", "data")}

    if "code" not in earlier.get("hashes", ()):
        return "setting" not in earlier or flags(earlier) == flags(results)
    return flags(earlier) == flags(results) and earlier["hashes"]["data"] == results["hashes"]["data"]


def _describe(
    config: Experiment, task: Task, backbone: Backbone, source: Saved | None, pictures: str | None
) -> Results:
    """Everything about a run that is known before it starts."""
    results = {
        "format": FORMAT,
        **dict.fromkeys(["accuracy", "without_tta", "zero_shot", "interval"]),
        "setting": identity.setting_of(config, task, backbone, source),
        "official": task.official and (not source or source.results["official"]),
        "own_files": bool(task.data.own),
        "cross_validated": task.cross_validated,
        "backbone": backbone.name,
        "seed": task.training.seed if task.training else source and source.results["seed"],
        "config": config.as_json() | {"protocol": task.protocol, "data_root": str(config.data_root.resolve())},
        **identity.identify(config, task, backbone, source, pictures),
        "versions": {"refine3d": _version(), "python": platform.python_version(), "torch": torch.__version__},
        "device": backbone.engine.hardware,
        "precision": identity.precision_of(task, backbone),
        "seconds": {},
    }
    if task.training:
        results["shots"] = {"indices": task.shots.indices, "ids": task.shots.ids}
        results["handling"], results["sized"] = asdict(task.handling), config.sized
        results["prompt_list"] = task.data.prompts
        results["prompts"] = dict(zip(task.classes, task.sentences, strict=True))
    return results


def _version() -> str:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name="refine3d")), "checkout")

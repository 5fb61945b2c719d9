"""The files of a run's folder, and how a finished one is opened again.

results.json is written last, so a folder that has one is finished.
"""

import json
import re
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ..backbones import NAMES, Backbone, open_backbone
from ..clouds import Handling
from ..data.datasets import open_dataset
from ..data.task import Past
from ..errors import UserError
from ..settings import Experiment, Source
from ..storage import digest_tensors, read_tensors
from . import format1

FORMAT = 2
RESULTS, PROGRESS, PREDICTIONS = "results.json", "progress.pt", "predictions.csv"
SUMMARY, CODE = "summary.png", "method.py"
TENSORS = {"tuned": "tuned.safetensors", "classes": "classes.safetensors"}  # by the name of each one's hash
EXTRAS = "head"  # how the keys start that are not the encoder's
Results = dict[str, Any]


def read_results(folder: Path) -> Results:
    path = folder / RESULTS
    if not path.exists():
        state = "is unfinished. Repeat its `train` command" if (folder / PROGRESS).exists() else "is not a run's folder"
        raise UserError(f"{folder} {state}: it has no {RESULTS}.")
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        if results["format"] > FORMAT:
            raise UserError(f"{path} has format {results['format']}, from a later ReFine3D. Upgrade to open it.")
        return format1.migrated(results) if results["format"] == 1 else results
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or ReFine3D did not write it: {error!r}") from error


def hash_of(tensors: dict[str, Tensor]) -> str:
    return digest_tensors(tensors, sorted(tensors))


def read_checked(folder: Path, results: Results) -> dict[str, dict[str, Tensor]]:
    """Each file of tensors that the run has."""
    files = {name: read_tensors(folder / file)[0] for name, file in TENSORS.items() if name in results["hashes"]}
    for name, tensors in files.items():
        if hash_of(tensors) != results["hashes"][name]:
            raise UserError(
                f"{folder / TENSORS[name]} is not the file that this run wrote. Restore it, or train again."
            )
    return files


@dataclass
class Saved:
    """What tuning left."""

    results: Results
    tuned: dict[str, Tensor]  # the encoder's tensors that differ from the backbone's
    extras: dict[str, Tensor]  # whatever else the recipe learned
    known: dict[str, Tensor]  # about the classes and the shots: see `Run.keep`

    @property
    def recipe(self) -> str:
        return self.results["config"]["recipe"]

    @property
    def classes(self) -> list[str]:
        return list(self.results["prompts"])

    @cached_property
    def past(self) -> Past:
        results, signatures = self.results, self.known.get("signatures")
        return Past(
            results["config"]["prompts"],
            results["prompt_list"],
            results["prompts"],
            Handling(**results["handling"]),
            results["shots"]["ids"],
            None if signatures is None else signatures.numpy(),
            sized=results["sized"],
        )

    def frozen_blocks(self, depth: int) -> int | None:
        """How many blocks come before the first that tuning changed. None if it changed anything but blocks."""
        blocks = [re.match(r"blocks\.(\d+)\.", key) for key in self.tuned]
        return min((int(block[1]) for block in blocks if block), default=depth) if all(blocks) else None

    def defaults(self, kind: type[Source]) -> dict[str, Any]:
        return _inherited(self.results, kind)


def _inherited(results: Results, kind: type[Source]) -> dict[str, Any]:
    own = {"backbone", "device", "precision", "data", "split", "out", "out_root", "run", "up"}
    names = {field.name for field in fields(kind)} - own
    return {name: value for name, value in results["config"].items() if name in names}


@dataclass(frozen=True, kw_only=True)
class FromRun(Source):
    run: Path | None = None  # a folder that `train` wrote; its settings become the defaults

    def __post_init__(self) -> None:
        if self.run is not None:
            results = read_results(Path(self.run))
            defaults, trained_on = _inherited(results, type(self)), Path(results["config"]["data"])
            if data := vars(self).get("data"):  # what describes the run's data carries over only to the same data
                if Path(data) != trained_on:
                    defaults["protocol"] = "all-classes"
                if trained_on in (Path(data), Path(str(data).rpartition("+")[0])):
                    defaults["up"] = results["config"]["up"]
            self._fill(defaults)
        super().__post_init__()


def open_source(source: str | Path | Source, **options: Any) -> tuple[Backbone, Saved | None]:
    if not isinstance(source, Source):
        is_run = str(source) not in NAMES and Path(source).is_dir()
        source = FromRun(run=Path(source), **options) if is_run else FromRun(backbone=str(source), **options)
    if isinstance(source, Experiment):  # a mistyped name is worth knowing before any download
        open_dataset(source.data, source.data_root, source.points)
    if not (isinstance(source, FromRun) and source.run):
        return open_backbone(source.backbone_name(), source), None
    results = read_results(source.run)
    if "shots" not in results:
        raise UserError(f"{source.run} holds an evaluation, not a tuned model. Name a folder that `train` wrote.")
    files, hashes = read_checked(source.run, results), results["hashes"]
    backbone = open_backbone(source.backbone or results["backbone"], source)
    # The towers may be a large download, so they are checked only once a new name needs them.
    if not (
        backbone.encoder_identity == hashes["encoder"]
        if "encoder" in hashes
        else backbone.identity == hashes["backbone"]
    ):
        raise UserError(
            f"{source.run} was tuned from other weights than those of {backbone.name}. "
            f"Name its own with --backbone; they were at {results['backbone']}."
        )
    tuned, known = files["tuned"], files.get("classes", {})
    extras = {key: tuned.pop(key) for key in list(tuned) if key.partition(".")[0] == EXTRAS}
    if known:
        sentences = [sentence for group in results["prompts"].values() for sentence in group]
        backbone.towers.known = dict(zip(sentences, known["sentences"], strict=True))
        backbone.towers.expected = hashes["towers"]
    extras = format1.head(extras) if results["format"] == 1 else extras
    return backbone, Saved(results, tuned, {key: each.to(backbone.device) for key, each in extras.items()}, known)

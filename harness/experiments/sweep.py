"""Runs the list of experiments that run_all.sh prints: each one once, past failures, and on every torchrun process."""

import json
import os
import re
import shlex
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from .. import api, devices, settings
from ..backbones.weights import RELEASED
from ..data.benchmarks import BENCHMARKS
from ..errors import UserError, message
from ..recipes import Recipe
from ..storage import digest, write_text
from ..terminal import say
from .flags import parse, parse_training
from .report import PLANS, report


@dataclass
class Job:
    """One training, and the evaluations that need it. Each has a name within the sweep."""

    flags: list[str]
    config: Recipe
    evaluations: dict[str, list[str]] = field(default_factory=dict)


Cell = tuple[str, str, str, str]  # table, row, column, and the name of its run


@dataclass
class Sweep:
    """Run the experiments on standard input, and report them.

    A line is TABLE, ROW, COLUMN and the flags of `train`, with tabs or, as in a shell, spaces between them. After the
    word `then` come the flags of an `eval` of that run.
    """

    out: Path = Path("runs")
    yes: bool = False  # go ahead with full-size backbones on a CPU
    code: str | None = None  # a name for the code, so that finished runs survive an edit that changes no result

    def run(self, listing: str) -> None:
        jobs, cells = _plan(listing)
        rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        full_size = [job.config for job in jobs.values() if _backbone(job.config) in RELEASED]
        if full_size and not self.yes and devices.pick(full_size[0].device).type == "cpu":
            raise UserError("There is no GPU. To go ahead on the CPU, set YES=1. For a quick look, set BACKBONE=small.")
        if processes > 1:
            torch.distributed.init_process_group("gloo", timeout=timedelta(days=30))

        # Every process derives the same list, so taking turns needs no messages.
        outcomes: dict[str, Path | str] = {}
        for number, name in list(enumerate(jobs, 1))[rank::processes]:
            say(f"Training {number} of {len(jobs)}")
            outcomes |= self._do(name, jobs[name])
            if rank == 0:
                self._write_plans(cells, outcomes)
        if processes > 1:
            gathered: list[Any] = [None] * processes
            torch.distributed.all_gather_object(gathered, outcomes)
            torch.distributed.destroy_process_group()
            outcomes = {name: outcome for some in gathered for name, outcome in some.items()}
        if rank == 0:
            self._write_plans(cells, outcomes)
            report(self.out)
            if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, str)]:
                raise UserError("\n".join([f"{len(failures)} runs failed:", *failures]))

    def _do(self, name: str, job: Job) -> Iterator[tuple[str, Path | str]]:
        """Each run's folder, or how it failed. `train` and `eval` themselves know a run that is already done."""

        def attempt(command: str, flags: list[str]) -> Path | str:
            flags = [*([f"--code={self.code}"] if self.code else []), *flags, f"--out-root={self.out}"]
            try:
                if command == "train":
                    return Path(api.train(parse_training(flags))["folder"])
                return Path(api.evaluate(parse(api.Evaluation, command, flags))["folder"])
            except (Exception, SystemExit) as error:  # whatever one run dies of, the others still get their turn
                say(f"failed: {message(error) or traceback.format_exc()}")
                return f"  refine3d {command} {shlex.join(flags)}\n    {message(error) or error}"

        yield name, (trained := attempt("train", job.flags))
        for evaluation, flags in job.evaluations.items() if isinstance(trained, Path) else ():
            yield evaluation, attempt("eval", [f"--run={trained}", *flags])

    def _write_plans(self, cells: list[Cell], outcomes: dict[str, Path | str]) -> None:
        plans = defaultdict(list)
        for table, row, column, name in cells:
            folder = outcome.name if isinstance(outcome := outcomes.get(name), Path) else "missing"
            plans[table].append({"row": row, "column": column, "folder": folder})
        for table, plan in plans.items():
            write_text(self.out / PLANS / f"{table}.json", json.dumps(plan, indent=1))


def _plan(listing: str) -> tuple[dict[str, Job], list[Cell]]:
    """The distinct jobs, and the cells of the tables."""
    jobs: dict[str, Job] = {}
    cells = []
    for line in filter(str.strip, listing.splitlines()):
        table, row, column, *flags = _words(line)
        cut = flags.index("then") if "then" in flags else len(flags)
        config, testing = parse_training(flags[:cut]), flags[cut + 1 :]
        job = jobs.setdefault(name := _meaning(config), Job(flags[:cut], config))
        if testing and (tested := parse_training([*flags[:cut], f"--recipe={config.recipe}", *testing])) != config:
            same = [f"--{key}={getattr(config, key)}" for key in ("data", "device", "split", "precision")]
            job.evaluations[name := name + _meaning(tested)] = [*same, *testing]
        cells.append((table, row, column, name))
    if not jobs:
        raise UserError("No experiments on standard input. run_all.sh supplies them.")
    return jobs, cells


def _words(line: str) -> list[str]:
    """A field between tabs is one word, unless it starts with a flag and holds more."""
    try:
        words = line.split("\t") if "\t" in line else shlex.split(line)
        if "\t" in line:
            words[3:] = [
                each
                for word in words[3:]
                for each in (shlex.split(word) if re.match(r"(--[\w-]+|then) |--\S+ --", word) else [word])
            ]
    except ValueError as error:
        raise UserError(f"Cannot read the line {line!r}: {error}.") from error
    if len(words) < 4 or words[0].startswith("--"):
        raise UserError(f"Expected TABLE, ROW, COLUMN and flags, got {line!r}.")
    return words


def _meaning(config: Recipe) -> str:
    """What two lists of flags share if they ask for the same run, so that two processes never take it up at once."""
    protocol = config.protocol or (BENCHMARKS[config.data].protocol if config.data in BENCHMARKS else None)
    points = config.points or (10_000 if _backbone(config) == "ulip2-rgb" else 1024)
    asked = {"protocol": protocol, "backbone": _backbone(config), "recipe": config.recipe, "points": points}
    return digest(settings.changed(config) | asked, str(config.data_root))


def _backbone(config: Recipe) -> str:
    return settings.backbone_name(config.backbone, config.data)

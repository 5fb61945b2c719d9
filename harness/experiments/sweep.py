"""Runs the list of experiments that run_all.sh prints: each one once, past failures, and on every torchrun process."""

import json
import math
import os
import shlex
import sys
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...kernels.timing import matmul_rate
from .. import devices, settings
from ..backbones import weights as backbones
from ..data import hub
from ..data.benchmarks import BENCHMARKS
from ..errors import UserError
from ..runs.run import RESULTS
from ..storage import digest, write_text
from ..terminal import say
from .report import PLANS, report

if TYPE_CHECKING:
    from ..cli import Command

CLASSES = {"modelnet40": 40, "shapenet": 55}  # for the estimate of time; the other sets have 15 or fewer


@dataclass
class Job:
    """One training, and the evaluations that need it."""

    flags: list[str]
    config: Any
    evaluations: dict[Path, list[str]] = field(default_factory=dict)


@dataclass
class Sweep:
    """Run the experiments on standard input, and report them.

    A line is TABLE, ROW, COLUMN and the flags of `train`, with tabs between them. After a field `then` come the flags
    of an `eval` of that run.
    """

    out: Path = Path("runs")
    yes: bool = False  # go ahead with full-size backbones on a CPU

    def run(self, commands: dict[str, "Command"], listing: str) -> None:
        jobs, plans = self.plan(commands["train"], listing)
        rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.announce(jobs, processes, loud=rank == 0)
        if processes > 1:
            torch.distributed.init_process_group("gloo", timeout=timedelta(days=30))
        for table, cells in plans.items() if rank == 0 else ():
            write_text(self.out / PLANS / f"{table}.json", json.dumps(cells, indent=1))

        # Every process derives the same list, so taking turns needs no messages.
        failures = [line for folder in list(jobs)[rank::processes] for line in _do(commands, folder, jobs[folder])]
        if processes > 1:
            gathered: list[Any] = [None] * processes
            torch.distributed.all_gather_object(gathered, failures)
            torch.distributed.destroy_process_group()
            failures = [line for lines in gathered for line in lines]
        if rank == 0:
            report(self.out)
            if failures:
                raise UserError("\n".join([f"{len(failures)} runs failed:", *failures]))

    def plan(self, train: "Command", listing: str) -> tuple[dict[Path, Job], dict[str, list[dict[str, str]]]]:
        """The distinct jobs by their folders, and the folder behind each cell of each table."""
        jobs: dict[Path, Job] = {}
        plans: dict[str, list[dict[str, str]]] = {}
        for line in filter(None, listing.splitlines()):
            if line.count("\t") < 3:
                raise UserError(f"Expected TABLE, ROW, COLUMN and flags with tabs between them, got {line!r}.")
            table, row, column, *flags = line.split("\t")
            cut = flags.index("then") if "then" in flags else len(flags)
            config, testing = train.parse("train", flags[:cut]), flags[cut + 1 :]
            folder = self.out / _name(config)
            job = jobs.setdefault(folder, Job(flags[:cut], config))
            if testing and (change := _change(train.parse("train", flags[:cut] + testing), config)):
                places = [f"--data={config.data}", f"--device={config.device}", f"--split={config.split}"]
                testing = [*places, f"--precision={config.precision}", f"--run={folder}", *testing]
                folder = folder.with_name(f"{folder.name}-eval-{digest(change)[:8]}")
                job.evaluations[folder] = testing
            plans.setdefault(table, []).append({"row": row, "column": column, "folder": folder.name})
        if not jobs:
            raise UserError("No experiments on standard input. run_all.sh supplies them.")
        return jobs, plans

    def announce(self, jobs: dict[Path, Job], processes: int, loud: bool) -> None:
        """Say what lies ahead, and stop where that is full-size work on a CPU that nobody agreed to."""
        todo = [job for folder, job in jobs.items() if not all(map(_finished, [folder, *job.evaluations]))]
        if not todo:
            return
        root, device = todo[0].config.data_root, devices.pick(todo[0].config.device)
        names = {settings.backbone_name(job.config) for job in todo}
        if loud:
            data = [name for job in todo for name in (job.config.data, *map(_data, job.evaluations.values()))]
            wanted = [*hub.downloads(data, root), *backbones.downloads(names, root)]
            say("\n  ".join(["To download:", *wanted]) if wanted else "Nothing to download.")
            rate = matmul_rate(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
            hours = sum(map(_operations, todo)) / (0.4 * rate * processes) / 3600
            say(f"{len(todo)} of {len(jobs)} trainings to do: roughly {hours:.1f} hours on {processes} x {device}.")
        if device.type == "cpu" and names != {"tiny"} and not self.yes:
            raise UserError("There is no GPU. To go ahead on the CPU, set YES=1. For a quick look, set BACKBONE=tiny.")


def _name(config: Any) -> str:
    """A folder name that two lists of flags share exactly when they mean the same run."""
    data, backbone = config.data, settings.backbone_name(config)
    protocol = config.protocol or (BENCHMARKS[data].protocol if data in BENCHMARKS else None)
    meaning = settings.changed(config) | {"protocol": protocol, "backbone": backbone}
    fingerprint = digest(meaning, str(config.data_root.resolve()))[:8]
    return f"{Path(data).name}-{Path(backbone).stem}-{config.shots}shot-seed{config.seed}-{fingerprint}"


def _change(tested: Any, trained: Any) -> dict[str, Any]:
    before = settings.as_json(trained)
    return {key: value for key, value in settings.as_json(tested).items() if value != before[key]}


def _data(flags: list[str]) -> str:
    return flags[flags.index("--data") + 1] if "--data" in flags else ""


def _finished(folder: Path) -> bool:
    return (folder / RESULTS).exists()


def _operations(job: Job) -> float:
    """Roughly the floating-point operations in a job."""
    config = job.config
    forward, depth = (1.1e8, 6) if settings.backbone_name(config) == "tiny" else (3.4e10, 12)
    classes = math.ceil(CLASSES.get(config.data, 15) / (1 if config.protocol == "all-classes" else 2))
    tuned = 3 * {"last": 1 / depth, "late": 1 / 3}.get(config.tune, 1)
    passes = config.epochs * tuned + (1 if config.views_once else config.epochs)
    sets = [config.data, *(_data(flags) or config.data for flags in job.evaluations.values())]
    tested = sum((BENCHMARKS[name].releases[0].sizes["test"] if name in BENCHMARKS else 0) or 2500 for name in sets)
    return forward * (classes * config.shots * max(config.views, 1) * passes + tested * config.test_views)


def _do(commands: dict[str, "Command"], folder: Path, job: Job) -> list[str]:
    """Run what is left of the job. Returns a line for each run that failed."""
    failures = []
    root = f"--data-root={job.config.data_root}"
    for name, out, flags in [("train", folder, job.flags), *(("eval", *each) for each in job.evaluations.items())]:
        flags = [root, *flags, f"--out={out}"]
        try:
            if not _finished(out):
                commands[name].function(commands[name].parse(name, flags))
        except (Exception, SystemExit) as error:  # whatever one run dies of, the others still get their turn
            if not isinstance(error, UserError):
                traceback.print_exc(file=sys.stderr)
            failures.append(f"  refine3d {name} {shlex.join(flags)}\n    {error}")
            say(f"failed: {error}")
    return failures

"""The command line: flags from dataclasses, and one message for each mistake."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from . import devices, settings
from .errors import UserError
from .experiments import published
from .runs import run as runs
from .terminal import say

USAGE = """\
usage: refine3d COMMAND [--help] ...

Adapt a point-cloud/image/text model to a few labelled shapes.

  train    tune on a benchmark or your own folder, then test   train --data demo
  eval     test a run or a backbone                            eval --data demo --backbone tiny
  predict  name the object in each file                        predict scan.ply --run DIR
  embed    write each file's embedding                         embed scan.ply --run DIR --out z.npy
  report   turn a folder of runs into tables and plots         report runs
  compare  McNemar's test between two prediction files         compare a.csv b.csv
  sweep    run the list of experiments from run_all.sh"""


class Command(NamedTuple):
    function: Callable[[Any], runs.Results | None]
    recipes: dict[str, type]  # its settings under each --recipe; the first is the default

    def parse(self, name: str, argv: Sequence[str]) -> Any:
        import tyro

        early = argparse.ArgumentParser(f"refine3d {name}", add_help=False, allow_abbrev=False)
        early.add_argument("--recipe", choices=list(self.recipes))
        early.add_argument("--run")
        early.add_argument("--data")
        known = early.parse_known_args(argv)[0]
        kind: Any = self.recipes.get(known.recipe, next(iter(self.recipes.values())))
        if known.run and issubclass(kind, settings.SavedModel):
            argv = [*_inherited(kind, Path(known.run), known.data), *argv]  # a later flag overrides an earlier one
        markers = [tyro.conf.PositionalRequiredArgs] if issubclass(kind, settings.Files) else []
        return tyro.cli(kind, args=argv, prog=f"refine3d {name}", config=markers)


def _inherited(kind: type, run: Path, data: str | None) -> list[str]:
    """The run's own settings, as flags. Those that describe its data carry over only to the same data."""
    config, own = runs.read_results(run)["config"], {"backbone", "device", "precision", "data", "split", "out", "run"}
    if data is not None and Path(data) != Path(config["data"]):
        config = config | {"protocol": "all-classes"}
        if Path(data.rpartition("+")[0]) != Path(config["data"]):
            config["up"] = None
    return [
        f"--{field.name}" if value is True else f"--{field.name}={value}"
        for field in fields(kind)
        if field.name not in own and (value := config.get(field.name)) not in (None, field.default)
    ]


def main(commands: dict[str, Command], argv: Sequence[str] | None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    devices.keep_freed_memory()
    try:
        _dispatch(commands, name, rest)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        say("Stopped. The same command carries on from here.")
        sys.exit(130)


def _dispatch(commands: dict[str, Command], name: str, argv: list[str]) -> None:
    if name in commands:
        if results := commands[name].function(commands[name].parse(name, argv)):
            print(summary(results))
    elif name in ("report", "compare", "sweep"):
        import tyro

        from .experiments import report, sweep

        tools: dict[str, Any] = {"report": report.report, "compare": report.compare, "sweep": sweep.Sweep}
        outcome = tyro.cli(tools[name], args=argv, prog=f"refine3d {name}")
        if isinstance(outcome, sweep.Sweep):
            outcome.run(commands, sys.stdin.read())
    elif name in ("-h", "--help"):
        print(USAGE)
    else:
        raise UserError(f"There is no command {name!r}.\n\n{USAGE}")


def summary(results: runs.Results) -> str:
    setting, accuracy = results["setting"], results["accuracy"]
    lines = [f"{setting['data']}, {setting['protocol']}, backbone {setting['backbone']}"]
    if accuracy:
        rows = {"zero-shot": results["zero_shot"]}
        if setting.get("shots") == 0:
            rows["  without TTA"] = results["without_tta"]
        else:
            rows |= {"tuned": accuracy, "  without TTA": results["without_tta"]}
        if figures := published.figures(results):
            rows["in the paper"] = figures
        lines.append(" " * 14 + "".join(f"{part.replace('hm', 'HM'):>8}" for part in accuracy))
        for name, row in rows.items():
            lines.append(f"{name:14}" + "".join(f"{row[part]:8.2f}" if part in row else " " * 8 for part in accuracy))
    else:
        lines.append("No accuracy to report: every shape was a shot. Add files, lower --shots, or add a test folder.")
    return "\n".join([*lines, f"Saved in {results['folder']}"])

"""The command line: which command runs, what it prints of a run, and one message for each mistake."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import runs
from .errors import UserError, message
from .experiments import comparisons, published, report, sweep
from .experiments.commands import Command as Command
from .runs.predictions import interval
from .terminal import say, tell

USAGE = """\
usage: refine3d COMMAND [--help] ...

Adapt a point-cloud/image/text model to a few labelled shapes.

  train    tune on a benchmark or your own folder, then test   train --data demo
  eval     test a run or a backbone                            eval --data demo --backbone small
  predict  name the object in each file                        predict scan.ply --run DIR
  embed    write each file's embedding                         embed scan.ply --run DIR --out z.npy
  report   turn a folder of runs into tables and plots         report runs
  compare  McNemar's test between two prediction files         compare a.csv b.csv
  sweep    run the list of experiments from run_all.sh"""


def main(commands: dict[str, Command], argv: Sequence[str] | None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot encode
    try:
        _dispatch(commands, name, rest)
    except BrokenPipeError:  # only --help writes without `tell`
        tell("")
    except KeyboardInterrupt:
        say("Stopped. The same command carries on from here.")
        sys.exit(130)
    except Exception as error:
        if message(error) is None:
            raise
        sys.exit(f"error: {message(error)}")


def _dispatch(commands: dict[str, Command], name: str, argv: list[str]) -> None:
    if name == "train":
        _train(commands[name], argv)
    elif name in commands:
        if results := commands[name].function(commands[name].parse(name, argv)):
            tell(summary(results))
    elif name in ("report", "compare", "sweep"):
        import tyro

        tools: dict[str, Any] = {"report": report.report, "compare": comparisons.compare, "sweep": sweep.Sweep}
        outcome = tyro.cli(tools[name], args=argv, prog=f"refine3d {name}")
        if isinstance(outcome, sweep.Sweep):
            outcome.run(commands, sys.stdin.read())
    elif name in ("-h", "--help"):
        tell(USAGE)
    else:
        raise UserError(f"There is no command {name!r}.\n\n{USAGE}")


def _train(train: Command, argv: list[str]) -> None:
    """Once, or once for each of --seeds."""
    parser = argparse.ArgumentParser("refine3d train", add_help=False, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[])
    known, argv = parser.parse_known_args(argv)
    out, done = train.parse("train", argv).out, []
    each = [
        [f"--seed={seed}", *([f"--out={out / f'seed{seed}'}"] if out else [])] for seed in dict.fromkeys(known.seeds)
    ]
    for flags in each or [[]]:
        done.append(train.function(train.parse("train", [*argv, *flags])) or {})
        tell(summary(done[-1]))
    if done[1:] and done[0]["accuracy"]:
        means = (f"{_title(part)} {m:.2f} ± {s:.2f}" for part, (m, s) in report.summary(done, "accuracy").items())
        tell(f"Mean ± standard deviation of {len(done)} seeds: {', '.join(means)}")


def _title(part: str) -> str:
    return part.replace("hm", "HM")


def summary(results: runs.Results) -> str:
    setting = results["setting"]
    lines = [f"{setting['data']}, {setting['protocol']}, backbone {setting['backbone']}"]
    if results["accuracy"]:
        lines += [*_accuracies(results), *(_classes(results) if results["own_files"] else ())]
    else:
        lines.append("No accuracy to report: every shape was a shot. Add files, or a test folder.")
    return "\n".join([*lines, f"Saved in {results['folder']}"])


def _accuracies(results: runs.Results) -> Iterator[str]:
    parts, tuned = results["accuracy"], results["setting"].get("shots") != 0
    scores = {"zero-shot": results["zero_shot"]} | ({"tuned": parts} if tuned else {})
    rows = {name: {part: f"{value:.2f}" for part, value in row.items()} for name, row in scores.items()}
    rows["  95% interval"] = {part: f"{low:.0f}-{high:.0f}" for part, (low, high) in results["interval"].items()}
    for name, row in ("  without TTA", results["without_tta"]), ("in the paper", published.figures(results)):
        rows |= {name: {part: f"{value:.2f}" for part, value in row.items()}} if row else {}
    yield " " * 14 + "".join(f"{_title(part):>8}" for part in parts)
    for name, row in rows.items():
        yield f"{name:14}" + "".join(f"{row.get(part, ''):>8}" for part in parts).rstrip()
    if theirs := published.untuned(results):
        yield f"Zero-shot is {theirs:.1f} in Point-PRC, with other prompts. Far less means that the weights are wrong."
    if results["cross_validated"]:
        yield "The shots leave too few shapes, so these are cross-validated: each shape by a model that never saw it."


def _classes(results: runs.Results) -> Iterator[str]:
    width = max(map(len, ["class", *results["classes"]]))
    yield f"{'class':{width}}   shots  tested   right       %  95% interval"
    for name, each in results["classes"].items():
        line = f"{name:{width}}{each['shots']:8}{each['tested']:8}{each['right']:8}"
        if each["tested"]:
            low, high = interval(each["right"], each["tested"])
            line += f"{100 * each['right'] / each['tested']:8.1f}  {low:.0f}-{high:.0f}"
        yield line

"""The command line: which command runs, what it prints of a run, and one message for each mistake."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from . import api, runs, settings
from .errors import UserError, message
from .experiments import comparisons, published, report, sweep
from .experiments.flags import parse, parse_training
from .runs import identity, output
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


@dataclass(frozen=True, kw_only=True)
class Files(settings.Source):
    files: Annotated[tuple[Path, ...], tyro.conf.Positional]  # clouds or meshes, or folders of them


@dataclass(frozen=True, kw_only=True)
class Prediction(settings.Labelling, Files):
    """Name the object in each file."""

    json: bool = False  # print one JSON object a line
    csv: bool = False  # print a table, with each object's centre and size in the file's own coordinates


@dataclass(frozen=True, kw_only=True)
class Embedding(settings.Reading, Files):
    """Write one unit-length embedding for each file, in the files' order."""

    out: Path = Path("embeddings.npy")


def command(argv: Sequence[str] | None = None) -> None:
    """The program itself, which runs no code but ours, and so can tell when a finished run is still the same."""
    main(argv, identity.hash_of_sources())


def main(argv: Sequence[str] | None = None, code: str | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot encode
    try:
        _dispatch(name, [f"--code={code}", *rest] if code and name in ("train", "eval", "sweep") else rest)
    except BrokenPipeError:  # only --help writes without `tell`
        tell("")
    except KeyboardInterrupt:
        say("Stopped. The same command carries on from here.")
        sys.exit(130)
    except Exception as error:
        if message(error) is None:
            raise
        sys.exit(f"error: {message(error)}")


def _dispatch(name: str, argv: list[str]) -> None:
    match name:
        case "train":
            _train(argv)
        case "eval":
            tell(summary(api.evaluate(parse(settings.Evaluation, name, argv))))
        case "predict":
            model = api.opened(options := parse(Prediction, name, argv))
            with model.reader(options.files, options) as reader:
                output.print_predictions(model.labelled(reader, options), options.json, options.csv, options.pictures)
        case "embed":
            model = api.opened(options := parse(Embedding, name, argv))
            with model.reader(options.files, options) as reader:
                output.write_embeddings(reader, model.embedded(reader), options.out)
        case "report":
            parse(report.report, name, argv)
        case "compare":
            parse(comparisons.compare, name, argv)
        case "sweep":
            parse(sweep.Sweep, name, argv).run(sys.stdin.read())
        case "-h" | "--help":
            tell(USAGE)
        case _:
            raise UserError(f"There is no command {name!r}.\n\n{USAGE}")


def _train(argv: list[str]) -> None:
    """Once, or once for each of --seeds."""
    parser = argparse.ArgumentParser("refine3d train", add_help=False, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[])
    known, argv = parser.parse_known_args(argv)
    config, done = parse_training(argv), []
    each = [replace(config, seed=seed, out=config.out and Path(config.out, f"seed{seed}")) for seed in known.seeds]
    for one in dict.fromkeys(each or [config]):
        done.append(api.train(one))
        tell(summary(done[-1]))
    if done[1:] and done[0]["accuracy"]:
        means = (f"{_title(part)} {m:.2f} ± {s:.2f}" for part, (m, s) in report.summary(done, "accuracy").items())
        tell(f"Mean ± standard deviation of {len(done)} seeds: {', '.join(means)}")


def _title(part: str) -> str:
    return part.replace("hm", "HM")


def summary(results: runs.Results) -> str:
    setting = results["setting"]
    lines = [f"{setting['data']}, {setting['protocol']}, backbone {setting['backbone']}"]
    lines += [results["chosen"]] if results.get("chosen") else []
    if results["accuracy"]:
        lines += [*_accuracies(results), *(_classes(results) if results["own_files"] else ())]
    else:
        lines.append("No accuracy to report: every shape was a shot. Add files, or a test folder.")
    if doubted := results.get("doubted"):
        lines.append("Check these labels. A model that never saw the file disagrees, most strongly on the first:")
        lines += [f"  {each['id']}: labelled {each['label']}, looks like {each['opinion']}" for each in doubted]
    return "\n".join([*lines, f"Saved in {results['folder']}"])


def _accuracies(results: runs.Results) -> Iterator[str]:
    parts, tuned = results["accuracy"], results["setting"].get("shots") != 0
    scores = {"zero-shot": results["zero_shot"]} | {"tuned" if tuned else "with TTA": parts}
    rows = {name: {part: f"{value:.2f}" for part, value in row.items()} for name, row in scores.items()}
    rows["  95% interval"] = {part: f"{low:.0f}-{high:.0f}" for part, (low, high) in results["interval"].items()}
    for name, row in ("  without TTA", tuned and results["without_tta"]), ("in the paper", published.figures(results)):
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

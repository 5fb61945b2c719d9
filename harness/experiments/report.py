"""From a folder of runs to tables, a CSV and plots."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import mean, pstdev

from ..errors import UserError
from ..runs import predictions
from ..runs.folder import EARLIER, RESULTS, Damaged, Results, read_results
from ..runs.identity import is_other_seed
from ..storage import write_text
from ..terminal import tell
from . import comparisons, published
from . import latex as tex

PLANS = "tables"  # the sub-folder in which a sweep lists the runs behind each cell
TITLES = {
    "table2": "Table 2: base-to-new",
    "table3": "Table 3: out of distribution, from ShapeNet",
    "table4": "Table 4: corruption",
    "table5": "Table 5: PointDA",
    "table6": "Table 6: Sim-to-Real",
    "table7": "Table 7: few-shot",
    "table8": "Tables 8 and 9: the tuned model (first) against its backbone (second), shape by shape",
    "table11": "Tables 10 and 11: components",
    "table12": "Table 12: which blocks are tuned",
    "table13": "Tables 13 and 21: test-time augmentation and its latency",
    "table14": "Table 14: prompt sources",
    "table16": "Table 16: rendered views",
    "table17": "Table 17: alpha",
    "table18": "Table 18: LoRA",
    "table19": "Table 19: training time",
    "table20": "Table 20: Objaverse-LVIS",
    "figure3": "Figure 3: numbers of views and prompts",
    "baselines": "The recipes on the same shots",
    "plus": "The plus recipe",
    "other": "Runs outside the tables",
}
PLOTTED = {"table4", "table7", "figure3"}
AVERAGED = {"table2", "table3", "table4", "table5", "table6", "baselines"}
TIMED = dict.fromkeys(["table19", "baselines", "plus"], ("train", "seconds", 1))
TIMED["table13"] = "one_sample", "ms a sample", 1000
SPREAD = "Mean ± population standard deviation over the seeds. HM is that of the mean accuracies."
PART_NAMES = {"base": "Base", "new": "New", "hm": "HM", "all": "All classes"}

Cell = Sequence[Results | None]  # a run for each seed; None where it is missing
Table = dict[tuple[str, str], list[Results | None]]


def report(folder: Path, /, latex: bool = False) -> None:
    """Write report.md, report.csv and plots for the runs in a folder.

    Args:
        latex: print booktabs tables, with methods as rows and data sets as columns
    """
    from ..runs import plots

    tables = _tables(folder)
    if not tables:
        raise UserError(f"{folder} holds no runs. Name the folder that contains them, such as runs.")
    sections = ["# Results", SPREAD]
    for name, table in tables.items():
        sections += [f"## {text(_title(name, table))}", _paired(table) if name == "table8" else _scores(name, table)]
        if name in PLOTTED and (series := _series(table, with_zero_shot=name == "table4")):
            plots.chart(series, TITLES[name], folder / f"{name}.png")
            sections.append(f"![{TITLES[name]}]({name}.png)")
    write_text(folder / "report.md", "\n\n".join(sections) + "\n")
    predictions.write_csv(folder / "report.csv", _csv_rows(tables))
    tell("\n\n".join([_latex(name, table) for name, table in tables.items()] if latex else sections))


def _tables(folder: Path) -> dict[str, Table]:
    results: dict[Path, Results] = {}
    for path in sorted(file.parent for file in folder.rglob(RESULTS)):
        with suppress(Damaged) if path.parent.name == EARLIER else nullcontext():  # it was made again
            results[path] = read_results(path) | {"folder": path}
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(list))
    for plan in (folder / PLANS).glob("*.json"):
        for cell in json.loads(plan.read_text(encoding="utf-8")):
            tables[plan.stem][cell["row"], cell["column"]].append(results.get(folder / cell["folder"]))
    placed = {run["folder"] for table in tables.values() for cell in table.values() for run in cell if run}
    shared = _shared(others := [run for path, run in results.items() if path not in placed])
    for run in others:
        method = run["setting"].get("recipe", "untuned" if run["setting"].get("shots") == 0 else "paper")
        row = " ".join([method, *(each for each in _flags(run) if each not in shared)])
        column, repeats = run["setting"]["data"], 1
        while not all(is_other_seed(run, other) for other in tables["other"][row, column] if other):
            repeats += 1
            column = f"{run['setting']['data']} ({repeats})"
        tables["other"][row, column].append(run)
    return {name: tables[name] for name in [*TITLES, *sorted(tables)] if name in tables}


def _flags(run: Results) -> list[str]:
    return [f"{key}={value}" for key, value in sorted(run["setting"].items()) if key not in ("data", "recipe")]


def _shared(runs: list[Results]) -> list[str]:
    """What all the runs have in common goes in the title, so that a row's name is short."""
    return [each for run in runs[:1] for each in _flags(run) if all(each in _flags(other) for other in runs)]


def _title(name: str, table: Table) -> str:
    shared = _shared([run for cell in table.values() for run in cell if run]) if name in ("other", "baselines") else []
    return TITLES.get(name, name) + f" ({', '.join(shared)})" * bool(shared)


def text(value: object) -> str:
    """A name, such that Markdown shows it as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def _markdown(rows: Sequence[dict[str, str]]) -> str:
    columns = [name for name in dict.fromkeys(name for row in rows for name in row) if any(r.get(name) for r in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(cell: Cell, key: str) -> dict[str, tuple[float, float]]:
    """The mean and spread of each part's accuracy."""
    scores = [run[key] for run in cell if run and run[key]]
    parts = [part for part in PART_NAMES if scores and all(part in score for score in scores)]
    means = predictions.with_hm({part: mean(score[part] for score in scores) for part in parts})
    return {part: (means[part], pstdev(score[part] for score in scores)) for part in parts}


def _made_by(run: Results) -> str:
    return f"{run['hashes'].get('code', 'format 1')[:8]} {run.get('precision', '')}"


def _made_differently(runs: list[Results]) -> bool:
    """A training and an `eval` of it are alike, though only the first names two precisions."""
    tested = {(run["hashes"].get("code"), run.get("precision", "").rpartition(" ")[2]) for run in runs}
    return len(tested) > 1 or len({run.get("precision") for run in runs if "shots" in run}) > 1


def _scores(name: str, table: Table) -> str:
    rows, averages = [], defaultdict(list)
    mixed = _made_differently([run for cell in table.values() for run in cell if run])
    for (row, column), cell in table.items():
        done, ours = [run for run in cell if run], summary(cell, "accuracy")
        line = {"Setting": text(row), "On": text(column), **dict.fromkeys(PART_NAMES.values(), "")}
        line |= {PART_NAMES[part]: f"{m:.2f} ± {s:.2f}" if done[1:] else f"{m:.2f}" for part, (m, s) in ours.items()}
        line["Zero-shot"] = " / ".join(f"{m:.2f}" for m, _ in summary(cell, "zero_shot").values())
        line["Paper"] = " / ".join(f"{v:.2f}" for v in ((done and published.figures(done[0])) or {}).values())
        if name in TIMED:
            key, unit, factor = TIMED[name]
            times = [run["seconds"][key] for run in done if key in run["seconds"]]
            line[unit] = f"{factor * mean(times):.1f}" if times else ""
        line["Seeds"] = str(len(done)) if all(cell) else f"{len(done)} of {len(cell)}" if done else "missing"
        rows.append(line | {"Code": text(_made_by(done[0])) if done and mixed else ""})
        if not column.startswith(("clean", "source")):
            averages[row].append(ours if all(cell) else {})
    for row, cells in averages.items():
        if name in AVERAGED and len(cells) > 1 and all(cells):
            means = predictions.with_hm({part: mean(cell[part][0] for cell in cells) for part in cells[0]})
            line = {"Setting": text(row), "On": f"mean of {len(cells)}"}
            rows.append(line | {PART_NAMES[part]: f"{value:.2f}" for part, value in means.items()})
    return _markdown(rows)


def _latex(name: str, table: Table) -> str:
    """Each cell's headline score. HM and all-class accuracy never share a column."""
    columns: dict[str, dict[str, tex.Score]] = defaultdict(dict)
    for (row, column), cell in table.items():
        done = [run for run in cell if run]
        for part, (average, spread) in list(summary(cell, "accuracy").items())[-1:]:
            theirs = (published.figures(done[0]) or {}).get(part)
            note = "" if all(cell) else f" ({len(done)} of {len(cell)} seeds)"
            score = tex.Score(average, spread if done[1:] else None, theirs, note)
            columns[column + " (HM)" * (part == "hm")][row] = score
    caption = f"{re.sub(r'^(Tables?|Figure) .*?: ', '', _title(name, table))}. Accuracy in %. {SPREAD}"
    return tex.table(caption[0].upper() + caption[1:], list(dict.fromkeys(row for row, _ in table)), columns)


def _paired(table: Table) -> str:
    rows = []
    for (row, column), cell in table.items():
        for run in cell:
            line = {"Setting": text(row), "On": text(column), "Seed": str(run["seed"]) if run else "missing"}
            if run and run["accuracy"]:
                both = (comparisons.outcomes(run["folder"], name) for name in ("prediction", "zero_shot"))
                shares = comparisons.paired(*both).items()
                line |= {name: f"{value:.2g}" if name == "p" else f"{value:.1f}" for name, value in shares}
            rows.append(line)
    return _markdown(rows)


def _series(table: Table, with_zero_shot: bool) -> dict[str, dict[str, tuple[float, float]]]:
    """Each row's headline score, HM or all-class accuracy, in each of its columns."""
    series: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for (row, column), cell in table.items():
        for label, key in [(f"{row}, zero-shot", "zero_shot")] * with_zero_shot + [(row, "accuracy")]:
            if scores := summary(cell, key):
                series[label][column] = list(scores.values())[-1]
    return series


def _csv_rows(tables: dict[str, Table]) -> Iterable[Sequence[object]]:
    scores = [(key, part) for key in ("accuracy", "without_tta", "zero_shot") for part in PART_NAMES]
    yield ["table", "row", "column", "folder", "seed", *(f"{key}_{part}" for key, part in scores), "train_seconds"]
    for name, table in tables.items():
        for (row, column), cell in table.items():
            for run in cell:
                if not run:
                    yield [name, row, column, "missing"]
                    continue
                values = [(run[key] or {}).get(part) for key, part in scores]
                yield [name, row, column, run["folder"].name, run["seed"], *values, run["seconds"].get("train")]

"""run_all.sh, the sweep behind it, and the report."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from refine3d import PointBERT
from refine3d.harness import storage
from refine3d.harness.cli import summary
from refine3d.harness.experiments import latex, published, report, sweep
from refine3d.harness.experiments.report import _made_differently
from refine3d.harness.recipes import RECIPES
from tests import commands, stand_in_data
from tests.commands import QUICK_DEMO, ROOT

TABLES = re.search(r'PAPER="(.*)"', (ROOT / "run_all.sh").read_text())[1].split()
TOY = "--shots 1 --views 1 --epochs 1 --test-views 2 --points 64"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The environment in which run_all.sh trains a toy backbone on stand-in files."""
    folder = tmp_path_factory.mktemp("toy")
    shape = {"channels": 3, "groups": 4, "group_size": 8, "hidden": 4, "width": 64, "depth": 3, "dim": 512}
    storage.write_tensors(folder / "toy.safetensors", PointBERT(**shape).state_dict(), shape=json.dumps(shape))
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/commands.py" "$@"\n')
    python.chmod(0o755)
    places = {"PYTHON": python, "BACKBONE": folder / "toy.safetensors", "REFINE3D_CACHE": folder / "cache"}
    places |= {"DATA_ROOT": stand_in_data.write_all(folder / "data")}
    return os.environ | {key: str(path) for key, path in places.items()} | {"SEEDS": "1", "FLAGS": TOY, "YES": "1"}


def run_all(toy, out, *tables, launcher=(), **variables):
    command = [*launcher, "bash", str(ROOT / "run_all.sh"), *tables]
    return subprocess.run(command, env=toy | {"OUT": str(out)} | variables, capture_output=True, text=True)


def test_every_table_runs_and_identical_runs_run_once(toy, tmp_path):
    done = run_all(toy, tmp_path, *TABLES, "plus")
    assert done.returncode == 0, done.stderr[-3000:]
    with (tmp_path / "report.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["table"] for row in rows} == {*TABLES, "plus", "other"}  # other: trained only to be tested elsewhere
    assert all(row["accuracy_all"] or row["accuracy_hm"] for row in rows)
    settings = [storage.digest(json.loads(path.read_text())["setting"]) for path in tmp_path.glob("*/results.json")]
    assert len(set(settings)) == len(settings) < len(rows)
    assert {path.stem for path in tmp_path.glob("*.png")} == report.PLOTTED
    assert "| Paper |" not in (text := (tmp_path / "report.md").read_text()) and "missing" not in text


def test_two_processes_share_the_work_and_carry_on_past_a_failure(toy, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--no-python"]
    done = run_all(toy, tmp_path, "table2", launcher=torchrun, DATA="sonn_pb nowhere sonn_bg sonn_only")
    assert done.returncode != 0 and re.search(r"1 runs failed:\n.*--data nowhere", done.stderr)
    assert done.stderr.count("base-to-new: ") == len(list(tmp_path.glob("*/results.json"))) == 3
    assert re.search(r"\| nowhere \|.*\| missing \|", (tmp_path / "report.md").read_text())

    shutil.rmtree(next(tmp_path.glob("sonn_bg*")))
    again = run_all(toy, tmp_path, "table2", DATA="sonn_pb sonn_bg sonn_only")
    assert again.returncode == 0 and again.stderr.count("already holds this run") == 2


def test_baselines_gives_every_recipe_the_same_data_and_seeds(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\ncat\n")
    python.chmod(0o755)
    listing = run_all(os.environ.copy(), tmp_path, "baselines", PYTHON=str(python), DATA="demo sonn_pb", SEEDS="1 2")
    jobs, cells = sweep._plan(listing.stdout)
    planned = [(row, type(jobs[name].config), column, jobs[name].config.seed) for _, row, column, name in cells]
    assert len(jobs) == 24
    assert set(planned) == {
        (*each, data, seed) for each in RECIPES.items() for data in ("demo", "sonn_pb") for seed in (1, 2)
    }


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="only a CPU asks")
def test_on_a_cpu_full_size_runs_wait_for_a_go_ahead(toy, tmp_path):
    done = run_all(toy, tmp_path, "table17", BACKBONE="ulip2", DATA_ROOT=str(tmp_path), YES="")
    assert done.returncode == 1 and not list(tmp_path.iterdir())
    assert "set YES=1" in done.stderr


def test_published_figures_stand_only_beside_the_same_experiment():
    setting = {"backbone": "ulip", "data": "sonn_pb", "protocol": "base-to-new"}
    assert published.figures({"setting": setting, "official": True}) == {"base": 66.76, "new": 52.89, "hm": 59.02}
    assert not published.figures({"setting": setting, "official": False})
    for change in {"backbone": "tiny"}, {"protocol": "all-classes"}, {"recipe": "plus"}, {"epochs": 3}:
        assert not published.figures({"setting": setting | change, "official": True})


@pytest.mark.parametrize(
    ("change", "hm"),
    [
        ({"renderer": "blender"}, 75.90),
        ({"precision": "fp32"}, 75.90),
        ({"trained_on": "sonn_pb", "trained_renderer": "blender", "trained_precision": "fp32"}, 75.90),
        ({"recipe": "prompt"}, 66.43),
        ({"recipe": "point-prc", "precision": "fp32"}, 73.97),
        ({"recipe": "point-prc", "shots": 4}, 68.50),
    ],
)
def test_each_recipe_has_its_own_figure_and_what_the_paper_leaves_open_hides_none(change, hm):
    setting = {"backbone": "ulip2", "data": "sonn_pb", "protocol": "base-to-new"}
    assert published.figures({"setting": setting | change, "official": True})["hm"] == hm


def test_no_experiment_has_two_published_figures():
    settings = [json.dumps(setting, sort_keys=True) for setting, _ in published._table()]
    assert len(set(settings)) == len(settings)


def write_run(recipe, data, seed, accuracy, **changes):
    """As much of results.json as a report reads. The accuracy is the same for base and new."""
    setting = {"backbone": "ulip2", "data": data, "protocol": "base-to-new"} | changes
    setting |= {"recipe": recipe} if recipe else {}
    scores = dict.fromkeys(["all"] if setting["protocol"] == "all-classes" else ["base", "new", "hm"], accuracy)
    results = {"format": 3, "setting": setting, "experiment": str(setting), "seed": seed, "official": True}
    results |= dict.fromkeys(["accuracy", "zero_shot", "without_tta"], scores)
    results |= {"hashes": {"prompts": "", "backbone": ""}, "seconds": {}}
    storage.write_text(Path("runs", storage.digest(setting, seed), "results.json"), json.dumps(results))


def test_a_row_is_named_after_its_recipe_and_what_sets_it_apart(cli):
    write_run(None, "demo", 1, 50), write_run(None, "demo", 1, 60, lr=0.1), write_run("MyLoss", "demo", 1, 70)
    write_run(None, "demo", None, 40, shots=0)
    shown = cli("report", "runs")
    assert "(backbone=ulip2, protocol=base-to-new)" in shown
    rows = {"paper": "50", "paper lr=0.1": "60", "MyLoss": "70", "untuned shots=0": "40"}
    assert dict(re.findall(r"^\| (.*?) \| demo \| (\d+)", shown, re.MULTILINE)) == rows


AWKWARD = ["[x] 50% & #1_a", "*{$}\\~^<|>", 'Café ß Ł "č" --x', "椅子\N{CHAIR}\nb"]


def test_latex_has_methods_as_rows_and_the_best_of_each_column_in_bold(cli):
    for seed, accuracy in (1, 70), (2, 74):
        write_run("point-prc", "sonn_pb", seed, accuracy)
    write_run("plus", "sonn_pb", 1, 71), write_run("plus", "my_scans", 1, 90), write_run("probe", "my_scans", 1, 90)
    lines = [line[:-3].split(" & ") for line in cli("report", "runs", "--latex").splitlines() if line.endswith(r" \\")]
    assert {line[0]: dict(zip(lines[0][1:], line[1:], strict=True)) for line in lines[1:]} == {
        "point-prc": {r"sonn\_pb (HM)": r"\textbf{72.00} $\pm$ 2.00", r"my\_scans (HM)": "--"},
        r"\quad\emph{published}": {r"sonn\_pb (HM)": r"\emph{73.97}", r"my\_scans (HM)": ""},
        "plus": {r"sonn\_pb (HM)": "71.00", r"my\_scans (HM)": r"\textbf{90.00}"},
        "probe": {r"sonn\_pb (HM)": "--", r"my\_scans (HM)": r"\textbf{90.00}"},
    }


def test_latex_escapes_a_users_text():
    assert [*map(latex.escaped, AWKWARD)] == [
        r"{[}x{]} 50\% \& \#1\_a",
        r"{*}\{\$\}\textbackslash{}\textasciitilde{}\textasciicircum{}\textless{}\textbar{}\textgreater{}",
        r"Caf\'{e} \ss{} \L{} \texttt{\char34}\v{c}\texttt{\char34} -{}-x",
        r"{[U+6905]}{[U+5B50]}{[U+1FA91]} b",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_latex_compiles(cli):
    for place, name in enumerate(AWKWARD):
        write_run(name, name, 1, 50 + place), write_run(name, name, 2, 60), write_run(name, "sonn_pb", 1, 60 + place)
    write_run("prompt", "sonn_pb", 1, 61), write_run("prompt", "sonn_pb", 1, 61, protocol="all-classes")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("table.tex").write_text(preamble + cli("report", "runs", "--latex") + r"\end{document}")
    log = (
        commands.run("pdflatex", "-halt-on-error", "-interaction=batchmode", "table.tex")
        + Path("table.log").read_text()
    )
    assert "Overfull" not in log and "Missing character" not in log


def test_the_report_and_the_summary_show_published_figures(cli):
    cli(*QUICK_DEMO, "--out", "runs/a")
    results = json.loads((path := Path("runs/a/results.json")).read_text())
    setting = {"backbone": "ulip2", "data": "sonn_pb", "protocol": "base-to-new"}
    path.write_text(json.dumps(results | {"setting": setting, "official": True}))
    header, _, row = (line.split(" | ") for line in cli("report", "runs").splitlines()[-3:])
    assert row[header.index("Paper")] == "76.00 / 75.80 / 75.90"
    setting |= {"data": "modelnet40", "protocol": "all-classes", "shots": 0}
    assert "71.2 in Point-PRC" in summary(results | {"setting": setting, "folder": ""})


@pytest.mark.parametrize("gap", ["\t", " "])
def test_a_sweep_takes_flags_with_spaces_between_them(cli, monkeypatch, gap):
    monkeypatch.setattr(sys, "stdin", io.StringIO(gap.join(["mine", "a", "b", " ".join(QUICK_DEMO[1:])])))
    assert re.search(r"\| a \| b \| \d", cli("sweep"))


def test_markdown_shows_a_name_as_it_is():
    assert report.text("a|b <i>*c*</i> night_stand") == r"a\|b \<i\>\*c\*\</i\> night_stand"


def test_mcnemar_between_our_file_and_another_tools(cli, tmp_path):
    """9 shapes are right in the first only and 1 in the second only, so p = 2 * (1 + 10) / 2^10."""
    outcomes = [(True, False)] * 9 + [(False, True)] + [(True, True)] * 6 + [(False, False)] * 4
    names = [f"{k},cup,{'cup' if right else 'bed'}" for k, (right, _) in enumerate(outcomes)]
    numbers = [f"{int(not right)};0;{k}" for k, (_, right) in enumerate(outcomes)]
    (tmp_path / "a.csv").write_text("\n".join(["id,label,prediction", *names]))
    (tmp_path / "b.csv").write_text("\r\n".join(["Prediction;Label;ID", *numbers[::-1], ""]), encoding="utf-8-sig")
    shares = re.findall(r"[\d.]+", cli("compare", "a.csv", "b.csv"))
    assert list(map(float, shares)) == pytest.approx([30, 45, 5, 20, 90, 22 / 1024], rel=1e-2)

    (tmp_path / "b.csv").write_text("\n".join(["prediction;label;id", *numbers[1:]]))
    with pytest.raises(SystemExit, match="different samples"):
        cli("compare", "a.csv", "b.csv")


@pytest.mark.parametrize(
    ("other", "differently"),
    [
        ({"precision": "fp32"}, False),
        ({"precision": "bf16"}, True),
        ({"precision": "fp32", "shots": {}}, True),
        ({"precision": "fp32", "hashes": {"code": "b"}}, True),
    ],
)
def test_a_report_names_code_and_precision_only_where_they_differ(other, differently):
    training = {"hashes": {"code": "a"}, "precision": "bf16, tested in fp32", "shots": {}}
    assert _made_differently([training, {"hashes": {"code": "a"}} | other]) == differently

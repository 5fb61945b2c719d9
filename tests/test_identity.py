"""What makes a run the same run, and what must never pass for it."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import refine3d
from refine3d.harness.fingerprints import fingerprint
from tests.commands import QUICK_DEMO, ROOT, run
from tests.stand_in_model import sphere
from tests.test_runs import results

QUICK = {"data": "demo", "shots": 1, "views": 1, "epochs": 1, "test_views": 1, "split": "val"}


def rows(report):
    """The seeds in each row of a report."""
    header, _, *lines = (line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|"))
    return sorted(int(line[header.index("Seeds")]) for line in lines)


def test_an_edited_loss_trains_again_and_a_comment_or_a_new_field_does_not(tmp_path, cli):
    for name in "demo", "harness", "kernels", "prompts", "renders":
        (tmp_path / name).symlink_to(ROOT / name)
    method = Path(shutil.copy(ROOT / "refine3d.py", tmp_path))

    def train(old, new, *flags):
        assert old in method.read_text()
        method.write_text(method.read_text().replace(old, new))
        run(sys.executable, method, *QUICK_DEMO, "--split", "val", "--out", "runs/a", *flags, cwd=tmp_path)
        return results("runs/a")

    first = train("", "")
    assert train("  # Eq. 3\n", "  # the third equation\n") == first
    train("    epochs: int = 20", "    epochs: int = 20\n    beta: float = 0.0\n", "--seed", "2", "--out", "runs/b")
    assert rows(cli("report", "runs")) == [2]

    edited = train("classification + config.alpha", "2 * classification + config.alpha")
    (kept,) = Path("runs/a/earlier").iterdir()
    assert results(kept) == first and edited["losses"][0] > first["losses"][0] and refine3d.load(kept).run
    assert ["2 * classification" in (each / "method.py").read_text() for each in (kept, Path("runs/a"))] == [
        False,
        True,
    ]
    assert rows(cli("report", "runs")) == [1, 2]
    assert train("lr: float = 0.0025", "lr: float = 0.003")["identity"] != edited["identity"]


def test_only_what_code_does_is_in_its_fingerprint():
    plain = fingerprint("def f(x):\n    return x + 1")
    assert plain == fingerprint('def f(x: int) -> int:\n    """Adds."""\n    return (x +\n  1)  # one')
    assert len({plain, *(fingerprint(f"def f(x):\n    return x + {each}") for each in ("2", "1.0", "None", "x"))}) == 5


def test_a_loss_from_the_users_own_program_counts_as_code(tmp_path, monkeypatch):
    def config(weight):
        scope = {"refine3d": refine3d, "__name__": "notebook"}
        exec(f"def pull(z): return {weight} * z.sum()", scope)
        exec("class Mine(refine3d.Config):\n def extra_loss(self, z, batch): return pull(z)", scope)
        return scope["Mine"](**QUICK, out_root=tmp_path)

    folders = [refine3d.train(config(weight))["folder"] for weight in (1, 2, 1)]
    assert folders[0] == folders[2] != folders[1]
    monkeypatch.setattr(refine3d, "loss_per_view", lambda z, batch, config: z.sum(2))
    assert refine3d.train(config(1))["folder"] not in folders


def test_a_new_field_at_its_default_is_the_same_run(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class More(refine3d.Config):
        beta: float = 0.0

    kinds = refine3d.Config, More
    assert len({refine3d.train(kind(**QUICK, out_root=tmp_path))["identity"] for kind in kinds}) == 1


def test_one_precision_never_stands_in_for_another(tmp_path, capsys):
    done = [refine3d.train(refine3d.Config(**QUICK, precision=name, out=tmp_path)) for name in ("fp32", "bf16")]
    assert [each["precision"] for each in done] == ["fp32", "bf16"] and done[0]["losses"] != done[1]["losses"]
    assert "in fp32" in capsys.readouterr().err and len(list(tmp_path.glob("earlier/*/results.json"))) == 1


def test_a_sweep_and_its_report_notice_other_data(cli, cheap, monkeypatch):
    for seed in range(24):
        Path(f"scans/{'ab'[seed % 2]}").mkdir(parents=True, exist_ok=True)
        np.save(f"scans/{'ab'[seed % 2]}/{seed}.npy", sphere(1, 100, seed)[0])
    flags = ["--data", "scans", "--backbone", "tiny", "--shots", "2", "--views", "1", "--epochs", "1"]

    def sweep():
        monkeypatch.setattr(sys.stdin, "read", lambda: " ".join(["mine", "a", "b", *flags]))
        cli("sweep")
        return len(list(Path("runs").glob("*/results.json")))

    assert [sweep(), sweep()] == [1, 1]
    cli("train", *flags, "--seed", "2")
    np.save("scans/a/0.npy", sphere(1, 100, 99)[0])
    assert sweep() == 3
    cli("train", *flags, "--seed", "3")
    shutil.rmtree("runs/tables")
    assert rows(cli("report", "runs")) == [2, 2]


def test_eval_reads_a_named_prompt_file_anew_and_else_remembers_it(cli, cheap):
    Path("p.json").write_text(json.dumps({"bed": "a bed"}))
    trained = refine3d.train(refine3d.Config(**QUICK, prompts="p.json", temperature=0.05, out="run"))
    Path("p.json").write_text(json.dumps({"bed": "a cot"}))
    remembered = refine3d.evaluate(refine3d.Evaluation(data="demo", run="run", split="val"))
    assert remembered["accuracy"] == trained["accuracy"] and remembered["config"]["temperature"] == 0.05
    cli("eval", "--data", "demo", "--run", "run", "--prompts", "p.json", "--out", "edited")
    assert results("edited")["hashes"]["prompts"] != remembered["hashes"]["prompts"] == trained["hashes"]["prompts"]
    assert refine3d.Evaluation(data="demo", run="run", test_views=5).test_views == 5


@pytest.mark.parametrize("flags", [[], ["--points", "1024"]])
def test_a_backbone_chooses_the_points_unless_the_user_does(flags):
    config = refine3d.cli.Command(print, {"": refine3d.Evaluation}).parse("eval", ["--data", "demo", *flags])
    assert config.with_defaults(points=10_000).points == (1024 if flags else 10_000)

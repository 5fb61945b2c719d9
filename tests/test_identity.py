"""What makes a run the same run, and what must never pass for it."""

import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import refine3d
from refine3d.harness import api
from refine3d.harness.backbones.weights import RELEASED
from refine3d.harness.data import own_files
from refine3d.harness.runs import identity
from tests.commands import QUICK_DEMO, ROOT, run
from tests.stand_in_model import SMALL, save_checkpoint, sphere, ulip_state
from tests.test_folders import make
from tests.test_runs import results

QUICK = {"data": "demo", "shots": 1, "views": 1, "epochs": 1, "test_views": 1, "split": "val"}


def rows(report):
    """The seeds in each row of a report."""
    header, _, *lines = (line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|"))
    return sorted(int(line[header.index("Seeds")]) for line in lines)


def test_an_edit_to_tune_or_classify_changes_what_train_reports_but_not_zero_shot(tmp_path, cli):
    for name in "demo", "harness", "kernels", "prompts", "renders":
        (tmp_path / name).symlink_to(ROOT / name)
    method = Path(shutil.copy(ROOT / "refine3d.py", tmp_path))

    def train(old, new):
        assert method.read_text().count(old) == 1
        method.write_text(method.read_text().replace(old, new))
        run(sys.executable, method, *flags, cwd=tmp_path)
        return results("runs/a")

    cli(*(flags := [*QUICK_DEMO, "--split", "val", "--out", "runs/a"]))
    first = results("runs/a")
    uphill = train(
        "torch.stack([*terms.values()]).sum().backward()", "(-torch.stack([*terms.values()])).sum().backward()"
    )
    (kept,) = Path("runs/a/earlier").iterdir()
    assert results(kept) == first and refine3d.load(kept).taught
    assert uphill["losses"][0] == first["losses"][0] and uphill["losses"][1] > first["losses"][1]
    assert ["(-torch.stack" in (each / "method.py").read_text() for each in (kept, Path("runs/a"))] == [False, True]

    contrary = train("(z @ z_text.T / config.temperature)", "(-z @ z_text.T / config.temperature)")
    assert contrary["losses"] == uphill["losses"] and contrary["accuracy"]["new"] < uphill["accuracy"]["new"] - 30
    assert contrary["zero_shot"] == uphill["zero_shot"] == first["zero_shot"]


def test_a_command_names_its_code_by_every_source_file_that_it_can_run(tmp_path, monkeypatch):
    for name in "harness", "kernels", "renders":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.png", "*.pyc"))
    names = [identity.hash_of_sources()]
    monkeypatch.setattr(identity, "__file__", str(tmp_path / "harness/runs/identity.py"))
    assert identity.hash_of_sources() == names[0]
    for path in tmp_path.rglob("*.py"):
        path.write_text(path.read_text() + "EDITED = True\n")
        names.append(identity.hash_of_sources())
    assert len(set(names)) == len(names) > 50


def test_a_command_reuses_a_run_of_the_same_code_and_reports_other_code_apart(cli, monkeypatch):
    def trains(*flags):
        with mock.patch.object(refine3d, "tune", wraps=refine3d.tune) as tune:
            cli(*QUICK_DEMO, "--shots", "1", "--split", "val", *flags)
        return tune.called

    code = identity.hash_of_sources()
    assert [trains(), trains()] == [True, False]
    monkeypatch.setattr(identity, "hash_of_sources", lambda: "edited")
    assert [trains("--code", code), trains("--code", code, "--seed", "2"), trains()] == [False, True, True]
    assert rows(cli("report", "runs")) == [1, 2]


def test_a_call_from_python_always_trains_unless_it_names_its_code(tmp_path):
    weight = 0

    class Mine(refine3d.Config):
        def extra_loss(self, z, batch):
            return weight * z.square().sum(2).mean()

    def first_loss(**options):
        return refine3d.train(Mine(**QUICK, out=tmp_path, **options))["losses"][0]

    plain = first_loss()
    weight = 1
    assert [first_loss(), first_loss(code="mine")] == pytest.approx([plain + 1] * 2)
    weight = 2
    assert [first_loss(code="mine"), first_loss(code="other")] == pytest.approx([plain + 1, plain + 2])
    assert len(list(tmp_path.glob("earlier/*/results.json"))) == 3


def test_main_from_python_trains_again(tmp_path):
    for _ in range(2):
        refine3d.main([*QUICK_DEMO, "--shots", "1", "--split", "val", "--out", str(tmp_path)])
    assert len(list(tmp_path.glob("earlier/*/results.json"))) == 1


def test_a_field_of_the_users_own_counts(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class More(refine3d.Config):
        beta: float = 0.0

    done = [refine3d.train(More(**QUICK, beta=beta, out_root=tmp_path, code="same")) for beta in (0.0, 1.0, 0.0)]
    assert done[0]["folder"] == done[2]["folder"] != done[1]["folder"] and "beta=1.0" in done[1]["folder"]


def test_another_learned_up_axis_is_another_run(tmp_path, cheap, monkeypatch):
    """The same clouds, from which later files would be stood up in another way."""
    make(tmp_path / "shapes", "cup/a.npy", "pot/a.npy")
    config = refine3d.Plus(data=tmp_path / "shapes", backbone="tiny", epochs=0, out_root=tmp_path, code="same")
    prepare, done = own_files.agreement.prepare_alike, []
    for axis in "yzy":

        def voted(*given, axis=axis):
            clouds, handling = prepare(*given)
            return clouds, replace(handling, axes={"*": axis})

        monkeypatch.setattr(own_files.agreement, "prepare_alike", voted)
        done.append(refine3d.train(config)["identity"])
    assert done[0] == done[2] != done[1]


def test_one_precision_never_stands_in_for_another(tmp_path, capsys):
    done = [
        refine3d.train(refine3d.Config(**QUICK, precision=name, out=tmp_path, code="same")) for name in ("fp32", "bf16")
    ]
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


@pytest.mark.parametrize(("changes", "points"), [({"seed": 2}, 10_000), ({"points": 1024}, 1024)])
def test_a_backbone_chooses_the_points_unless_the_user_does(tmp_path, changes, points):
    name = RELEASED["ulip2-rgb"][1].rpartition("/")[2]
    save_checkpoint(ulip_state(6, depth=18, dim=1280, **SMALL), tmp_path / "checkpoints" / name)
    config = replace(refine3d.Config(data="demo", backbone="ulip2-rgb", data_root=tmp_path), **changes)
    with mock.patch.object(api, "Task", side_effect=InterruptedError) as task:
        for call in (
            lambda: refine3d.train(config),
            lambda: refine3d.evaluate(
                refine3d.Evaluation(data="demo", backbone="ulip2-rgb", data_root=tmp_path, points=config.points)
            ),
        ):
            with pytest.raises(InterruptedError):
                call()
    assert [call.args[0].points for call in task.call_args_list] == [points] * 2

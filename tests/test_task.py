"""Which shapes become shots, and which are scored."""

import csv
import json
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import refine3d
from refine3d import Config
from refine3d.harness.data import layouts
from refine3d.harness.data.benchmarks import BENCHMARKS, Benchmark, Release
from refine3d.harness.data.task import Task, folds_of
from tests.commands import QUICK
from tests.test_copies import hook, scan
from tests.test_folders import make
from tests.test_runs import results

TRAIN = ["train", "--backbone", "tiny", "--up", "y", *QUICK]


def folder(top, classes, count):
    return str(make(Path(top), *(f"{name}/{k}.npy" for name in classes for k in range(count))))


def scored(run):
    with Path(run, "predictions.csv").open(encoding="utf-8") as file:
        return [row["id"] for row in csv.DictReader(file) if row["part"] != "untested"]


def point_prc_shots(labels, shots, seed):
    """Its loader, as Dassl's `generate_fewshot_dataset` without repeats."""
    generator, by_label, chosen = random.Random(seed), {}, []
    for row, label in enumerate(labels):
        by_label.setdefault(label, []).append(row)
    for rows in by_label.values():
        chosen += generator.sample(rows, shots) if len(rows) >= shots else rows
    return chosen


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(("protocol", "taught"), [("all-classes", 6), ("base-to-new", 3)])
def test_a_seed_gives_point_prcs_shots(tmp_path, monkeypatch, seed, protocol, taught):
    """A class of 3 has too few and one of 4 just enough, and both come before others."""
    labels = [5, 1, 4, *np.random.default_rng(0).permutation(np.repeat(range(6), [20, 3, 30, 9, 14, 2])).tolist()]
    monkeypatch.setitem(BENCHMARKS, "six", Benchmark(None, [Release("six", layouts.hdf5(), list("abcdef"))]))
    (tmp_path / "six").mkdir()
    for split in "train", "test":
        with h5py.File(tmp_path / f"six/{split}.h5", "w") as file:
            file["data"], file["label"] = np.random.default_rng(0).random((len(labels), 32, 3)), labels
    task = Task(Config(data="six", data_root=tmp_path, shots=4, seed=seed, protocol=protocol), training=True)
    assert task.shots.indices == sorted(row for row in point_prc_shots(labels, 4, seed) if labels[row] < taught)


@pytest.mark.parametrize(("shots", "trials"), [(4, 1), (16, 4)])
def test_a_group_is_never_on_both_sides(shared, tmp_path, shots, trials):
    shutil.copytree(shared / "kinds/bones", tmp_path, dirs_exist_ok=True)
    files = [path.relative_to(tmp_path) for path in tmp_path.glob("*/*.npy")]
    rows = [f"{file},{file.parent},{file.name[:4]}" for file in files]
    (tmp_path / "bones.csv").write_text("\n".join(["file,label,group", *rows]))
    task = Task(Config(data=str(tmp_path / "bones.csv"), shots=shots, up="z", raw=True, points=64), training=True)

    def subjects(ids):
        return [Path(name).name[:4] for name in ids]

    assert len(task.trials) == trials
    for taught, (tested,) in task.trials:
        assert len(tested.ids) >= 15 and not {*subjects(taught.ids)} & {*subjects(tested.ids)}
        folds = folds_of(taught.labels, taught.groups).tolist()
        assert (
            len({*zip(subjects(taught.ids), folds, strict=True)}) == len({*subjects(taught.ids)}) >= len({*folds}) > 1
        )


def test_adding_a_class_leaves_the_other_classes_shots(tmp_path):
    def shots(seed=1):
        task = Task(Config(data=str(tmp_path), shots=3, seed=seed, up="y", raw=True), training=True)
        return {*task.shots.ids}

    folder(tmp_path, ["cup", "pot"], 9)
    before = shots()
    assert before != shots(seed=2)
    folder(tmp_path, ["bowl", "jug"], 9)
    assert before < shots() and len(shots()) == 12


def test_with_only_train_and_val_val_is_scored(cli, cheap):
    folder("shapes", ["train/cup", "train/pot", "val/cup", "val/pot"], 2)
    cli(*TRAIN, "--data", "shapes", "--out", "run")
    assert scored("run") == [f"val/{name}/{k}.npy" for name in ("cup", "pot") for k in range(2)]


def test_training_on_this_folder_works_twice(cli, cheap):
    folder(".", ["cup", "pot"], 1)
    assert cli(*TRAIN, "--data", ".") == cli(*TRAIN, "--data", ".")
    cli(*TRAIN, "--data", ".", "--seed", "2")
    assert [list(results(run)["classes"]) for run in Path("runs").iterdir()] == [["cup", "pot"]] * 2


@pytest.mark.parametrize(
    ("classes", "described", "hint"),
    [(["03001627", "04379243"], False, True), (["03001627", "04379243"], True, False), (["cup", "pot"], False, False)],
)
def test_names_that_are_codes_get_a_hint_unless_a_file_describes_them(
    tmp_path, cheap, capsys, classes, described, hint
):
    (tmp_path / "p.json").write_text(json.dumps(dict(zip(classes, ["a chair", "a table"], strict=True))))
    data, prompts = folder(tmp_path / "shapes", classes, 1), tmp_path / "p.json" if described else "shipped"
    refine3d.train(refine3d.Plus(data=data, prompts=prompts, backbone="tiny", epochs=0, out_root=tmp_path))
    assert ("--prompts FILE" in capsys.readouterr().err) == hint
    assert (refine3d.load(next(tmp_path.glob("*seed1*"))).learned.tensors["text"] == 0) == hint


def test_eval_leaves_out_turned_copies_of_shots_but_not_a_mirror_image_in_another_class(cli, cheap):
    left, turn = scan(hook(), 0), Rotation.random(rng=0)
    folder("shapes", ["right"], 1), folder("later", ["left", "right"], 2)
    Path("later/right/0.npy").unlink(), Path("shapes/left").mkdir()
    np.save("shapes/left/hook.npy", left)
    cli(*TRAIN, "--data", "shapes", "--out", "run")
    others = ["left/0.npy", "left/1.npy", "right/1.npy"]

    np.save("later/left/turned.npy", turn.apply(left))
    cli("eval", "--data", "later", "--run", "run", "--out", "turned")
    assert scored("turned") == others
    np.save("later/right/mirrored.npy", turn.apply(left * [-1, 1, 1]))
    cli("eval", "--data", "later", "--run", "run", "--out", "mirrored")
    assert scored("mirrored") == [*others, "right/mirrored.npy"]


@pytest.mark.parametrize(
    ("classes", "count"), [(["train/cup", "train/pot", "test/cup", "test/pot"], 2), (["cup", "pot"], 7), ("ab", 3)]
)
@pytest.mark.parametrize("training", [True, False])
def test_a_corrupted_folder_has_clean_shots_and_corrupted_tests(tmp_path, classes, count, training):
    data = folder(tmp_path, classes, count)
    clean, noisy = (Task(Config(data=name, shots=2, up="y"), training) for name in (data, f"{data}+jitter"))
    trials = [each.trials if training else [(each.shots, each.parts)] for each in (clean, noisy)]
    for (shots, (part,)), (noisy_shots, (noisy_part,)) in zip(*trials, strict=True):
        assert noisy_shots.clouds.equal(shots.clouds) and noisy_part.ids == part.ids
        assert (noisy_part.clouds - part.clouds)[..., :3].std() == pytest.approx(0.03, rel=0.1)
    assert clean.identity != noisy.identity


def test_a_corrupted_folder_is_the_users_own_data(cli, cheap):
    folder("shapes", ["cup", "pot"], 7)
    cli(*TRAIN, "--data", "shapes+jitter", "--out", "run")
    cli("eval", "--data", "shapes+jitter", "--run", "run", "--out", "again")
    assert results("run")["recipe"] == "plus" and len(scored("run")) == 10 and scored("again") == scored("run")
    assert results("again")["accuracy"] == results("run")["accuracy"]

"""`train`, `predict` and `embed` on a user's files."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

import refine3d
from refine3d.harness.clouds import load_cloud
from refine3d.harness.data.task import Task
from tests.commands import COMMAND, QUICK, ROOT, run
from tests.stand_in_model import HashTowers, cheap_towers
from tests.test_folders import make
from tests.test_formats import CORNERS, collada

MAKERS = {
    "Crème box": lambda k: trimesh.creation.box((1, 0.6 + k / 10, 0.8)),
    "=ring $x^$|": lambda k: trimesh.creation.torus(1, 0.2 + k / 20),
    "ball": lambda k: trimesh.creation.icosphere(2).apply_scale((1, 1 + k / 20, 1)),
}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "my scans"
    for name, maker in MAKERS.items():
        (folder / name).mkdir(parents=True)
        for k, suffix in enumerate(["ply", "obj", "glb"]):
            maker(k).export(folder / name / f"{k}.{suffix}")
        np.savetxt(folder / name / "3.xyz", trimesh.sample.sample_surface(maker(3), 3000, seed=0)[0])
        (folder / name / ".DS_Store").write_bytes(b"\0")
    return folder


@pytest.fixture(scope="module", params=[refine3d.Config, refine3d.Plus], ids=["paper", "plus"])
def trained(scans, request):
    """The cheap towers' class embeddings are random, so tuning needs a higher rate or more time to reach them."""
    folder, brisk = scans.with_name(request.param.recipe), {"lr": 0.1, "momentum": 0.9, "alpha": 0.1}
    settings = brisk if request.param is refine3d.Config else {"epochs": 20}
    with cheap_towers():
        refine3d.train(request.param(data=str(scans), backbone="tiny", shots=2, views=4, out=folder, **settings))
    return folder


def predictions(output):
    return [json.loads(line) for line in output.splitlines()]


def test_a_small_folder_is_cross_validated_and_names_stay_text(trained, cli):
    results = json.loads((trained / "results.json").read_text())
    with (trained / "predictions.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len({row["id"] for row in rows}) == 12 and results["cross_validated"]
    assert all(1 / 3 < float(row["confidence"]) <= 1 for row in rows)
    assert results["classes"]["ball"] == {"right": 4, "tested": 4, "shots": 2}
    assert results["interval"]["all"] == pytest.approx([75.75, 100], abs=0.01)
    assert {row["label"] for row in rows} == {"Crème box", "'=ring $x^$|", "ball"}
    assert results["accuracy"] == {"all": 100}


def test_predict_knows_the_runs_classes_and_takes_new_ones(trained, scans, cli, cheap):
    found = predictions(cli("predict", scans, "--run", trained, "--json"))
    assert len(found) == 12 and all(each["label"] == Path(each["file"]).parent.name for each in found)
    (one,) = predictions(cli("predict", scans / "ball/0.ply", "--run", trained, "--classes", "mug, BALL", "--json"))
    assert {entry["label"] for entry in one["top"]} == {"mug", "ball"}
    assert sum(entry["confidence"] for entry in one["top"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("files", "folds"), [(9, 1), (8, 4), (3, 4)])
def test_no_shape_is_tested_by_a_model_that_saw_it(tmp_path, files, folds):
    make(tmp_path, *(f"{name}/{k}.npy" for name in ("cup", "pot") for k in range(files)))
    trials = Task(refine3d.Plus(data=str(tmp_path), shots=4), training=True).trials
    tested = [name for _, (part,) in trials for name in part.ids]
    assert len(trials) == folds and len(tested) == len(set(tested)) == 2 * (files if folds > 1 else files - 4)
    assert not any({*shots.ids} & {*part.ids} for shots, (part,) in trials)


def test_with_one_file_a_class_it_trains_by_plus_and_says_that_it_cannot_test(cli, cheap):
    make(Path("few"), "cup/a.npy", "pot/a.npy")
    output = cli("train", "--data", "few", "--backbone", "tiny", *QUICK, "--out", "run")
    assert "No accuracy to report" in output and refine3d.load("run").config.recipe == "plus"


def test_eval_knows_shots_by_their_content_and_not_by_their_names(trained, scans, cli, cheap):
    shots = json.loads((trained / "results.json").read_text())["shots"]["ids"]
    shutil.copytree(scans, "later")
    renamed, replaced = (Path("later", name) for name in shots[:2])
    renamed.rename(renamed.with_stem("new name"))
    replaced.unlink()
    np.savetxt(replaced := replaced.with_suffix(".xyz"), np.random.default_rng(0).random((500, 3)))
    cli("eval", "--data", "later", "--run", trained, "--out", "eval")
    tested = Path("eval/predictions.csv").read_text(encoding="utf-8")
    assert len(tested.splitlines()) == 1 + 7 and "new name" not in tested and replaced.name in tested


def test_python_and_the_command_line_agree_and_need_no_towers(trained, scans, cli, cheap, monkeypatch):
    monkeypatch.setattr(HashTowers, "key", None)
    file, model = scans / "ball/3.xyz", refine3d.load(trained)
    (printed,) = predictions(cli("predict", file, "--run", trained, "--json"))
    assert model.predict([file]) == model.predict(str(file)) == [printed]
    assert model.predict(np.loadtxt(file))[0]["top"] == printed["top"]
    assert [each["label"] for each in model.predict([file], classes=["ball", "Crème box"])[0]["top"]] == [
        "ball",
        "Crème box",
    ]
    with pytest.raises(refine3d.UserError, match=r"array 1: .*32"):
        model.predict([file, np.loadtxt(file)[:9]])


def test_a_table_places_each_object_in_its_files_coordinates(scans, cli):
    xyz = np.loadtxt(scans / "Crème box/3.xyz") + np.array([5e5, 300, 5e6])
    np.save("=box.npy", np.vstack([xyz, xyz[0] + 50]))
    (row,) = csv.DictReader(cli("predict", "=box.npy", "--backbone", "tiny", "--csv").splitlines())
    assert (row["file"], row["unknown"], row["removed"]) == ("'=box.npy", "false", "1")
    place = [float(row[f"{what}_{axis}"]) for what in ("center", "size") for axis in "xyz"]
    assert place == pytest.approx([5e5, 300, 5e6, 1, 0.9, 0.8], abs=1e-6)


def test_a_name_that_the_terminal_cannot_encode_is_escaped(scans):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "Cr\\xe8me box" in run(*COMMAND, "predict", scans / "Crème box/0.ply", "--backbone", "tiny", env=environment)


def test_units_position_order_and_up_axis_do_not_change_the_answer(scans, cli):
    xyz = np.loadtxt(scans / "Crème box/3.xyz")
    versions = {
        "plain": xyz,
        "mm": 1000 * xyz,
        "utm": xyz + np.array([5e5, 300, 5e6]),
        "sorted": xyz[xyz[:, 1].argsort()],
    }
    for name, points in (versions | {"z": xyz[:, [0, 2, 1]] * [1, -1, 1]}).items():
        np.save(f"{name}.npy", points)
    found = predictions(
        cli("predict", *(f"{name}.npy" for name in versions), "--up", "y", "--backbone", "tiny", "--json")
    )
    found += predictions(cli("predict", "z.npy", "--up", "z", "--backbone", "tiny", "--json"))
    assert [each["up"] for each in found] == list("yyyyz") and len({each["label"] for each in found}) == 1
    assert [each["confidence"] for each in found] == pytest.approx([found[0]["confidence"]] * 5, abs=2e-3)


def test_one_bad_file_costs_the_others_nothing(scans, cli, capsys):
    Path("empty.ply").touch()
    files = [scans / "ball/0.ply", "empty.ply", "absent.obj", scans / "ball/1.obj"]
    with pytest.raises(SystemExit, check=lambda stop: stop.code == 1):
        cli("predict", *files, "--backbone", "tiny", "--pictures", "pictures")
    output, errors = capsys.readouterr()
    assert len(output.splitlines()) == len(list(Path("pictures").iterdir())) == 2 and "y up" in output
    assert "empty.ply" in errors and "absent.obj" in errors and "Traceback" not in errors

    with pytest.raises(SystemExit, check=lambda stop: stop.code == 1):
        cli("embed", *files, "--backbone", "tiny", "--out", "z.npy")
    z, cloud = np.load("z.npy"), torch.from_numpy(load_cloud(files[3], 1024).points)
    assert np.isnan(z).all(1).tolist() == [False, True, True, False]
    np.testing.assert_allclose(z[3], refine3d.load("tiny").encode_points(cloud[None])[0].cpu(), atol=1e-5)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_embed_from_python_equals_the_command(number, scans, cli, request):
    folder, files = ROOT / f"tests/format{number}", [scans / "ball/0.ply", scans / "Crème box/3.xyz"]
    if number == 3:
        request.getfixturevalue("cheap")
        refine3d.load("tiny").fit(files, ["ball", "box"], up="z", epochs=2).save(folder := "run")
    cli("embed", *files, "--run", folder, "--out", "z.npy")
    model = refine3d.load(folder)
    np.testing.assert_array_equal(model.embed(files), np.load("z.npy"))
    assert not np.allclose(model.embed(files), refine3d.load("tiny").embed(files), atol=1e-4)


def test_with_up_any_a_bare_backbone_finds_a_turned_copy(shared, cli):
    originals = sorted((shared / "kinds/bones").glob("*/z0[0-3]*.npy"))
    turns = Rotation.random(len(originals), rng=0)
    for k, file in enumerate(originals):
        np.save(f"{k}.npy", turns[k].apply(np.load(file).astype(float)))

    def found(*flags):
        cli("embed", *originals, *(f"{k}.npy" for k in range(len(originals))), "--backbone", "tiny", *flags)
        z, z_turned = np.split(np.load("embeddings.npy"), 2)
        return np.mean((z_turned @ z.T).argmax(1) == range(len(z)))

    assert found("--up", "any") >= 0.95 and found("--up", "z") < 0.5


def test_a_correct_up_changes_nothing_in_a_file_that_declares_it(tmp_path):
    (file := tmp_path / "box.dae").write_text(collada(CORNERS[:, [0, 2, 1]] * [1, -1, 1], "Z_UP"))
    model = refine3d.load("tiny")
    np.testing.assert_array_equal(model.embed([file], up="z"), model.embed([file]))
    assert not np.allclose(model.embed([file], up="x"), model.embed([file]), atol=1e-2)


def test_a_tab_in_a_name_breaks_no_row(scans, cli):
    shutil.copy(scans / "ball/0.ply", name := "a\tb\nc.ply")
    (line,) = cli("embed", name, "--backbone", "tiny").splitlines()
    assert line.split("\t")[:2] == ["0", r"a\tb\nc.ply"] and line.count("\t") == 2
    assert predictions(cli("predict", name, "--backbone", "tiny", "--json"))[0]["file"] == name


def test_predict_draws_pictures_and_refuses_what_only_load_can_choose(scans, tmp_path):
    model, shapes = refine3d.load("tiny"), [scans / "ball/0.ply", np.loadtxt(scans / "ball/3.xyz")]
    model.predict(shapes, pictures=str(tmp_path / "pictures"))
    assert [path.read_bytes()[:4] for path in (tmp_path / "pictures").iterdir()] == [b"\x89PNG"] * 2
    for name, value in ("device", "cpu"), ("backbone", "small"):
        with pytest.raises(refine3d.UserError, match=f"predict takes no {name}"):
            model.predict(shapes, **{name: value})


def test_embed_never_overwrites_its_input(scans, cli):
    np.save("cloud.npy", np.loadtxt(scans / "ball/3.xyz"))
    with pytest.raises(SystemExit, match="none of the inputs"):
        cli("embed", "cloud.npy", "--backbone", "tiny", "--out", "cloud.npy")


def test_a_changed_cloud_makes_another_run(scans, cli, cheap):
    shutil.copytree(scans, "scans")
    for height in 1, 2:
        trimesh.creation.cone(1, height).export("scans/ball/0.ply")
        cli("train", "--data", "scans", "--backbone", "tiny", *QUICK, "--alpha", "0")
    assert len(list(Path("runs").iterdir())) == 2


def test_tiny_and_clip_name_a_table_among_classes_of_the_users_own(cli):
    legs = [
        trimesh.creation.box((0.06, 0.7, 0.06)).apply_translation((x, -0.35, z))
        for x in (-0.6, 0.6)
        for z in (-0.35, 0.35)
    ]
    trimesh.util.concatenate([trimesh.creation.box((1.4, 0.05, 0.85)), *legs]).export("thing.obj")
    output = cli("predict", "thing.obj", "--backbone", "tiny", "--classes", "wine bottle,dining table,jet plane")
    assert output.startswith("thing.obj: dining table")

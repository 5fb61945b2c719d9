"""`train`, `predict` and `embed` on a user's files."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

import refine3d
from refine3d.harness.clouds import load_cloud
from tests.commands import QUICK
from tests.stand_in_model import cheap_towers

MAKERS = {
    "Crème box": lambda k: trimesh.creation.box((1, 0.6 + k / 10, 0.8)),
    "=ring $x^$|": lambda k: trimesh.creation.torus(1, 0.2 + k / 20),
    "ball": lambda k: trimesh.creation.icosphere(2).apply_scale((1, 1 + k / 20, 1)),
}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "my scans"
    for name, make in MAKERS.items():
        (folder / name).mkdir(parents=True)
        for k, suffix in enumerate(["ply", "obj", "glb"]):
            make(k).export(folder / name / f"{k}.{suffix}")
        np.savetxt(folder / name / "3.xyz", trimesh.sample.sample_surface(make(3), 3000, seed=0)[0])
        (folder / name / ".DS_Store").write_bytes(b"\0")
    return folder


@pytest.fixture(scope="module", params=[refine3d.Config, refine3d.Plus], ids=["paper", "plus"])
def trained(scans, request):
    """The cheap towers' class embeddings are random, so the paper's recipe needs a higher rate to reach them."""
    folder, brisk = scans.with_name(request.param.recipe), {"lr": 0.1, "momentum": 0.9, "alpha": 0.1}
    settings = brisk if request.param is refine3d.Config else {}
    with cheap_towers():
        refine3d.train(request.param(data=str(scans), backbone="tiny", shots=2, views=4, out=folder, **settings))
    return folder


def predictions(output):
    return [json.loads(line) for line in output.splitlines()]


def test_what_the_shots_leave_is_held_out_and_names_stay_text(trained, cli):
    results = json.loads((trained / "results.json").read_text())
    with (trained / "predictions.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6 and not {row["id"].lstrip("'") for row in rows} & set(results["shots"]["ids"])
    assert {row["label"] for row in rows} == {"Crème box", "'=ring $x^$|", "ball"}
    assert results["accuracy"] == {"all": 100}


def test_predict_knows_the_runs_classes_and_takes_new_ones(trained, scans, cli, cheap):
    found = predictions(cli("predict", scans, "--run", trained, "--json"))
    assert len(found) == 12 and all(each["label"] == Path(each["file"]).parent.name for each in found)
    (one,) = predictions(cli("predict", scans / "ball/0.ply", "--run", trained, "--classes", "mug, BALL", "--json"))
    assert {entry["label"] for entry in one["top"]} == {"mug", "ball"}
    assert sum(entry["confidence"] for entry in one["top"]) == pytest.approx(1, abs=1e-3)


def test_with_nothing_left_it_trains_and_says_so(scans, cli, cheap):
    output = cli(
        "train", "--data", scans, "--backbone", "tiny", *QUICK, "--shots", "16", "--alpha", "0", "--out", "run"
    )
    assert "No accuracy to report" in output and refine3d.load("run").run.tuned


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
    found = predictions(cli("predict", *(f"{name}.npy" for name in versions), "--backbone", "tiny", "--json"))
    found += predictions(cli("predict", "z.npy", "--up", "z", "--backbone", "tiny", "--json"))
    assert [each["up"] for each in found] == list("yyyyz") and len({each["label"] for each in found}) == 1
    assert [each["confidence"] for each in found] == pytest.approx([found[0]["confidence"]] * 5, abs=2e-3)


def test_one_bad_file_costs_the_others_nothing(scans, cli, capsys):
    Path("empty.ply").touch()
    files = [scans / "ball/0.ply", "empty.ply", "absent.obj", scans / "ball/1.obj"]
    with pytest.raises(SystemExit, match="1"):
        cli("predict", *files, "--backbone", "tiny", "--pictures", "pictures")
    output, errors = capsys.readouterr()
    assert len(output.splitlines()) == len(list(Path("pictures").iterdir())) == 2 and "y up" in output
    assert "empty.ply" in errors and "absent.obj" in errors and "Traceback" not in errors

    with pytest.raises(SystemExit, match="1"):
        cli("embed", *files, "--backbone", "tiny", "--out", "z.npy")
    z, cloud = np.load("z.npy"), torch.from_numpy(load_cloud(files[3], 1024).points)
    assert np.isnan(z).all(1).tolist() == [False, True, True, False]
    np.testing.assert_allclose(z[3], refine3d.load("tiny").encode_points(cloud[None])[0], atol=1e-5)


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

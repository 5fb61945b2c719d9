"""Users' files with no flags: clean-up, the up axis, and objects that a run has never seen."""

import json
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import refine3d
from refine3d.harness.clouds import Handling, prepare
from tests.commands import ROOT
from tests.spoilt_shapes import FAULTS


@pytest.fixture(scope="module")
def chair(shared):
    return np.load(shared / "formats/modelnet40_chair_0890.npy").astype(float)


@pytest.fixture(scope="module")
def standing(chair):
    return chair @ np.eye(3)[:, [0, 2, 1]] * [1, 1, -1] if prepare(chair, 64, Handling()).up == "z" else chair


@pytest.fixture(scope="module")
def lidar(shared, tmp_path_factory):
    out = tmp_path_factory.mktemp("lidar")
    return refine3d.train(refine3d.Plus(data=shared / "scans/lidar", backbone="small", shots=8, split="val", out=out))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoilt_chair_is_still_a_chair(standing, fault):
    xyz = FAULTS[fault](standing, np.random.default_rng(0))
    (answer,) = refine3d.load("small").predict([xyz])
    assert (answer["label"], answer["up"]) == ("chair", "z" if fault == "z up" else "y")
    added = max(0, len(xyz) - len(standing))
    assert 0.6 * added <= answer["removed"] <= added + 0.05 * len(standing)


def test_raw_leaves_a_file_as_it_is(standing):
    xyz = FAULTS["z up"](FAULTS["700 points of floor"](standing, np.random.default_rng(0)), None)
    cleaned, raw = (refine3d.load("small").predict([xyz], raw=raw)[0] for raw in (False, True))
    assert (cleaned["up"], raw["up"], raw["removed"]) == ("z", "y", 0) and raw["size"][0] > 1.9 > cleaned["size"][0]


def test_a_floor_levels_a_tilted_camera_unless_the_stated_axis_is_far_from_it(standing):
    tilted = Rotation.from_euler("x", 150, degrees=True).apply(
        FAULTS["700 points of floor"](standing, np.random.default_rng(0))
    )
    levelled, near, far = (prepare(tilted, 1024, Handling(up)) for up in (None, "-y", "x"))
    assert levelled.up == "-y" and levelled.removed == near.removed >= 700
    assert max(np.ptp(each.debris[:, 1]) for each in (levelled, near)) < 0.05
    assert (far.up, far.reason) == ("x", "stated")
    assert levelled.debris[:, 1].mean() < levelled.points[:, 1].min()


@pytest.mark.parametrize(
    ("place", "up"), [((0, 0, 0), "y"), ((5e5, 5e6, 300), "z"), ((5e5, 300, 5e6), "y"), ((0.3, 0, 1), "y")]
)
def test_map_coordinates_tell_the_axis_of_one_that_looks_alike_any_way_up(place, up):
    assert prepare(trimesh.creation.icosphere(3).vertices + place, 64, Handling()).up == up


def test_lidar_needs_no_flag_and_later_files_are_treated_as_the_shots_were(lidar, shared, tmp_path):
    assert lidar["accuracy"]["all"] >= 93 and lidar["handling"]["axes"] == {"*": "z"}
    xyz = np.load(next((shared / "scans/lidar/val/car").iterdir()))
    (tmp_path / "car.obj").write_text("".join(f"v {x} {y} {z}\n" for x, y, z in xyz - xyz.mean(0)))
    assert [
        (each["label"], each["up"]) for each in refine3d.load(lidar["folder"]).predict([xyz, tmp_path / "car.obj"])
    ] == [("car", "z")] * 2


def test_what_a_las_declares_beats_what_a_run_learned_and_the_user_beats_both(standing, cli, cheap):
    for name, stretch in ("tall", [1, 1.5, 1]), ("wide", [2, 1, 1]):
        Path("scans", name).mkdir(parents=True)
        np.savetxt(f"scans/{name}/a.xyz", standing * stretch)
    cli("train", "--data", "scans", "--backbone", "tiny", "--epochs", "1", "--out", "run")
    survey = laspy.create()
    survey.header.scales = [1e-5] * 3
    xyz = np.loadtxt("scans/wide/a.xyz")
    for name, points in ("a.las", FAULTS["z up"](xyz, None)), ("lying.las", xyz):
        survey.x, survey.y, survey.z = points.T
        survey.write(name)
    model = refine3d.load("run")
    answers = model.predict(["scans/wide/a.xyz", "a.las"]) + model.predict(["lying.las"], up="y")
    assert [each["up"] for each in answers + model.predict(["lying.las"])] == list("yzyz")
    assert [each["confidence"] for each in answers] == pytest.approx([answers[0]["confidence"]] * 3, abs=0.01)


def test_a_run_keeps_its_own_kinds_and_flags_strangers(lidar, shared):
    model = refine3d.load(lidar["folder"])
    own, strangers = (model.predict(shared / "scans" / name) for name in ("lidar/val", "household"))
    assert (
        np.mean([each["unknown"] for each in own]) <= 0.15 and np.mean([each["unknown"] for each in strangers]) >= 0.7
    )
    assert np.mean([each["label"] == Path(each["file"]).parent.name for each in own]) >= 0.9


@pytest.mark.parametrize(("shots", "up"), [(["a.xyz", "b.ply"], "yy"), (["a.las"], "zz"), (["a.obj", "b.stl"], "yz")])
def test_a_run_of_format_1_keeps_the_orientation_that_it_was_trained_with(standing, cli, shots, up):
    path = shutil.copytree(ROOT / "tests/format1", Path("run")) / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"prompt_list": None, "shots": {"ids": shots}}))
    xyz = FAULTS["z up"](FAULTS["700 points of floor"](standing, np.random.default_rng(0)), None)
    np.savetxt("new.xyz", xyz)
    Path("new.off").write_text(f"OFF\n{len(xyz)} 0 0\n" + Path("new.xyz").read_text())
    answers = refine3d.load("run").predict(["new.xyz", "new.off"], prompts="template", classes=["bed", "chair"])
    assert [(each["up"], each["removed"]) for each in answers] == [(axis, 0) for axis in up]

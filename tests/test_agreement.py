"""No guess overrules a fact, and a file is treated alike by whatever reads it."""

import json
from dataclasses import asdict, replace

import h5py
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from refine3d.harness.clouds import Handling, prepare, prepare_all
from refine3d.harness.clouds.agreement import prepare_alike
from refine3d.harness.errors import UserError
from tests.test_cleaning import TILT, box, chair, floor
from tests.test_clouds import UTM, z_up

PITCH = Rotation.from_euler("x", 150, degrees=True).as_matrix().T  # of a depth camera that looks down


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def furniture(shared):
    """Forty shapes with y up."""
    with h5py.File(shared / "data/base2new/modelnet40/ply_data_valid.h5") as file:
        return list(file["data"][::20].astype(float))


def on_floor(rng):
    return np.vstack([chair(rng), floor(rng, 700)])


def helicopter(rng):
    body = rng.normal(size=(600, 3))
    body *= [0.5, 0.25, 0.2] / np.linalg.norm(body, axis=1, keepdims=True)
    rotor = [box(rng, 200, size, (0, 0.42, 0)) for size in [(2.4, 0, 0.1), (0.1, 0, 2.4)]]
    skids = [box(rng, 35, (0.7, 0.02, 0.02), (0, -0.35, z)) for z in (-0.2, 0.2)]
    tail, mast = box(rng, 120, (0.7, 0.07, 0.07), (0.75, 0.08, 0)), box(rng, 25, (0.05, 0.2, 0.05), (0, 0.32, 0))
    return np.vstack([body, *rotor, *skids, tail, mast])


def table_on_block(rng):
    return np.vstack([floor(rng, 650, 1.8), box(rng, 500, (0.6, 0.7, 0.6), (0, -0.35, 0))])


def saved(path, points):
    if path.suffix == ".glb":
        trimesh.PointCloud(points).export(path)
    else:
        np.savetxt(path, points)
    return path


def train(sources, given=None, teaching=None, **options):
    """The clouds and the handling, once eval and predict have been seen to make the same of every file."""
    everyone = range(len(sources))
    clouds, handling = prepare_alike(sources, teaching or everyone, 256, given or Handling(), **options)
    reopened = Handling.stored(json.loads(json.dumps(asdict(handling))))
    evaluated, after = prepare_alike(sources, everyone, 256, reopened)
    assert handling == reopened == after
    for first, *others in zip(clouds, evaluated, prepare_all(sources, 256, reopened), strict=True):
        for other in others:
            assert (first.up, first.reason, first.unsure) == (other.up, other.reason, other.unsure)
            np.testing.assert_array_equal(first.points, other.points)
    return clouds, handling


@pytest.mark.parametrize("stated", [None, "z"])
def test_the_user_beats_the_file_which_beats_the_run_which_beats_a_floor(rng, tmp_path, stated):
    _, run = train([z_up(on_floor(rng)) for _ in range(3)], Handling(stated))
    glb = saved(tmp_path / "chair.glb", chair(rng))
    assert (prepare(glb, 64, replace(run, up="x")).up, prepare(glb, 64, run).up) == ("x", "y")
    assert (prepare(on_floor(rng), 64, run).up, prepare(on_floor(rng), 64, Handling()).up) == ("z", "y")


def test_a_run_remembers_which_format_declared_the_wrong_axis(rng, tmp_path):
    files = [saved(tmp_path / name, z_up(chair(rng))) for name in ("a.xyz", "b.glb")]
    clouds, run = train(files, Handling("z"), teaching=[0])
    assert [cloud.up for cloud in clouds] == ["z", "z"] and run.up is None


def test_a_correct_axis_changes_nothing_for_real_depth_scans(shared):
    files = sorted(shared.glob("scans/tabletop/val/*/*.npy"))
    clouds, run = train(files)
    assert sum(cloud.reason == "floor" for cloud in clouds) >= len(files) - 1
    for cloud, stated in zip(clouds, prepare_all(files, 256, replace(run, up="-y")), strict=True):
        np.testing.assert_allclose(stated.points, cloud.points, atol=1e-6)


def test_a_floor_levels_a_stated_axis_and_overrules_one_learned_from_a_tilted_camera(rng):
    stated = prepare(on_floor(rng) @ PITCH, 256, Handling("-y"))
    assert stated.up == "-y" and stated.removed >= 700 and np.ptp(stated.debris[:, 1]) < 0.05
    _, run = train([on_floor(rng) @ PITCH for _ in range(3)])
    assert (prepare(z_up(on_floor(rng)), 64, run).up, prepare(chair(rng), 64, run).up) == ("z", "-y")


@pytest.mark.parametrize("shape", [helicopter, table_on_block])
def test_a_rotor_or_a_top_is_no_floor(rng, shape):
    clouds = [prepare(points, 64, Handling()) for points in (shape(rng), z_up(shape(rng)))]
    assert [(cloud.up, cloud.removed, cloud.unsure) for cloud in clouds] == [("y", 0, True), ("z", 0, True)]


def around(rng, count, inner, outer, low, high):
    """A ring, a disc or a tube."""
    angle, radius = rng.uniform(0, 2 * np.pi, count), rng.uniform(inner**2, outer**2, count) ** 0.5
    return np.column_stack([radius * np.cos(angle), rng.uniform(low, high, count), radius * np.sin(angle)])


def hat(rng):
    return np.vstack([around(rng, 700, *part) for part in [(0.5, 1, 0, 0), (0.5, 0.5, 0, 0.6), (0, 0.5, 0.6, 0.6)]])


def post(rng):
    return np.vstack([floor(rng, 900, 1.5), around(rng, 900, 0.15, 0.15, 0, 2)])


@pytest.mark.parametrize("shape", [hat, post])
def test_a_brim_or_a_base_plate_stays_unless_the_shots_stood_on_floors(rng, shape):
    clouds = [prepare(points, 64, Handling()) for points in (shape(rng), z_up(shape(rng)))]
    assert [(cloud.up, cloud.removed) for cloud in clouds] == [("y", 0), ("z", 0)]
    assert train([shape(rng) for _ in range(4)])[1].floors is False
    assert prepare(shape(rng), 64, train([on_floor(rng) for _ in range(4)])[1]).removed >= 700


def test_a_round_or_a_narrow_piece_of_floor_still_goes(rng):
    pieces = [around(rng, 700, 0, 1.2, 0, 0) + np.array([0.2, 0, 0]), floor(rng, 700, 1.5) + np.array([0, 0, 0.2])]
    assert all(prepare(np.vstack([chair(rng), piece]), 64, Handling()).removed >= 700 for piece in pieces)


@pytest.mark.parametrize("name", ["bones", "building_parts"])
def test_a_mix_of_axes_is_told_even_where_the_compass_is_blind(shared, capsys, name):
    files = sorted(shared.glob(f"kinds/{name}/*/*.npy"))[::2]
    for mixed in False, True:
        sources = [
            z_up(np.load(file)) if mixed and place % 3 == 0 else np.load(file) for place, file in enumerate(files)
        ]
        train(sources, labels=[file.parent.name for file in files])
        assert capsys.readouterr().err.count("disagree on the up axis") == mixed


@pytest.mark.parametrize(
    ("labels", "floors"), [(["a"] * 4 + ["b"] * 4, False), (["a"] * 3 + ["b"] * 5, False), ([*"abababab"], True)]
)
def test_floors_go_only_where_most_shots_have_one_and_it_marks_no_class(rng, labels, floors):
    without = 3 if floors else labels.count("a")
    sources = [chair(rng) if place < without else on_floor(rng) for place in range(8)]
    clouds, run = train(sources, labels=labels)
    assert run.floors == floors == any(cloud.removed for cloud in clouds)


def test_only_the_shots_have_a_say(rng):
    clouds, run = train([chair(rng), *(z_up(on_floor(rng)) for _ in range(4))], teaching=[0])
    assert (run.axes, run.floors) == ({"*": "y"}, False) and not any(cloud.removed for cloud in clouds)
    assert prepare_alike([on_floor(rng)], [], 64, Handling())[1] == Handling()


def test_a_folder_of_one_source_gets_one_axis_though_some_files_look_otherwise(furniture, capsys):
    assert {prepare(z_up(points), 64, Handling()).up for points in furniture} > {"z"}
    assert {cloud.up for cloud in train([z_up(points) for points in furniture])[0]} == {"z"}
    assert not capsys.readouterr().err


def test_files_that_disagree_are_each_guessed_as_with_no_run_and_a_line_says_so(furniture, capsys):
    sources = [z_up(points) if place % 2 else points for place, points in enumerate(furniture)]
    ups = [cloud.up for cloud in train(sources)[0]]
    assert ups == [cloud.up for cloud in prepare_all(sources, 64, Handling())]
    assert np.mean(np.array(ups) == ["y", "z"] * 20) > 0.8
    assert capsys.readouterr().err.count("disagree on the up axis") == 1


def test_formats_that_disagree_get_an_axis_each(furniture, tmp_path):
    files = [saved(tmp_path / f"{place}.xyz", points) for place, points in enumerate(furniture[::2])]
    files += [saved(tmp_path / f"{place}.txt", z_up(points)) for place, points in enumerate(furniture[1::2])]
    assert train(files)[1].axes == {".xyz": "y", ".txt": "z"}


def test_the_vote_is_for_an_axis_that_some_file_chose(shared):
    assert train(sorted(shared.glob("kinds/bones/*/*.npy")))[1].axes == {"*": "z"}


def test_one_error_names_bad_shots_and_bad_test_files(rng):
    with pytest.raises(UserError, match=r"(?s)2 of the files.*array 0: .*array 2: "):
        prepare_alike([np.ones((50, 3)), chair(rng), np.ones((50, 3))], [0, 1], 64, Handling())


def test_a_wall_tells_nothing_of_the_axis_but_a_map_does(furniture):
    for points in map(z_up, furniture):
        places = [points, points - [0, points[:, 1].min(), 0], points - [-6, points[:, 1].min(), -0.5], points + 3]
        assert len({prepare(each, 64, Handling()).up for each in places}) == 1
    ball = trimesh.creation.icosphere(3).vertices
    assert [prepare(each, 64, Handling()).up for each in (ball, ball + UTM)] == ["y", "z"]


def test_only_a_close_guess_is_unsure(rng):
    ball = trimesh.creation.icosphere(3).vertices
    cases = [(ball, None), (ball, "y"), (chair(rng), None)]
    assert [prepare(points, 64, Handling(up)).unsure for points, up in cases] == [True, False, False]


def test_with_no_up_a_turned_copy_loses_the_same_points_and_is_not_turned_back(rng):
    points = np.vstack([chair(rng, 3000), floor(rng, 2000), rng.uniform(-2, 2, (30, 3))])
    first, turned = (prepare(each, 256, Handling("any")) for each in (points, points @ TILT))
    assert first.up == turned.up == "any" and first.removed == turned.removed > 2000
    np.testing.assert_allclose(first.points[:, :3] @ TILT, turned.points[:, :3], atol=1e-5)
    assert train([points], Handling("any"))[1].up == "any"


def test_a_drawn_mesh_keeps_its_pieces_and_a_scanned_one_loses_its_floaters(rng, tmp_path):
    speck = trimesh.creation.icosphere(1, 0.15).apply_translation([5, 0, 0])
    mesh = (trimesh.creation.icosphere(4) + speck).apply_transform(trimesh.transformations.euler_matrix(1, 2, 3))
    mesh.export(tmp_path / "drawn.stl")
    mesh.vertices += rng.normal(0, 0.003, mesh.vertices.shape)
    mesh.export(tmp_path / "scanned.stl")
    drawn, scanned = prepare_all([tmp_path / "drawn.stl", tmp_path / "scanned.stl"], 64, Handling())
    assert drawn.removed == 0 and scanned.size.max() < 2.1 < drawn.size.max()


def test_a_handling_of_format_2_keeps_its_meaning(rng, tmp_path):
    learned = Handling.stored({"up": None, "raw": False, "axes": {"*": "z"}, "floors": False})
    standing = prepare(on_floor(rng), 64, learned)
    assert standing.up == "y" and standing.removed >= 700
    assert prepare(saved(tmp_path / "chair.glb", chair(rng)), 64, learned).up == "z"

    stated = Handling.stored({"up": "-y", "raw": False, "axes": {}, "floors": True})
    tilted = prepare(on_floor(rng) @ PITCH, 64, stated)
    assert tilted.up == "-y" and tilted.removed >= 700 and np.ptp(tilted.debris[:, 1]) > 0.5

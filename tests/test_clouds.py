"""What the model sees depends on the shape alone, covers it evenly, and is refused where there is no shape."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from refine3d.harness.clouds import Handling, prepare
from refine3d.harness.clouds.sampling import normalize, upright
from refine3d.harness.errors import UserError
from tests.conftest import ROOT

UTM = np.array([665187.5, 5648349.9, 241.8])


def blob(size, seed=0):
    """Random points on a lopsided ellipsoid."""
    points = np.random.default_rng(seed).normal(size=(size, 3))
    points *= [1, 0.6, 0.3] / np.linalg.norm(points, axis=1, keepdims=True)
    return points + 0.2 * points[:, :1] ** 2


def lattice(*sides):
    return np.array(list(itertools.product(*map(range, sides))), float)


def z_up(points):
    return points[:, [0, 2, 1]] * [1, -1, 1]


@pytest.fixture(scope="module")
def see(tmp_path_factory):
    path = tmp_path_factory.mktemp("clouds") / "cloud.npz"

    def see(points, count=1024, up=None, **arrays):
        np.savez(path, points=points, **arrays)
        return prepare(path, count, Handling(up, raw=True))

    return see


CLOUDS = {
    "few": blob(100),
    "exact": blob(1024),
    "just over": blob(1030),
    "dense": blob(30_000),
    "solid lattice": lattice(17, 17, 17),
    "flat lattice": lattice(65, 1, 33),
    "line": lattice(3000, 1, 1),
    "quantised, with duplicates": np.rint(blob(20_000) * 25),
}


@pytest.mark.parametrize("name", CLOUDS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**16), unit=st.sampled_from([1, 1000, 39.37]), offset=st.sampled_from([0, UTM]))
def test_order_unit_offset_and_up_axis_leave_the_array_unchanged(see, name, seed, unit, offset):
    points = CLOUDS[name]
    moved = z_up(np.random.default_rng(seed).permutation(points)) * unit + offset
    np.testing.assert_allclose(see(moved, up="z").points, see(points).points, atol=1e-6)


@pytest.mark.parametrize("size", [500, 1024, 2048, 20_000])
@pytest.mark.parametrize("rounded", [np.float32, lambda points: points.round(6)], ids=["float32", "6 decimals"])
def test_rounding_changes_a_few_points_at_most_and_never_the_first(see, size, rounded):
    for seed in range(10):
        exact, rough = see(blob(size, seed)).points[:, :3], see(rounded(blob(size, seed))).points[:, :3]
        distances, _ = KDTree(exact).query(rough)
        assert (distances > 5e-3).sum() <= 3
        np.testing.assert_allclose(rough[0], exact[0], atol=5e-3)


def test_a_sorted_cloud_is_covered_more_evenly_than_by_a_random_sample(see):
    points = normalize(blob(30_000))
    sample = see(points[np.argsort(points[:, 1])]).points[:, :3]
    gap, random_gap = (KDTree(normalize(part)).query(points)[0].mean() for part in (sample, points[:1024]))
    assert gap < 1.05 * random_gap
    spacing, random_spacing = (KDTree(part).query(part, 2)[0][:, 1].mean() for part in (sample, points[:1024]))
    assert spacing > 1.1 * random_spacing
    assert len(np.unique(sample, axis=0)) == 1024


def test_stray_points_get_no_more_than_their_share(see):
    strays = np.random.default_rng(1).uniform(-1.5, 1.5, (1000, 3))
    colors = np.repeat([[0, 0, 1], [1, 0, 0]], [50_000, 1000], axis=0)
    red = see(np.vstack([blob(50_000), strays]), colors=colors).points[:, 3]
    assert 5 < red.sum() < 40


def test_a_pile_of_zeros_from_a_depth_camera_counts_once(see):
    cloud = see(np.vstack([blob(2000), np.zeros((20_000, 3))]))
    assert len(np.unique(cloud.points, axis=0)) == 1024


@pytest.mark.parametrize("size", [32, 511, 513, 1023])
def test_a_small_cloud_is_repeated_evenly_centred_and_grey(see, size):
    points = see(blob(size) + UTM).points
    _, repeats = np.unique(points, axis=0, return_counts=True)
    assert (points.shape, points.dtype, len(repeats)) == ((1024, 6), np.float32, size)
    assert repeats.max() - repeats.min() <= 1
    np.testing.assert_allclose(points[:, :3].mean(axis=0), 0, atol=1e-6)
    assert np.linalg.norm(points[:, :3], axis=1).max() == pytest.approx(1)
    assert (points[:, 3:] == np.float32(0.4)).all()


def test_colours_follow_their_points_whatever_the_order_of_duplicates(see):
    points = np.tile(blob(3000), (2, 1))
    colors = np.column_stack([points[:, 0] > 0, np.random.default_rng(0).random((6000, 2))])
    seen = see(points, colors=colors).points
    assert seen[seen[:, 3] == 1, 0].min() > seen[seen[:, 3] == 0, 0].max()
    np.testing.assert_allclose(see(points[::-1], colors=colors[::-1]).points, seen, atol=1e-6)


def test_rows_that_are_not_finite_are_dropped_and_counted(see):
    holes = [[np.nan] * 3, [0, np.inf, 0], [0, 0, np.finfo(np.float32).max]]
    cloud = see(np.vstack([holes, blob(2000)]))
    assert cloud.dropped == 3
    np.testing.assert_array_equal(cloud.points, see(blob(2000)).points)


def test_a_mesh_is_sampled_by_area_inside_its_triangles(see):
    small = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]])
    colors = np.vstack([np.eye(3), np.ones((3, 3))])
    points = see(np.vstack([small, small * [3, 1, 1] + [0, 0, 1]]), faces=[[0, 1, 2], [3, 4, 5]], colors=colors).points
    weights = points[points[:, 2] < 0, 3:]  # the small triangle's colours are barycentric coordinates
    assert len(weights) == 256
    assert weights.min() >= 0
    np.testing.assert_allclose((weights > 0.5).mean(axis=0), 0.25, atol=0.02)


@pytest.mark.parametrize("mesh", [trimesh.creation.box([1, 2, 3]), trimesh.creation.icosphere()], ids=["box", "ball"])
def test_a_mesh_gives_the_same_array_however_it_is_stored(see, mesh):
    faces = np.random.default_rng(0).permutation(mesh.faces)[:, ::-1]
    soup = z_up(mesh.vertices[faces.ravel()]) * 1000 + UTM
    stored = see(soup, up="z", faces=np.arange(len(soup)).reshape(-1, 3))
    np.testing.assert_allclose(stored.points, see(mesh.vertices, faces=mesh.faces).points, atol=1e-6)


def test_faces_at_a_missing_vertex_are_dropped(see):
    box = trimesh.creation.box()
    cloud = see(np.vstack([box.vertices, [np.nan] * 3]), faces=np.vstack([box.faces, [0, 1, 8]]))
    assert cloud.dropped == 1
    np.testing.assert_array_equal(cloud.points, see(box.vertices, faces=box.faces).points)


@pytest.mark.parametrize(
    ("points", "arrays", "cause"),
    [
        (np.full((50, 3), 0.1), {}, "no extent"),
        (np.full((50, 3), np.nan), {}, "every point is NaN"),
        (np.tile(blob(31), (40, 1)), {}, "only 31 distinct points"),
        (lattice(4, 1, 1), {"faces": [[0, 1, 2], [1, 2, 3]]}, "no area"),
    ],
)
def test_what_is_not_a_shape_is_refused(see, points, arrays, cause):
    with pytest.raises(UserError, match=rf"cloud\.npz: .*{cause}"):
        see(points, **arrays)


def test_a_raw_files_up_axis_is_the_argument_then_the_formats_then_y(see, tmp_path):
    trimesh.creation.box([1, 1, 9]).export(path := tmp_path / "post.stl")
    standing, lying = prepare(path, 256, Handling(raw=True)), prepare(path, 256, Handling("y"))
    assert (standing.up, lying.up, see(blob(50)).up) == ("z", "y", "y")
    assert (standing.points[:, :3].std(axis=0).argmax(), lying.points[:, :3].std(axis=0).argmax()) == (1, 2)


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_upright_rotates_the_axis_onto_y(up):
    turn = upright(np.eye(3), up)
    assert np.linalg.det(turn) == pytest.approx(1)
    assert turn["xyz".index(up[-1]), 1] == (-1 if "-" in up else 1)


def test_upright_and_normalize_take_batches_and_keep_their_type():
    batch = np.stack([blob(40), blob(40, 1) * 9 + 5]).astype(np.float32)
    result = normalize(upright(batch, "z"))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result[1], normalize(batch[1][:, [0, 2, 1]] * [1, 1, -1]), atol=1e-6)
    with pytest.raises(UserError, match="'top' is not an up axis"):
        upright(batch, "top")


def test_no_library_is_imported_before_its_format_is_read():
    code = "import sys, harness.clouds; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"torch", "trimesh", "pandas", "h5py", "laspy", "pypcd4"} & set(imported.stdout.split())

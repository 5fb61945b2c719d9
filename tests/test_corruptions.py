import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from refine3d.harness.data.corruptions import CORRUPTIONS, corrupt
from refine3d.harness.data.datasets import open_dataset
from tests import stand_in_data as toy

CLOUD = np.hstack([toy.shape("vase", "test", 0, 1024), toy.colours(1024)], dtype=np.float32)
XYZ = CLOUD[:, :3]


def draws(kind, count=100):
    return np.stack([corrupt(CLOUD, kind, str(sample))[:, :3] for sample in range(count)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    toy.write_scanobjectnn(root)
    return root


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_a_sample_is_corrupted_alike_in_any_batch(root, kind):
    whole = open_dataset(f"sonn_pb+{kind}", root, 2048).split("test").read(range(30))
    assert whole.shape == (30, toy.MODELNET_C[kind], 6) and (whole[..., 3:] == 0.4).all()
    cut = open_dataset(f"sonn_pb+{kind}", root, 1024).split("test")
    assert torch.equal(cut.read([17, 2]), whole[[17, 2], :1024])


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_samples_differ_and_the_clean_cloud_is_left_alone(kind):
    cloud = CLOUD.copy()
    assert not np.array_equal(corrupt(cloud, kind, "a"), corrupt(cloud, kind, "b"))
    assert np.array_equal(cloud, CLOUD)


def test_train_stays_clean_and_1024_points_cut_off_what_was_added(root):
    def same(kind, split, points=1024):
        clean, corrupted = (open_dataset(name, root, points).split(split) for name in ("sonn_pb", f"sonn_pb+{kind}"))
        return torch.equal(clean.read([0, 9]), corrupted.read([0, 9]))

    assert same("jitter", "train", 2048) and same("add_local", "test") and same("add_global", "test")
    assert not same("jitter", "val") and not same("jitter", "test")


def test_counts_shrink_with_the_cloud():
    assert [len(corrupt(CLOUD[:256], kind, "a")) for kind in ("dropout_global", "dropout_local")] == [128, 181]


@pytest.mark.parametrize("kind", CORRUPTIONS)
@pytest.mark.parametrize("points", [32, 33, 45])
def test_a_corrupted_cloud_still_fills_a_patch(root, kind, points):
    clouds = open_dataset(f"demo+{kind}", root, points).split("test").read(range(50))
    assert clouds.shape == (50, 32 if "dropout" in kind else points, 6)
    if (kind, points) == ("dropout_global", 32):
        assert torch.equal(clouds[:, :16], clouds[:, 16:])


def test_dense_clouds_are_corrupted_only_where_the_model_sees_them_so(root):
    corrupted = open_dataset("sonn_pb+jitter", root, 64)
    np.testing.assert_array_equal(corrupted.split("test").dense([3]), corrupted.split("test").read([3])[..., :3])
    clean = open_dataset("sonn_pb", root, 64).split("train")
    np.testing.assert_array_equal(corrupted.split("train").dense([3]), clean.dense([3]))


def test_add_global_fills_the_ball_evenly():
    radii = np.linalg.norm(draws("add_global")[:, 1024:], axis=2)
    assert radii.max() <= 1 and np.mean(radii < 0.5) == pytest.approx(1 / 8, abs=0.02)


def test_add_local_makes_blobs_on_the_surface_inside_the_ball():
    added = draws("add_local")[:, 1024:]
    assert np.linalg.norm(added, axis=2).max() <= 1
    assert np.median(KDTree(XYZ).query(added)[0]) < 0.1
    assert added[:, :20].std(axis=1, ddof=1).mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("kind", "low", "high"), [("dropout_global", 0.45, 0.55), ("dropout_local", 0.85, 1)])
def test_dropout_is_scattered_or_in_holes(kind, low, high):
    distance, kept = KDTree(XYZ).query(draws(kind, 1)[0])
    assert not distance.any() and len(set(kept)) == len(kept)
    dropped = np.setdiff1d(np.arange(1024), kept)
    neighbours = KDTree(XYZ).query(XYZ[dropped], [2, 3])[1]
    assert low < np.isin(neighbours, dropped).mean() < high


def test_rotate_is_rigid_and_reaches_18_degrees():
    turns = np.linalg.pinv(XYZ) @ draws("rotate")
    np.testing.assert_allclose(turns @ turns.mT - np.eye(3), 0, atol=1e-5)
    reach = np.abs(Rotation.from_matrix(turns).as_euler("xyz", degrees=True)).max(axis=0)
    assert reach.min() > 17 and reach.max() <= 18


def test_scale_stretches_each_axis_and_returns_to_the_unit_ball():
    scaled = draws("scale")
    np.testing.assert_allclose(np.linalg.norm(scaled, axis=2).max(axis=1), 1, atol=1e-5)
    factors = scaled.std(axis=1) / XYZ.std(axis=0)
    assert 2.6 < (factors.max(axis=1) / factors.min(axis=1)).max() <= 1.8**2


def test_jitter_is_three_hundredths():
    assert (draws("jitter", 10) - XYZ).std() == pytest.approx(0.03, rel=0.02)

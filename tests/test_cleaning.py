"""Strays and floors are found in any unit, place and order, and whatever belongs to the object stays."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from refine3d.harness.clouds.formats import read
from refine3d.harness.clouds.strays import strays
from refine3d.harness.clouds.support import support

UTM = np.array([665187.5, 5648349.9, 241.8])
TILT = Rotation.from_euler("xyz", [50, 20, -70], degrees=True).as_matrix()
Y = np.array([0.0, 1, 0])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def box(rng, count, size, centre=(0, 0, 0)):
    """Points spread evenly over a box's faces. A side of 0 makes it a sheet."""
    areas = np.roll(size, 1) * np.roll(size, 2)
    points = rng.uniform(-0.5, 0.5, (count, 3))
    points[np.arange(count), rng.choice(3, count, p=areas / areas.sum())] = rng.choice([-0.5, 0.5], count)
    return points * size + centre


def chair(rng, count=1000):
    """It stands on y = 0."""
    legs = [box(rng, count // 20, (0.05, 0.7, 0.05), (x, 0.35, z)) for x in (-0.35, 0.35) for z in (-0.35, 0.35)]
    seat = box(rng, count * 2 // 5, (0.8, 0.08, 0.8), (0, 0.7, 0))
    return np.vstack([*legs, seat, box(rng, count * 2 // 5, (0.8, 0.8, 0.08), (0, 1.1, -0.36))])


def floor(rng, count, width=2.5, noise=0.004):
    return box(rng, count, (width, 0, width)) + rng.normal(0, noise, (count, 3))


def scattered(rng, count, reach):
    return rng.uniform(-reach, reach, (count, 3)) + 0.8 * Y


@pytest.mark.parametrize(
    "fault",
    [
        lambda rng: [[7, 0, 0]],
        lambda rng: [[1e30, -1e30, 0]],
        lambda rng: np.full((5000, 3), -9999),
        lambda rng: np.zeros((3000, 3)),
        lambda rng: rng.normal([0, 1, 3], 0.02, (40, 3)),
    ],
    ids=["far point", "huge point", "repeated point", "zeros between the legs", "far clump"],
)
def test_exactly_the_fault_goes(rng, fault):
    points = np.vstack([chair(rng), fault(rng)])
    assert np.array_equal(strays(points), np.arange(len(points)) >= 1000)


@pytest.mark.parametrize(("count", "extra", "reach"), [(1000, 30, 0.8), (1000, 50, 3), (200_000, 2000, 1)])
def test_scattered_points_go_unless_they_hug_the_object(rng, count, extra, reach):
    shape, noise = chair(rng, count), scattered(rng, extra, reach)
    found = strays(np.vstack([shape, noise]))
    assert found[:count].mean() < 0.005
    assert found[count:][KDTree(shape).query(noise)[0] > 0.2].all()


def test_a_single_point_at_the_origin_is_an_ordinary_one(rng):
    shape = chair(rng)
    assert not strays(shape - shape[0]).any()
    assert np.flatnonzero(strays(np.vstack([shape + UTM, [0, 0, 0]]))).tolist() == [1000]


def test_thin_sparse_and_separate_parts_stay(rng):
    shade = box(rng, 1000, (0.5, 0.4, 0.5), (0, 2, 0))
    shapes = {
        "lamp": [shade, np.linspace(0, 1.8, 12)[:, None] * Y],
        "wire": [chair(rng, 50_000), np.linspace([0.4, 1.4, -0.36], [3, 1.4, -0.36], 200)],
        "house": [box(rng, 1100, (10, 0, 8), (0, 2, 0)), box(rng, 200, (10, 4, 8))],
        "pair": [chair(rng), box(rng, 200, (0.3, 0.3, 0.3), (3, 0, 0))],
        "scan lines": [np.linspace([0, y, 0], [1, y, 0], 500) for y in np.arange(6) / 3],
        "few points": [chair(rng, 140)],
    }
    assert [name for name, parts in shapes.items() if strays(np.vstack(parts)).any()] == []


@pytest.mark.parametrize("reach", [1.5, 6])
def test_a_cord_stays_where_strays_go(rng, reach):
    cord = box(rng, 25, (0.005, 1.8, 0.005), (0, 1.1, 0))
    lamp = np.vstack([box(rng, 2000, (0.6, 0.4, 0.6)), cord])
    around = reach * np.array([[1, 0, 0], [0, -1, 0], [0, 0, 1], [-0.7, 0.7, 0], [0, 0.7, -0.7]])
    assert np.array_equal(strays(np.vstack([lamp, around])), np.arange(2030) >= 2025)


@pytest.mark.parametrize(("kept", "removed"), [(31, 0), (32, 2)])
@pytest.mark.parametrize("fault", [np.zeros((2, 3)), [[50, 0, 0], [0, 90, 0]]], ids=["zeros", "far"])
def test_enough_distinct_points_for_a_shape_are_left(rng, fault, kept, removed):
    assert strays(np.vstack([np.tile(box(rng, kept, (1, 1, 1)), (3, 1)), fault])).sum() == removed


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(0, 0, 0), (1, 0, 0), (1, 0, 1)], ids=["point", "line", "sheet"])
def test_clouds_without_volume_are_left_alone(rng, size):
    points = rng.random((500, 3)) * size
    assert not strays(points).any()
    assert support(points) is None


@pytest.mark.parametrize(("count", "width"), [(150, 2.5), (700, 1.6), (700, 3), (19_000, 7)])
def test_a_tilted_floor_is_found(rng, count, width):
    points = np.vstack([chair(rng), floor(rng, count, width)])
    mask, normal = support(points @ TILT.T)
    assert normal == pytest.approx(TILT @ Y, abs=0.01)
    assert mask[1000:].mean() > 0.98
    assert points[mask, 1].max() < 0.03


def test_a_known_up_direction_rules_planes_out(rng):
    points = np.vstack([chair(rng), floor(rng, 700)])
    ups = [[0, 5, 0], [0.85, 0.52, 0], [1, 0, 0], [0, -1, 0]]
    assert [support(points, np.array(up)) is not None for up in ups] == [True, True, False, False]


def test_the_object_s_own_planes_are_no_floor(rng):
    stem = box(rng, 150, (0.1, 1, 0.1), (0, 0.5, 0))
    block = box(rng, 600, (0.5, 1, 0.5), (0, 0.5, 0))
    shapes = {
        "chair": [chair(rng)],
        "box": [block],
        "board on a block": [box(rng, 800, (1.6, 0.02, 1.6)), block],
        "pedestal table": [floor(rng, 850, 1.6), stem],
        "table seen from above": [floor(rng, 600, 1.6), block + Y / 2],
        "laptop": [floor(rng, 500, 1), box(rng, 500, (1, 0.8, 0), (0, 0.4, 0.5))],
        "narrow foot": [floor(rng, 300, 0.6), block],
        "pole with a crossarm": [box(rng, 300, (1.2, 0, 0.15)), stem, stem + Y / 10],
        "wings": [floor(rng, 700), block - Y / 8],
    }
    assert [name for name, parts in shapes.items() if support(np.vstack(parts) @ TILT.T)] == []


@pytest.mark.parametrize(("unit", "offset"), [(1e-4, 0), (1000, -5000), (1, UTM)])
def test_unit_position_order_and_repeats_do_not_matter(rng, unit, offset):
    points = np.vstack([chair(rng, 3000), floor(rng, 2000), scattered(rng, 50, 1.2)])
    rows = rng.permutation(len(points) + 500) % len(points)
    moved, stray = points[rows] * unit + offset, strays(points)
    assert np.array_equal(strays(moved), stray[rows])
    (mask, normal), (moved_mask, moved_normal) = support(points[~stray]), support(moved[~stray[rows]])
    assert set(np.flatnonzero(~stray)[mask]) == set(rows[~stray[rows]][moved_mask])
    assert moved_normal == pytest.approx(normal, abs=1e-6)


def test_a_depth_camera_s_zeros_go(shared):
    points = read(shared / "faults/depth_zeros.ply").points
    assert np.array_equal(strays(points), ~points.any(axis=1))


def test_real_tables_are_found(shared):
    planes = [support(np.load(path).astype(float)) for path in shared.glob("scans/tabletop/val/*/*.npy")]
    normals = np.array([plane[1] for plane in planes if plane])
    assert len(normals) >= 0.85 * len(planes)
    assert (normals[:, 1:] < -0.4).all()  # the camera looks down at the table, and its y points down


def test_real_objects_stay_whole(shared):
    paths = [*shared.glob("scans/lidar/val/*/*.npy"), *shared.glob("scans/household/*/*.npy")]
    clouds = [np.load(path).astype(float) for path in paths]
    assert np.mean([strays(cloud).mean() for cloud in clouds]) < 0.002
    assert not any(support(cloud) for cloud in clouds)

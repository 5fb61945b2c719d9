import laspy
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from refine3d.harness.clouds import Handling, signatures_of, twins
from refine3d.harness.clouds.shapes import Shape
from refine3d.harness.data.folders import read_listing
from refine3d.harness.data.listing import Entry, Listing
from refine3d.harness.data.own_files import OwnFiles, copies_of
from refine3d.harness.errors import UserError

TURN = Rotation.from_rotvec([0.4, -1.1, 0.7]).as_matrix()
MIRROR = np.diag([-1.0, 1, 1])
COPIES = {
    "turned": lambda xyz: xyz[::-1] @ TURN * 25.4 + 5e5,
    "mirrored": lambda xyz: xyz @ MIRROR @ TURN,
    "rounded and turned": lambda xyz: (xyz @ TURN).round(2),
    "thinned": lambda xyz: xyz[::5],
    "thinned and turned": lambda xyz: xyz[::2] @ TURN * 1000,
    "with strays": lambda xyz: np.vstack([xyz, [[30, 5, 0], [0, -9, 4]]]),
}


def hook(size=1.0):
    """It has a left and a right hand."""
    bounds = [(0, 0, 0), (3, 0.5, 0.5)], [(0, 0, 0), (0.5, 2, 0.5)], [(2.5, 0, 0), (3, 0.5, 1.3)]
    return trimesh.util.concatenate([trimesh.creation.box(bounds=each) for each in bounds]).apply_scale(size)


def bolt(width, length, flats, head):
    shank = trimesh.creation.cylinder(width / 2, length, sections=128).apply_translation((0, 0, length / 2 + head / 2))
    return trimesh.util.concatenate([shank, trimesh.creation.cylinder(flats / 3**0.5, head, sections=6)])


def scan(mesh, seed, count=1000):
    return np.array(trimesh.sample.sample_surface(mesh, count, seed=seed)[0])


def own(shapes, labels, sized=False):
    entries = [Entry(str(n), shape, label) for n, (shape, label) in enumerate(zip(shapes, labels, strict=True))]
    return OwnFiles(Listing("the shapes", ["small", "large"], entries), 64, Handling("y"), sized)


def kept(shapes, labels, sized=False):
    return [int(entry.id) for entry, _ in own(shapes, labels, sized).shapes]


def saved(folder, *meshes):
    paths = [folder / f"{n}.{'obj' if n % 2 else 'stl'}" for n in range(len(meshes))]
    for path, mesh in zip(paths, meshes, strict=True):
        mesh.export(path)
    return paths


@pytest.mark.parametrize("change", COPIES)
def test_a_copy_is_left_out_and_other_scans_of_the_object_stay(change, capsys):
    scans = [scan(hook(), seed) for seed in range(4)]
    assert kept([*scans, COPIES[change](scans[2]), COPIES[change](scan(hook(), 9))], [0] * 6) == [0, 1, 2, 3, 5]
    assert "Left out 1 copies of other shapes, such as 4, a copy of 2" in capsys.readouterr().err


@pytest.mark.parametrize("mesh", [trimesh.creation.icosphere(), trimesh.creation.box((20, 4, 500))])
def test_scans_of_a_plain_shape_are_no_copies(mesh):
    assert len(kept([scan(mesh, seed, 1000 if seed % 2 else 100 + 90 * seed) for seed in range(20)], [0] * 20)) == 20


def test_of_many_copies_one_stays():
    turns = Rotation.random(20, 0).as_matrix()
    assert kept([scan(hook(), 0) @ turn for turn in turns], [0] * 20) == [0]


def test_a_las_and_a_glb_are_one_shape_and_the_one_in_train_stays(tmp_path):
    for seed, name in enumerate(["cup", "pot"]):
        xyz = scan(hook(), seed)
        for split in "train", "test":
            (tmp_path / split / name).mkdir(parents=True)
        las = laspy.create()
        las.x, las.y, las.z = (xyz[:, [0, 2, 1]] * (1, -1, 1) + 4e5).T
        las.write(tmp_path / "test" / name / "a.las")
        trimesh.PointCloud(xyz).export(tmp_path / "train" / name / "b.glb")
    shapes = OwnFiles(read_listing(tmp_path), 64, Handling(), sized=False).shapes
    assert [entry.id for entry, _ in shapes] == ["train/cup/b.glb", "train/pot/b.glb"]


@pytest.mark.parametrize("mesh", [hook(), trimesh.creation.box((2, 2, 2)), bolt(6, 30, 10, 4)])
def test_a_turned_mesh_is_one_shape(tmp_path, mesh):
    paths = saved(tmp_path, mesh, trimesh.Trimesh(mesh.vertices @ TURN, mesh.faces))
    assert kept(paths, [0, 0]) == [0]
    with pytest.raises(UserError, match=r"0 and 1 in the shapes are one shape in two classes\. Remove one"):
        kept(paths, [0, 1])


def test_bars_and_boxes_of_other_sections_are_spared(tmp_path):
    extents = (20, 4, 500), (12, 12, 500), (20, 4, 6000), (12, 12, 6000), (1, 2, 3), (1, 2, 3.1)
    assert len(kept(saved(tmp_path, *map(trimesh.creation.box, extents)), [0, 1] * 3)) == 6


def test_a_mirror_image_in_another_class_is_another_object(tmp_path):
    left = scan(hook(), 0)
    assert kept([left, left @ MIRROR @ TURN], [0, 1]) == [0, 1]
    assert kept(saved(tmp_path, hook(), trimesh.Trimesh(hook().vertices @ MIRROR, hook().faces)), [0, 1]) == [0, 1]


def test_bolts_that_differ_in_size_call_for_use_size(tmp_path, capsys):
    scaled = saved(tmp_path, bolt(6, 30, 10, 4), bolt(6, 30, 10, 4).apply_scale(4 / 3))
    with pytest.raises(UserError, match=r"at two sizes.*--use-size"):
        kept(scaled, [0, 1])
    assert kept(scaled, [0, 1], sized=True) == [0, 1] and "--use-size" not in capsys.readouterr().err

    scans = [scan(mesh, seed) for seed, mesh in enumerate([bolt(6, 30, 10, 4), bolt(8, 40, 13, 5.3)] * 3)]
    assert len(kept(scans, [0, 0, 0, 1, 1, 1])) == 6 and "--use-size" not in capsys.readouterr().err
    assert len(kept(scans, [0, 1] * 3)) == 6
    assert "'small' and 'large' differ in little but size" in capsys.readouterr().err


def test_a_run_knows_copies_of_its_shots():
    shots = [scan(hook(), seed) for seed in range(3)]
    stored = signatures_of(cloud for _, cloud in own(shots, [0] * 3).shapes)
    later = shots[0][::2] @ TURN, shots[1] @ MIRROR, shots[2] * 2, scan(hook(), 9)
    clouds = [cloud for _, cloud in own(later, [0] * 4).shapes]
    assert copies_of(stored, clouds, sized=False) == {0, 1, 2}
    assert copies_of(stored, clouds, sized=True) == {0, 1}
    assert copies_of(stored, clouds, False, [["left", "right", "left", "left"], ["left"] * 3]) == {0, 2}


def test_a_run_of_format_2_knows_its_shots():
    xyz = np.random.RandomState(1).rand(200, 3) * (1, 2, 3)
    row = "0.003 0.099 0.000 0.045 0.173 0.560 0.346 -0.055 0.135 -0.773 -0.383 -0.088 -0.097 -0.413 0.025"
    stored = np.array([row.split()], float)
    clouds = [own([each], [0]).shapes[0][1] for each in (xyz[::-1] + 7, xyz * 1000, xyz * (1, 1, 1.1))]
    assert copies_of(stored, clouds, sized=False) == {0, 1} and copies_of(stored, clouds, sized=True) == {0}


@pytest.mark.parametrize("folder", ["kinds/bones", "kinds/building_parts", "scans/household", "scans/tabletop"])
def test_real_objects_are_no_copies(shared, folder):
    clouds = [np.load(file)[:, :3].astype(float) for file in sorted((shared / folder).rglob("*.npy"))]
    rows = np.stack([twins.signature(Shape(xyz), np.ones(len(xyz), bool)) for xyz in clouds])
    assert not twins.pairs(rows, rows, sized=False)

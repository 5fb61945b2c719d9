import os
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import torch

from refine3d.harness.clouds import Handling
from refine3d.harness.data import datasets as data
from refine3d.harness.data import layouts
from refine3d.harness.data.benchmarks import BENCHMARKS, Benchmark, Release
from refine3d.harness.data.datasets import open_dataset
from refine3d.harness.data.prompts import SHIPPED, key, read_prompts
from refine3d.harness.errors import UserError
from tests import stand_in_data as toy
from tests.stand_in_hub import serve

# name: the stand-in's classes and variant, splits, whether it is normalised, prompt list
SETS = {
    "modelnet40": ("modelnet40", "", "train val test", False, "modelnet40"),
    "shapenet": ("shapenet", "", "train val test", False, "shapenet"),
    "omni3d": ("omni3d", "", "test", True, "omniobject3d"),
    "lvis": ("lvis", "", "test", True, "lvis"),
    "mn11": ("11", "", "train test", True, "sim2real"),
    "sn9": ("9", "", "train test", True, "sim2real"),
}
SETS |= {f"pointda_{domain}": ("pointda", "", "train test", True, "pointda") for domain in ("m", "s", "scannet")}
SETS |= {f"modelnet_c_{kind}": ("modelnet40", kind, "test", False, "modelnet40") for kind in toy.MODELNET_C}
for name, variant in ("sonn_pb", "hardest"), ("sonn_bg", "obj_bg"), ("sonn_only", "obj_only"):
    SETS[name] = ("sonn", variant, "train val test", True, "scanobjectnn")
    SETS |= {f"{name}_{count}": (count, variant, "test", True, "sim2real") for count in ("11", "9")}


@pytest.fixture(scope="module", autouse=True)
def empty_hub():
    with serve({}) as hub:
        yield
    assert not hub.requests


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return toy.write_all(tmp_path_factory.mktemp("data"))


def unit(xyz):
    xyz = xyz - xyz.mean(axis=0)
    return xyz / np.linalg.norm(xyz, axis=1).max()


def everything(split):
    return split.read(range(len(split)))


def assert_holds(dataset, split_name, variant="", normalised=True, points=500):
    """Every cloud is the stand-in's next shape of the class that its label names."""
    split, seen = dataset.split(split_name), []
    clouds = everything(split)
    assert clouds.shape == (toy.PER_CLASS[split_name] * len(dataset.classes), points, 6)
    assert (clouds.dtype, split.labels.dtype) == (torch.float32, torch.int64)
    assert len(set(split.ids)) == len(clouds) and not split.official
    for cloud, label in zip(clouds, split.labels.tolist(), strict=True):
        xyz = toy.shape(dataset.classes[label], split_name, seen.count(label), points, variant)
        assert np.abs(cloud[:, :3].numpy() - (unit(xyz) if normalised else xyz)).max() < 1e-5
        seen.append(label)


@pytest.mark.parametrize("name", SETS)
def test_every_set_is_upright_cut_and_labelled(root, name):
    classes, variant, splits, normalised, prompts = SETS[name]
    dataset = open_dataset(name, root, 500)
    assert (dataset.classes, dataset.prompts) == (toy.CLASSES[classes], prompts)
    assert dataset.protocol == ("base-to-new" if "val" in splits else "all-classes")
    for split in "train", "val", "test":
        if split in splits:
            assert_holds(dataset, split, variant, normalised)
        else:
            assert dataset.split(split) is None


@pytest.mark.parametrize("name", [name for name, benchmark in BENCHMARKS.items() if benchmark.prompts])
def test_every_row_has_prompts_for_the_classes_it_lists(name):
    known = set(map(key, read_prompts(SHIPPED / f"{BENCHMARKS[name].prompts}.json")))
    for release in BENCHMARKS[name].releases:
        assert callable(release.classes) or set(map(key, release.classes)) <= known


def test_a_new_benchmark_is_one_row(tmp_path, monkeypatch):
    monkeypatch.setitem(BENCHMARKS, "cups", Benchmark("cups", [Release("cups", layouts.hdf5(), ["mug", "bowl"])]))
    with pytest.raises(UserError, match=f"{tmp_path}/cups is missing.*--data-root"):
        open_dataset("cups", tmp_path, 500).split("test")
    with pytest.raises(UserError, match=r"Those are demo, .*cups"):
        open_dataset("cup", tmp_path, 500)
    (tmp_path / "cups").mkdir()
    for split in "train", "test":
        with h5py.File(tmp_path / f"cups/{split}.h5", "w") as file:
            file["data"] = [toy.raw(toy.shape(name, split, i)) for name, i in toy.rows(["bowl", "mug"], split)]
            file["label"] = [1, 0, 1, 0]
        assert_holds(open_dataset("cups", tmp_path, 500), split)
    assert open_dataset("cups", tmp_path, 500).split("val") is None


@pytest.mark.parametrize(
    ("name", "stored"), [("sonn_pb", 2048), ("modelnet40", 2048), ("mn11", 2048), ("lvis", 10_000), ("demo", 1024)]
)
def test_dense_clouds_hold_every_point_in_the_frame_of_the_cut(root, name, stored):
    split = open_dataset(name, root, 64).split("test")
    whole = open_dataset(name, root, stored).split("test").read([5, 0])[..., :3].numpy()
    for dense, cut, expected in zip(split.dense(torch.tensor([5, 0])), split.read([5, 0]), whole, strict=True):
        assert (dense.shape, dense.dtype) == ((stored, 3), np.float32)
        np.testing.assert_array_equal(dense[:64], cut[:, :3])
        np.testing.assert_allclose(unit(dense), unit(expected), atol=1e-5)
    assert split.dense([]) == []


def test_hidden_files_are_no_samples(tmp_path):
    toy.write_omni3d(tmp_path)
    folder = tmp_path / "xset/dg/omniobject3d/1024"
    (folder / "apple/apple_000/._pcd_1024.ply").touch()
    (folder / "__MACOSX").mkdir()
    assert_holds(open_dataset("omni3d", tmp_path, 500), "test")


def test_original_layouts_load_and_give_way_to_point_prcs(tmp_path):
    toy.write_modelnet40_resampled(tmp_path)
    assert_holds(open_dataset("modelnet40", tmp_path, 500), "test")
    toy.write_modelnet40(tmp_path, original=True)
    toy.write_scanobjectnn(tmp_path, original=True)
    names = "modelnet40", "sonn_pb", "sonn_bg", "sonn_only"
    for name in names:
        dataset = open_dataset(name, tmp_path, 500)
        assert dataset.classes == toy.CLASSES[SETS[name][0]] and dataset.split("val") is None
        for split in "train", "test":
            assert_holds(dataset, split, SETS[name][1], SETS[name][3])
    toy.write_modelnet40(tmp_path)
    toy.write_scanobjectnn(tmp_path / "new-3ddg-benchmarks")
    assert all(open_dataset(name, tmp_path, 500).split("val") for name in names)


def test_sim2real_targets_are_rebuilt_from_scanobjectnn(tmp_path):
    toy.write_scanobjectnn(tmp_path)
    dataset = open_dataset("sonn_bg_9", tmp_path, 500)
    assert dataset.classes == toy.CLASSES["9"] and dataset.split("train") is None
    assert_holds(dataset, "test", "obj_bg")


@pytest.mark.parametrize("name", ["modelnet40", "mn11"])
def test_any_rows_in_any_order(root, name):
    split = open_dataset(name, root, 64).split("test")
    rows = [len(split) - 1, 3, 0, 3, len(split) // 2]
    assert torch.equal(split.read(rows), everything(split)[rows])
    assert torch.equal(split.read(torch.tensor(rows)), split.read(rows))


def test_ids_are_rows_or_relative_paths(root):
    assert open_dataset("modelnet40", root, 64).split("test").ids == [str(row) for row in range(80)]
    assert open_dataset("mn11", root, 64).split("test").ids[:2] == ["bed/test/bed_0.npy", "bed/test/bed_1.npy"]


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("modelnet_c_add_local", 1024, 1024),
        ("modelnet_c_add_local", 2048, 1324),
        ("modelnet_c_dropout_global", 1024, 512),
        ("sonn_pb", 10_000, 2048),
        ("omni3d", 10_000, 1024),
        ("lvis", 20_000, 10_000),
    ],
)
def test_no_more_points_than_are_stored(root, name, asked, given):
    assert open_dataset(name, root, asked).split("test").read([0]).shape == (1, given, 6)


def test_a_short_cloud_is_normalised_and_then_repeats(root):
    split = open_dataset("pointda_s", root, 1024).split("test")
    [cloud] = split.read([split.ids.index("bed/test/bed_1.npy")])
    np.testing.assert_allclose(cloud[:700, :3], unit(toy.shape("bed", "test", 1, 700)), atol=1e-5)
    assert torch.equal(cloud[700:], cloud[:324])
    assert len(split.dense([split.ids.index("bed/test/bed_1.npy")])[0]) == 700


def test_only_lvis_has_colour(root):
    np.testing.assert_array_equal(
        open_dataset("lvis", root, 64).split("test").read([0])[0, :, 3:], toy.colours(10_000)[:64]
    )
    for name in "pointda_scannet", "omni3d":
        assert (everything(open_dataset(name, root, 64).split("test"))[..., 3:] == 0.4).all()


@pytest.mark.parametrize(
    ("name", "lying"), [("pointda_m", None), ("mn11", None), ("pointda_s", ["plant"]), ("sn9", []), ("lvis", None)]
)
def test_peer_axes_leave_shapes_on_their_side(root, name, lying):
    dataset = open_dataset(name, root, 64)
    split, peer = dataset.split("test"), open_dataset(name, root, 64, peer_axes=True).split("test")
    for ours, theirs, label in zip(everything(split).numpy(), everything(peer), split.labels, strict=True):
        turned = ours[:, [0, 2, 1]] if name == "lvis" else toy.z_up(ours)
        expected = turned if lying is None or dataset.classes[label] in lying else ours[:, :3]
        np.testing.assert_allclose(theirs[:, :3], expected, atol=1e-6)


def test_up_overrides_the_table(root):
    splits = (open_dataset("omni3d", root, 64, Handling(up)).split("test") for up in (None, "z"))
    stored, turned = (split.read([0])[0].numpy() for split in splits)
    np.testing.assert_allclose(toy.z_up(turned), stored[:, :3], atol=1e-6)


def test_real_modelnet40_is_official_only_where_it_is_whole(shared):
    dataset = open_dataset("modelnet40", shared / "data", 1024)
    splits = [dataset.split(name) for name in ("train", "val", "test")]
    assert [(len(split), split.official) for split in splits] == [(1589, False), (800, False), (2468, True)]
    assert (splits[2].labels < 20).sum() == 1202
    assert not open_dataset("modelnet40+jitter", shared / "data", 1024).split("test").official


def test_demo_is_taken_as_it_is_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    xyz = np.float16([toy.shape(name, "test", 0, 1024) for name in "ab"])
    np.savez(tmp_path / "scans.npz", classes=["a", "b"], test_points=xyz, test_labels=np.uint8([1, 0]))
    monkeypatch.setattr(data, "DEMO", tmp_path / "scans.npz")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    dataset = open_dataset("demo", tmp_path, 512)
    assert (dataset.classes, dataset.prompts, dataset.protocol) == (["a", "b"], "demo", "base-to-new")
    assert torch.equal(dataset.split("test").labels, torch.tensor([1, 0]))
    np.testing.assert_array_equal(dataset.split("test").read([1, 0])[..., :3], xyz[::-1, :512])


@pytest.mark.parametrize("name", ["sonn", "modelnet40+blur", "+jitter", ""])
def test_an_unknown_name_lists_the_known_ones(tmp_path, name):
    with pytest.raises(UserError, match=r"sonn_pb.*\+jitter"):
        open_dataset(name, tmp_path, 64)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(field, value):
    def damage(path):
        with h5py.File(path, "r+") as file:
            file[field][3] = value

    return damage


@pytest.mark.parametrize(
    ("name", "file", "damage"),
    [
        ("pointda_scannet", "xset/pointda/scannet/test_0.h5", truncate),
        ("pointda_scannet", "xset/pointda/scannet/test_0.h5", os.remove),
        ("pointda_scannet", "xset/pointda/scannet/test_0.h5", overwrite("data", np.nan)),
        ("pointda_scannet", "xset/pointda/scannet/test_0.h5", overwrite("label", 10)),
        ("pointda_scannet", "xset/pointda/scannet/test_0.h5", overwrite("label", -1)),
        ("pointda_scannet", "xset/pointda/scannet/test_files.txt", os.remove),
        ("pointda_scannet", "xset/pointda/scannet/test_files.txt", lambda path: path.write_text("\n")),
        ("sn9", "xset/sim2real/shapenet_9/bag/test/bag_1.npy", truncate),
        ("sn9", "xset/sim2real/shapenet_9/bag/test/bag_1.npy", lambda path: np.save(path, np.full((9, 3), np.inf))),
        ("sn9", "xset/sim2real/shapenet_9/bag/test/bag_1.npy", lambda path: np.save(path, np.ones((9, 2)))),
        ("sn9", "xset/sim2real/shapenet_9/bags", lambda path: path.with_name("bag").rename(path)),
        ("omni3d", "xset/dg/omniobject3d/1024/apple/apple_001/pcd_1024.ply", truncate),
        ("lvis", "objaverse_lvis.zip", truncate),
    ],
)
def test_a_bad_file_is_named(root, tmp_path, name, file, damage):
    part = "/".join(file.split("/")[:3])
    (shutil.copytree if (root / part).is_dir() else shutil.copy)(root / part, tmp_path / part)
    damage(tmp_path / file)
    with pytest.raises(UserError) as error:
        everything(open_dataset(name, tmp_path, 64).split("test"))
    assert str(tmp_path / file) in str(error.value)


@pytest.fixture
def unzipped_lvis(root, tmp_path):
    with zipfile.ZipFile(root / "objaverse_lvis.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "objaverse_lvis"


def test_lvis_loads_unzipped_and_without_its_name_file(unzipped_lvis):
    (unzipped_lvis / "classnames.txt").unlink()
    for file in unzipped_lvis.glob("000-130/*.npy"):  # in whichever pickle protocol this NumPy writes
        np.save(file, np.load(file, allow_pickle=True))
    dataset = open_dataset("lvis", unzipped_lvis.parent, 500)
    assert dataset.classes == toy.CLASSES["lvis"]
    assert_holds(dataset, "test")


def test_lvis_is_read_lazily_and_runs_no_code(unzipped_lvis):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(unzipped_lvis / "ran"),)

    first = open_dataset("lvis", unzipped_lvis.parent, 64).split("test").ids[0]
    (unzipped_lvis / first).write_bytes(toy.pickled({"xyz": Payload()}))
    split = open_dataset("lvis", unzipped_lvis.parent, 64).split("test")
    assert split.read([1, 2]).isfinite().all()
    with pytest.raises(UserError, match=f"{first}.*mkdir"):
        split.read([0])
    assert not (unzipped_lvis / "ran").exists()

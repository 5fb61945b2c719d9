import numpy as np
import pytest
import torch
import trimesh

from refine3d.harness.clouds import load_cloud
from refine3d.harness.data.datasets import open_dataset
from refine3d.harness.data.listing import is_word
from refine3d.harness.errors import UserError
from tests import stand_in_data as toy


def make(top, *files):
    """Clouds for .npy and .xyz, a folder for a final slash, and a line of prose for the rest."""
    for file in files:
        path = top / file
        (path if file.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() in (".npy", ".xyz") and not path.name.startswith("."):
            with path.open("wb") as out:
                (np.save if path.suffix == ".npy" else np.savetxt)(out, toy.shape(file, "", 0, 100))
        elif not path.is_dir():
            path.write_text("Not a shape.\n")
    return open_dataset(str(top), top / "no data root", 64)


def contents(dataset, name):
    split = dataset.split(name)
    return split and {file: dataset.classes[label] for file, label in zip(split.ids, split.labels, strict=True)}


@pytest.mark.parametrize("pattern", ["{split}/{name}/a.npy", "{name}/{split}/a.npy", "{name}/{split}/more/a.npy"])
def test_splits_above_or_inside_the_classes(tmp_path, pattern):
    folders = {"train": "Train", "val": "validation", "test": "test"}
    files = {s: {pattern.format(split=f, name=name): name for name in ("cup", "train")} for s, f in folders.items()}
    dataset = make(tmp_path, *(file for split in files.values() for file in split))
    assert (dataset.classes, dataset.prompts, dataset.protocol) == (["cup", "train"], None, "all-classes")
    assert {split: contents(dataset, split) for split in folders} == files


def test_without_splits_all_is_train_even_beside_a_class_called_train(tmp_path):
    dataset = make(tmp_path, "car/a.npy", "car/2024/b.XYZ", "train/a.npy")
    assert contents(dataset, "train") == {"car/a.npy": "car", "car/2024/b.XYZ": "car", "train/a.npy": "train"}
    assert dataset.split("test") is None and dataset.split("val") is None
    split = dataset.split("train")
    assert torch.equal(
        split.read([2])[0], torch.from_numpy(load_cloud(tmp_path / "train/a.npy", 64, split.files[2].up).points)
    )
    assert not split.official


def test_a_test_folder_beside_the_classes_is_no_class(tmp_path):
    dataset = make(tmp_path, "car/a.npy", "train/a.npy", "test/car/b.npy", "test/train/b.npy")
    assert contents(dataset, "train") == {"car/a.npy": "car", "train/a.npy": "train"}
    assert contents(dataset, "test") == {"test/car/b.npy": "car", "test/train/b.npy": "train"}


def test_copies_are_told_by_content_and_left_out(tmp_path, capsys):
    make(tmp_path, "cup/a.npy", "pot/a.npy", "test/cup/a.npy", "test/pot/")
    xyz = np.load(tmp_path / "cup/a.npy")
    np.savetxt(tmp_path / "test/cup/mm.xyz", xyz[::-1] * 1000 + 5e5, fmt="%.0f")
    box = trimesh.creation.box((1, 2, 3))
    box.export(tmp_path / "pot/box.obj")
    box.export(tmp_path / "test/pot/same.stl")
    trimesh.creation.box((1, 2, 3.1)).export(tmp_path / "test/pot/box.obj")
    assert list(contents(make(tmp_path), "test")) == ["test/cup/a.npy", "test/pot/box.obj"]
    assert "Left out 2 copies" in capsys.readouterr().err

    np.save(tmp_path / "pot/b.npy", xyz.astype(np.float16))
    with pytest.raises(UserError, match=r"cup/a\.npy and pot/b\.npy .* one shape in two classes"):
        make(tmp_path).split("train")


def test_a_text_cloud_is_not_mistaken_for_a_licence(tmp_path):
    make(tmp_path, "cup/a.npy", "plate/a.xyz", "plate/LICENSE.txt")
    (tmp_path / "plate/a.xyz").rename(tmp_path / "plate/license_plate.txt")
    assert make(tmp_path).split("train").ids == ["cup/a.npy", "plate/license_plate.txt"]


def test_test_alone_can_be_evaluated(tmp_path):
    dataset = make(tmp_path, "test/cup/a.npy", "test/pot/a.npy")
    assert dataset.split("train") is None and dataset.split("test").labels.tolist() == [0, 1]


def test_spaces_capitals_and_accents(tmp_path):
    train = "train/Cafe\u0301 table/a b.npy", "train/Zebra/a.npy", "train/apple/a.npy"
    dataset = make(tmp_path, *train, "test/caf\u00e9 Table/a.npy", "test/zebra/a.npy", "test/apple/")
    assert dataset.classes == ["apple", "Caf\u00e9 table", "Zebra"]
    assert dataset.split("test").labels.tolist() == [1, 2]


def test_stray_files_are_passed_over_and_one_line_tells_the_rest(tmp_path, capsys):
    strays = ".DS_Store", "README.txt", "__MACOSX/cup/a.ply", ".git/a.ply", "cup/._a.npy", "cup/.old/b.ply"
    strays += "cup/Thumbs.db", "cup/ReadMe.txt", "cup/a.mtl", "cup/a.JPG", "cup/b.blend"
    dataset = make(tmp_path, "cup/a.npy", "pot/test/a.npy", "pot/b.npy", *strays)
    np.save(tmp_path / "cup/a.npy", np.vstack([toy.shape("cup", "", 0, 100), np.full((7, 3), np.nan)]))
    assert list(contents(dataset, "train")) == ["cup/a.npy", "pot/b.npy"]
    assert list(contents(dataset, "test")) == ["pot/test/a.npy"]
    [line] = capsys.readouterr().err.splitlines()
    assert " for 3" in line and "dropped: 7" in line and "Skipped 1 " in line and "cup/b.blend" in line


def test_up_reaches_the_files(tmp_path, capsys):
    make(tmp_path, "cup/a.npy", "pot/a.npy")
    [cloud] = open_dataset(str(tmp_path), tmp_path, 64, up="z").split("train").read([0])
    assert torch.equal(cloud, torch.from_numpy(load_cloud(tmp_path / "cup/a.npy", 64, "z").points))
    assert "z for 2" in capsys.readouterr().err


def test_a_linked_class_and_a_plus_in_the_path(tmp_path):
    make(tmp_path, "a+jitter/cup/test/a.npy", "elsewhere/test/a.npy")
    (tmp_path / "a+jitter/pot").symlink_to(tmp_path / "elsewhere")
    clean, noisy = (open_dataset(f"{tmp_path}/a+jitter{more}", tmp_path, 64) for more in ("", "+jitter"))
    assert clean.classes == noisy.classes == ["cup", "pot"]
    assert 0 < (clean.split("test").read([1]) - noisy.split("test").read([1])).abs().max() < 0.2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cup/a.npy", "pot/a.npy", "jar/"], "jar holds no shapes"),
        (["cup/a.npy", "pot/a.npy", "jar/a.png"], "jar holds no shapes.*ply"),
        (["train/cup/a.npy", "train/pot/", "test/cup/a.npy"], "train/pot holds no shapes"),
        (["train/cup/a.npy", "train/pot/a.npy", "test/jar/a.npy"], "'jar'.* has no train shapes"),
        (["cup/train/a.npy", "pot/train/a.npy", "jar/test/a.npy"], "'jar'.* has no train shapes"),
        (["Type A/a.npy", "Type a/b.npy", "cup/a.npy"], "'Type A' and 'Type a'.*one name"),
        (["train/desk lamp/a.npy", "train/desk_lamp/b.npy"], "'desk lamp' and 'desk_lamp'.*one name"),
        (["cup/a.npy", "pot/a.npy", "test/a.npy"], "test has no class folders"),
        (["cup/a.npy", "cup/b.npy"], "only one class, 'cup'"),
        (["a.npy", "b.npy"], "no class folders"),
        (["train/a.npy", "test/a.npy"], "no class folders"),
    ],
)
def test_a_wrong_arrangement_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        make(tmp_path, *files).split("train")


def test_all_bad_files_are_named_before_training(tmp_path):
    dataset = make(tmp_path, "train/cup/a.npy", "train/pot/bad.ply", "test/cup/a.npy", "test/pot/worse.pcd")
    with pytest.raises(UserError, match=r"(?s)2 of the files.*worse\.pcd.*bad\.ply"):
        dataset.split("train")


def test_codes_are_told_from_words():
    codes = "03001627", "0", "n02691156", "class_3", "Class3", "type B", "A17", "B", "M6x30", "SKU-1042", "ffe42279fabd"
    words = "M6 bolt", "nut_M8", "t-shirt", "TV", "3D printer", "chair2", "bed", "стул", "杯", "मेज़", "machine part"
    assert [name for name in codes + words if is_word(name)] == list(words)

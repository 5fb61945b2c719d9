import json

import numpy as np
import pytest

from refine3d.harness.clouds import Handling, prepare
from refine3d.harness.data.folders import files_in, is_own, read_listing
from refine3d.harness.data.listing import is_word
from refine3d.harness.data.own_files import OwnFiles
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
    return top


def contents(top, split="train"):
    listing = read_listing(top)
    return {entry.id: listing.classes[entry.label] for entry in listing.entries if entry.split == split}


@pytest.mark.parametrize("pattern", ["{split}/{name}/a.npy", "{name}/{split}/a.npy", "{name}/{split}/more/a.npy"])
def test_splits_above_or_inside_the_classes(tmp_path, pattern):
    folders = {"train": "Train", "val": "validation", "test": "test"}
    files = {s: {pattern.format(split=f, name=name): name for name in ("cup", "train")} for s, f in folders.items()}
    make(tmp_path, *(file for split in files.values() for file in split))
    assert {split: contents(tmp_path, split) for split in folders} == files


def test_without_splits_all_is_train_even_beside_a_class_called_train(tmp_path):
    make(tmp_path, "car/a.npy", "car/2024/b.XYZ", "car/test.npy", "train/a.npy")
    assert contents(tmp_path) == {
        **dict.fromkeys(["car/a.npy", "car/2024/b.XYZ", "car/test.npy"], "car"),
        "train/a.npy": "train",
    }


def test_a_test_folder_beside_the_classes_is_no_class(tmp_path):
    make(tmp_path, "car/a.npy", "train/a.npy", "test/car/b.npy", "test/train/b.npy")
    assert contents(tmp_path) == {"car/a.npy": "car", "train/a.npy": "train"}
    assert contents(tmp_path, "test") == {"test/car/b.npy": "car", "test/train/b.npy": "train"}


def test_a_text_cloud_is_not_mistaken_for_a_licence(tmp_path):
    make(tmp_path, "cup/a.npy", "plate/license_plate.txt", "plate/LICENSE.txt")
    assert list(contents(tmp_path)) == ["cup/a.npy", "plate/license_plate.txt"]


def test_test_alone_can_be_evaluated(tmp_path):
    make(tmp_path, "test/cup/a.npy", "test/pot/a.npy")
    assert not contents(tmp_path) and list(contents(tmp_path, "test").values()) == ["cup", "pot"]


def test_spaces_capitals_and_accents(tmp_path):
    train = "train/Cafe\u0301 table/a b.npy", "train/Zebra/a.npy", "train/apple/a.npy"
    make(tmp_path, *train, "test/caf\u00e9 Table/a.npy", "test/zebra/a.npy", "test/apple/")
    assert read_listing(tmp_path).classes == ["apple", "Caf\u00e9 table", "Zebra"]
    assert list(contents(tmp_path, "test").values()) == ["Caf\u00e9 table", "Zebra"]


def test_stray_files_are_passed_over_and_one_line_tells_the_rest(tmp_path, capsys):
    strays = ".DS_Store", "README.txt", "__MACOSX/cup/a.ply", ".git/a.ply", "cup/._a.npy", "cup/.old/b.ply"
    strays += "cup/Thumbs.db", "cup/ReadMe.txt", "cup/a.mtl", "cup/a.JPG", "cup/b.blend", "pot/b_labels.txt"
    make(tmp_path, "cup/a.npy", "pot/b.npy", "pot/spare_part.npy", *strays)
    assert list(contents(tmp_path)) == ["cup/a.npy", "pot/b.npy", "pot/spare_part.npy"]
    [line] = capsys.readouterr().err.splitlines()
    assert "Skipped 2 " in line and "cup/b.blend" in line


def test_a_gltfs_buffers_are_no_shapes_but_a_sweep_beside_them_is(tmp_path):
    make(tmp_path, "cup/data/my mesh.bin", "cup/sweep.bin", "cup/broken.gltf")
    (tmp_path / "cup/a.gltf").write_text(json.dumps({"buffers": [{"uri": "./data/my%20mesh.bin"}]}))
    assert files_in(tmp_path) == ["cup/a.gltf", "cup/broken.gltf", "cup/sweep.bin"]


def test_runs_are_no_classes_but_a_class_may_hold_results_of_its_own(tmp_path):
    runs = "runs/report.csv", "out/a/predictions.csv", "out/b/.lock", "killed/progress.pt", "cup/tried/.lock"
    make(tmp_path, "cup/a.npy", "pot/a.npy", "pot/results.json", "cup/tried/predictions.csv", *runs)
    (tmp_path / "out/a/results.json").write_text(json.dumps({"format": 2, "accuracy": {}}, indent=1))
    assert list(contents(tmp_path)) == files_in(tmp_path) == ["cup/a.npy", "pot/a.npy"]


def test_links_are_followed_unless_they_lead_back(tmp_path):
    make(tmp_path, "data/cup/a.npy", "elsewhere/b.npy")
    links = {"data/pot": "elsewhere", "data/all": "data", "data/cup/here": "data/cup", "elsewhere/up": "."}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert contents(tmp_path / "data") == {"cup/a.npy": "cup", "pot/b.npy": "pot"}


def test_the_files_of_one_object_share_a_group(tmp_path):
    objects = [
        {"cup/a.ply", "cup/a.obj", "cup/a_clean.ply"},
        {"pot/x/left.ply", "pot/x/top.ply"},
        {"pot/y/left.ply", "pot/y/back.ply"},
        {"jar/2024/p/p_1.ply", "jar/2024/p/p_2.ply"},
        {"jar/2024/q/q_1.ply", "jar/2024/q/q_2.ply"},
    ]
    alone = {
        "cup/a_2.ply",
        "pot/a.ply",
        *(f"{a}/day{b}/{a}{b}{c}.ply" for a in ("cup", "pot") for b in "12" for c in "12"),
    }
    groups = {}
    for entry in read_listing(make(tmp_path, *alone.union(*objects))).entries:
        groups.setdefault(entry.group, set()).add(entry.id)
    assert groups.pop(None) == alone and sorted(groups.values(), key=min) == sorted(objects, key=min)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("my_test_files.txt", "cup\\cup 1.npy\r\npot\\pot 1.npy"),
        ("splits/val.lst", "cup 1\npot 1"),
        ("cup/test.txt", "cup 1\ncup 2"),
        ("meta.json", '{"train": ["cup 2"], "test": ["cup 1", "pot 1"]}'),
        ("meta.csv", "name,part\ncup 1,Testing\npot 1,Training"),
    ],
)
def test_listed_test_files_never_become_shots(tmp_path, file, text):
    make(tmp_path, "cup/cup 1.npy", "cup/cup 2.npy", "pot/pot 1.npy")
    (tmp_path / "latest.txt").write_text("cup 1\npot 1")
    assert len(contents(tmp_path)) == 3
    (make(tmp_path, file) / file).write_text(text)
    with pytest.raises(UserError, match=rf"{file} seems to say which shapes to test.*CSV"):
        read_listing(tmp_path)


def test_an_archive_is_to_be_unpacked(tmp_path):
    archive = make(tmp_path, "scans.tar.gz") / "scans.tar.gz"
    assert is_own(str(archive)) and not is_own(f"{tmp_path}+jitter") and not is_own("")
    with pytest.raises(UserError, match="Unpack"):
        read_listing(archive)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cup/a.npy", "pot/a.npy", "jar/"], "jar holds no shapes"),
        (["cup/a.npy", "pot/a.npy", "jar/a.png"], "jar holds no shapes.*ply"),
        (["train/cup/a.npy", "train/pot/", "test/cup/a.npy"], "train/pot holds no shapes"),
        (["train/cup/a.npy", "train/pot/a.npy", "test/jar/a.npy"], "'jar'.* has no train shapes"),
        (["cup/train/a.npy", "pot/train/a.npy", "jar/test/a.npy"], "'jar'.* has no train shapes"),
        (["Type A/a.npy", "Type a/b.npy", "cup/a.npy"], "'Type A' and 'Type a'.*one name"),
        (["train/desk lamp/a.npy", "train/desk_lamp/b.npy"], "desk lamp' and .*desk_lamp'.*one name"),
        (["cup/a.npy", "pot/a.npy", "test/a.npy"], "test has no class folders"),
        (["cup/a.npy", "cup/b.npy"], "only one class, 'cup'"),
        (["a.npy", "b.npy"], "no class folders.*CSV"),
        (["train/a.npy", "test/a.npy"], "no class folders"),
        (["complete/a.npy", "partial/a.npy"], "complete, partial may be versions.*CSV"),
        ([f"{a}/{b}/{a}{n}.npy" for a in ("real", "cad") for b in ("cup", "pot") for n in "12"], "cad, real.*cup, pot"),
        ([f"{a}/{b}/{b}{n}.npy" for a in ("near", "far") for b in ("07", "08") for n in "12"], "far, near.*07, 08"),
    ],
)
def test_a_wrong_arrangement_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_listing(make(tmp_path, *files))


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("gltf_named_buffers", None),
        ("scanobjectnn_with_parts", None),
        ("shapenet_synsets", None),
        ("pcn_complete_partial", "complete, partial may be versions"),
        ("occupancy_two_files", "test.lst"),
        ("split_in_lists", "modelnet3_test.txt"),
        ("zip_archive/scans.zip", "Unpack"),
    ],
)
def test_layouts_of_public_data_sets(shared, name, refusal):
    if refusal:
        with pytest.raises(UserError, match=refusal):
            read_listing(shared / "layouts" / name)
    else:
        own = OwnFiles(read_listing(shared / "layouts" / name), 64, Handling("y"), sized=False)
        assert np.bincount([entry.label for entry, _ in own.shapes]).tolist() == [6, 6, 6]


def test_up_reaches_the_files(tmp_path, capsys):
    own = OwnFiles(read_listing(make(tmp_path, "cup/a.npy", "pot/a.npy")), 64, Handling("z"), sized=False)
    assert np.array_equal(own.shapes[0][1].points, prepare(tmp_path / "cup/a.npy", 64, Handling("z")).points)
    assert "z for 2" in capsys.readouterr().err


def test_all_bad_files_are_named_before_training(tmp_path):
    make(tmp_path, "train/cup/a.npy", "train/pot/bad.ply", "test/cup/a.npy", "test/pot/worse.pcd")
    with pytest.raises(UserError, match=r"(?s)2 of the files.*worse\.pcd.*bad\.ply"):
        OwnFiles(read_listing(tmp_path), 64, Handling(), sized=False)


def test_codes_are_told_from_words():
    codes = "03001627", "0", "n02691156", "class_3", "Class3", "type B", "A17", "B", "M6x30", "SKU-1042", "ffe42279fabd"
    words = "M6 bolt", "nut_M8", "t-shirt", "TV", "3D printer", "chair2", "bed", "стул", "杯", "मेज़", "machine part"
    assert [name for name in codes + words if is_word(name)] == list(words)

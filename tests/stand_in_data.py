"""Toy-size files of every benchmark, in the real layouts and with their quirks.

`write_all(root)` makes a data root, and `write_repos(folder)` the hub repositories for `stand_in_hub.serve`.
Every cloud comes from `shape`, so a test knows what a loader should return.
"""

import io
import pickle
import zipfile
import zlib

import h5py
import numpy as np

NAMES = {
    "modelnet40": """airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser
        flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood
        sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox""",
    "shapenet": """airplane bag basket bathtub bed bench bottle bowl bus cabinet can camera cap car chair clock
        dishwasher monitor table telephone tin_can tower train keyboard earphone faucet file guitar helmet jar knife
        lamp laptop speaker mailbox microphone microwave motorcycle mug piano pillow pistol pot printer remote_control
        rifle rocket skateboard sofa stove vessel washer cellphone birdhouse bookshelf""",
    "sonn": "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet",
    "pointda": "bathtub bed bookshelf cabinet chair lamp monitor plant sofa table",
    "11": "bed cabinet chair desk display door shelf sink sofa table toilet",
    "9": "bag bed cabinet chair display pillow shelf sofa table",
    "omni3d": "anise antique apple toy_train zongzi",
    "lvis": "Band_Aid airplane chair toast_(food)",
}
CLASSES = {key: names.split() for key, names in NAMES.items()}
PER_CLASS = {"train": 2, "val": 1, "test": 2}
MODELNET_C = {"add_global": 1054, "add_local": 1324, "dropout_global": 512, "dropout_local": 724}
MODELNET_C |= dict.fromkeys(["rotate", "scale", "jitter"], 1024)
SONN_FILES = {
    "obj_only": ("main_split_nobg", "objectdataset.h5"),
    "obj_bg": ("main_split", "objectdataset.h5"),
    "hardest": ("main_split", "objectdataset_augmentedrot_scale75.h5"),
}


def shape(name, split, index, points=2048, variant=""):
    """A y-up vase in the unit ball. The class sets its outline. Fewer `points` give the first rows of more."""
    width, depth, waves, phase = np.random.default_rng(zlib.crc32(name.encode())).uniform(
        [0.2, 0.2, 1, 0], [1, 1, 6, 6]
    )
    y, turn = np.random.default_rng(zlib.crc32(f"{name}{split}{index}{variant}".encode())).uniform(-1, 1, (points, 2)).T
    radius = 0.4 + 0.3 * np.sin(waves * y + phase)
    xyz = [width * radius * np.cos(np.pi * turn), 0.7 * y, depth * radius * np.sin(np.pi * turn)]
    return np.stack(xyz, axis=1).astype(np.float32)


def raw(xyz):
    """As a scanner gives it: neither centred nor of unit size."""
    return xyz * 3 + np.float32([5, -2, 1])


def z_up(xyz):
    return np.stack([xyz[:, 0], -xyz[:, 2], xyz[:, 1]], axis=1)


def colours(points):
    return np.linspace([0, 1, 0.5], [1, 0, 0.5], points).astype(np.float16)


def rows(classes, split):
    """A split's (class, index) pairs, in the order of its HDF5 rows."""
    return [(name, index) for index in range(PER_CLASS[split]) for name in classes]


def write_modelnet40(root, original=False):
    folder = root / ("modelnet40_ply_hdf5_2048" if original else "base2new/modelnet40")
    files = {"train": ["ply_data_trainminusval.h5"], "val": ["ply_data_valid.h5"]}
    files = {"train": ["ply_data_train0.h5", "ply_data_train1.h5"]} if original else files
    _listed(folder, CLASSES["modelnet40"], files | {"test": ["ply_data_test0.h5", "ply_data_test1.h5"]})
    _text(folder / "shape_names.txt", [*CLASSES["modelnet40"], ""])
    if not original:  # the whole training set may lie beside its parts
        _hdf5(folder / "ply_data_train0.h5", [shape("unlisted", "train", 0)], [[0]])


def write_modelnet40_resampled(root, classes=("airplane", "night_stand", "xbox")):
    folder = root / "modelnet40_normal_resampled"
    _text(folder / "modelnet40_shape_names.txt", classes)
    for split, first in ("train", 1), ("test", 3):
        ids = {f"{name}_{first + index:04}": (name, index) for name, index in sorted(rows(classes, split))}
        _text(folder / f"modelnet40_{split}.txt", ids)
        for file, (name, index) in ids.items():
            xyz = shape(name, split, index, 1100)
            np.savetxt(_new(folder / name / f"{file}.txt"), np.hstack([xyz, -xyz]), "%.6f", ",")


def write_shapenet(root):
    folder = root / "base2new/shapenetcorev2"
    _listed(
        folder, CLASSES["shapenet"], {"train": ["train0.h5", "train1.h5"], "val": ["val0.h5"], "test": ["test0.h5"]}
    )
    _text(folder / "shape_names_with_rowid.txt", CLASSES["shapenet"])
    _text(folder / "shape_names.txt", sorted(CLASSES["shapenet"]))  # not the labels' order


def write_scanobjectnn(root, original=False):
    for variant, (main_split, file) in SONN_FILES.items():
        if original:
            folder, files = root / "h5_files" / main_split, {"train": [f"training_{file}"]}
        else:
            folder = root / "base2new/scanobjectnn" / variant
            files = {"train": ["trainminusval.h5"], "val": ["valid.h5"]}
            _text(folder.parent / "shape_names.txt", CLASSES["sonn"])
        files["test"] = [f"test_{file}"]
        _listed(folder, CLASSES["sonn"], files, raw, variant, flat=True, lists=not original)


def write_modelnet_c(root):
    folder, pairs = root / "xset/corruption/modelnet_c", rows(CLASSES["modelnet40"], "test")
    labels = [[CLASSES["modelnet40"].index(name)] for name, _ in pairs]
    _text(folder / "shape_names.txt", CLASSES["modelnet40"])
    for kind, points in MODELNET_C.items():
        _hdf5(folder / f"{kind}_2.h5", [shape(name, "test", index, points, kind) for name, index in pairs], labels)
    for file in "clean.h5", "jitter_1.h5":
        _hdf5(folder / file, [shape("another level", "test", 0, 1024)], [[0]])


def write_pointda(root):
    folder, classes = root / "xset/pointda", CLASSES["pointda"]
    _npy_folders(folder / "modelnet", classes, lying=classes)
    _npy_folders(folder / "shapenet", classes, lying=["plant"])
    np.save(folder / "shapenet/bed/test/bed_1.npy", raw(shape("bed", "test", 1, 700)))  # some clouds are short
    files = {"train": ["train_0.h5"], "test": ["test_0.h5"]}
    _listed(folder / "scannet", classes, files, lambda xyz: np.hstack([raw(xyz), xyz]), flat=True)


def write_sim2real(root):
    folder = root / "xset/sim2real"
    _npy_folders(folder / "modelnet_11", CLASSES["11"], lying=CLASSES["11"])
    _npy_folders(folder / "shapenet_9", CLASSES["9"])
    for variant in SONN_FILES:
        for count in "11", "9":
            _npy_folders(folder / f"so_{variant}_{count}", CLASSES[count], splits=["test"], variant=variant)


def write_omni3d(root):
    folder = root / "xset/dg/omniobject3d"
    for points in 1024, 4096:
        header = f"ply\nformat binary_little_endian 1.0\nelement vertex {points}\n"
        header += "".join(f"property double {axis}\n" for axis in "xyz") + "end_header\n"
        for name, index in rows(CLASSES["omni3d"], "test"):
            body = raw(shape(name, "test", index, points)).astype("<f8").tobytes()
            _new(folder / f"{points}/{name}/{name}_{index:03}/pcd_{points}.ply").write_bytes(header.encode() + body)
    (folder / "1024/apple/apple_099").mkdir(exist_ok=True)


def write_lvis(root):
    """A zip of pickled dicts, from NumPy 1 and NumPy 2 by turns, listed out of the labels' order."""
    classes, lines = CLASSES["lvis"], []
    with zipfile.ZipFile(_new(root / "objaverse_lvis.zip"), "w") as archive:
        for name, index in rows(classes[::-1], "test"):
            uid = f"{zlib.crc32(name.encode()):08x}{index}"
            record = {"id": uid, "xyz": raw(shape(name, "test", index, 10_000)), "rgb": colours(10_000)}
            content = pickled(record | {"text": [name], "score": np.float32(1), "text_feat": [{"a": np.ones(4)}]})
            if index:
                content = content.replace(b"numpy._core.", b"numpy.core.")
            archive.writestr(f"objaverse_lvis/000-13{index}/{uid}.npy", content)
            lines.append(f"{classes.index(name)},{name},{uid},/000-13{index}/{uid}.npy")
        archive.writestr("objaverse_lvis/lvis_testset.txt", "\n".join(lines) + "\n")
        archive.writestr("objaverse_lvis/classnames.txt", "\n".join(classes) + "\n")


def pickled(record):
    """What `numpy.save` writes for a dict, in the pickle protocol that spells names out."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": ()})
    return file.getvalue() + pickle.dumps(np.array(record, object), protocol=3)


POINT_PRC = [write_modelnet40, write_shapenet, write_scanobjectnn, write_modelnet_c]
POINT_PRC += [write_pointda, write_sim2real, write_omni3d]


def write_all(root):
    for write in *POINT_PRC, write_lvis:
        write(root)
    return root


def write_repos(folder):
    """The two hub repositories, as {name: folder}."""
    repos = {name: folder / name for name in ("auniquesun/Point-PRC", "auniquesun/Point-Cache")}
    for write in POINT_PRC:
        write(repos["auniquesun/Point-PRC"] / "new-3ddg-benchmarks")
    write_lvis(repos["auniquesun/Point-Cache"])
    return repos


def _listed(folder, classes, files, store=lambda xyz: xyz, variant="", flat=False, lists=True):
    for split, names in files.items():
        clouds = np.array([store(shape(name, split, i, variant=variant)) for name, i in rows(classes, split)])
        labels = np.array([classes.index(name) for name, _ in rows(classes, split)])
        for name, part in zip(names, np.array_split(np.arange(len(labels)), len(names)), strict=True):
            _hdf5(folder / name, clouds[part], labels[part] if flat else labels[part, None].astype(np.uint8))
        if lists:
            _text(folder / f"{split}_files.txt", [f"data/somewhere/{folder.name}/{name}" for name in names])


def _npy_folders(folder, classes, lying=(), splits=("train", "test"), variant=""):
    for split in splits:
        for name, index in rows(classes, split):
            xyz = raw(shape(name, split, index, variant=variant)).astype(np.float64)
            np.save(_new(folder / name / split / f"{name}_{index}.npy"), z_up(xyz) if name in lying else xyz)
    _text(folder / "a_stray_file.txt", ["not a class"])


def _hdf5(path, clouds, labels):
    with h5py.File(_new(path), "w") as file:
        file["data"], file["label"], file["mask"] = clouds, labels, np.full(len(labels), -1)


def _text(path, lines):
    _new(path).write_text("".join(f"{line}\n" for line in lines))


def _new(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path

"""Every benchmark of the paper: where its files are, how they are laid out, and which way is up."""

from dataclasses import dataclass, field, replace

from . import layouts
from .corruptions import CORRUPTIONS

POINT_PRC, POINT_CACHE = "auniquesun/Point-PRC", "auniquesun/Point-Cache"
REPO_FOLDERS = {POINT_PRC: "new-3ddg-benchmarks/"}  # where in a repository the data starts

MODELNET40 = """airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser flower_pot
    glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood sink sofa
    stairs stool table tent toilet tv_stand vase wardrobe xbox"""
SCANOBJECTNN = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet"
POINTDA = "bathtub bed bookshelf cabinet chair lamp monitor plant sofa table"
SIM2REAL = {
    11: "bed cabinet chair desk display door shelf sink sofa table toilet",
    9: "bag bed cabinet chair display pillow shelf sofa table",
}

Classes = list[str] | layouts.Namer  # the names in the order of their labels, or how to read them
Sizes = dict[str, int | None]  # the splits, with their published sizes


@dataclass(frozen=True)
class Release:
    """One form in which a benchmark is distributed."""

    folder: str  # where to look under the data root
    read: layouts.Reader
    classes: Classes
    sizes: Sizes = field(default_factory=lambda: {"train": None, "test": None})
    normalize: bool = True
    aliases: tuple[str, ...] = ()  # other places to look
    repo: str | None = None  # the hub repository that holds the folder
    files: str = "*"  # what to download of it
    train_files: str = "*train*"  # what a test can do without

    def is_whole(self, split: str, size: int) -> bool:
        """Where no size is published, a few hundred shapes tell the real split from a sample of it."""
        return size == self.sizes[split] if self.sizes[split] else size >= 300


@dataclass(frozen=True)
class Benchmark:
    prompts: str | None  # the name of its list in prompts/
    releases: list[Release]  # in order of preference
    protocol: str = "all-classes"
    up: str = "y"
    class_up: dict[str, str] = field(default_factory=dict)  # classes stored another way than the rest
    peer_swaps: bool = False  # Point-PRC exchanges y and z; it leaves every other set as stored


def _sizes(train: int | None, test: int | None, val: int | None = None) -> Sizes:
    return {"train": train, "test": test} | ({"val": val} if val else {})


def _modelnet40() -> list[Release]:
    names, sizes = layouts.name_file("shape_names.txt", otherwise=MODELNET40.split()), _sizes(7861, 2468, val=1979)
    resampled_names = layouts.name_file("modelnet40_shape_names.txt")
    return [
        Release("base2new/modelnet40", layouts.listed_hdf5, names, sizes, normalize=False, repo=POINT_PRC),
        Release("modelnet40_ply_hdf5_2048", layouts.listed_hdf5, names, _sizes(9840, 2468), normalize=False),
        Release("modelnet40_normal_resampled", layouts.listed_text, resampled_names, _sizes(9843, 2468)),
    ]


def _shapenet() -> list[Release]:
    names, sizes = layouts.name_file("shape_names_with_rowid.txt"), _sizes(35_708, 10_261, val=5158)
    return [Release("base2new/shapenetcorev2", layouts.listed_hdf5, names, sizes, normalize=False, repo=POINT_PRC)]


def _scanobjectnn(variant: str) -> list[Release]:
    folder = "main_split_nobg" if variant == "obj_only" else "main_split"
    file = "objectdataset_augmentedrot_scale75.h5" if variant == "hardest" else "objectdataset.h5"
    train, val, test = (9132, 2284, 2882) if variant == "hardest" else (1847, 462, 581)
    names, sizes = SCANOBJECTNN.split(), _sizes(train, test, val)
    original = layouts.hdf5(train=f"training_{file}", test=f"test_{file}")
    return [
        Release(f"base2new/scanobjectnn/{variant}", layouts.listed_hdf5, names, sizes, repo=POINT_PRC),
        Release(f"h5_files/{folder}", original, names, _sizes(train + val, test), aliases=(folder,)),
    ]


def _xset(folder: str, alias: str, read: layouts.Reader, classes: Classes, sizes: Sizes) -> Release:
    """One of Point-PRC's cross-dataset sets. `alias` is its folder in its authors' own download."""
    return Release(f"xset/{folder}", read, classes, sizes, aliases=(alias,), repo=POINT_PRC)


def _modelnet_c(kind: str) -> list[Release]:
    file = f"{kind}_2.h5"
    release = _xset("corruption/modelnet_c", "modelnet_c", layouts.hdf5(test=file), MODELNET40.split(), {"test": 2468})
    return [replace(release, normalize=False, files=file)]


def _pointda(domain: str, train: int, test: int) -> list[Release]:
    read = layouts.listed_hdf5 if domain == "scannet" else layouts.npy_folders
    return [_xset(f"pointda/{domain}", f"PointDA_data/{domain}", read, POINTDA.split(), _sizes(train, test))]


def _sim2real_source(folder: str, classes: int, sizes: Sizes) -> list[Release]:
    return [_xset(f"sim2real/{folder}", folder, layouts.npy_folders, SIM2REAL[classes].split(), sizes)]


def _sim2real_target(variant: str, classes: int) -> list[Release]:
    """Point-PRC's folders are ScanObjectNN's test file with fewer classes, so one download does for thousands."""
    names, sizes = SIM2REAL[classes].split(), {"test": 475 if classes == 11 and variant != "hardest" else None}
    folders = Release(f"xset/sim2real/so_{variant}_{classes}", layouts.npy_folders, names, sizes)
    return [folders] + [
        replace(whole, read=layouts.subset(whole.read, SCANOBJECTNN.split()), classes=names, sizes=sizes)
        for whole in _scanobjectnn(variant)
    ]


def _omni3d() -> list[Release]:
    folder = "omniobject3d/1024"
    release = _xset(f"dg/{folder}", folder, layouts.ply_folders, layouts.folder_names, {"test": 5910})
    return [replace(release, train_files="")]  # toy_train is a class


def _lvis() -> list[Release]:
    return [Release("objaverse_lvis", layouts.listed_pickles, layouts.lvis_names, {"test": 46_205}, repo=POINT_CACHE)]


SONN_VARIANTS = {"sonn_pb": "hardest", "sonn_bg": "obj_bg", "sonn_only": "obj_only"}

BENCHMARKS = {
    "modelnet40": Benchmark("modelnet40", _modelnet40(), "base-to-new"),
    "shapenet": Benchmark("shapenet", _shapenet(), "base-to-new"),
    **{name: Benchmark("scanobjectnn", _scanobjectnn(v), "base-to-new") for name, v in SONN_VARIANTS.items()},
    "omni3d": Benchmark("omniobject3d", _omni3d()),
    "lvis": Benchmark("lvis", _lvis(), peer_swaps=True),
    **{f"modelnet_c_{kind}": Benchmark("modelnet40", _modelnet_c(kind)) for kind in CORRUPTIONS},
    "pointda_m": Benchmark("pointda", _pointda("modelnet", 4183, 856), up="z"),
    "pointda_s": Benchmark("pointda", _pointda("shapenet", 17_378, 2492), class_up={"plant": "z"}),
    "pointda_scannet": Benchmark("pointda", _pointda("scannet", 6110, 1769)),
    "mn11": Benchmark("sim2real", _sim2real_source("modelnet_11", 11, _sizes(4844, 972)), up="z"),
    "sn9": Benchmark("sim2real", _sim2real_source("shapenet_9", 9, _sizes(None, None))),
    **{
        f"{name}_{classes}": Benchmark("sim2real", _sim2real_target(variant, classes))
        for classes in SIM2REAL
        for name, variant in SONN_VARIANTS.items()
    },
}

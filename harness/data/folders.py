"""The layout of a user's own data: a folder for each class, and train/, val/ and test/ above, inside or beside them.

A layout that could be read in two ways is refused, since a table says which is meant.
"""

import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ..clouds.formats import SUFFIXES
from ..errors import UserError
from ..terminal import say
from .listing import SPLITS, Listing, gather
from .prompts import key, some
from .table import read_table

HIDDEN, RUN = (".", "__MACOSX"), ".lock"
# What lies beside shapes without being one. Any other file that is not a cloud gets a mention.
COMPANION = re.compile(
    r"(^|/)(read_?me[^/]*|licen[cs]e|copying|credits|notes|changelog)\.txt$"
    r"|\.(md|pdf|json|mtl|png|jpe?g|bmp|gif|tiff?|tga|webp|db|ini|lock)$",
    re.IGNORECASE,
)
TAIL = re.compile(r"[-_. ][^\W\d_]+$")  # as in a_clean.ply, beside a.ply
# What is said of a shape's points, as in a_labels.txt beside a.ply.
NOTE = re.compile(r"[-_.](parts?|labels?|seg|mask|indices|normals?|colou?rs?)\.(bin|np[yz]|txt|csv)$", re.IGNORECASE)
LIST = re.compile(r"\.(txt|lst|list|csv|tsv|json|ya?ml)$", re.IGNORECASE)
HELD_OUT = re.compile(r"(?<![a-z])(test|val)(ing|id|idation|list|set)?(?![a-z])", re.IGNORECASE)
VERSIONS = {"complete", "partial", "gt", "input", "raw", "processed", "clean", "noisy", "points", "meshes", "labels"}
TABLE = "List the shapes in a CSV with the columns file, label and perhaps split and group, and give that as --data."


class Place(NamedTuple):
    kind: str  # the class
    split: str
    rest: list[str]  # the path below those two, without its suffix


def files_in(top: Path) -> list[str]:
    """The relative paths of all files at any depth, less hidden ones, runs and companions."""
    return _without_companions(top, _walk(top))


def is_shape(file: str) -> bool:
    return Path(file).suffix.lower() in SUFFIXES


def is_own(name: str) -> bool:
    """Whether this is the path of data that `read_listing` takes, or refuses with the cause."""
    return bool(name) and (name.lower().endswith(".csv") or Path(name).expanduser().exists())


def read_listing(top: Path) -> Listing:
    if not top.is_dir():
        if top.suffix.lower() in (".csv", ".tsv", ".txt"):
            return read_table(top)
        raise UserError(f"{top} is no folder and no CSV. Unpack an archive, or save a spreadsheet as a UTF-8 CSV.")
    paths = _walk(top)
    files, folders = _without_companions(top, paths), _class_folders(top, paths)
    stems = {_stem(file) for file in files if is_shape(file)}
    shapes = [file for file in files if is_shape(file) and NOTE.sub("", file) not in stems]
    places = {file: place for file in shapes if (place := _place(file, folders))}
    if not places:
        raise UserError(f"{top} has no class folders with shapes in them, such as chair/a.ply. {TABLE}")
    _check_lists(top, paths, places)
    filled = {key(name) for name, _, _ in places.values()}
    for folder, (name, split) in folders.items():
        if key(name) not in filled and split in (None, "train"):
            raise UserError(f"{top / folder} holds no shapes. Remove it, or add files: {' '.join(sorted(SUFFIXES))}.")
    _check_levels(top, places)
    if skipped := [file for file in files if file not in places]:
        say(f"Skipped {len(skipped):,} that are no shapes or in no class, such as {skipped[0]}.")
    groups = _groups(places)
    return gather(str(top), top, {file: (name, split, groups[file]) for file, (name, split, _) in places.items()})


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """The relative paths of files, and of folders with a final slash. A folder of runs is just a RUN."""
    above, found = (*above, folder.resolve()), []
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(HIDDEN)):
        if not path.is_dir():
            found.append(path.name)
        elif not any(each.is_relative_to(path.resolve()) for each in above):  # or it is a link that leads back
            inside = [RUN] if _is_run(path) or (path.name, len(above)) == ("runs", 1) else _walk(path, above)
            only_runs = RUN in inside and not any(map(is_shape, inside))
            found += [RUN] if only_runs else [f"{path.name}/{rest}" for rest in ["", *inside]]
    return found


def _is_run(folder: Path) -> bool:
    with suppress(OSError):
        if re.match(rb'{\s*"format": \d', (folder / "results.json").read_bytes()):
            return True
    return any((folder / name).exists() for name in (RUN, "progress.pt"))


def _without_companions(top: Path, paths: list[str]) -> list[str]:
    buffers = set()
    for scene in (Path(path) for path in paths if path.lower().endswith(".gltf")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # its reader will say what is wrong with it
            uris = [buffer["uri"] for buffer in json.loads((top / scene).read_bytes())["buffers"]]
            buffers |= {scene.parent / unquote(uri) for uri in uris if not uri.startswith("data:")}
    return sorted(path for path in paths if not (path.endswith("/") or COMPANION.search(path) or Path(path) in buffers))


def _stem(file: str) -> str:
    return file.removesuffix(Path(file).suffix)


def _class_folders(top: Path, paths: list[str]) -> dict[str, tuple[str, str | None]]:
    """Each class folder's path, its name, and its split if that stands above it."""
    inside = defaultdict(list)
    for parent, _, name in (path[:-1].rpartition("/") for path in paths if path.endswith("/")):
        inside[parent].append(name)
    splits = {name: SPLITS[key(name)] for name in inside[""] if key(name) in SPLITS}
    if len(splits) < len(inside[""]):  # among other folders, a train/ with none of its own is the vehicle
        lone = list(splits.values()) == ["train"]
        splits = {name: split for name, split in splits.items() if split != "train" or (not lone and inside[name])}
    beside = [] if "train" in splits.values() else [name for name in inside[""] if name not in splits]
    folders: dict[str, tuple[str, str | None]] = {name: (name, None) for name in beside}
    for parent, split in splits.items():
        if beside and not inside[parent] and any(path.startswith(f"{parent}/") for path in filter(is_shape, paths)):
            raise UserError(f"{top / parent} has no class folders. Sort its files into some, or move it away.")
        folders |= {f"{parent}/{name}": (name, split) for name in inside[parent]}
    seen: dict[str, str] = {}
    for folder in folders:
        if (other := seen.setdefault("/".join(map(key, folder.split("/"))), folder)) != folder:
            raise UserError(f"{other!r} and {folder!r} in {top} are one name to the model. Merge or rename them.")
    return folders


def _place(file: str, folders: dict[str, tuple[str, str | None]]) -> Place | None:
    parts = _stem(file).split("/")
    if len(parts) > 1 and parts[0] in folders:
        split = SPLITS.get(key(parts[1])) if len(parts) > 2 else None
        return Place(parts[0], split or "train", parts[2 if split else 1 :])
    name, split = folders.get("/".join(parts[:2]), ("", None))
    return Place(name, split, parts[2:]) if split and len(parts) > 2 else None


def _check_lists(top: Path, paths: list[str], places: dict[str, Place]) -> None:
    """Where no folder is held out, a file that names shapes and speaks of testing says which should be."""
    if any(place.split != "train" for place in places.values()):
        return
    names = {part for place in places.values() for part in place.rest}
    for path in filter(LIST.search, paths):
        if path not in places or key(Path(path).stem) in SPLITS:
            text = (top / path).read_text(encoding="utf-8", errors="replace")
            words = {*re.split(r'[\n/\\,;"\t]', text), *re.findall(r"[\w-]+", text)}
            if HELD_OUT.search(f"{path} {text}") and len(names & {*words, *map(_stem, words)}) > 1:
                raise UserError(f"{top / path} seems to say which shapes to test, and would not be heeded. {TABLE}")


def _check_levels(top: Path, places: dict[str, Place]) -> None:
    """In complete/chair/ and partial/chair/ the classes are the second level; in chair/complete/, the first."""
    nested = [place for place in places.values() if len(place.rest) > 1]
    sizes = Counter((kind, folder) for kind, folder, *_ in {(place.kind, *place.rest) for place in nested})
    kinds = defaultdict(set)
    for kind, _, (folder, name, *_) in nested:
        if sizes[kind, folder] > 1:  # a batch1/ in each class is no such case, unless it has the same names in each
            kinds[folder, "" if not re.search(r"\d", folder) else name].add(key(kind))
    shared = sorted({folder for (folder, _), found in kinds.items() if len(found) > 1})
    classes = sorted({key(place.kind) for place in places.values()})
    if len(shared) > 1 or {*classes} <= VERSIONS:
        why = f", as they hold the same folders: {some(shared, 3)}" if shared else ""
        raise UserError(f"In {top}, {some(classes, 3)} may be versions of the data and not classes{why}. {TABLE}")


def _groups(places: dict[str, Place]) -> dict[str, str | None]:
    """One object has a.ply, a.obj and a_clean.ply. Or it has the folder a/, if b/ has a file named as one of a/'s."""
    holders = defaultdict(set)
    for file, (kind, _, rest) in places.items():
        for depth in range(1, len(rest)):
            below = "/".join(rest[depth:]).removeprefix(rest[depth - 1])
            holders[kind, below].add(file.rsplit("/", len(rest) - depth)[0])
    folders = {folder for found in holders.values() if len(found) > 1 for folder in found}
    stems, objects = {*map(_stem, places)}, {}
    for file in places:
        base = TAIL.sub("", _stem(file))
        above = [folder for folder in map(Path.as_posix, Path(file).parents) if folder in folders]
        objects[file] = above[-1] if above else base if base in stems else _stem(file)
    sizes = Counter(objects.values())
    return {file: name if sizes[name] > 1 else None for file, name in objects.items()}

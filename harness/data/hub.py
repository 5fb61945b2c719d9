"""Finds a benchmark or a checkpoint: under the data root if it is there, or else on the Hugging Face hub.

Hub paths are found by listing, because a folder may turn out to be an archive. Listings and files are kept in the
cache, each whole or absent, so a second run needs no network and an interrupted one carries on.
"""

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from ..errors import UserError
from ..storage import atomic, cache_dir, digest, write_text
from .benchmarks import BENCHMARKS, POINT_PRC, REPO_FOLDERS, Benchmark, Release
from .layouts import reading

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$")
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
WORKERS = 8


def locate(benchmark: Benchmark, root: Path, online: bool = True) -> tuple[Release, "Folder"]:
    """The first of the benchmark's releases that lies under `root`, or else the one on the hub."""
    for release in benchmark.releases:
        for path in *release.paths, REPO_FOLDERS[POINT_PRC] + release.paths[0]:
            if folder := Disk(root).find(path):
                return release, folder
    release, repo, path = _on_hub(benchmark)
    top = Remote(repo, f"Put the folder {path} of {_page(repo)} at {root / release.paths[0]}", online)
    if folder := top.find(path):
        return release, folder
    raise UserError(f"{repo} no longer has {path}. {top.remedy}.")


def local_file(repo: str, filename: str, root: Path) -> Path | None:
    places = root / "checkpoints", Remote(repo, "").local
    return next((found for place in places for found in sorted(place.rglob(filename))), None)


def fetch_file(repo: str, filename: str, root: Path, under: str = "") -> Path:
    """The file of that base name in `root`/checkpoints, or else in a data set repository, most likely `under`."""
    top = Remote(repo, f"Put {filename} from {_page(repo)} in {root / 'checkpoints'}")
    if found := local_file(repo, filename, root):
        return found
    for start in top.find(under), top:
        level = [start] if start else []
        for _ in range(4):
            for folder in level:
                if filename in folder.entries():
                    return folder.fetch([filename])[0]
            # Weights lie in small folders near the top; data lies deeper, or spread over many folders.
            level = [parent.child(name) for parent in level if len(parent.folders()) < 20 for name in parent.folders()]
    raise UserError(f"{repo} no longer has {filename}. {top.remedy}.")


def downloads(names: Iterable[str], root: Path) -> list[str]:
    """A line for each of these data sets that is neither under `root` nor in the cache. Touches no network."""
    lines = []
    for name in dict.fromkeys(name.partition("+")[0] for name in names):
        if name in BENCHMARKS:
            try:
                release, folder = locate(BENCHMARKS[name], root, online=False)
                if isinstance(folder, Remote):
                    for split in release.sizes:
                        release.read(folder, split, release.classes(folder))
            except UserError:
                _, repo, path = _on_hub(BENCHMARKS[name])
                lines.append(f"{name}: {path} from {_page(repo)}")
    return lines


def _on_hub(benchmark: Benchmark) -> tuple[Release, str, str]:
    return next((r, r.repo, REPO_FOLDERS[r.repo] + r.paths[0]) for r in benchmark.releases if r.repo)


def _page(repo: str) -> str:
    return f"https://huggingface.co/datasets/{repo}"


class Folder(ABC):
    """A folder on disk, in a zip file or on the hub. Names are relative to it, with forward slashes."""

    @abstractmethod
    def entries(self) -> dict[str, bool]:
        """What lies directly inside, and whether each is a folder."""

    @abstractmethod
    def files(self) -> list[str]:
        """Every file at any depth, sorted, hidden ones left out."""

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def path(self, name: str) -> Path:
        """Where a file that was required lies on disk."""

    def read(self, name: str) -> bytes:
        return self.path(name).read_bytes()

    def folders(self) -> list[str]:
        return sorted(name for name, is_folder in self.entries().items() if is_folder)

    def require(self, names: list[str]) -> None:
        """Make sure that these files can be read."""
        if missing := [name for name in names if name not in self._present]:
            more = f", and {len(missing) - 1} more" if missing[1:] else ""
            raise UserError(f"{self}/{missing[0]} is missing{more}. Complete the folder, or remove it to download it.")

    def fetch(self, names: list[str]) -> list[Path]:
        self.require(names)
        return [self.path(name) for name in names]

    def find(self, path: str, unwrap: bool = False) -> "Folder | None":
        """Follow a path, taking an archive for the folder of its name, and looking through a lone wrapper."""
        name, _, rest = path.partition("/")
        entries = [entry for entry in self.entries() if not entry.endswith(".md")]
        inner = {ARCHIVE.sub("", entry): entry for entry in entries if ARCHIVE.search(entry)}
        inner |= {entry: entry for entry in self.folders()}
        if name in inner:
            return self._open(inner[name]).find(rest, unwrap=True)
        if unwrap and inner and len(entries) == 1:
            return self._open(entries[0]).find(path, unwrap=True)
        return self if entries and not path else None

    def _open(self, name: str) -> "Folder":
        return self.child(name) if self.entries()[name] else _open_archive(self.fetch([name])[0])

    @cached_property
    def _present(self) -> set[str]:
        return set(self.files())


@dataclass
class Disk(Folder):
    top: Path

    def __str__(self) -> str:
        return str(self.top)

    def entries(self) -> dict[str, bool]:
        return {path.name: path.is_dir() for path in self.top.glob("*") if not HIDDEN.search(path.name)}

    def files(self) -> list[str]:
        found = []
        for parent, folders, names in os.walk(self.top, followlinks=True):
            folders[:] = [name for name in folders if not HIDDEN.search(name)]
            here = Path(parent).relative_to(self.top)
            found += [(here / name).as_posix() for name in names if not HIDDEN.search(name)]
        return sorted(found)

    def child(self, name: str) -> Folder:
        return Disk(self.top / name)

    def path(self, name: str) -> Path:
        return self.top / name


@dataclass
class Zip(Folder):
    """Read in place. A member is copied out only for a reader that needs a path, and never to a path of its choice."""

    archive: zipfile.ZipFile
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.archive.filename}/{self.prefix}".rstrip("/")

    def entries(self) -> dict[str, bool]:
        return {name.partition("/")[0]: "/" in name for name in self._present}

    def files(self) -> list[str]:
        inside = (name.removeprefix(self.prefix) for name in self.archive.namelist() if name.startswith(self.prefix))
        return sorted(name for name in inside if name and not name.endswith("/") and not HIDDEN.search(name))

    def child(self, name: str) -> Folder:
        return Zip(self.archive, f"{self.prefix}{name}/")

    def read(self, name: str) -> bytes:
        return self.archive.read(self.prefix + name)

    def path(self, name: str) -> Path:
        member = self.archive.getinfo(self.prefix + name)
        path = cache_dir() / "unpacked" / digest(member.filename, member.CRC, member.file_size) / Path(name).name
        if not path.exists():
            with reading(self), atomic(path) as scratch, self.archive.open(member) as file, scratch.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        return path


def _open_archive(path: Path) -> Folder:
    with reading(path):
        if path.suffix == ".zip":
            return Zip(zipfile.ZipFile(path))
        target = cache_dir() / "unpacked" / digest(str(path.resolve()), path.stat().st_size, path.stat().st_mtime)
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                with tarfile.open(path) as archive, tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                    archive.extractall(Path(scratch, "all"), filter="data")
                    Path(scratch, "all").rename(target)
        return Disk(target)


@dataclass
class Remote(Folder):
    """A folder of a data set repository. Only the files that are required get downloaded."""

    repo: str
    remedy: str
    online: bool = True
    prefix: str = ""

    def __str__(self) -> str:
        return str(self.local / self.prefix)

    @property
    def local(self) -> Path:
        return cache_dir() / "hub" / self.repo

    def entries(self) -> dict[str, bool]:
        return {name: size is None for name, size in self._list(recursive=False).items()}

    def files(self) -> list[str]:
        return sorted(name for name, size in self._list(recursive=True).items() if size is not None)

    def child(self, name: str) -> Folder:
        return replace(self, prefix=f"{self.prefix}{name}/")

    def path(self, name: str) -> Path:
        return self.local / self.prefix / name

    def require(self, names: list[str]) -> None:
        missing = [name for name in dict.fromkeys(names) if not self.path(name).exists()]
        if not missing:
            return
        sizes = self._list(recursive=any("/" in name for name in missing))
        if absent := [name for name in missing if name not in sizes]:
            raise UserError(f"{self.repo} has no {self.prefix}{absent[0]}. {self.remedy}.")
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import disable_progress_bars

        def download(name: str) -> None:
            hf_hub_download(self.repo, self.prefix + name, repo_type="dataset", local_dir=self.local)

        with self._connection():
            size = tqdm.format_sizeof(sum(sizes[name] or 0 for name in missing), "B")
            what = f"{len(missing):,} files" if missing[1:] else missing[0]
            print(f"Downloading {what} ({size}) to {self}", file=sys.stderr)
            if len(missing) <= WORKERS:  # few and large: a bar each, and in this thread, where Ctrl-C stops them
                for name in missing:
                    download(name)
            else:
                with disable_progress_bars(), ThreadPoolExecutor(WORKERS) as pool:
                    list(tqdm(pool.map(download, missing), total=len(missing), unit="file", disable=None))

    def _list(self, recursive: bool) -> dict[str, int | None]:
        """The size of each file, and None for each folder."""
        saved = self.local / ".listings" / f"{digest(self.prefix, recursive)}.json"
        if not saved.exists():
            from huggingface_hub import HfApi

            with self._connection():
                tree = HfApi().list_repo_tree(self.repo, self.prefix[:-1], recursive=recursive, repo_type="dataset")
                sizes = {entry.path.removeprefix(self.prefix): getattr(entry, "size", None) for entry in tree}
            write_text(saved, json.dumps({name: size for name, size in sizes.items() if not HIDDEN.search(name)}))
        return json.loads(saved.read_text())

    @contextmanager
    def _connection(self) -> Iterator[None]:
        from huggingface_hub import constants, errors, get_session

        try:
            if not self.online:
                raise ConnectionError("offline")
            # The library's own requests retry for half a minute, and a listing never times out.
            get_session().head(f"{constants.ENDPOINT}/api/datasets/{self.repo}?expand=sha", timeout=10)
            yield
        except Exception as error:  # of the HTTP client, of Xet or of the disk: they share no base class
            if isinstance(error, errors.RemoteEntryNotFoundError):  # the repository was rearranged
                shutil.rmtree(self.local / ".listings", ignore_errors=True)
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise UserError(f"Cannot download from {self.repo} ({cause}). {self.remedy}.") from error

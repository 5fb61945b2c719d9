"""Finds a benchmark's folder: under the data root if it is there, or else on the hub. Archives are unpacked."""

import errno
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from .. import hub
from ..errors import UserError
from ..storage import cache_dir, digest, write_text
from ..terminal import say
from .benchmarks import POINT_PRC, REPO_FOLDERS, Benchmark, Release
from .layouts import npy_folders, reading, visible


@dataclass(frozen=True)
class Source:
    release: Release
    root: Path
    local: Path | None  # the release's folder under the data root

    def folder(self, split: str) -> Path:
        """The release's folder, with that split's files in it, but for those that its reader will fetch."""
        if self.local:
            return self.local
        release, place = self.release, self.root / self.release.folder
        if not release.repo:
            raise UserError(f"{place} is missing or empty. Put the data there, or give another --data-root.")
        path = REPO_FOLDERS.get(release.repo, "") + release.folder
        remedy = f"Put the folder {path} of {hub.page(release.repo)} at {place}"
        skip = release.train_files if split == "test" or release.read is npy_folders else ""
        if found := _find(hub.fetch_folder(release.repo, path, remedy, release.files, skip), path):
            return found
        raise UserError(f"{release.repo} has no {path}. {remedy}.")


def locate(benchmark: Benchmark, root: Path) -> Source:
    """The first of the benchmark's releases that lies under `root`, or else the one on the hub."""
    for release in benchmark.releases:
        for path in release.folder, *release.aliases, REPO_FOLDERS[POINT_PRC] + release.folder:
            if found := _find(root, path):
                return Source(release, root, found)
    on_hub = (release for release in benchmark.releases if release.repo)
    return Source(next(on_hub, benchmark.releases[0]), root, None)


def _find(folder: Path, path: str, unwrap: bool = False) -> Path | None:
    """Follow a path, taking an archive for the folder of its name, and looking through a lone wrapper."""
    name, _, rest = path.partition("/")
    entries = [entry for entry in visible(folder) if entry.suffix != ".md"]
    inner = {hub.ARCHIVE.sub("", entry.name): entry for entry in entries if hub.ARCHIVE.search(entry.name)}
    inner |= {entry.name: entry for entry in entries if entry.is_dir()}
    if name in inner:
        return _find(_opened(inner[name]), rest, unwrap=True)
    if unwrap and inner and len(entries) == 1:
        return _find(_opened(entries[0]), path, unwrap=True)
    return folder if entries and not path else None


def _opened(path: Path) -> Path:
    """A folder itself, or an archive's contents in the cache."""
    if path.is_dir():
        return path
    with reading(path):
        target = cache_dir() / "unpacked" / digest(str(path.resolve()), path.stat().st_size, path.stat().st_mtime)
        receipt = target.with_suffix(".json")
        with FileLock(target.with_suffix(".lock")):
            if not hub.is_intact(target, hub.read_sizes(receipt)):
                _unpack(path, target)
                files = filter(Path.is_file, target.rglob("*"))
                write_text(receipt, json.dumps({str(file.relative_to(target)): file.stat().st_size for file in files}))
    return target


def _unpack(archive: Path, target: Path) -> None:
    """A member that points outside `target` is skipped in a zip file and refused in a tar file."""
    say(f"Unpacking {archive} to {target}")
    shutil.rmtree(target, ignore_errors=True)
    try:
        shutil.unpack_archive(archive, target)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise UserError(f"No room to unpack {archive} in {target.parent}. Free some, or set REFINE3D_CACHE.") from error

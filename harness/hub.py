"""Downloads from data set repositories on the Hugging Face hub into the cache, where each file is whole or absent.

Only the folder in question is listed. `snapshot_download` would list the whole repository, which can take a hundred
requests, and where that fails it returns a half-filled folder without an error.
"""

import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from .errors import UserError
from .storage import cache_dir, digest, write_text
from .terminal import progress, say

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$")
WORKERS = 8

Sizes = dict[PurePosixPath, int]  # of files, by their path in the repository


def page(repo: str) -> str:
    return f"https://huggingface.co/datasets/{repo}"


def fetch_file(repo: str, filename: str, root: Path, under: str = "") -> Path:
    """The file of that base name in `root`/checkpoints, or else in the repository, most likely `under`."""
    for place in root / "checkpoints", _copy_of(repo):
        if found := sorted(place.rglob(filename)):
            return found[0]
    with _connection(repo, f"Put {filename} from {page(repo)} in {root / 'checkpoints'}"):
        for folder in _upwards(under):
            for path, size in _list(repo, folder, recursive=True):
                if size and path.name == filename:
                    _download(repo, {path: size})
                    return _copy_of(repo) / path
        raise FileNotFoundError(f"it has no {filename}")


def fetch_folder(repo: str, folder: str, remedy: str, only: str = "*", skip: str = "") -> Path:
    """Download the folder's files that match `only` and not `skip`, or else the archive that holds the folder.

    Returns the top of the repository's copy. Asking again needs no network.
    """
    top = _copy_of(repo)
    receipt = top / ".receipts" / f"{digest(folder, only, skip)}.json"
    if not is_intact(top, receipt):
        with _connection(repo, remedy):
            wanted = _matching(repo, folder, only, skip) or _archive(repo, folder)
            if not wanted:
                raise FileNotFoundError(f"it has no {folder}/{only}")
            _download(repo, wanted)
            write_receipt(top, receipt, (top / path for path in wanted))
    return top


def write_receipt(top: Path, receipt: Path, files: Iterable[Path]) -> None:
    """Note that these files below `top` are complete."""
    write_text(receipt, json.dumps({file.relative_to(top).as_posix(): file.stat().st_size for file in files}))


def is_intact(top: Path, receipt: Path) -> bool:
    """Whether there is a readable receipt, and each file on it still has its size."""
    try:
        return all((top / name).stat().st_size == size for name, size in json.loads(receipt.read_bytes()).items())
    except (OSError, ValueError, AttributeError):
        return False


def _copy_of(repo: str) -> Path:
    return cache_dir() / "hub" / repo


def _upwards(folder: str) -> list[str]:
    """a/b, a, and the top."""
    parts = PurePosixPath(folder).parts
    return ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def _matching(repo: str, folder: str, only: str, skip: str) -> Sizes:
    return {
        path: size
        for path, size in _list(repo, folder, recursive=True)
        if size is not None and path.match(only) and not fnmatchcase(str(path.relative_to(folder)), skip)
    }


def _archive(repo: str, folder: str) -> Sizes:
    """The nearest archive on the way up that is named like a part of the path, or has a folder to itself."""
    for parent in _upwards(folder):
        entries = {path: size for path, size in _list(repo, parent) if path.suffix != ".md"}
        for path, size in entries.items():
            named = ARCHIVE.sub("", path.name) in folder.split("/")
            if size and ARCHIVE.search(path.name) and (named or len(entries) == 1):
                return {path: size}
    return {}


def _list(repo: str, folder: str, recursive: bool = False) -> Iterator[tuple[PurePosixPath, int | None]]:
    """Each file with its size, and each folder with None. A folder that does not exist is empty."""
    from huggingface_hub import HfApi, errors

    with suppress(errors.EntryNotFoundError):
        for entry in HfApi().list_repo_tree(repo, folder, recursive=recursive, repo_type="dataset"):
            yield PurePosixPath(entry.path), getattr(entry, "size", None)


def _download(repo: str, sizes: Sizes) -> None:
    from huggingface_hub import hf_hub_download, utils

    top = _copy_of(repo)
    for path, size in sizes.items():
        if (top / path).exists() and (top / path).stat().st_size != size:
            (top / path).unlink()
    if not (missing := [path for path in sizes if not (top / path).exists()]):
        return

    def download(path: PurePosixPath) -> None:
        hf_hub_download(repo, str(path), repo_type="dataset", local_dir=top)

    what = f"{len(missing):,} files" if missing[1:] else missing[0].name
    say(f"Downloading {what} ({sum(sizes[path] for path in missing) / 1e6:,.1f} MB) to {top}")
    if len(missing) <= WORKERS:  # few and large: a bar each, and in this thread, where Ctrl-C stops them
        for path in missing:
            download(path)
    else:
        with utils.disable_progress_bars(), ThreadPoolExecutor(WORKERS) as pool:
            list(progress(pool.map(download, missing), "downloading", total=len(missing), unit="file"))


@contextmanager
def _connection(repo: str, remedy: str) -> Iterator[None]:
    from huggingface_hub import constants, get_session

    try:
        # The library's own requests retry for half a minute, and a listing never times out.
        get_session().head(f"{constants.ENDPOINT}/api/datasets/{repo}?expand=sha", timeout=10)
        yield
    except Exception as error:  # of the HTTP client, of Xet or of the disk: they share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(f"Cannot download from {repo}: {cause}. {remedy}.") from error

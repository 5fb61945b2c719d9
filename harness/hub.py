"""Downloads from data set repositories on the Hugging Face hub into the cache, where each file is whole or absent.

Only the folder in question is listed. `snapshot_download` would list the whole repository, which can take a hundred
requests, and where that fails it returns a half-filled folder without an error.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath

from .errors import UserError
from .storage import cache_dir, digest, write_text
from .terminal import progress, say

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$")
WORKERS = 8

Sizes = dict[str, int]  # of files, by their path below some folder


def page(repo: str) -> str:
    return f"https://huggingface.co/datasets/{repo}"


def fetch_file(repo: str, likeliest: str, root: Path) -> Path:
    """The file with the base name of that path: in `root`/checkpoints, or else anywhere in the repository."""
    (under, _, filename), mine = likeliest.rpartition("/"), root.expanduser() / "checkpoints"
    for place in mine, _copy_of(repo):
        if found := sorted(place.rglob(filename)):
            return found[0]
    with _connection(repo, f"Put {filename} from {page(repo)} in {mine}"):
        for folder in _upwards(under):
            for path, size in _list(repo, folder, recursive=True):
                if size and path.name == filename:
                    _download(repo, {str(path): size})
                    return _copy_of(repo) / path
        raise FileNotFoundError(f"it has no {filename}")


def fetch_folder(repo: str, folder: str, remedy: str, only: str = "*", skip: str = "") -> Path:
    """Download the folder's files that match `only` and not `skip`, or else the archive that holds the folder.

    Returns the top of the repository's copy. Asking again needs no network.
    """
    top, listing = _copy_of(repo), _listing(repo, folder, only)

    def wanted() -> Sizes:
        return {path: size for path, size in read_sizes(listing).items() if not fnmatchcase(path, f"{folder}/{skip}")}

    if not is_intact(top, wanted()):
        with _connection(repo, remedy):
            if not is_intact(top, wanted()):  # another process may have had its turn meanwhile
                entries = _list(repo, folder, recursive=True)
                files = {str(path): size for path, size in entries if size is not None and path.match(only)}
                if not (sizes := files or _archive(repo, folder)):
                    raise FileNotFoundError(f"it has no {folder}/{only}")
                write_text(listing, json.dumps(sizes))
                _download(repo, wanted())
    return top


def listed(folder: Path) -> Sizes:
    """The files of a folder that `fetch_folder` made, those that it skipped included. Any other folder has none."""
    if not folder.is_relative_to(_copy_of("")):
        return {}
    repo, path = _origin(folder)
    sizes: Sizes = next(filter(None, (read_sizes(_listing(repo, parent)) for parent in _upwards(path))), {})
    return {name.removeprefix(f"{path}/"): size for name, size in sizes.items()}


def fetch_listed(folder: Path, sizes: Sizes) -> None:
    """Download whichever of these `listed` files are not there yet."""
    if _missing(folder, sizes):
        repo, path = _origin(folder)
        with _connection(repo, f"Run again, or put the folder {path} of {page(repo)} under --data-root"):
            _download(repo, {f"{path}/{name}": size for name, size in sizes.items()})


def read_sizes(file: Path) -> Sizes:
    """A file that is absent or damaged lists nothing."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_intact(top: Path, sizes: Sizes) -> bool:
    return bool(sizes) and not _missing(top, sizes)


def _missing(top: Path, sizes: Sizes) -> list[str]:
    return [path for path, size in sizes.items() if not (top / path).exists() or (top / path).stat().st_size != size]


def _copy_of(repo: str) -> Path:
    return cache_dir() / "hub" / repo


def _origin(folder: Path) -> tuple[str, str]:
    """The repository that a folder in the cache is of, and its path there."""
    owner, name, *parts = folder.relative_to(_copy_of("")).parts
    return f"{owner}/{name}", "/".join(parts)


def _listing(repo: str, folder: str, only: str = "*") -> Path:
    return _copy_of(repo) / ".listings" / f"{digest(folder, only)}.json"


def _upwards(folder: str) -> list[str]:
    """a/b, a, and the top."""
    parts = PurePosixPath(folder).parts
    return ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def _archive(repo: str, folder: str) -> Sizes:
    """The nearest archive on the way up that is named like a part of the path, or has a folder to itself."""
    for parent in _upwards(folder):
        entries = {path: size for path, size in _list(repo, parent) if path.suffix != ".md"}
        for path, size in entries.items():
            named = ARCHIVE.sub("", path.name) in folder.split("/")
            if size and ARCHIVE.search(path.name) and (named or len(entries) == 1):
                return {str(path): size}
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
    if not (missing := _missing(top, sizes)):
        return
    for leftover in (top / ".cache").rglob("*.incomplete"):  # the library never returns to a killed process's files
        leftover.unlink(missing_ok=True)

    def download(path: str) -> None:
        (top / path).unlink(missing_ok=True)
        hf_hub_download(repo, path, repo_type="dataset", local_dir=top)

    what = f"{len(missing):,} files" if missing[1:] else PurePosixPath(missing[0]).name
    say(f"Downloading {what} ({sum(sizes[path] for path in missing) / 1e6:,.1f} MB) to {top}")
    if len(missing) <= WORKERS:  # few and large: a bar each, and in this thread, where Ctrl-C stops them
        for path in missing:
            download(path)
    else:  # unlike an executor's, these threads are not waited for, which under a rate limit would take minutes
        with utils.disable_progress_bars(), ThreadPool(WORKERS) as pool:
            list(progress(pool.imap_unordered(download, missing), "downloading", total=len(missing), unit="file"))


def bound_timeout() -> None:
    """People set a huge HF_HUB_ETAG_TIMEOUT to mean none, but past 24 days the client overflows as it connects."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


@contextmanager
def _connection(repo: str, remedy: str) -> Iterator[None]:
    """Processes take turns at a repository, so that no file is asked for twice."""
    from filelock import FileLock
    from huggingface_hub import constants, get_session

    bound_timeout()
    try:
        # The library's own requests retry for half a minute, and a listing never times out.
        get_session().head(f"{constants.ENDPOINT}/api/datasets/{repo}?expand=sha", timeout=10)
        with FileLock(_copy_of(repo) / ".lock"):
            yield
    except Exception as error:  # of the HTTP client, of Xet or of the disk: they share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(f"Cannot download from {repo}: {cause}. {remedy}.") from error

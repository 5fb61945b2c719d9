"""Files that are whole or absent, and names that follow from content."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from .errors import UserError


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("REFINE3D_CACHE") or platformdirs.user_cache_dir("refine3d"))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes `path` in one step once the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno:
            error.filename = str(path)  # a failed write does not say where
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], **metadata: str) -> None:
    import safetensors.torch

    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def cached[T](
    paths: Sequence[Path],
    read: Callable[[Path], T],
    compute: Callable[[list[int]], Iterable[T]],
    write: Callable[[Path, T], object],
) -> list[T]:
    """What each file holds. `compute` gets the places of those that are absent, or that `read` finds damaged."""
    found, missing = {}, []
    for path, place in {path: place for place, path in enumerate(paths)}.items():
        try:
            found[path] = read(path)
        except Exception:  # damage shows in as many ways as there are decoders
            missing.append(place)
    for place, value in zip(missing, compute(missing) if missing else (), strict=True):
        with atomic(paths[place]) as scratch:
            write(scratch, value)
        found[paths[place]] = value
    return [found[path] for path in paths]


def remembered(what: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """A digest that follows from these files, computed again only when one of them has been touched."""

    def read(path: Path) -> str:
        value, check = path.read_text().split()
        if check != digest(value):
            raise ValueError("damaged")
        return value

    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]
    path = cache_dir() / "digests" / digest(what, stamps)
    try:
        return cached([path], read, lambda _: [compute()], lambda to, it: to.write_text(f"{it} {digest(it)}"))[0]
    except OSError:  # a cache that cannot be written only costs time
        return compute()


def digest_tensors(tensors: dict[str, torch.Tensor], *before: object) -> str:
    return digest(*before, *(tensors[key] for key in sorted(tensors)))


def digest(*parts: object) -> str:
    """A hash of tensors and JSON values."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            sha.update(f"{part.dtype}{tuple(part.shape)}".encode())
            sha.update(part.detach().cpu().contiguous().numpy().data)
        else:
            sha.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return sha.hexdigest()[:32]

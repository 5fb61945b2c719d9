"""Files that are whole or absent, and names that follow from content."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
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
            return {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], **metadata: str) -> None:
    import safetensors.torch

    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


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

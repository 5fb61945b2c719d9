"""The files of a run's folder: claiming one, writing it, and reading it again.

results.json is written last, so a folder that has one is finished.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

import refine3d

from ..errors import UserError
from ..storage import atomic, digest, digest_tensors, read_tensors, write_tensors, write_text
from ..terminal import say
from . import earlier
from .journal import read_progress
from .predictions import Rows

FORMAT = 3
RESULTS, PROGRESS, PREDICTIONS = "results.json", "progress.pt", "predictions.csv"
SUMMARY, CODE = "summary.png", "method.py"
TENSORS = {name: f"{name}.safetensors" for name in ("tuned", "learned", "classes")}  # by the name of each one's hash
FILES = (*TENSORS.values(), PREDICTIONS, SUMMARY, CODE, PROGRESS, RESULTS)
MARK = ".refine3d"  # says that files of those names are a run's, even if all that describes the run is damaged
EARLIER = "earlier"  # the sub-folder for what the folder held before
SOURCE = Path(refine3d.__file__).read_text(encoding="utf-8")  # now: it may be edited while this process trains

Results = dict[str, Any]
Tensors = dict[str, dict[str, Tensor]]  # by the names in TENSORS


def read_results(folder: Path) -> Results:
    path = folder / RESULTS
    if not path.exists():
        state = "is unfinished. Repeat its `train` command" if (folder / PROGRESS).exists() else "is not a run's folder"
        raise UserError(f"{folder} {state}: it has no {RESULTS}.")
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        if results["format"] > FORMAT:
            raise UserError(f"{path} has format {results['format']}, from a later ReFine3D. Upgrade to open it.")
        return results if results["format"] == FORMAT else earlier.migrated(results)
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged, or ReFine3D did not write it: {error!r}") from error


class Damaged(UserError):
    pass


def hash_of(tensors: dict[str, Tensor]) -> str:
    return digest_tensors(tensors, sorted(tensors))


def read_checked(folder: Path, results: Results) -> Tensors:
    """Each file of tensors that the run has."""
    files = {name: read_tensors(folder / file)[0] for name, file in TENSORS.items() if name in results["hashes"]}
    for name, tensors in files.items():
        if hash_of(tensors) != results["hashes"][name]:
            raise Damaged(f"{folder / TENSORS[name]} is not the file that this run wrote. Restore it, or train again.")
    return files


@contextmanager
def claimed(folder: Path, about: Results) -> Iterator[Results | None]:
    """Hold the folder for the run that `about` describes. Gives that run's results if they are there already."""
    from filelock import FileLock, Timeout

    if not ((folder / MARK).exists() or _held(folder)) and (theirs := _present(folder)):
        raise UserError(f"{folder} has a {theirs[0]} of your own, which a run would replace. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout as error:
            raise UserError(f"Another process is writing to {folder}. Wait, or choose another --out.") from error
        yield _made_ready(folder, about)
        (folder / PROGRESS).unlink(missing_ok=True)


def _present(folder: Path) -> list[str]:
    return [name for name in FILES if (folder / name).exists()]


def _held(folder: Path) -> Results | None:
    """What describes the run in the folder, finished or not."""
    with suppress(Damaged):
        held = read_results(folder) if (folder / RESULTS).exists() else read_progress(folder / PROGRESS)
        return held if held and "identity" in held else None
    return None


def _made_ready(folder: Path, about: Results) -> Results | None:
    held, finished = _held(folder), (folder / RESULTS).exists()
    same = held and held["identity"] == about["identity"]
    damaged = not held or (same and finished and held.get("checksum") != _checksum(folder, held))
    if same and finished and not damaged:
        say(f"{folder} already holds this run.")
        return held
    if held and not same and not _same_command(held, about):
        raise UserError(f"{folder} holds a run with other settings or other data. Choose another --out.")
    if _present(folder) and (finished or not same):
        what = "a run with a damaged or missing file" if damaged else "a run that may be of other code or weights"
        say(f"{folder} held {what}. It is now in {_set_aside(folder)}.")
    for leftover in folder.glob(".partial-*"):
        leftover.unlink()
    (folder / MARK).touch()
    return None


def _same_command(held: Results, about: Results) -> bool:
    """Whether the user asked for the same: no other flag, and no other data. Earlier formats hashed data otherwise."""

    def asked(run: Results) -> object:
        flags = {key: value for key, value in run["setting"].items() if key not in ("precision", "data")}
        return run["seed"], flags, run["hashes"]["data"] if held.get("format") == FORMAT else run["setting"]["data"]

    return "setting" not in held or asked(held) == asked(about)


def _set_aside(folder: Path) -> Path:
    """Copy first and results.json last, then remove in the other order, so that a kill loses nothing."""
    present = _present(folder)
    target = folder / EARLIER / digest([_content(folder / name) for name in present])[:12]
    for name in present:
        with atomic(target / name) as scratch:
            shutil.copyfile(folder / name, scratch)
    for name in reversed(present):
        (folder / name).unlink()
    return target


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(folder: Path, results: Results) -> str:
    """Of the results and of every other file that a finished run has."""
    files = [_content(folder / name) for name in _present(folder) if name not in (PROGRESS, RESULTS)]
    return digest({key: value for key, value in results.items() if key != "checksum"}, files)


def write(folder: Path, results: Results, tensors: Tensors, rows: Rows) -> None:
    from . import plots

    for name, each in tensors.items():
        write_tensors(folder / TENSORS[name], each, refine3d=str(FORMAT))
        results["hashes"][name] = hash_of(each)
    rows.write(folder / PREDICTIONS)
    plots.run_summary(results.get("loss_terms", {}), rows, list(results["classes"]), folder / SUMMARY)
    write_text(folder / CODE, SOURCE)
    results["checksum"] = _checksum(folder, results)
    write_text(folder / RESULTS, json.dumps(results, indent=1) + "\n")

"""What `predict` and `embed` give out: lines, JSON, CSV, pictures and arrays."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..clouds import Cloud
from ..errors import UserError
from ..storage import atomic, digest
from ..terminal import tell
from .inference import Batch, Labelled, Reader
from .predictions import csv_line

FIELDS = ("file", "label", "confidence", "unknown", "up", "dropped", "removed")


def _notes(cloud: Cloud) -> str:
    notes = ["any pose" if cloud.up == "any" else f"{cloud.up} up"]
    notes += ["levelled by its floor"] if cloud.reason == "floor" else []
    notes += ["but that is unsure: give --up"] if cloud.unsure else []
    notes += [f"{cloud.removed:,} points removed"] if cloud.removed else []
    return ", ".join(notes + ([f"{cloud.dropped:,} rows of NaN dropped"] if cloud.dropped else []))


def _one_line(path: object) -> str:
    """A tab or a line break in a name is written as in Python."""
    return re.sub("[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]", lambda found: repr(found[0])[1:-1], str(path))


def print_predictions(answers: Iterable[Labelled], as_json: bool, as_csv: bool, pictures: Path | None) -> None:
    if as_json and as_csv:
        raise UserError("Give --json or --csv, not both.")
    if as_csv:
        tell(csv_line([*FIELDS, *(f"{what}_{axis}" for what in ("center", "size") for axis in "xyz")]))
    for record, cloud in answers:
        if as_json:
            line = json.dumps(record)
        elif as_csv:
            cells = record | {"unknown": json.dumps(record["unknown"])}
            line = csv_line([*map(cells.get, FIELDS), *record["center"], *record["size"]])
        else:
            best, *others = (f"{entry['label']} {entry['confidence']:.0%}" for entry in record["top"][:3])
            best = f"unknown, nearest is {best}" if record["unknown"] else best
            line = f"{_one_line(record['file'])}: {best} (then {', '.join(others)}; {_notes(cloud)})"
        if not tell(line) and not pictures:
            return


def draw(answer: Labelled, place: int, folder: Path) -> None:
    from . import plots

    (record, cloud), file = answer, answer.record["file"]
    name = Path(file).name if file else f"array {place}"
    picture = folder / f"{name}-{digest(str(Path(file or name).resolve()))[:6]}.png"
    title = f"{name} ({'unknown; ' * record['unknown']}{_notes(cloud)})"
    plots.prediction(cloud.points[:, :3], cloud.debris, record["top"], title, picture)


def write_embeddings(reader: Reader, embedded: Iterable[tuple[Batch, np.ndarray]], out: Path) -> None:
    """The row of a file that cannot be read is NaN, so that every other row keeps its place."""
    if out.suffix != ".npy" or out.resolve() in {path.resolve() for path in reader.sources if isinstance(path, Path)}:
        raise UserError(f"--out must be a .npy file and none of the inputs, but it is {out}.")
    rows: dict[int, np.ndarray] = {}
    for batch, z in embedded:
        rows |= dict(zip(batch.places, z, strict=True))
        for place, file, cloud in zip(batch.places, batch.files, batch.clouds, strict=True):
            tell(f"{place}\t{_one_line(file)}\t{_notes(cloud)}")
    if rows:
        absent = np.full_like(next(iter(rows.values())), np.nan)
        with atomic(out) as scratch:
            np.save(scratch, np.stack([rows.get(place, absent) for place in range(len(reader.sources))]))

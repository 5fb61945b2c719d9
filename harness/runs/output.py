"""What `predict` and `embed` give out: lines, JSON, CSV, pictures and arrays."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..clouds import Cloud
from ..errors import UserError
from ..storage import atomic, digest
from ..terminal import tell
from .inference import Labelled, Labelling, Reader
from .predictions import csv_line

FIELDS = ("file", "label", "confidence", "unknown", "up", "dropped", "removed")


def _notes(cloud: Cloud) -> str:
    notes = [f"{cloud.up} up" + (", levelled by its floor" if cloud.reason == "floor" else "")]
    notes += [f"{cloud.removed:,} points removed"] if cloud.removed else []
    return ", ".join(notes + ([f"{cloud.dropped:,} rows of NaN dropped"] if cloud.dropped else []))


def print_predictions(answers: Iterable[Labelled], config: Labelling) -> None:
    if config.json and config.csv:
        raise UserError("Give --json or --csv, not both.")
    if config.csv:
        tell(csv_line([*FIELDS, *(f"{what}_{axis}" for what in ("center", "size") for axis in "xyz")]))
    for record, cloud in answers:
        path, top = Path(record["file"]), record["top"]
        if config.json:
            line = json.dumps(record)
        elif config.csv:
            cells = record | {"unknown": json.dumps(record["unknown"])}
            line = csv_line([*map(cells.get, FIELDS), *record["center"], *record["size"]])
        else:
            best, *others = (f"{entry['label']} {entry['confidence']:.0%}" for entry in top[:3])
            best = f"unknown, nearest is {best}" if record["unknown"] else best
            line = f"{path}: {best} (then {', '.join(others)}; {_notes(cloud)})"
        if config.pictures:
            from . import plots

            picture = config.pictures / f"{path.name}-{digest(str(path.resolve()))[:6]}.png"
            title = f"{path.name} ({'unknown; ' * record['unknown']}{_notes(cloud)})"
            plots.prediction(cloud.points[:, :3], cloud.debris, top, title, picture)
        if not tell(line) and not config.pictures:
            return


def write_embeddings(reader: Reader, encode: Callable[[Tensor], Tensor], out: Path) -> None:
    """The row of a file that cannot be read is NaN, so that every other row keeps its place."""
    if out.suffix != ".npy" or out.resolve() in {path.resolve() for path in reader.sources if isinstance(path, Path)}:
        raise UserError(f"--out must be a .npy file and none of the inputs, but it is {out}.")
    rows: dict[int, np.ndarray] = {}
    for batch in reader.batches(torch.device("cpu")):
        rows |= dict(zip(batch.places, encode(batch.objects.clouds).cpu().numpy(), strict=True))
        for place, file, cloud in zip(batch.places, batch.files, batch.clouds, strict=True):
            tell(f"{place}\t{file}\t{_notes(cloud)}")
    if rows:
        absent = np.full_like(next(iter(rows.values())), np.nan)
        with atomic(out) as scratch:
            np.save(scratch, np.stack([rows.get(place, absent) for place in range(len(reader.sources))]))

"""A user's own data as a table of files, and the one place where a CSV of names is read."""

import csv
import re
from pathlib import Path

from ..errors import UserError
from ..terminal import say
from .listing import SPLITS, Listing, gather
from .prompts import key

COLUMNS = ["file", "label", "split", "group"]


def read_rows(path: Path, needed: list[str]) -> list[dict[str, str]]:
    """The rows under the first that names the `needed` columns. Every cell is text, so `NA` and `007` stay."""
    import pandas

    options = {"sep": None, "engine": "python", "header": None, "skipinitialspace": True, "encoding": "utf-8-sig"}
    wanted = f"a first line that names the columns {' and '.join(needed)}"
    try:
        table = pandas.read_csv(path, dtype=str, na_filter=False, **options).fillna("")
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"Cannot read {path}: {error}. It must be a UTF-8 CSV, with {wanted}.") from error
    rows = ([re.sub(r"^'(?='*[=+\-@])", "", cell.strip()) for cell in row] for row in table.to_numpy())
    header = next((names for row in rows if {*needed} <= {*(names := [cell.lower() for cell in row])}), None)
    if not header:
        raise UserError(f"{path} needs {wanted}.")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Keep one.")
    return [dict(zip(header, row, strict=True)) for row in rows if any(row)]


def read_table(path: Path) -> Listing:
    """Paths start at the table's folder. A row without a split is for training, unless another row says train."""
    if not (rows := read_rows(path, COLUMNS[:2])):
        raise UserError(f"{path} lists no files. Give each a row.")
    if unused := [name for name in rows[0] if name and name not in COLUMNS]:
        say(f"Not used in {path}: {', '.join(unused)}. The columns that count are {', '.join(COLUMNS)}.")
    stated = [SPLITS.get(key(row.get("split", ""))) for row in rows]
    splits = SPLITS if "train" in stated else SPLITS | {"": "train"}
    files: dict[str, tuple[str, str, str | None]] = {}
    sides: dict[str | None, str] = {}
    for row in rows:
        file = Path(row["file"].replace("\\", "/")).as_posix()
        split, group = splits.get(key(row.get("split", ""))), key(row.get("group", "")) or None
        where = f"In {path}, the row {', '.join(row.values())!r}"
        if not (path.parent / file).is_file():
            raise UserError(f"{where} names no file. Give a path from {path.absolute().parent}, with its extension.")
        if not row["label"]:
            raise UserError(f"{where} has no label. Give it one, or remove it.")
        if not split:
            raise UserError(f"{where} needs train, val or test as its split.")
        if files.setdefault(file, (row["label"], split, group)) != (row["label"], split, group):
            raise UserError(f"{where} is at odds with an earlier one for that file. Keep one.")
        if group and sides.setdefault(group, split) != split:
            raise UserError(f"{where} puts its group in {split}, but it is in {sides[group]} too. Give it one split.")
    return gather(str(path), path.parent, files)

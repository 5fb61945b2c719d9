"""Points as rows of text, the way scanners, scripts and spreadsheets write them. This finds the layout; pandas reads."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

import numpy as np

from .errors import UserError
from .shapes import COLOR_NAMES, Shape, check_complete, check_size, from_columns, from_fields

DELIMITERS = ";\t|, "  # the comma comes late because it may be a decimal mark
COMMENT = re.compile(r"\s*(#|//|%)")
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
UNIT = re.compile(r"\s*(\([^)]*\)|\[[^]]*\])|[_ /](mm|cm|m|ft)\b")
AXIS = re.compile(r"(?:(?:p|pos|position|point|coord|coordinate)[\W_]?)?([xyz])(?:[\W_]?(?:pos|coord)\w*)?")
ALIASES = {
    **{"easting": "x", "northing": "y", "elevation": "z", "height": "z"},
    **{"points:0": "x", "points:1": "y", "points:2": "z"},
}


def read_table(path: Path) -> Shape:
    import pandas as pd

    check_size(points=path.read_bytes().count(b"\n") - 100)  # less a generous header
    text = read_text(path)
    delimiter, first, start = _find_rows(text)
    preamble, body = text[:start], text[start:]
    last = _split(body.rstrip().rpartition("\n")[2], delimiter)
    if not body.endswith("\n") and len(last) < len(first) and NUMBER.match(last[0] + "0"):
        raise UserError(f"it is truncated: its last row has {len(last)} of {len(first)} columns")

    try:
        table = pd.read_csv(
            io.BytesIO(("\n" * preamble.count("\n") + _plain(body, delimiter)).encode()),  # line numbers stay true
            sep=r"\s+" if delimiter == " " else delimiter,
            header=None,
            comment="#",
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise UserError(f"its rows do not line up: {str(error).rpartition(': ')[2].strip()}") from None

    def column(index: int) -> np.ndarray:
        values = table[index].to_numpy()
        if values.dtype == object:
            words = table[index].dropna()
            for word in words[pd.to_numeric(words, errors="coerce").isna()]:
                if word.strip() and not NUMBER.fullmatch(word.strip()):
                    raise UserError(f"{word!r} in column {index + 1} is not a number")
            values = pd.to_numeric(table[index], errors="coerce").to_numpy()
        return values.astype(np.float64)

    if count := re.search(r"^\s*(\d+)[\s,;]*\Z", preamble, re.MULTILINE):
        check_complete(len(table), int(count[1]))
    numeric = [index for index, field in enumerate(first) if NUMBER.fullmatch(field)]
    if names := _find_names(preamble, delimiter, len(first), len(numeric)):
        wanted = {*"xyz"}.union(*COLOR_NAMES)
        return from_fields({name: column(index) for index, name in enumerate(names) if name in wanted})
    columns = np.column_stack([column(index) for index in numeric])
    return from_columns(columns, (4, 3)) if path.suffix.lower() == ".pts" else from_columns(columns)


def read_text(path: Path) -> str:
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text[:4096]:
        raise UserError("it is binary or UTF-16, not plain text; save it as UTF-8")
    return text


def _split(line: str, delimiter: str) -> list[str]:
    """The fields of one line, less empty ones at its end."""
    line = line.partition("#")[0].rstrip().rstrip(delimiter)
    line = " ".join(line.split()) if delimiter == " " else line
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))] or [""]


def _find_rows(text: str) -> tuple[str, list[str], int]:
    """The delimiter, the fields of a typical row, and the offset of the first row."""
    lines = (line for line in re.finditer(r".+", text[:1_000_000]) if not COMMENT.match(line[0]))
    head = list(islice((line for line in lines if re.search(r"\d|nan", line[0], re.IGNORECASE)), 24))
    rows = []
    for line in head:
        for delimiter in filter(line[0].__contains__, DELIMITERS):
            fields = _split(line[0], delimiter)
            numeric = tuple(index for index, field in enumerate(fields) if NUMBER.fullmatch(field))
            if len(numeric) >= 3:
                rows.append(((delimiter, numeric), fields, line.start()))
                break
    if not rows:
        raise UserError("it has no rows of three or more numbers (x, y and z)")
    layouts = [layout for layout, _, _ in rows]
    usual = max(layouts, key=layouts.count)
    rows = [row for row in rows if row[0] == usual]
    numbered = [field for field in rows[0][1] if field]
    if len(rows) > 1 and numbered == list(map(str, range(len(numbered)))) and "." in "".join(rows[1][1]):
        del rows[0]  # pandas heads unnamed columns 0, 1, 2
    return usual[0], rows[0][1], rows[0][2]


def _plain(body: str, delimiter: str) -> str:
    """The rows with `#` as the only comment mark and `.` as the only decimal mark."""
    if "//" in body or "%" in body:
        body = re.sub(r"\n[ \t]*(//|%)", "\n#", body)
    if delimiter == ",":
        return re.sub(r'"([-+]?\d+),(\d+([eE][-+]?\d+)?)"', r"\1.\2", body) if '"' in body else body
    if "," in body and (comma := re.search(r"\d+,\d+", body)):
        if "." in body and (point := re.search(r"\d+\.\d+", body)):
            raise UserError(f"it mixes decimal marks, as in {comma[0]} and {point[0]}; use one, and no digit groups")
        return body.replace(",", ".")
    return body


def _find_names(preamble: str, delimiter: str, width: int, numeric: int) -> list[str] | None:
    """The columns' names, if a line above the rows names x, y and z."""
    unclear = None
    for line in reversed(preamble.lower().split("\n")):
        header = UNIT.sub("", re.sub(r"^\s*[#/%]+(?=\s*\w)", "", line))
        fields = _split(header.replace("#", "n"), delimiter if delimiter in header else "," if "," in header else " ")
        names = [axis[1] if (axis := AXIS.fullmatch(field)) else field for field in fields]
        names = [name if ALIASES.get(name) in names else ALIASES.get(name, name) for name in names]
        if set(names) >= set("xyz"):
            if len(names) == width and sum(name in set("xyz") for name in names) == 3:
                return names
            if not COMMENT.match(line):
                raise UserError(f"its header {line.strip()!r} does not fit rows of {width} columns with one x, y and z")
        elif len(names) == width and not COMMENT.match(line) and not names[-1][-1:].isdigit():
            unclear = line if numeric > 3 or {"x", "lat", "latitude"} & set(names) else unclear
    if unclear:
        raise UserError(f"its header {unclear.strip()!r} does not say which columns are x, y and z; name them so")
    return None

"""Points as rows of text, as scanners, scripts and spreadsheets write them. This finds the layout; pandas reads."""

import csv
import io
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from .shapes import COLOR_NAMES, Shape, check_complete, check_size, from_columns, from_fields

DELIMITERS = ";\t|, "  # the comma comes late because it may be a decimal mark
COMMENT = re.compile(r"\s*(#|//|%)")
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity|nan|n/?a|null)", re.IGNORECASE)
UNIT = re.compile(r"\s*(\([^)]*\)|\[[^]]*\])|[_ /](mm|cm|m|ft)\b")
AXIS = re.compile(r"(?:(?:p|pos|position|point|coord|coordinate)[\W_]?)?([xyz])(?:[\W_]?(?:pos|coord)\w*)?")
ALIASES = {
    **{"easting": "x", "northing": "y", "elevation": "z", "height": "z"},
    **{"points:0": "x", "points:1": "y", "points:2": "z"},
}


def read_table(path: Path) -> Shape:
    check_size(points=path.read_bytes().count(b"\n") - 100)  # less a generous header
    text = read_text(path)
    delimiter, typical, start = _find_rows(text)
    preamble = text[:start]
    last = _split(text[text.rfind("\n") + 1 :], delimiter)
    if len(last) < len(typical) and NUMBER.match(last[0]):
        raise UserError(f"it is truncated: its last row has {len(last)} of {len(typical)} columns")
    table = _parse(_plain(text[start:], delimiter), delimiter, lines_above=preamble.count("\n"))
    if count := re.search(r"^\s*(\d+)[\s,;]*\Z", preamble, re.MULTILINE):
        check_complete(len(table), int(count[1]))

    numeric = [i for i, field in enumerate(typical) if NUMBER.fullmatch(field) or (not field and table[i].count())]
    if names := _find_names(preamble, delimiter, range(len(typical), table.shape[1] + 1), len(numeric)):
        wanted = set("xyz").union(*COLOR_NAMES)
        return from_fields({name: _numbers(table, i) for i, name in enumerate(names) if name in wanted})
    columns = np.column_stack([_numbers(table, i) for i in numeric])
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


def _numeric(fields: list[str]) -> tuple[int, ...]:
    return tuple(index for index, field in enumerate(fields) if NUMBER.fullmatch(field))


def _find_rows(text: str) -> tuple[str, list[str], int]:
    """The delimiter and the fields of a typical row, by a vote of the first lines, and the offset of the first row."""
    lines = (line for line in re.finditer(r".+", text) if not COMMENT.match(line[0]) and NUMBER.search(line[0]))
    head = list(islice(lines, 32))
    votes, examples = [], {}
    for line in head:
        for delimiter in filter(line[0].__contains__, DELIMITERS):
            fields = _split(line[0], delimiter)
            if len(numeric := _numeric(fields)) >= 3:
                votes.append((delimiter, numeric))
                examples[delimiter, numeric] = fields
                break
    if not votes:
        raise UserError("it does not start with rows of three or more numbers (x, y and z)")
    delimiter, numeric = max(examples, key=votes.count)
    typical = examples[delimiter, numeric]

    def is_row(line: re.Match[str]) -> bool:
        """Damaged rows count too, so that they are reported and not passed over as titles."""
        fields = _split(line[0], delimiter)
        if re.fullmatch(r",?0,1,2(,3)?(,4)?(,5)?(,[6-9])*", ",".join(fields)) and "." in "".join(typical):
            return False  # pandas heads unnamed columns 0, 1, 2
        return len(fields) == len(typical) and len(set(numeric).intersection(_numeric(fields))) >= 2

    return delimiter, typical, next(filter(is_row, head)).start()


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


def _parse(rows: str, delimiter: str, lines_above: int) -> Any:
    import pandas as pd

    file = io.BytesIO(b"\n" * lines_above + rows.encode())  # so that pandas reports the file's own line numbers
    separator = r"\s+" if delimiter == " " else delimiter
    try:
        return pd.read_csv(file, sep=separator, header=None, comment="#", skipinitialspace=True)
    except pd.errors.ParserError as error:
        raise UserError(f"its rows do not line up: {str(error).rpartition(': ')[2].strip()}") from None


def _numbers(table: Any, index: int) -> np.ndarray:
    try:
        return table[index].to_numpy(np.float64, na_value=np.nan)
    except ValueError as error:
        raise UserError(f"{str(error).partition(': ')[2]} in column {index + 1} is not a number") from None


def _find_names(preamble: str, delimiter: str, widths: range, numeric: int) -> list[str] | None:
    """The columns' names, if a line above the rows names x, y and z. Other names will do for just three numbers."""
    unclear = None
    for line in reversed(preamble.lower().split("\n")):
        header = UNIT.sub("", re.sub(r"^\s*[#/%]+(?=\s*\w)", "", line))
        fields = _split(header.replace("#", "n"), delimiter if delimiter in header else "," if "," in header else " ")
        names = [axis[1] if (axis := AXIS.fullmatch(field)) else field for field in fields]
        names = [name if ALIASES.get(name) in names else ALIASES.get(name, name) for name in names]
        if set(names) >= set("xyz"):
            if len(names) in widths and sum(name in set("xyz") for name in names) == 3:
                return names
            if not COMMENT.match(line):
                raise UserError(f"its header {line.strip()!r} does not fit {widths[0]} columns with one x, y and z")
        elif len(names) in widths and not COMMENT.match(line) and not names[-1][-1:].isdigit():
            unclear = line if numeric > 3 or {"x", "lat", "latitude"} & set(names) else unclear
    if unclear:
        raise UserError(f"its header {unclear.strip()!r} does not say which columns are x, y and z; name them so")
    return None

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
MARKS = ("#", "//", "%")
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity|nan|#?n/?a|null)", re.IGNORECASE)
DECIMAL = re.compile(r"\.(?!\d{3}\b)\d|(\d{4}|\b0)\.\d")  # a point that cannot stand between digit groups
UNIT = re.compile(r"\s*(\([^)]*\)|\[[^]]*\])|[_ /](mm|cm|m|ft)\b")
AXIS = re.compile(r"(?:(?:p|pos|position|point|coord|coordinate)[\W_]?)?([xyz])(?:[\W_]?(?:pos|coord)\w*)?")
SURVEY = {"x": ["easting", "east", "e"], "y": ["northing", "north", "n"], "z": ["elevation", "elev", "height", "h"]}
ALIASES = {name: axis for i, axis in enumerate("xyz") for name in (*SURVEY[axis], f"points:{i}")}
SUMMARY = re.compile(r'(?i)(\n"?((grand |sub)?totals?|sum|mean|average|median|min|max|std|count)\b.*){1,8}\s*\Z')
WANTED = set("xyz").union(*COLOR_NAMES)


def read_text(path: Path) -> str:
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text[:4096]:
        raise UserError("it is binary or UTF-16, not plain text; save it as UTF-8")
    return text


def read_table(path: Path) -> Shape:
    text = read_text(path)
    check_size(text.count("\n") - 100)  # less a generous header
    delimiter, typical, start = _find_rows(text)
    above, rows = text[:start].split("\n")[:-1], _plain(text[start:], delimiter)
    if not SUMMARY.match("\n" + typical[0]):  # a spreadsheet's last rows, unless such words name the points
        rows = rows[:-2000] + SUMMARY.sub("\n", rows[-2000:])
    counted = any(line.strip().isdecimal() for line in above)
    if path.suffix.lower() != ".pts" and counted and re.search(r"\n *\d+ *\n", rows):
        raise UserError("it has several counted blocks, such as frames; save one, or name it .pts to join them")
    last = _split(rows[rows.rfind("\n") + 1 :], delimiter)
    if len(last) <= max(_numeric(typical)) and NUMBER.match(last[0]):
        raise UserError(f"it is truncated: its last row has {len(last)} of {len(typical)} columns")

    def interpret(rows: str) -> Shape:
        table = _parse(rows, delimiter, above)
        numeric = [i for i, field in enumerate(typical) if NUMBER.fullmatch(field) or (not field and table[i].count())]
        indexed = 0 not in numeric or (table[0].dropna().is_unique and typical[0].isdecimal())
        names, up = _find_names(above, delimiter, range(len(typical), table.shape[1] + 1), len(numeric), indexed)
        if names:
            return from_fields({name: _numbers(table, i) for i, name in enumerate(names) if name in WANTED}, up)
        if "." not in rows and (padded := re.search(r"\d+[, ]0\d+", rows[:100_000])):
            raise UserError(f"{padded[0]!r} looks like one number cut in two; use decimal points and no digit groups")
        if any(line.startswith(delimiter + "0") and _counts_columns(_split(line, delimiter)) for line in above):
            numeric = [i for i in numeric if i]  # pandas' index
        if len(numeric) < 3:
            raise UserError("it has fewer than three columns of numbers beside its index")
        colors = {".pts": (4, 3), ".xyzn": ()}.get(path.suffix.lower(), (3, 4, 6))
        return from_columns(np.column_stack([_numbers(table, i) for i in numeric]), colors)

    shape = interpret(rows)
    if "." in rows and not DECIMAL.search(rows[:1_000_000]):  # 1.234 may be 1234, which must change only the unit
        grouped = interpret(rows.replace(".", ""))
        if not np.allclose(grouped.points, 1000 * shape.points, equal_nan=True):
            raise UserError("its numbers like 1,234 may have digit groups; save them without, or to four decimals")
    return shape


def _split(line: str, delimiter: str) -> list[str]:
    """The fields of one line, less empty ones at its end."""
    line = " ".join(line.split()) if delimiter == " " else line.rstrip().rstrip(delimiter)
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))] or [""]


def _numeric(fields: list[str]) -> tuple[int, ...]:
    return tuple(index for index, field in enumerate(fields) if NUMBER.fullmatch(field))


def _uncomment(line: str, delimiter: str) -> str:
    """The line less its comment. A # that is followed by a row's numbers is part of the point's name."""
    if line.lstrip().startswith(("//", "%", "# " if delimiter == " " else "##")):
        return ""
    for kept in re.split(r"(?<=[\s\d])#", line)[0], line:
        if len(_numeric(_split(kept, delimiter))) >= 3:
            return kept
    return "" if line.lstrip().startswith("#") else line


def _find_rows(text: str) -> tuple[str, list[str], int]:
    """The delimiter and the fields of a typical row, by a vote of the first lines, and the offset of the first row."""
    head, votes, examples = [], [], {}
    for line in islice(re.finditer(r".+", text), 10_000):
        head.append(line)
        for delimiter in filter(line[0].__contains__, DELIMITERS):
            fields = _split(_uncomment(line[0], delimiter), delimiter)
            if len(numeric := _numeric(fields)) >= 3:
                votes.append((delimiter, numeric))
                examples[delimiter, numeric] = fields
                break
        if len(votes) == 32:
            break
    if not votes:
        raise UserError("it does not start with rows of three or more numbers (x, y and z)")
    delimiter, numeric = max(examples, key=votes.count)
    typical = examples[delimiter, numeric]

    def is_row(line: re.Match[str]) -> bool:
        """Damaged rows count too, so that they are reported and not passed over as titles."""
        fields = _split(_uncomment(line[0], delimiter), delimiter)
        damaged = len(fields) == len(typical) and len(set(numeric).intersection(_numeric(fields))) >= 2
        return (_numeric(fields) == numeric or damaged) and not _counts_columns(fields)

    return delimiter, typical, next(filter(is_row, head), head[0]).start()


def _counts_columns(fields: list[str]) -> bool:
    """Whether they are the 0, 1, 2 that pandas puts above unnamed columns, after the index's heading if any."""
    numbers = fields if NUMBER.fullmatch(fields[0]) else fields[1:]
    return len(numbers) >= 3 and numbers == [str(i) for i in range(len(numbers))]


def _plain(rows: str, delimiter: str) -> str:
    """The rows without comments, and with `.` as the only decimal mark."""
    if any(mark in rows for mark in MARKS):
        rows = re.sub(r"(?m)^[^#/%\n]*+[#/%].*", lambda line: _uncomment(line[0], delimiter), rows)
    if delimiter == ",":
        return re.sub(r'"([-+]?\d+),(\d+([eE][-+]?\d+)?)"', r"\1.\2", rows) if '"' in rows else rows
    if "," in rows and (comma := re.search(r"\d+,\d+", rows)):
        if "." in rows and (point := re.search(r"\d+\.\d+", rows)):
            raise UserError(f"it mixes decimal marks, as in {comma[0]} and {point[0]}; use one, and no digit groups")
        return rows.replace(",", ".")
    return rows


def _parse(rows: str, delimiter: str, above: list[str]) -> Any:
    """The rows as a table. Lines of numbers above them may be rows too damaged to tell, so each becomes NaN."""
    import pandas as pd

    file = io.BytesIO(b"\n" * len(above) + rows.encode())  # so that pandas reports the file's own line numbers
    try:
        table = pd.read_csv(file, sep=r"\s+" if delimiter == " " else delimiter, header=None, skipinitialspace=True)
    except pd.errors.ParserError as error:
        detail = str(error).rpartition(": ")[2].strip()
        raise UserError(f"its rows do not line up ({detail}); give them all the same columns") from None
    lines = [_split(line, delimiter) for line in above if line.strip() and not line.lstrip().startswith(MARKS)]
    strays = sum(len(_numeric(line)) > max(1, len(line) / 2) and not _counts_columns(line) for line in lines)
    if lines and len(lines[-1]) == 1 and lines[-1][0].isdecimal():
        check_complete(len(table), int(lines[-1][0]))
    return table.reindex(range(-strays, len(table)))


def _numbers(table: Any, index: int) -> np.ndarray:
    try:
        return table[index].replace("^#", np.nan, regex=True).to_numpy(np.float64, na_value=np.nan)
    except ValueError as error:
        raise UserError(f"{str(error).partition(': ')[2]} in column {index + 1} is not a number") from None


def _find_names(above: list[str], delimiter: str, widths: range, numeric: int, indexed: bool) -> tuple[list[str], Any]:
    """The columns' names, if a line names x, y and z, and the up axis they imply. Any will do for three numbers."""
    unclear = None
    for line in map(str.lower, reversed(above)):
        header, comment = UNIT.sub("", re.sub(r"^\s*[#/%]+(?=\s*\w)", "", line)), line.lstrip().startswith(MARKS)
        fields = _split(header, delimiter if delimiter in header else "," if "," in header else " ")
        names = [axis[1] if (axis := AXIS.fullmatch(field)) else field for field in fields]
        names = [name if ALIASES.get(name) in names else ALIASES.get(name, name) for name in names]
        if set(names) >= set("xyz"):
            survey = any(field in SURVEY.get(name, ()) for field, name in zip(fields, names, strict=True))
            if indexed and len(names) == widths[0] - 1:  # pandas and R give their index no heading
                names.insert(0, "")
            if len(names) in widths and sum(name in set("xyz") for name in names) == 3:
                return names, "z" if survey else None
            if not comment:
                raise UserError(f"its header {line.strip()!r} does not fit {widths[0]} columns with one x, y and z")
        elif len(names) in widths and not comment and not names[-1][-1:].isdigit():
            unclear = line if numeric > 3 or {"x", "lat", "latitude"} & set(names) else unclear
    if unclear:
        raise UserError(f"its header {unclear.strip()!r} does not say which columns are x, y and z; name them so")
    return [], None

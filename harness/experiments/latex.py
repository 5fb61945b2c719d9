"""A table for a paper of your own: methods as rows, data sets as columns, and the best of each column in bold."""

import re
import unicodedata
from typing import NamedTuple

SPECIAL = {each: "\\" + each for each in "#$%&_{}"}
SPECIAL |= {each: f"{{{each}}}" for each in "[]*"}  # or the line break or rule before a row would take them as options
SPECIAL |= {"±": r"$\pm$", "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
SPECIAL |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\`{}", '"': r"\texttt{\char34}"}
SPECIAL |= {letter: f"\\{name}{{}}" for letter, name in zip("ßæœøł", ["ss", "ae", "oe", "o", "l"], strict=True)}
SPECIAL |= {letter: f"\\{name}{{}}" for letter, name in zip("ÆŒØŁ", ["AE", "OE", "O", "L"], strict=True)}
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


class Score(NamedTuple):
    mean: float
    spread: float | None  # None for one seed
    published: float | None
    note: str


def escaped(text: str) -> str:
    """In ASCII, so that any engine compiles it. A character that LaTeX's own fonts lack is given by its number."""

    def one(character: str) -> str:
        parts = unicodedata.normalize("NFD", character)
        if parts[0].isascii() and parts[0].isalpha() and parts[1:] in ACCENTS:
            return f"\\{ACCENTS[parts[1:]]}{{{parts[0]}}}"
        return SPECIAL.get(character, character if " " <= character <= "~" else f"{{[U+{ord(character):04X}]}}")

    return re.sub("-(?=-)", "-{}", "".join(map(one, unicodedata.normalize("NFC", " ".join(text.split())))))


def table(caption: str, rows: list[str], columns: dict[str, dict[str, Score]]) -> str:
    """`columns` holds each one's scores by row. The paper's figures follow in a row of their own, and never win."""

    def cell(column: dict[str, Score], row: str) -> str:
        if not (score := column.get(row)):
            return "--"
        best = len(column) > 1 and round(score.mean, 2) == max(round(each.mean, 2) for each in column.values())
        mean = rf"\textbf{{{score.mean:.2f}}}" if best else f"{score.mean:.2f}"
        return mean + (rf" $\pm$ {score.spread:.2f}" if score.spread is not None else "") + score.note

    def line(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    body = []
    for row in rows:
        body.append(line(escaped(row), *(cell(column, row) for column in columns.values())))
        if any(theirs := [column[row].published if row in column else None for column in columns.values()]):
            body.append(line(r"\quad\emph{published}", *(rf"\emph{{{each:.2f}}}" if each else "" for each in theirs)))
    lines = [r"\begin{table}\centering  % needs \usepackage{booktabs,graphicx}", rf"\caption{{{escaped(caption)}}}"]
    lines += [r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{l{'c' * len(columns)}}}", r"\toprule", line("Method", *map(escaped, columns))]
    return "\n".join([*lines, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", r"\end{table}"])

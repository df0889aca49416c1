"""One table as text, Markdown, CSV or LaTeX. A name stays text in each."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pylatexenc.latexencode import unicode_to_latex

from onefile_tools.report.runs import printable
from utils.events import markdown_text

Table = list[list[Any]]  # its first row is the header


def number(value: float) -> str:
    return "none" if math.isnan(value) else f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def as_markdown(table: Table) -> str:
    rows = ["| " + " | ".join(markdown_text(printable(cell)) for cell in row) + " |" for row in table]
    return "\n".join([rows[0], "|" + "---|" * len(table[0]), *rows[1:]])


def as_columns(table: Table) -> str:
    cells = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_latex(table: Table, text_columns: int) -> str:
    """A `tabular` for the package booktabs. The columns after the first `text_columns` hold numbers."""

    def text(cell: Any) -> str:
        escaped = unicode_to_latex(printable(cell), unknown_char_policy="keep", unknown_char_warning=False)
        escaped = re.sub(r"-(?=-)|[!?](?=`)", r"\g<0>{}", escaped).replace("|", r"{\textbar}")  # as TeX would join them
        return "{}" * escaped.lstrip().startswith(("[", "*", "(")) + escaped  # or the command before would take it

    def line(row: list[Any]) -> str:
        numbers = [re.sub(r"(?<![\w-])-(?=\d)", "$-$", text(cell)) for cell in row[text_columns:]]
        return " & ".join([*map(text, row[:text_columns]), *numbers]) + r" \\"

    columns = "l" * text_columns + "r" * (len(table[0]) - text_columns)
    body = [r"\toprule", line(table[0]), r"\midrule", *map(line, table[1:]), r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would take these for the start of a formula
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
        return "" if value is None or math.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)

"""What a column's cells mean. Each is read one way, or named with its line. What is missing is NaN."""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from utils.errors import UserError

HALF_WRITTEN = "(half written)"  # stands for a cell that may have been cut short
WORDS = {"on": 1.0, "off": 0.0, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")  # as 1,013 or 1.013,25
PLAIN_NUMBERS = re.compile(r"[-+.,\deE\n]*")
FAR, FAR_IF_LONE, FAR_IF_USUAL = 5, 100, 1  # times the range of the rest of the column
USUAL_MARKS = np.array([999, 999.9, 9999, 9999.9, 99999, 999999, 32767, 32768, 65535], np.float32)


class Cell(NamedTuple):
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.text!r} on line {self.line:,}"


def plain(text: str) -> str:
    return " ".join(text.replace("\ufeff", "").strip('"').casefold().split())


@lru_cache(4096)
def number(text: str, decimal: str | None = None) -> tuple[float, str]:
    """Its value, and how it is written: as a word, or with a decimal mark, which a ? follows if it may not be one."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if (word := text.casefold()) in WORDS:
        return WORDS[word], "word"
    doubt = ""
    if grouped := GROUPED.fullmatch(text):
        if grouped[1] in ".," and len(re.findall("[.,]", text)) == 1 and decimal in (None, grouped[1]):
            doubt = "" if decimal else "?"
        else:
            text = text.replace(grouped[1], "")
    with suppress(ValueError):
        mark = "," if "," in text else "." if "." in text else ""
        if math.isfinite(value := float(text.replace(",", ".").replace("_", " "))):
            return value, mark and mark + doubt
    return math.nan, "unread" if text else ""


def distance(earlier: Sequence[str], later: Sequence[str]) -> float:
    """How far the later cells usually are from the nearest earlier one. Text that is new is infinitely far."""
    gaps = abs(np.subtract.outer(*([number(text)[0] for text in cells] for cells in (later, earlier))))
    nearest = np.min(gaps, axis=1, where=np.isfinite(gaps), initial=np.inf)
    return float(np.median(np.where([text in earlier for text in later], 0, nearest)))


class Column:
    def __init__(self, name: str) -> None:
        self.name, self.read = name, array("d")
        self.first: dict[str, Cell] = {}  # of each way in which cells are written

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        raise NotImplementedError

    def values(self) -> np.ndarray:
        """Once only, so that their memory can be freed."""
        values, self.read = np.frombuffer(self.read), array("d")
        return values


class Numbers(Column):
    """`marks` stand for a missing value. `blank` is the value of an empty cell."""

    def __init__(self, name: str, marks: Sequence[str], decimal: str | None, blank: float = math.nan) -> None:
        super().__init__(name)
        self.decimal = decimal
        self.special = {"": blank} | dict.fromkeys(map(plain, (HALF_WRITTEN, *marks)), math.nan)
        self.marks = [number(mark)[0] for mark in marks if plain(mark) not in WORDS]

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        # Cells that can show no new way of writing are read at once, which is several times as fast.
        text = "\n".join(cells)
        is_known = all(mark not in text or self.first.keys() & {mark, f"{mark}?"} for mark in ".,")
        if is_known and PLAIN_NUMBERS.fullmatch(text):
            with suppress(ValueError):
                if "." not in text or "," not in text:
                    self.read.extend(
                        array("d", map(float, text.replace(",", ".").split("\n") if "," in text else cells))
                    )
                    return
        for line, cell in zip(lines, cells, strict=True):
            if (bare := plain(cell)) in self.special:
                self.read.append(self.special[bare])
                continue
            value, written = number(cell, self.decimal)
            self.read.append(value)
            if written not in self.first:
                self.first[written] = Cell(line, cell)

    def values(self) -> np.ndarray:
        values = super().values()
        with np.errstate(over="ignore"):  # a logger's mark may have been rounded to float32
            rounded = values.astype(np.float32)
            values[np.isin(rounded, np.array(self.marks, np.float32)) | np.isinf(rounded)] = np.nan
        return values


def check_decimal_marks(columns: Sequence[Numbers], delimiter: str) -> None:
    """1,013 is a decimal only where the file shows that its comma is the decimal mark, and so for 1.013."""
    shown = {mark for column in columns for mark in ".," if mark in column.first}
    shown = shown or ({"."} if delimiter in ("", ",") else set())
    for column in columns:
        own = {mark for mark in ".," if mark in column.first}
        if len(own) > 1:
            raise UserError(
                f"the column {column.name} has {column.first['.']} and {column.first[',']}; use one decimal mark"
            )
        for mark in own - {column.decimal} if column.decimal else ():
            raise UserError(f"the column {column.name} has {column.first[mark]}, against --decimal {column.decimal}")
        for mark in ".,":
            if f"{mark}?" in column.first and (own or shown) != {mark}:
                raise UserError(
                    f"in the column {column.name}, {column.first[f'{mark}?']} may have a decimal mark or a mark "
                    "between thousands; give the file's decimal mark as --decimal . or --decimal ,"
                )


def check_for_marks(name: str, values: np.ndarray, lines: np.ndarray, genuine: Sequence[str]) -> None:
    """Refuse a value so far from all others that it may be a logger's mark for a dead sensor."""
    distinct, counts = np.unique(values[np.isfinite(values)].astype(np.float32), return_counts=True)
    if len(distinct) < 2:
        return
    if extremes := min(3, len(distinct) // 4):
        low, high = distinct[[extremes, -1 - extremes]].astype(np.float64)
        spread = high - low
    else:  # a few levels, such as 0 and 100, have no range to judge by
        low = high = float(distinct[counts.argmax()])
        spread = max(abs(low), 99)
    reach = np.where(np.isin(abs(distinct), USUAL_MARKS), FAR_IF_USUAL, np.where(counts > 1, FAR, FAR_IF_LONE)) * spread
    is_far = (distinct < low - reach) | (distinct > high + reach)
    for value in distinct[is_far & ~np.isin(distinct, np.array([number(text)[0] for text in genuine], np.float32))]:
        rows = np.flatnonzero(values.astype(np.float32) == value)
        raise UserError(
            f"the column {name} has {value!s} in {len(rows):,} row(s), first on line {lines[rows[0]]:,}, far outside "
            f"the rest; give it as --missing if it marks a missing value, or else as --not-missing"
        )


class Labels(Column):
    """Equal labels give equal numbers, which count up as they first appear."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.numbers = {"": math.nan, HALF_WRITTEN: math.nan}

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        self.read.extend([self.numbers.setdefault(cell.strip(), len(self.numbers)) for cell in cells])

    def values(self) -> np.ndarray:
        values = super().values()
        is_named = ~np.isnan(values)
        if not (is_named[1:] & is_named[:-1]).any():  # they stand only at the episodes' starts
            return np.cumsum(is_named, dtype=np.float64)
        return values

"""A column of times, as seconds or as its own numbers. A date is read one way in the whole column."""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from onefile_tools.importing.cells import Cell, Column, Numbers, number
from utils.errors import UserError

DATE_AND_CLOCK = re.compile(
    r"\s*(?:(?P<date>[^:]*?\w)[\sT,]+(?:00:00:00 )?)??"  # a spreadsheet's date may come with a midnight of its own
    r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s*(?P<half>[AaPp][Mm])?"
    r"\s*(?:[A-Z]{1,5})?\s*(?:(?P<sign>[-+])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?\s*"
)
ISO_LINES = re.compile(r"(?:\d{4}-\d\d-\d\d[ T]\d\d:[\d:.]+\n)*")
DATES = [mark.join(order) for mark in "-/." for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))]
DATES += ["%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%a, %d %b %Y", "%Y%m%d"]
DATES += [spelling.replace("%Y", "%y") for spelling in DATES if spelling.endswith("%Y")]


def seconds(text: str, spelling: str) -> float:
    with suppress(ValueError):
        time = datetime.strptime(text.strip(), spelling)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return math.nan


def times_like(name: str, cells: Sequence[str], spelling: str | None, decimal: str | None) -> Column:
    """The reader for a column that starts with `cells`."""
    kinds = [number(cell)[1] for cell in cells if cell]
    is_numeric = not spelling and 2 * kinds.count("unread") < len(kinds)
    return Numbers(name, (), decimal) if is_numeric else Times(name, spelling)


class Times(Column):
    """A zone's name is passed over, so a clock that is set back goes back. Its offset, as +01:00, counts."""

    def __init__(self, name: str, spelling: str | None) -> None:
        super().__init__(name)
        self.spelling, self.days = spelling, array("i")  # `read` has the time of day
        self.dates: dict[str, int] = {}  # each one's place in `days`
        self.date_cells: list[Cell] = []

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        if not self.spelling and ISO_LINES.fullmatch("\n".join(cells) + "\n"):  # NumPy reads these ten times as fast
            with suppress(ValueError):
                self.read.frombytes((np.array(cells, "datetime64[us]").astype(np.int64) / 1e6).tobytes())
                self.days.extend([self._day("1970-01-01", lines[0], cells[0])] * len(cells))
                return
        for line, cell in zip(lines, cells, strict=True):
            date, time = ("", seconds(cell, self.spelling)) if self.spelling else split(cell)
            if math.isnan(time) and cell:
                self.first.setdefault("unread", Cell(line, cell))
            self.days.append(self._day(date, line, cell))
            self.read.append(time)

    def _day(self, date: str, line: int, cell: str) -> int:
        if date not in self.dates:
            self.dates[date] = len(self.dates)
            self.date_cells.append(Cell(line, cell))
        return self.dates[date]

    def values(self) -> np.ndarray:
        days = np.frombuffer(self.days, np.intc)
        readings = np.array([[seconds(date, spelling) for date in self.dates] for spelling in DATES])
        rows_read = np.isfinite(readings) @ np.bincount(days)
        best, *others = readings[rows_read == rows_read.max()]
        if not rows_read.max() and "" in self.dates:  # a clock alone
            best[self.dates[""]], others = 0, []
        for other in others:
            if len(set((other - best)[np.isfinite(best)].tolist())) > 1:
                raise UserError(
                    f"the dates in the column {self.name}, as {self.date_cells[np.argmax(other != best)]}, can be read "
                    "with the day or the month first; give --time-format, as '%d/%m/%Y %H:%M:%S'"
                )
        for cell, day in zip(self.date_cells, best, strict=True):
            if np.isnan(day) and cell.text:
                self.first.setdefault("unread", cell)
        return super().values() + best[days]


def split(cell: str) -> tuple[str, float]:
    """Its date, and the seconds since that began."""
    if not (match := DATE_AND_CLOCK.fullmatch(cell)):
        return (cell.strip(), 0.0) if cell.strip() and ":" not in cell else ("", math.nan)
    date, hour, minute, second, half, sign, zone_hour, zone_minute = match.groups("")
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    time = 3600 * hours + 60 * int(minute) + float(second.replace(",", ".") or 0)
    if sign:
        time -= int(f"{sign}1") * (3600 * int(zone_hour) + 60 * int(zone_minute or 0))
    return date, time

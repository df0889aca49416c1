"""A CSV, Excel or Parquet file as the text of its named columns, with an account of every line."""

import csv
import difflib
import glob
import gzip
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from onefile_tools.importing.cells import HALF_WRITTEN, distance, number, plain
from utils.errors import UserError

HEADER_WITHIN, BLOCK, RECENT = 50, 2000, 100  # rows
LASTING = 10  # lines of one other width, which are then no accident
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean", "minimum", "maximum"}

Row = Sequence[str]
Rows = Iterator[tuple[int, Row]]  # with their line numbers


class Table:
    """`wanted` has the names that each column may go by. The header is the line that has most of those columns."""

    def __init__(self, path: Path, wanted: Sequence[Sequence[str]], encoding: str, sheet: str | None) -> None:
        self.path, self.wanted, self.delimiter = path, wanted, ""
        self.lines = 0
        self.left_out: Counter[str] = Counter()  # lines that are no row, by the reason
        self.breaks: list[int] = []  # lines at which rows may be missing
        self.broken: list[int] = []  # those of them that have too many or too few cells
        self.recent: deque[Row] = deque(maxlen=RECENT)
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        is_workbook = path.suffix.lower() in WORKBOOKS
        rows = self._parquet() if is_parquet else self._sheet(sheet) if is_workbook else self._csv(encoding)
        top = list(islice(rows, HEADER_WITHIN))
        if not top:
            raise UserError(f"{path} is empty")
        at = max(range(len(top)), key=lambda at: self._columns_in(top[at][1]))
        self.left_out["headers and titles"] = at + 1
        self._take_header(top[at][1])
        self.names = [top[at][1][place].strip() for place in self.places]  # as the file spells them
        self.rows = chain(top[at + 1 :], rows)
        # Some programs leave out the blank cells at the end of each line, and some add one.
        first = [row for _, row in top[at + 1 : at + 1 + LASTING] if any(row)]
        for width, _ in Counter(len(row) for row in first if not any(row[self.width :])).most_common(1):
            self.widths |= {width} if width > max(self.places) else set()

    def blocks(self) -> Iterator[tuple[list[int], list[Row]]]:
        """Some rows' line numbers, and their cells in each wanted column."""
        lines: list[int] = []
        picked: list[Row] = []
        for line, row in self._data():
            lines.append(line)
            picked.append(self.pick(row))
            if len(lines) == BLOCK:
                yield lines, list(zip(*picked, strict=True))
                lines, picked = [], []
        if lines:
            yield lines, list(zip(*picked, strict=True))

    def _data(self) -> Rows:
        wider: list[tuple[int, Row]] = []
        for line, row in self.rows:
            is_usual = len(row) in self.widths and self.signs.isdisjoint(row) and any(row)
            if not is_usual and self._is_no_row(line, row):
                continue
            is_wider = len(row) > self.width and len(row) not in self.widths
            if wider and not (is_wider and len(row) == len(wider[0][1])):
                self._leave_out_broken(wider)
            if is_wider:
                wider.append((line, row))
                if len(wider) == LASTING:
                    yield from self._with_new_columns(wider)
                    wider = []
            elif len(row) not in self.widths:
                self._leave_out_broken([(line, row)])
            else:
                self.recent.append(row)
                yield line, row
        self._leave_out_broken(wider)

    def _is_no_row(self, line: int, row: Row) -> bool:
        if not any(cell.strip() for cell in row):
            self.left_out["blank"] += 1
            self.breaks += [line] * (len(row) > 1)  # a logger may write a step at which it read nothing
        elif 2 * self._columns_in(row) > len(self.wanted):
            self._take_header(row, f" in its header on line {line:,}")
            self.left_out["headers and titles"] += 1
            self.breaks.append(line)
        elif plain(row[0]).rstrip(":") in TOTALS and not (self.recent and self.recent[-1][0].isalpha()):
            self.left_out["totals"] += 1
            self.breaks.append(line)
        else:
            return False
        return True

    def _leave_out_broken(self, rows: list[tuple[int, Row]]) -> None:
        for line, _ in rows:
            self.left_out["too many or too few cells"] += 1
            self.breaks.append(line)
            self.broken.append(line)
        rows.clear()

    def _with_new_columns(self, wider: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
        """A column that was put in anywhere but at the end would have moved the last one."""
        before = [row[self.width - 1] for row in self.recent if len(row) >= self.width]
        stayed, moved = (distance(before, [row[place] for _, row in wider]) for place in (self.width - 1, -1))
        if not 3 * stayed < moved:
            raise UserError(
                f"from line {wider[0][0]:,} on, {self.path} has {len(wider[0][1])} cells a line, and its header has "
                f"{self.width}; put a header that names them all above that line"
            )
        self.widths.add(len(wider[0][1]))
        return wider

    def _columns_in(self, row: Row) -> int:
        cells = set(map(plain, row))
        return sum(not cells.isdisjoint(map(plain, names)) for names in self.wanted)

    def _take_header(self, header: Row, where: str = "") -> None:
        self.places = [self._find(names, header, where) for names in self.wanted]
        self.width = max(place + 1 for place, name in enumerate(header) if name.strip())
        self.pick, self.widths = itemgetter(*self.places), {self.width, len(header)}
        # Only a row with one of these cells is looked at closely.
        words = {*TOTALS, *(f"{word}:" for word in TOTALS), *chain(*self.wanted), *self.pick(header)}
        words = {word for word in words if number(word)[1] == "unread"}
        self.signs = {spell(word) for word in words for spell in (str, str.lower, str.upper, str.title, str.capitalize)}
        self.recent.clear()

    def _find(self, names: Sequence[str], header: Row, where: str) -> int:
        for name, spell in ((name, spell) for name in names for spell in (str.strip, plain)):
            places = [place for place, known in enumerate(header) if spell(known) == spell(name)]
            if len(places) > 1:
                raise UserError(f"{self.path} has {len(places)} columns called {name}{where}; rename all but one")
            if places:
                return places[0]
        known = {plain(cell): cell.strip() for cell in header}
        nearest = difflib.get_close_matches(plain(names[-1]), known, n=1, cutoff=0.5)
        fix = f"did you mean {known[nearest[0]]}?" if nearest else f"it has {', '.join(header[:20])[:300]}"
        fix = "see --encoding, such as cp1252 or utf-16" if "\\x" in repr(header) else fix
        raise UserError(f"{self.path} has no column {names[-1]}{where}; {fix}")

    def _csv(self, encoding: str) -> Rows:
        is_unfinished, line = False, 1

        def text(file: Iterator[str]) -> Iterator[str]:
            nonlocal is_unfinished
            for self.lines, line in enumerate(file, 1):
                is_unfinished = line[-1] not in "\r\n"
                yield line
                if is_unfinished:  # or the rest of it, written meanwhile, would be a line of its own
                    return

        def columns_with(delimiter: str) -> int:
            return max(map(self._columns_in, csv.reader(top, delimiter=delimiter, skipinitialspace=True)), default=0)

        open_text: Any = gzip.open if self.path.suffix == ".gz" else open
        with open_text(self.path, "rt", encoding=encoding, errors="backslashreplace", newline="") as file:
            top = list(islice(file, HEADER_WITHIN))
            self.delimiter = max(",;\t|", key=columns_with)
            for row in csv.reader(text(chain(top, file)), delimiter=self.delimiter, skipinitialspace=True):
                if self.lines > line:
                    if any(
                        part.count(self.delimiter) >= len(self.wanted) - 1 for part in "".join(row).splitlines()[1:]
                    ):
                        raise UserError(f"a quote on line {line:,} of {self.path} takes in the rows below; close it")
                    self.left_out["further lines of a quoted cell"] += self.lines - line
                if is_unfinished and row and number(row[-1])[1] != "word" and self._may_be_cut_short(row, top):
                    row[-1] = HALF_WRITTEN
                yield line, row
                line = self.lines + 1

    def _may_be_cut_short(self, row: Row, top: list[str]) -> bool:
        """For a last line without a line end, which whole files have too."""
        earlier = self.recent or list(csv.reader(top[-3:-1], delimiter=self.delimiter, skipinitialspace=True))
        return any(len(other) == len(row) and len(other[-1]) > len(row[-1]) for other in earlier) and self.lines > 2

    def _sheet(self, name: str | None) -> Rows:
        from python_calamine import CalamineWorkbook

        book = CalamineWorkbook.from_path(self.path)
        if name is not None and name not in book.sheet_names:
            raise UserError(f"{self.path} has no sheet {name}; it has {', '.join(book.sheet_names)}")
        sheets, counts = (
            {
                each: book.get_sheet_by_name(each, load_merged_cells=False)
                for each in ([name] if name else book.sheet_names)
            },
            {},
        )
        for each, sheet in sheets.items():
            top = sheet.to_python(nrows=HEADER_WITHIN)
            counts[each] = max((self._columns_in(list(map(str, row))) for row in top), default=0)
        if len(fitting := [each for each in counts if counts[each] == len(self.wanted)]) > 1:
            raise UserError(f"the sheets {' and '.join(fitting)} of {self.path} have these columns; give --sheet")
        rows = sheets[max(counts, key=counts.__getitem__)].to_python(skip_empty_area=False)
        self.lines = len(rows)
        return enumerate(([str(x.total_seconds() if isinstance(x, timedelta) else x) for x in row] for row in rows), 1)

    def _parquet(self) -> Rows:
        import duckdb

        # By default DuckDB would fetch extensions, and make a column of a folder that is called year=2024.
        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        connection.execute("SET TimeZone = 'UTC'")
        file = connection.read_parquet(glob.escape(str(self.path.absolute())), hive_partitioning=False)
        self.lines, cells = 1 + len(file), connection.execute("SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM file")
        return enumerate(chain([file.columns], chain.from_iterable(iter(lambda: cells.fetchmany(BLOCK), []))), 1)

"""Named columns of a CSV or Parquet file, as arrays. DuckDB reads the file; this says what its cells mean."""

import difflib
import glob
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from utils.errors import UserError

HEADER_WITHIN = 50  # rows
ROW_GROUP = 100_000
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
YEAR_FIRST = ("%Y/%m/%d", "%Y.%m.%d")
NAMED_MONTH = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
DAY_FIRST = ("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y")
MONTH_FIRST = ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y")


def quoted(text: str, mark: str = "'") -> str:
    return mark + text.replace(mark, 2 * mark) + mark


def _plain(name: object) -> str:
    return " ".join(str(name).casefold().split())


class Table:
    """`names` are the columns that will be asked for. In a CSV file, the header is the row that has most of them."""

    def __init__(self, path: Path, names: list[str], encoding: str) -> None:
        if not path.is_file():
            raise UserError(f"there is no file {path}")
        self.path, self.skipped, self.delimiter = path, 0, ""
        # By default DuckDB would fetch extensions, and take most of the machine's memory.
        settings: Any = {"autoinstall_known_extensions": False, "threads": 2}
        connection, exact = duckdb.connect(config=settings), glob.escape(str(path.absolute()))
        connection.execute("SET TimeZone = 'UTC'")
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            self.rows = connection.read_parquet(exact)
            self.header = self.rows.columns
        else:
            options = f"{quoted(exact)}, header = false, all_varchar = true, encoding = {quoted(encoding)}"
            options += ", comment = ''"  # or notes that start with # would cost the rows below them
            self.delimiter = connection.sql(f"SELECT Delimiter FROM sniff_csv({options})").fetchall()[0][0]
            self.rows = connection.sql(f"FROM read_csv({options})")
            top, wanted = self.rows.limit(HEADER_WITHIN).fetchall(), set(map(_plain, names))
            if not top:
                raise UserError(f"{path} is empty")
            header = max(top, key=lambda row: len(wanted.intersection(map(_plain, row))))
            self.header = [(name or "").strip() for name in header]
            self.skipped = 1 + sum(any(cell and cell.strip() for cell in row) for row in top[: top.index(header)])
            filled = [f"nullif(trim({quoted(column, chr(34))}), '')" for column in self.rows.columns]
            self.rows = self.rows.filter(f"coalesce({', '.join(filled)}) IS NOT NULL")
        self.places = {name: self._find(name) for name in names}

    def name(self, typed: str) -> str:
        """As the file spells it."""
        return self.header[self.places[typed]]

    def numbers(self, name: str) -> str:
        """SQL for a column of numbers, which is NULL where a cell has none."""
        cell = f"replace({self._cell(name)}, ',', '.')" if self._is_text(name) else self._cell(name)
        return f"TRY_CAST({cell} AS DOUBLE)"

    def flags(self, name: str) -> str:
        return f"coalesce({self.numbers(name)}, TRY_CAST(trim({self._cell(name)}::VARCHAR) AS BOOLEAN)::DOUBLE)"

    def labels(self, name: str) -> str:
        """Equal labels give equal numbers, which a float holds exactly."""
        label = f"nullif(trim({self._cell(name)}::VARCHAR), '')"
        return f"CASE WHEN {label} IS NOT NULL THEN (hash({label}) >> 11)::DOUBLE END"

    def times(self, name: str, spelling: str | None) -> list[str]:
        """SQL for each way to read a column of times: as its own numbers, or as seconds."""
        text = f"trim({self._cell(name)}::VARCHAR)"
        if spelling:
            return [f"epoch(try_strptime({text}, {quoted(spelling)}))"]
        readings = [
            self.numbers(name),
            f"epoch(TRY_CAST({text} AS TIMESTAMPTZ))",
            f"epoch(TRY_CAST({text} AS TIME))",
        ]
        for dates in (YEAR_FIRST, NAMED_MONTH, DAY_FIRST, MONTH_FIRST):
            formats = ", ".join(quoted(date + clock) for date in dates for clock in CLOCKS)
            readings.append(f"epoch(try_strptime({text}, [{formats}]))")
        # DuckDB would take 01/02/26 for the year 1, and a date with a clock for that clock alone.
        for place, start in ((1, r"^\d{4}"), (2, r"^\d\d?:"), (3, r"^\d{4}")):
            readings[place] = f"CASE WHEN regexp_matches({text}, '{start}') THEN {readings[place]} END"
        read = self._body().limit(1000).aggregate(", ".join(f"count({sql})" for sql in readings)).fetchall()[0]
        best = [sql for sql, count in zip(readings, read, strict=True) if count == max(read)]
        return best if best == readings[-2:] else best[:1]

    def check_commas(self, names: list[str]) -> None:
        """A comma is read as a decimal mark, so refuse a column in which it may stand between thousands."""
        for name in filter(self._is_text, names):
            cell = self._cell(name)
            marked = self._body().filter(f"contains({cell}, ',') AND regexp_full_match(trim({cell}), '[-+\\d.,eE]+')")
            if not (first := marked.select(cell).limit(1).fetchall()):
                continue
            thousands = f"regexp_full_match(trim({cell}), '[-+]?[1-9]\\d{{0,2}}(,\\d{{3}})+')"
            has_points = self._body().filter(f"regexp_matches({cell}, '\\d\\.\\d')").limit(1).fetchall()
            twice = marked.filter(f"regexp_matches({cell}, ',.*,')").limit(1).fetchall()
            shown = self.delimiter == ";" or marked.filter(f"NOT {thousands}").limit(1).fetchall()
            if has_points or twice or not shown:
                raise UserError(
                    f"in the column {self.name(name)}, {first[0][0]!r} may have a decimal comma or a mark between "
                    "thousands; save the numbers without marks between thousands, and with one decimal mark"
                )

    def unreadable(self, name: str, sql: str) -> str | None:
        """The first cell that is neither empty nor read by `sql`."""
        text = f"trim({self._cell(name)}::VARCHAR)"
        found = self._body().filter(f"{sql} IS NULL AND {text} <> ''").select(text).limit(1).fetchall()
        return found[0][0] if found else None

    def arrays(self, columns: dict[Any, tuple[str, str]]) -> dict[Any, np.ndarray]:
        """Each column is its SQL, and FLOAT or DOUBLE. What is missing is NaN."""
        casts = [f"coalesce(TRY_CAST({sql} AS {kind}), 'nan'::{kind})" for sql, kind in columns.values()]
        fetched = self.rows.select(", ".join(f"{cast} AS c{number}" for number, cast in enumerate(casts))).fetchnumpy()
        return {key: np.asarray(fetched[f"c{number}"])[self.skipped :] for number, key in enumerate(columns)}

    def _body(self) -> Any:
        """The first rows below the header. They stand for the rest where only a spelling is judged."""
        return self.rows.limit(ROW_GROUP, self.skipped)

    def _cell(self, name: str) -> str:
        return quoted(self.rows.columns[self.places[name]], '"')

    def _is_text(self, name: str) -> bool:
        return str(self.rows.types[self.places[name]]) == "VARCHAR"

    def _find(self, name: str) -> int:
        places = [place for place, known in enumerate(self.header) if known == name]
        places = places or [place for place, known in enumerate(self.header) if _plain(known) == _plain(name)]
        if len(places) > 1:
            raise UserError(f"{self.path} has {len(places)} columns called {name}; rename all but one")
        if not places:
            known = {_plain(known): known for known in self.header}
            nearest = difflib.get_close_matches(_plain(name), known, n=1, cutoff=0.5)
            fix = f"did you mean {known[nearest[0]]}?" if nearest else f"it has {', '.join(self.header[:20])}"
            if len(self.header) == 1:
                fix = "it reads as one column, so some line, such as one of only spaces, has another number of cells"
            raise UserError(f"{self.path} has no column {name}; {fix}")
        return places[0]

"""Reads the columns that the flags name, and refuses what is unclear in them."""

import argparse
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onefile_tools.importing.cells import Column, Labels, Numbers, check_decimal_marks, check_for_marks, plain
from onefile_tools.importing.table import Table
from onefile_tools.importing.times import Times, times_like
from utils.errors import UserError


class Log(NamedTuple):
    """One entry for each of the table's rows. What is missing is NaN."""

    lines: np.ndarray
    numbers: dict[str, np.ndarray]  # by the text that the flags have for them
    terminal: np.ndarray | None
    episode: np.ndarray | None
    time: np.ndarray | None

    def take(self, rows: np.ndarray | slice) -> "Log":
        for typed in self.numbers:  # in place, so that one column at a time is held twice
            self.numbers[typed] = self.numbers[typed][rows]
        return Log(self.lines[rows], self.numbers, *(None if column is None else column[rows] for column in self[2:]))


def renaming(typed: str) -> tuple[str, str] | None:
    """The two sides of NAME=COLUMN."""
    name, _, column = typed.partition("=")
    return (name, column) if name and column else None


class Reading:
    """`numeric` are the columns of numbers, as they were typed."""

    def __init__(self, numeric: Sequence[str], args: argparse.Namespace) -> None:
        self.args, self.numeric = args, numeric
        typed = [*numeric, *filter(None, (args.terminal, args.episode)), *args.time]
        wanted = [(text, *(renaming(text) or ())[1:]) for text in typed]
        self.table = Table(args.table, wanted, args.encoding, args.sheet)
        self.spelt = dict(zip(typed, self.table.names, strict=True))  # as the file has them
        self.places = dict(zip(typed, self.table.places, strict=True))
        self.columns = {
            text: Numbers(self.spelt[text], self._for(text, args.missing), args.decimal) for text in numeric
        }

    def name(self, typed: str) -> str:
        """What the dataset calls this column."""
        sides = renaming(typed)
        return sides[0] if sides and plain(typed) != plain(self.spelt[typed]) else self.spelt[typed]

    def _for(self, typed: str, marks: Sequence[str]) -> list[str]:
        """A mark holds in every column, or as COLUMN=VALUE in that one."""
        names = ("", plain(self.spelt[typed]), plain(self.name(typed)))
        return [value for name, _, value in (mark.rpartition("=") for mark in marks) if plain(name) in names]

    def read(self) -> Log:
        args, table, lines = self.args, self.table, array("q")
        for mark in (*args.missing, *args.not_missing):
            if not any(self._for(typed, [mark]) for typed in self.numeric):
                raise UserError(f"{mark} names none of the columns that are read as numbers")
        terminal = Numbers(self.spelt[args.terminal], (), args.decimal, blank=0) if args.terminal else None
        episode, time = Labels(self.spelt[args.episode]) if args.episode else None, None
        readers: list[Column] = [*self.columns.values(), *filter(None, (terminal, episode))]
        for numbers, cells in table.blocks():
            lines.extend(numbers)
            for reader, column in zip(readers, cells, strict=False):
                reader.add(numbers, column)
            if args.time:
                moments = list(map(" ".join, zip(*cells[-2:], strict=True))) if args.time[1:] else cells[-1]
                name = " and ".join(self.spelt[typed] for typed in args.time)
                time = time or times_like(name, moments, args.time_format, args.decimal)
                time.add(numbers, moments)
        if len(table.broken) > max(len(lines), 1):
            raise UserError(
                f"most lines of {args.table}, as line {table.broken[0]:,}, lack the header's number of cells"
            )
        if not lines:
            raise UserError(f"{args.table} has no rows below its header")

        check_decimal_marks([each for each in (*readers, time) if isinstance(each, Numbers)], table.delimiter)
        places = np.frombuffer(lines, np.int64)
        numbers_read = {typed: self._checked(typed, places) for typed in self.numeric}
        ends = _terminals(terminal, places) if terminal else None
        times = _mostly_read(time, places) if time else None
        return Log(places, numbers_read, ends, episode.values() if episode else None, times)

    def _checked(self, typed: str, lines: np.ndarray) -> np.ndarray:
        column = self.columns[typed]
        values = _mostly_read(column, lines)
        if "word" in column.first and (others := np.isfinite(values) & (values != 0) & (values != 1)).any():
            raise UserError(
                f"the column {column.name} has {column.first['word']}, and {values[others][0]:g} on line "
                f"{lines[others][0]:,}; write that word as a number, or give it as --missing"
            )
        if typed not in (*self.args.switch, *self.args.continuous) or len(np.unique(values)) > 2:
            check_for_marks(column.name, values, lines, self._for(typed, self.args.not_missing))
        return values


def _mostly_read(column: Column, lines: np.ndarray) -> np.ndarray:
    values = column.values()
    if missing := np.count_nonzero(np.isnan(values)):
        example = f"as where it has {column.first['unread']}" if "unread" in column.first else None
        said = f"the column {column.name} lacks a value in {missing:,} of {len(values):,} rows, "
        said += example or f"as on line {lines[np.isnan(values).argmax()]:,}"
        if 2 * missing > len(values):
            raise UserError(said + ("; see --time-format" if isinstance(column, Times) else "; it must hold numbers"))
        print(said)
    return values


def _terminals(column: Numbers, lines: np.ndarray) -> np.ndarray:
    values = column.values()
    odd = np.flatnonzero(np.isfinite(values) & (values != 0) & (values != 1))
    if len(odd) or "unread" in column.first:
        cell = f"{values[odd[0]]:g} on line {lines[odd[0]]:,}" if len(odd) else column.first["unread"]
        raise UserError(f"the column {column.name} has {cell}, and --terminal takes 0 or 1, true or false, or a blank")
    return values

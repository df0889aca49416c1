"""Turn a table of logged steps, CSV or Parquet, into a Minari dataset that needs no env.

    rl-import plant.csv --id plant/log-v0 --obs water air --action heater --reward reward --time time

A row holds what was seen, the action then taken, and the reward that followed. The next row of its episode has the
next observation. A gap in time or a missing value cuts the episode there.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from onefile_tools.commands import Parser
from utils.datasets.storing import free_path, new_dataset
from utils.errors import UserError, importing_extra, plain_errors

with importing_extra("offline"):
    import duckdb
    import h5py

    from onefile_tools.importing.table import Table

LONGEST_STEP = 1.5  # times the median step; a longer one is a gap


class Log(NamedTuple):
    """One row for each of the table's. What is missing is NaN."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray | None
    episode: np.ndarray | None
    time: np.ndarray | None


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("rl-import", __doc__)
    add = parser.add_argument
    add("table", type=Path, help="a CSV or Parquet file")
    add("--id", required=True, help="the dataset's Minari id, as plant/log-v0")
    add("--obs", nargs="+", required=True, metavar="COL", help="what the policy sees")
    add("--action", nargs="+", required=True, metavar="COL", help="what it sets")
    add("--reward", required=True, metavar="COL", help="what the row's action earned")
    add("--episode", metavar="COL", help="rows with the same value form an episode; by default all rows do")
    add("--terminal", metavar="COL", help="1 or true where nothing more can be earned, as after a failure")
    add("--time", metavar="COL", help="a date or a number; rows are sorted by it, and a gap cuts the episode")
    add("--time-format", metavar="FORMAT", help="as '%%d/%%m/%%Y %%H:%%M', where the dates could be read two ways")
    for end in ("low", "high"):
        add(f"--action-{end}", nargs="+", type=float, metavar="X", help="one, or one each; by default the data's")
    add("--encoding", default="utf-8", choices=("utf-8", "utf-16", "latin-1"), help="of a CSV file")
    return parser.parse_args(argv)


def read_log(table: Table, args: argparse.Namespace) -> Log:
    numbers = [*args.obs, *args.action, args.reward]
    table.check_commas(numbers)
    wanted: dict[Any, tuple[str, str]] = {(name, "number"): (table.numbers(name), "FLOAT") for name in numbers}
    if args.terminal:
        wanted[args.terminal, "terminal"] = table.flags(args.terminal), "FLOAT"
    if args.episode:
        wanted[args.episode, "episode"] = table.labels(args.episode), "DOUBLE"
    for way, sql in enumerate(table.times(args.time, args.time_format) if args.time else ()):
        wanted[args.time, way] = sql, "DOUBLE"
    columns = table.arrays(wanted)
    if not len(columns[args.reward, "number"]):
        raise UserError(f"{args.table} has no rows below its header")
    if (args.time, 1) in columns:
        times = _way_of_dates(columns.pop((args.time, 0)), month_first := columns.pop((args.time, 1)), args.time)
        columns[args.time, 0], wanted[args.time, 0] = times, wanted[args.time, int(times is month_first)]

    for (name, kind), column in columns.items():
        if missing := np.count_nonzero(~np.isfinite(column)):
            example = table.unreadable(name, wanted[name, kind][0])
            said = f"the column {table.name(name)} lacks a value in {missing:,} of {len(column):,} rows"
            said += f", as where it has {example!r}" * (example is not None)
            if 2 * missing > len(column):
                raise UserError(said + ("; see --time-format" if kind == 0 else "; it must hold numbers"))
            print(said)
    terminal = columns.get((args.terminal, "terminal"))
    if terminal is not None and len(odd := terminal[np.isfinite(terminal) & (terminal != 0) & (terminal != 1)]):
        raise UserError(f"the column {args.terminal} has {odd[0]:g}, and --terminal takes 0 or 1, or true or false")
    obs, action = (np.column_stack([columns[name, "number"] for name in names]) for names in (args.obs, args.action))
    episode, time = columns.get((args.episode, "episode")), columns.get((args.time, 0))
    return Log(obs, action, columns[args.reward, "number"], terminal, episode, time)


def _way_of_dates(day_first: np.ndarray, month_first: np.ndarray, name: str) -> np.ndarray:
    unread = np.isnan(day_first).sum(), np.isnan(month_first).sum()
    if unread[0] == unread[1] and np.nanmax(day_first - month_first) > np.nanmin(day_first - month_first):
        raise UserError(
            f"the dates in the column {name} can be read with the day or the month first; "
            "give --time-format, as '%d/%m/%Y %H:%M:%S'"
        )
    return day_first if unread[0] <= unread[1] else month_first


def in_order(log: Log) -> Log:
    """By episode, as they first appear, and then by time. A row that cannot be placed is left out, as a gap."""
    keys = [key for key in (log.time, log.episode) if key is not None]
    if keys and not (placed := np.logical_and.reduce([np.isfinite(key) for key in keys])).all():
        if log.time is None:
            raise UserError(f"row {np.argmin(placed) + 1:,} below the header has no episode; fill it in, or add --time")
        return in_order(Log._make(column if column is None else column[placed] for column in log))
    if log.episode is not None:
        starts = np.flatnonzero(np.append(True, log.episode[1:] != log.episode[:-1]))
        _, first, label = np.unique(log.episode[starts], return_index=True, return_inverse=True)
        log.episode[:] = np.repeat(first[label], np.diff(starts, append=len(log.episode)))
    falls = np.zeros(len(log.reward) - 1, bool)
    for key in keys:
        falls = (key[1:] < key[:-1]) | ((key[1:] == key[:-1]) & falls)
    if falls.any():
        order = np.lexsort(keys)
        for column in log:
            if column is not None:
                column[:] = column[order]
    return log


def cut(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's first row, and the row after its last step. Prints the cuts."""
    ends = np.zeros(len(log.reward), bool) if log.terminal is None else log.terminal == 1
    follows = ~ends[:-1] if log.episode is None else ~ends[:-1] & (log.episode[1:] == log.episode[:-1])
    if log.time is not None and follows.any():
        steps = np.diff(log.time)
        if repeated := np.count_nonzero(follows & (steps == 0)):
            raise UserError(
                f"{repeated:,} row(s) have the time of another in their episode; if several machines or runs share the "
                "table, add --episode. Otherwise remove the repeats, or give finer times, without daylight saving"
            )
        usual = np.median(steps[follows], overwrite_input=True)
        gaps = follows & (steps > LONGEST_STEP * usual)
        follows &= ~gaps
        print(f"a step takes {usual:g} (seconds, or a numeric time's own unit); cuts at a gap in time: {gaps.sum():,}")
    seen = np.isfinite(log.obs).all(1)
    whole = seen & np.isfinite(log.action).all(1) & np.isfinite(log.reward)
    whole &= True if log.terminal is None else np.isfinite(log.terminal)
    print(f"cuts at a missing value: {np.count_nonzero(~whole & np.append(True, whole[:-1] | ~follows)):,}")
    is_step = whole & (ends | np.append(follows & seen[1:], False))
    goes_on = is_step[:-1] & is_step[1:] & follows
    is_first, is_last = is_step & ~np.append(False, goes_on), is_step & ~np.append(goes_on, False)
    return np.flatnonzero(is_first), np.flatnonzero(is_last) + 1


def action_space(actions: np.ndarray, names: list[str], args: argparse.Namespace) -> spaces.Box:
    finite = np.isfinite(actions)
    seen = actions.min(0, where=finite, initial=np.inf), actions.max(0, where=finite, initial=-np.inf)
    for given in filter(None, (args.action_low, args.action_high)):
        if len(given) not in (1, len(names)) or not np.isfinite(np.float32(given)).all():
            raise UserError(f"--action-low and --action-high take one finite number, or one for each of {len(names)}")
    low, high = (
        np.full(len(names), given or own, np.float32)
        for given, own in zip((args.action_low, args.action_high), seen, strict=True)
    )
    for name, lowest, highest, start, stop in zip(names, *seen, low, high, strict=True):
        if lowest < start or highest > stop:
            raise UserError(f"{name} runs from {lowest:g} to {highest:g}, past --action-low or --action-high")
        print(f"action {name}: from {start:g} to {stop:g}")
    return spaces.Box(low, high)


def write_episodes(path: Path, log: Log, starts: np.ndarray, stops: np.ndarray) -> None:
    """In Minari's layout. Its own writer visits every row in Python, and h5py's upper layer is slow for short ones."""
    kinds = {kind: h5py.h5t.py_create(kind, logical=True) for kind in map(np.dtype, (np.float32, bool))}
    whole, scalar = h5py.h5t.NATIVE_INT64, h5py.h5s.create(h5py.h5s.SCALAR)
    with h5py.File(path, "w", libver="v108") as file:
        for number, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            terminated = log.terminal is not None and bool(log.terminal[stop - 1] == 1)
            last, obs = np.zeros(stop - start, bool), log.obs[start : stop + (not terminated)]
            last[-1] = True
            arrays = {
                b"observations": np.concatenate([obs, obs[-1:]]) if terminated else obs,
                b"actions": log.action[start:stop],
                b"rewards": log.reward[start:stop],
                b"terminations": last & terminated,
                b"truncations": last & (not terminated),
            }
            group = h5py.h5g.create(file.id, f"episode_{number}".encode())
            for name, array in arrays.items():
                stored = h5py.h5d.create(group, name, kinds[array.dtype], h5py.h5s.create_simple(array.shape))
                stored.write(h5py.h5s.ALL, h5py.h5s.ALL, array, kinds[array.dtype])
            for name, value in ((b"id", number), (b"total_steps", stop - start)):
                h5py.h5a.create(group, name, whole, scalar).write(np.array(value, np.int64), whole)


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    path = free_path(args.id, "--id")
    names = [*args.obs, *args.action, args.reward, *filter(None, (args.episode, args.terminal, args.time))]
    try:
        table = Table(args.table, names, args.encoding)
        log = in_order(read_log(table, args))
    except (duckdb.Error, OSError) as error:
        cause = str(error).split("Possible")[0].split("The search space")[0]
        fix = "; see --encoding" * ("unicode" in cause.lower() or "utf" in cause.lower())
        raise UserError(f"cannot read {args.table} as CSV or Parquet: {cause[:400]}{fix}") from error
    obs_names, action_names = list(map(table.name, args.obs)), list(map(table.name, args.action))
    if both := set(obs_names) & set(action_names):
        raise UserError(f"{both.pop()} is in --obs and in --action, but a policy cannot see what it has yet to choose")

    print(f"{len(log.reward):,} rows; observations {', '.join(obs_names)}; reward {table.name(args.reward)}")
    starts, stops = cut(log)
    if not len(starts):
        raise UserError("no row is followed by another of its episode, or is terminal; check --episode and --time")
    described = {"observation_space": spaces.Box(-np.inf, np.inf, (len(obs_names),), np.float32), "data_format": "hdf5"}
    described["action_space"] = action_space(log.action, action_names, args)
    totals = {"total_episodes": len(starts), "total_steps": int((stops - starts).sum())}
    with new_dataset(args.id, "--id", description="Imported from a table by rl-import", **described) as dataset:
        write_episodes(path / "data/main_data.hdf5", log, starts, stops)
        columns = {"observation_names": obs_names, "action_names": action_names, "reward_name": table.name(args.reward)}
        dataset.storage.update_metadata(totals | columns | {"dataset_size": dataset.storage.get_size()})
    print(f"wrote {totals['total_episodes']:,} episode(s), {totals['total_steps']:,} steps, as {args.id} in {path}")


if __name__ == "__main__":
    main()

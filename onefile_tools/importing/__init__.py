"""Turn a table of logged steps, CSV, Excel or Parquet, into a Minari dataset that needs no env.

    rl-import plant.csv --id plant/log-v0 --obs level --action pump --time time \\
        --reward-formula "-abs(next(level) - 50) - 0.1 * pump"

A row holds what was seen, the action then taken, and the reward that followed. The next row of its episode has the
next observation. A step of another length than the usual, a missing value or a broken line cuts the episode there.
"""

import argparse
import csv
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from onefile_tools.commands import Parser
from onefile_tools.importing.cells import plain
from onefile_tools.importing.formula import Formula
from onefile_tools.importing.log import Log, Reading, renaming
from onefile_tools.importing.table import Table
from onefile_tools.importing.times import seconds
from utils.datasets.storing import free_path, new_dataset
from utils.errors import UserError, importing_extra, plain_errors

with importing_extra("offline"):
    import duckdb
    from python_calamine import CalamineError

    from onefile_tools.importing.episodes import in_order, steady_steps, write_episodes


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-import", __doc__)
    add, rewards = parser.add_argument, parser.add_mutually_exclusive_group(required=True)

    def add_list(flag: str, metavar: str, help: str) -> None:
        add(flag, nargs="+", action="extend", default=[], type=str.strip, metavar=metavar, help=help)

    add("table", type=Path, help="a CSV, Excel or Parquet file")
    add("--id", required=True, help="the dataset's Minari id, as plant/log-v0")
    add("--obs", nargs="+", required=True, metavar="COL", help="what the policy sees; NAME=COL renames a column")
    add("--action", nargs="+", default=[], metavar="COL", help="what it sets; NAME=COL renames a column")
    add_list("--switch", "COL", "actions that are on or off")
    add_list("--continuous", "COL", "actions that may lie between the only two values that the log has")
    rewards.add_argument("--reward", metavar="COL", help="what the row's action earned")
    rewards.add_argument(
        "--reward-formula", metavar="TEXT", help="arithmetic over columns; next(COL) is the next step's"
    )
    add("--episode", metavar="COL", help="rows with the same value form an episode; by default all rows do")
    add("--terminal", metavar="COL", help="1 or true where nothing more can be earned, as after a failure")
    add("--time", nargs="+", default=[], metavar="COL", help="a number or a time, or a date column and a clock column")
    add("--time-format", metavar="FORMAT", help="as '%%d/%%m/%%Y %%H:%%M', where the dates could be read two ways")
    add_list("--missing", "VALUE", "the logger's marks for a missing value, as -9999, or COL=VALUE for one column")
    add_list("--not-missing", "VALUE", "true values that lie far outside the rest of their column, spelt likewise")
    for end in ("low", "high"):
        add(f"--action-{end}", nargs="+", type=float, metavar="X", help="one, or one each; by default the data's")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark, . or , where 1,013 could be read two ways")
    add("--encoding", default="utf-8", help="of a CSV file, as cp1252 or utf-16")
    add("--sheet", help="of an Excel file; by default the one that has the columns")
    # argparse would take -abs(x) or -9.9E37 for a flag.
    args = parser.parse_args([f" {word}" if re.match(r"-(?!h$|-[a-z])", word) else word for word in argv])
    if len(args.time) > 2:
        parser.error("--time takes one column, or a date column and a clock column")
    if not (args.action or args.switch):
        parser.error("--action or --switch is needed")
    try:
        "".encode(args.encoding)
        seconds("", args.time_format or "")
    except LookupError:
        parser.error(f"there is no --encoding {args.encoding}")
    except re.error:
        parser.error(f"--time-format {args.time_format} has a part twice; %m is the month, and %M the minute")
    return args


def as_in(others: Sequence[str], typed: str) -> str:
    """The one of `others` that `typed` refers to, by either side of a NAME=COLUMN. Otherwise itself."""
    known = (other for other in others if plain(typed) in map(plain, (other, *(renaming(other) or ()))))
    return typed if typed in others else next(known, typed)


def following_rows(log: Log, table: Table, ends: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For each row but the last: is the next one its next step? Also where it is not, by the fault."""
    follows = ~ends[:-1] if log.episode is None else ~ends[:-1] & (log.episode[1:] == log.episode[:-1])
    if log.time is not None:
        return steady_steps(log.time, follows, log.lines)
    unplaced = [] if log.episode is None else log.lines[np.isnan(log.episode)]
    breaks = np.sort(np.concatenate([table.breaks, unplaced]))
    skips = follows & (np.diff(np.searchsorted(breaks, log.lines)) != 0)
    return follows & ~skips, {"a line that is no row of its episode": skips}


def rewards_by(formula: Formula, log: Log, typed: dict[str, str], ends: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    def read(name: str, is_next: bool) -> np.ndarray:
        values = log.numbers[typed[name]]
        return np.where(ends, values, np.roll(values, -1)) if is_next else values

    is_known = np.logical_and.reduce([np.isfinite(read(*column)) for column in formula.inputs])
    with np.errstate(over="ignore"):
        reward = formula(read).astype(np.float32)
    if (undefined := is_step & is_known & ~np.isfinite(reward)).any():
        raise UserError(f"--reward-formula gives {reward[undefined][0]} on line {log.lines[undefined][0]:,}")
    return np.where(is_known, reward, np.nan)


def action_space(action: np.ndarray, reading: Reading, args: argparse.Namespace) -> tuple[spaces.Box, list[int]]:
    """Also the places of the switches."""
    seen = np.nanmin(action, 0), np.nanmax(action, 0)
    is_two_valued = (np.isnan(action) | (action == seen[0]) | (action == seen[1])).all(0)
    has_words = ["word" in reading.columns[typed].first for typed in args.action]
    is_switch = (np.isin(args.action, args.switch) | has_words) & ~np.isin(args.action, args.continuous)
    low, high = (np.where(has_words, word, own) for word, own in zip((0, 1), seen, strict=True))
    for bound, given in ((low, args.action_low), (high, args.action_high)):
        if given and (
            len(given) not in (1, len(bound), (~is_switch).sum()) or not np.isfinite(np.float32(given)).all()
        ):
            raise UserError(f"--action-low and --action-high take one finite number, or one for each of {len(bound)}")
        if given:
            bound[~is_switch] = np.array(given)[~is_switch] if len(given) == len(bound) else given
    for place, typed in enumerate(args.action):
        name, lowest, highest = reading.name(typed), seen[0][place], seen[1][place]
        if is_switch[place] and not is_two_valued[place]:
            raise UserError(f"the --switch {name} has more than two values, from {lowest:g} to {highest:g}")
        if is_two_valued[place] and lowest < highest and not is_switch[place] and typed not in args.continuous:
            raise UserError(
                f"the action {name} is only ever {lowest:g} or {highest:g}; give it as --switch or --continuous"
            )
        if lowest < np.float32(low[place]) or highest > np.float32(high[place]):
            raise UserError(f"{name} runs from {lowest:g} to {highest:g}, past --action-low or --action-high")
        print(
            f"action {name}: "
            + ("{:g} or {:g}" if is_switch[place] else "from {:g} to {:g}").format(low[place], high[place])
        )
    return spaces.Box(low.astype(np.float32), high.astype(np.float32)), np.flatnonzero(is_switch).tolist()


def account(table: Table, is_step: np.ndarray, is_end: np.ndarray) -> None:
    """Every line is a step, the row at which an episode is cut, or left out."""
    left_out = +table.left_out
    left_out.update({"rows in no step": np.count_nonzero(~is_step & ~is_end)})
    used, cut = np.count_nonzero(is_step), np.count_nonzero(is_end)
    if used + cut + left_out.total() != table.lines:
        raise UserError(f"{table.path} has {table.lines:,} lines, but {used + cut + left_out.total():,} were counted")
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in left_out.items() if count)
    print(
        f"{table.lines:,} lines = {used:,} used as steps + {cut:,} cut, as an episode's last observation "
        f"+ {left_out.total():,} left out ({reasons})"
    )
    if table.broken:
        print(f"the first line with too many or too few cells is line {table.broken[0]:,}")


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(sys.argv[1:] if argv is None else argv)
    path = free_path(args.id, "--id")
    args.switch, args.continuous = (
        [as_in(args.action, each) for each in kind] for kind in (args.switch, args.continuous)
    )
    args.action = list(dict.fromkeys([*args.action, *args.switch, *args.continuous]))
    formula = Formula(repr(args.reward) if args.reward else args.reward_formula)
    typed = {name: as_in([*args.obs, *args.action], name) for name, _ in formula.inputs}
    try:
        reading = Reading(list(dict.fromkeys([*args.obs, *args.action, *typed.values()])), args)
        log = reading.read()
    except csv.Error as error:
        raise UserError(f"cannot read {args.table}: {error}, as where a quote is never closed") from error
    except (duckdb.Error, CalamineError, OSError, EOFError, UnicodeError) as error:
        raise UserError(f"cannot read {args.table}: {getattr(error, 'strerror', None) or str(error)[:300]}") from error
    obs_names, action_names = list(map(reading.name, args.obs)), list(map(reading.name, args.action))
    for both in (each for each in args.obs if reading.places[each] in map(reading.places.get, args.action)):
        raise UserError(f"{both} is in --obs and in --action, but a policy cannot see what it has yet to choose")

    log = log.take(in_order(log.episode, log.time, len(log.lines)))
    ends = np.zeros(len(log.lines), bool) if log.terminal is None else log.terminal == 1
    follows, cuts = following_rows(log, reading.table, ends)
    obs, action = (
        np.stack([log.numbers[each] for each in kind], 1, dtype=np.float32) for kind in (args.obs, args.action)
    )
    is_seen = np.asarray(np.isfinite(obs).all(1))
    is_step = is_seen & np.isfinite(action).all(1) & (ends | np.append(follows & is_seen[1:], False))
    is_step &= True if log.terminal is None else np.isfinite(log.terminal)
    reward = rewards_by(formula, log, typed, ends, is_step)
    is_step &= np.isfinite(reward)
    cuts["a missing value"] = follows & ~is_step[:-1] & np.append(True, is_step[:-2] | ~follows[:-1])
    log.numbers.clear()
    for fault, places in cuts.items():
        if places.any():
            print(f"cuts at {fault}: {places.sum():,}, first after line {log.lines[places.argmax()]:,}")
    if not is_step.any():
        raise UserError("no row is followed by another of its episode, or is terminal; check --episode and --time")

    is_reached = np.append(False, is_step[:-1] & ~ends[:-1])  # as the next observation of the step before
    account(reading.table, is_step, is_reached & ~is_step)
    is_last = is_step & ~np.append(is_reached[1:] & is_step[1:], False)
    spans = np.column_stack([np.flatnonzero(is_step & ~is_reached), np.flatnonzero(is_last) + 1])
    actions, switches = action_space(action, reading, args)
    notes = {"observation_names": obs_names, "action_names": action_names, "switches": switches}
    notes |= (
        {"reward_name": reading.name(typed[args.reward])}
        if args.reward
        else {"reward_formula": args.reward_formula.strip()}
    )
    totals = {"total_episodes": len(spans), "total_steps": int(is_step.sum())}
    described = {"observation_space": spaces.Box(-np.inf, np.inf, obs.shape[1:], np.float32), "action_space": actions}
    with new_dataset(args.id, "--id", description="Imported by rl-import", data_format="hdf5", **described) as dataset:
        write_episodes(Path(dataset.storage.data_path, "main_data.hdf5"), obs, action, reward, ends, spans)
        dataset.storage.update_metadata(totals | notes | {"dataset_size": dataset.storage.get_size()})
    print(f"observations {', '.join(obs_names)}; mean reward {reward[is_step].mean(dtype=np.float64):.4g}")
    print(f"wrote {len(spans):,} episode(s), {totals['total_steps']:,} steps, as {args.id} in {path}")


if __name__ == "__main__":
    main()

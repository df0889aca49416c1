"""Finds run folders, ours and CleanRL's, and groups them by what differs between them."""

import dataclasses
import hashlib
import html
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from utils import folder
from utils.errors import UserError, one_line
from utils.run.events import Curve, read_curve, read_events
from utils.run_flags import STEERING_FLAGS

LOGS = "events.out.tfevents.*"
NO_DIFFERENCE = STEERING_FLAGS - {"total_timesteps"} | {"seed", "env_id", "exp_name"}


@dataclasses.dataclass
class Record:
    path: Path
    env: str
    seed: str
    name: str
    code: str  # a digest of the script; CleanRL keeps none
    flags: dict[str, str]
    finished: bool
    greedy: float | None
    curve: Curve  # its times are seconds of training
    label: str = ""


def collect(roots: Sequence[Path], metric: str, ignored: set[str]) -> tuple[list[Record], list[str]]:
    """The labelled runs under `roots`, and a note on each one that is left out."""
    for root in roots:
        if not root.is_dir():
            raise UserError(f"there is no folder {root}")
    found = (file.parent for root in roots for name in (LOGS, folder.CHECKPOINT) for file in sorted(root.rglob(name)))
    distinct: dict[Any, Record] = {}
    notes = []
    for path in {path.resolve(): path for path in found}.values():
        try:
            record = read_record(path, metric)
        except Exception as error:  # JSON, protobuf and the system meet a damaged file with many kinds of error
            notes.append(f"skipped {path}: {one_line(error) if isinstance(error, UserError) else repr(error)}")
            continue
        record.flags = {name: value for name, value in record.flags.items() if name not in ignored}
        # A seed is one sample, however many folders hold it.
        key = record.env, record.seed, record.name, record.code, *sorted(record.flags.items())
        if twin := distinct.get(key):
            lesser, record = sorted((record, twin), key=lambda run: (run.finished, run.curve.steps[-1]))
            notes.append(f"skipped {lesser.path}: it has the script, flags and seed of {record.path}")
        distinct[key] = record
    records = list(distinct.values())
    label(records)
    return records, notes


def read_record(path: Path, metric: str) -> Record:
    config = folder.read_config(path)
    if config:
        # A run from before these flags had their defaults.
        args, results = {"wrappers": [], "num_envs": 1} | config["args"], folder.read_json(path / folder.RESULTS)
        # Each version that trained the run counts, so a run that was edited midway is a variant of its own.
        lines = [line for name in config["scripts"] for line in (path / name).read_bytes().splitlines()]
        code = hashlib.sha256(b"\n".join(lines)).hexdigest()[:6]
        finished, greedy = results is not None, results.get("mean_return") if results else None
    else:
        args, code, greedy = _hyperparameters(path), "", None
        reached = read_curve(path, "charts/SPS").steps.max(initial=0)
        finished = reached >= 0.95 * float(args.get("total_timesteps", 0))
    curve = read_curve(path, metric, training_time=True)
    curve = Curve(*(column[np.isfinite(curve.values)] for column in curve))
    if not len(curve.steps):
        raise UserError(f"it has not logged {metric}")
    flags = {name: _text(value) for name, value in args.items() if name not in NO_DIFFERENCE}
    env = str(args.get("env_id") or args["gym_id"]).rpartition(":")[2]
    return Record(path, env, str(args["seed"]), str(args["exp_name"]), code, flags, finished, greedy, curve)


def label(records: list[Record]) -> None:
    """Name each run by what differs within an env. What differs only between envs is no part of a variant."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    codes: dict[str, set[str]] = defaultdict(set)
    for run in records:
        codes[run.name].add(run.code)
        for name, value in run.flags.items():
            values[run.env, name].add(value)
    differing = sorted({name for (_, name), seen in values.items() if len(seen) > 1})
    for run in records:
        script = f"{run.name}@{run.code or 'unknown'}" if len(codes[run.name]) > 1 else run.name
        settings = [f"{name}={run.flags[name]}" for name in differing if name in run.flags]
        named = len(codes) > 1 or script != run.name or not settings
        run.label = printable(", ".join([script] * named + settings))


def printable(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value)) or "()"
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(value))  # CleanRL logs 25e3 where we log 25000


def _hyperparameters(path: Path) -> dict[str, str]:
    for log in sorted(path.glob(LOGS)):
        for event in read_events(log, b"hyperparameters/text_summary"):
            rows = event.summary.value[0].tensor.string_val[0].decode().splitlines()[2:]
            return {name: html.unescape(value) for name, _, value in (row[1:-1].partition("|") for row in rows)}
    raise UserError(f"it has neither {folder.CONFIG} nor a table of hyperparameters")

"""Finds run folders, ours and CleanRL's, and groups them by what differs between them."""

import dataclasses
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onefile_tools.final_score import final_score
from utils import folder
from utils.archive import open_archive
from utils.env_arguments import literal
from utils.errors import UserError, one_line
from utils.events import Curve, first_flags, flaw_of, read_curve
from utils.flags import RunArgs
from utils.ranges import Role, with_role
from utils.scores import FLAWS

LOGS = "events.out.tfevents.*"
NEVER_LOGGED = "it has not logged the metric"
NO_DIFFERENCE = {"seed", "env_id", "exp_name"}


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
    score: float
    fault: str  # why the score is NaN
    results: dict[str, Any]
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # digests of the user's own
    label: str = ""
    remark: str = ""  # on its last evaluation


def collect(roots: Sequence[Path], metric: str, ignored: set[str]) -> tuple[list[Record], list[str]]:
    """The labelled runs under `roots`, and a note on each one that is left out."""
    for root in roots:
        if not root.is_dir():
            raise UserError(f"there is no folder {root}")
    distinct: dict[Any, Record] = {}
    notes, found = [], []
    for path in run_folders(roots):
        try:
            found.append(read_record(path, metric))
        except Exception as error:  # JSON, protobuf and the system meet a damaged file with many kinds of error
            notes.append(f"skipped {path}: {one_line(error) if isinstance(error, UserError) else repr(error)}")
    flag_edits(found)
    for record in found:
        record.flags = {name: value for name, value in record.flags.items() if name not in ignored}
        # A seed is one sample, however many folders hold it.
        key = record.env, record.seed, record.name, record.code, *sorted(record.flags.items())
        if twin := distinct.get(key):
            lesser, record = sorted((record, twin), key=lambda run: (run.finished, run.curve.steps.max(initial=0)))
            notes.append(f"skipped {lesser.path}: it has the script, flags and seed of {record.path}")
        distinct[key] = record
    # A seed that lacks the metric counts against its variant, unless the variant has no such metric.
    logging = {key[:1] + key[2:] for key, run in distinct.items() if run.fault != NEVER_LOGGED or not run.finished}
    records = [run for key, run in distinct.items() if key[:1] + key[2:] in logging]
    others = (run for key, run in distinct.items() if key[:1] + key[2:] not in logging)
    notes += [f"skipped {run.path}: it has not logged {metric}" for run in others]
    name_envs(records)
    keep_cut_apart(records, metric)
    label(records)
    return records, notes + [f"{run.path} has no final score: {run.fault}" for run in records if run.fault]


def run_folders(roots: Sequence[Path]) -> Iterator[Path]:
    """Each folder once, however many links lead to it."""
    seen = set()
    for root in roots:
        for path, folders, files in os.walk(root, followlinks=True):
            if (real := os.path.realpath(path)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            if folder.CHECKPOINT in files or any(Path(name).match(LOGS) for name in files):
                yield Path(path)


def read_record(path: Path, metric: str) -> Record:
    config = folder.read_config(path)
    if config:
        steering = config["steering"]
        args, results = dict(config["args"]), folder.read_json(path / folder.RESULTS)
        # Each version that trained the run counts, so a run that was edited midway is a variant of its own.
        lines = [line for name in config["scripts"] for line in (path / name).read_bytes().splitlines()]
        code = hashlib.sha256(b"\n".join(lines)).hexdigest()[:6]
        finished, greedy = results is not None, results.get("mean_return") if results else None
        end = results.get("global_step", args["total_timesteps"]) if results else 0
        args["extended_from"] = [length for _, length in config["earlier_lengths"]] or None
    else:
        args, code, greedy, results = first_flags(path), "", None, None
        if not args:
            raise UserError(f"it has neither {folder.CONFIG} nor a table of hyperparameters")
        steering = [*with_role(RunArgs, Role.STEERS), "cuda"]
        reached = read_curve(path, "charts/SPS").steps.max(initial=0)
        finished = bool(reached >= 0.95 * float(args.get("total_timesteps", 0)))
        # Its evaluations, if it has any, need not fall on the last step.
        end = float(args.get("total_timesteps", reached)) if finished and not metric.startswith("eval/") else 0
    curve = read_curve(path, metric, training_time=True)
    score, fault = final_score(curve, metric, end) if len(curve.steps) else (np.nan, NEVER_LOGGED)
    flaws = [flaw_of(log) for log in sorted(path.glob(LOGS))]
    if "damaged" in flaws:
        score, fault = np.nan, "its event files are damaged"
    elif config and finished and len(curve.steps) and (flaws[-1] or _log_is_cut(path)):
        score, fault = np.nan, "its event files are cut short"
    curve = Curve(*(column[np.isfinite(curve.values)] for column in curve))
    if isinstance(args.get("env_kwargs"), list):  # neither their order nor their spelling is a difference
        pairs = {key: literal(text) for key, _, text in (pair.partition("=") for pair in args["env_kwargs"])}
        args["env_kwargs"] = [f"{key}={_literal_text(pairs[key])}" for key in sorted(pairs)]
    ignored = NO_DIFFERENCE.union(steering) - {"total_timesteps"}
    flags = {name: _text(value) for name, value in args.items() if name not in ignored}
    modules = config.get("modules", {}) if config else {}
    env, seed, name = str(args.get("env_id") or args["gym_id"]), str(args["seed"]), str(args["exp_name"])
    return Record(path, env, seed, name, code, flags, finished, greedy, curve, score, fault, results or {}, modules)


def flag_edits(records: list[Record]) -> None:
    """A module of which an env's runs have several versions, or one that changed midway, counts as a flag."""
    versions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in records:
        for name, digest in run.modules.items():
            versions[run.env, name] |= {digest, *digest.split("+")}
    for run in records:
        run.flags |= {f"{name}.py": each for name, each in run.modules.items() if len(versions[run.env, name]) > 1}


def keep_cut_apart(records: list[Record], metric: str) -> None:
    """Leave out evaluations with cut or failed episodes, unless all of an env's episodes were cut at one length."""

    def cut_at(results: dict[str, Any]) -> int | None:
        is_all = "cut_episodes" in results and results["cut_episodes"] == len(results["eval_returns"])
        return results["cut_at"] if is_all and "failed_episodes" not in results else None

    lengths = defaultdict(set)
    for run in (run for run in records if run.greedy is not None):
        lengths[run.env].add(cut_at(run.results))
    for run in records:
        if len(lengths[run.env]) == 1 and None not in lengths[run.env]:
            run.remark = f"cut at {min(lengths[run.env])} steps"  # type: ignore[type-var]
            continue
        if flaws := [f"{run.results[key]} {key.replace('_', ' ')}" for key in FLAWS if key in run.results]:
            run.greedy, run.remark = None, f"its last evaluation had {' and '.join(flaws)}"
        if metric.startswith("eval/") and metric.removeprefix("eval/") not in FLAWS:
            steps = np.concatenate([read_curve(run.path, f"eval/{key}").steps for key in FLAWS])
            run.curve = Curve(*(column[~np.isin(run.curve.steps, steps)] for column in run.curve))
            if flaws or (
                not run.fault and steps.max(initial=-1) > run.curve.steps.max(initial=-1) and not run.finished
            ):
                run.score, run.fault = np.nan, run.remark or "its last evaluation had cut or failed episodes"


def name_envs(records: list[Record]) -> None:
    """Leave out an env's module, unless it tells two envs apart."""
    ids = defaultdict(set)
    for run in records:
        ids[run.env.rpartition(":")[2]].add(run.env)
    for run in records:
        if len(ids[name := run.env.rpartition(":")[2]]) == 1:
            run.env = name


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


def _literal_text(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps({str(key): item for key, item in value.items()}, sort_keys=True, default=str)
    return repr(value) if isinstance(value, str) and literal(value) != value else str(value)


def _log_is_cut(path: Path) -> bool:
    sizes = {log.name: log.stat().st_size for log in path.glob(LOGS)}
    if (path / folder.CHECKPOINT).exists():
        with suppress(UserError), open_archive(path / folder.CHECKPOINT) as (_, header):
            if any(sizes.get(name, 0) < size for name, size in header["progress"]["log_sizes"].items()):
                return True
    return False

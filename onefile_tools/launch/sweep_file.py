"""Reads a wandb sweep file: the script, the metric, the fixed flags, and the space of the others."""

import difflib
import math
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from statistics import NormalDist
from typing import Any

import yaml

from onefile_tools.launch.jobs import field_of
from utils.errors import UserError
from utils.flags.spelling import group
from utils.ranges import flag

Axis = list[str] | Callable[[float], str]
"""A flag's choices, or the quantile function of its distribution. Values are spelt as a wandb agent spells them."""

KEYS = ["program", "method", "metric", "parameters", "command", "run_cap"]
KEYS += ["name", "description", "project", "entity", "early_terminate", "controller"]  # these are wandb's alone
RULE_KEYS = ["value", "values", "probabilities", "distribution", "min", "max", "mu", "sigma", "q"]

# At the quantile u, from min and max or from mu and sigma. With q_ in front, each is rounded to a multiple of q.
DISTRIBUTIONS: dict[str, Callable[[float, float, float], float]] = {
    "uniform": lambda u, low, high: low + u * (high - low),
    "int_uniform": lambda u, low, high: math.floor(low + u * (high + 1 - low)),
    "log_uniform": lambda u, low, high: math.exp(low + u * (high - low)),
    "log_uniform_values": lambda u, low, high: math.exp((1 - u) * math.log(low) + u * math.log(high)),
    "inv_log_uniform": lambda u, low, high: math.exp(-low - u * (high - low)),
    "normal": lambda u, mu, sigma: NormalDist(mu, sigma).inv_cdf(u),
    "log_normal": lambda u, mu, sigma: math.exp(NormalDist(mu, sigma).inv_cdf(u)),
}
DISTRIBUTIONS["inv_log_uniform_values"] = DISTRIBUTIONS["log_uniform_values"]
MOST_VALUES = 100_000  # of one flag in a grid, and of the seeds
MARGIN = 1e-6  # quantiles stay this far from 0 and 1


@dataclass(frozen=True)
class Sweep:
    program: str | None
    method: str
    metric: str
    goal: Any  # minimize or maximize
    fixed: list[str]
    space: dict[str, Axis]  # by flag
    seeds: list[int]
    run_cap: int | None
    python: tuple[str, ...]  # the words before the script
    identity: str  # whatever decides what a trial means


def read_sweep(path: Path, typed: list[str]) -> Sweep:
    """`typed` flags go to every trial, in place of the file's rules for them."""
    try:
        return _sweep(yaml.safe_load(path.read_bytes()), typed)
    except OSError as error:
        raise UserError(f"cannot read the sweep {path}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{path}: {error}") from error


def _sweep(config: Any, typed: list[str]) -> Sweep:
    _check_keys(config, KEYS, "the file")
    method, metric, rules = config.get("method"), config.get("metric"), config.get("parameters")
    if method not in ("bayes", "random", "grid"):
        raise ValueError(f"method is bayes, random or grid, not {method!r}")
    if not (isinstance(metric, dict) and metric.get("name")):
        raise ValueError("metric needs a name, such as eval/mean_return")
    if metric.get("goal") not in ("minimize", "maximize"):  # without one, wandb looks for the worst return
        raise ValueError("under metric, add the line `goal: maximize`, or `goal: minimize` for a cost")
    if not isinstance(rules, dict):
        raise ValueError("parameters needs a rule for each flag, as in tau: {values: [0.005, 0.02]}")
    if not (isinstance(config.get("run_cap", 1), int) and config.get("run_cap", 1) > 0):
        raise ValueError("run_cap takes a whole number above 0")
    python, always = _command(config.get("command") or ["${program}"], typed)
    pinned = {field_of(flag(spelt.lstrip("-"))) for spelt, _ in group(always)}
    axes = {flag(str(name)): _axis(name, rule, method == "grid") for name, rule in rules.items()}
    if own := {"run-dir", "resume", "evaluate"} & {*pinned, *map(field_of, axes)} | {"seed"} & pinned:
        raise ValueError(f"rl-launch sets --{own.pop()} itself; leave it out")

    seeds = axes.pop("--seed", None)  # a seed is no setting to choose
    axes = {name: axis for name, axis in axes.items() if field_of(name) not in pinned}
    space = {name: axis for name, axis in sorted(axes.items()) if callable(axis) or len(axis) > 1}
    fixed = [f"{name}={axis[0]}" for name, axis in axes.items() if isinstance(axis, list) and len(axis) == 1]
    if not space:
        raise ValueError("no flag but the seed has more than one value, so there is nothing to tune")
    if "--env-id" in space:
        raise ValueError("tuning env_id would only find the easiest env; choose one, as in -- --env-id Hopper-v4")
    if method == "grid" and (ranges := [name for name, axis in space.items() if callable(axis)]):
        raise ValueError(f"a grid needs a list of values for {ranges[0]}")
    if callable(seeds):
        seeds = list(dict.fromkeys(seeds((place + 0.5) / MOST_VALUES) for place in range(MOST_VALUES)))
    listed, further = list(map(int, seeds or [])), [word for word in python if word != sys.executable]
    search = method, metric["name"], metric["goal"]
    identity = yaml.safe_dump([*search, rules, further + always, *listed[20:21]])
    return Sweep(config.get("program"), *search, fixed + always, space, listed, config.get("run_cap"), python, identity)


def _command(template: list[Any], typed: list[str]) -> tuple[tuple[str, ...], list[str]]:
    """The words before the script, with this Python among them, and the fixed flags after it."""
    try:
        words = [re.sub(r"\$\{envvar:(\w*)\}", lambda name: os.environ[name[1]], str(word)) for word in template]
    except KeyError as error:
        raise ValueError(f"command needs the variable {error.args[0]}, which is not set") from None
    if "${program}" not in words or "-m" in words[: (at := words.index("${program}"))]:
        raise ValueError("command must hold ${program}, as a file and not after -m")
    known = {"${env}": "env"} | dict.fromkeys(("${interpreter}", "python", "python3"), sys.executable)
    python = [known.get(word, word) for word in words[:at]]
    python += [sys.executable] * (not any(re.search(r"python[\d.]*$", word) for word in python))
    if not shutil.which((python := python[python[:2] == ["env", sys.executable] :])[0]):
        raise ValueError(f"command starts with {python[0]}, which is not installed")
    return tuple(python), [word for word in words[at:] if not word.startswith("${")] + typed


def _axis(name: str, rule: Any, is_grid: bool) -> Axis:
    _check_keys(rule, RULE_KEYS, f"the parameter {name}")
    if "value" in rule:
        return [str(rule["value"])]
    if "values" in rule:
        if not (isinstance(rule["values"], list) and rule["values"]):
            raise ValueError(f"the values of {name} must be a list, as in [1, 2]")
        values = [str(value) for value in rule["values"]]
        return _weighted(name, values, rule["probabilities"]) if "probabilities" in rule else [*dict.fromkeys(values)]

    is_whole = all(isinstance(rule.get(end), int) for end in ("min", "max"))
    kind = str(rule.get("distribution", "int_uniform" if is_whole else "uniform"))
    if not (quantile := DISTRIBUTIONS.get(kind.removeprefix("q_"))):
        raise ValueError(f"{name} has the distribution {kind}; choose from {', '.join(DISTRIBUTIONS)}, or q_ and one")
    ends = ("mu", "sigma") if "normal" in kind else ("min", "max")
    try:  # YAML reads 1e-4 as text
        first, second, step = (float(({"mu": 0, "sigma": 1, "q": 1} | rule)[key]) for key in (*ends, "q"))
        # Enough to tell 0.9991 from 0.9992, and to spell the ends, so that rounding cannot pass them.
        low, high = (quantile(u, first, second) for u in (0.4, 0.6))
        digits = 4 + max(int(math.log10(abs(high / (high - low)))), 0) if high and high != low else 4
        digits = max(digits, *(len(Decimal(str(end)).normalize().as_tuple().digits) for end in (first, second)))

        def value_at(u: float) -> str:
            value = quantile(min(max(u, MARGIN), 1 - MARGIN), first, second)
            if kind.startswith("q_"):
                return f"{round(value / step) * step:.12g}"
            return str(value) if kind == "int_uniform" else f"{value:.{digits}g}"

        if not (math.isfinite(float(value_at(0)) + float(value_at(1))) and ("normal" in kind or first <= second)):
            raise ValueError
    except (KeyError, TypeError, ValueError, ArithmeticError):
        needs = "a sigma above 0" if "normal" in kind else "numbers min <= max" + ", above 0" * ("_values" in kind)
        raise ValueError(f"{name} needs a value, values, or for the distribution {kind} {needs}") from None
    if not ((is_grid and kind in ("int_uniform", "q_uniform")) or (kind == "int_uniform" and second - first < 20)):
        return value_at
    # In wandb's grid, int_uniform reaches max, and q_uniform starts at min and stops short of max.
    if not 0 < (count := math.ceil((second - first) / step) + (kind == "int_uniform")) <= MOST_VALUES:
        raise ValueError(f"{name} has {count:,} values, and a grid takes from 1 to {MOST_VALUES:,}")
    return [f"{first + place * step:.12g}" for place in range(count)]


def _weighted(name: str, values: list[str], chances: Any) -> Axis:
    if not (isinstance(chances, list) and len(chances) == len(values) and math.isclose(sum(map(float, chances)), 1)):
        raise ValueError(f"{name} needs one of probabilities for each value, which sum to 1")
    edges = [sum(map(float, chances[:count])) for count in range(1, len(values))]
    return lambda u: values[sum(u >= edge for edge in edges)]


def _check_keys(mapping: Any, known: list[str], what: str) -> None:
    if not isinstance(mapping, dict):
        raise ValueError(f"{what} needs keys such as {' or '.join(known[:2])}")
    for key in mapping.keys() - set(known):
        nearest = difflib.get_close_matches(str(key), known, n=1)
        raise ValueError(f"{what} has the unknown key {key}; did you mean {' or '.join(nearest or known)}?")

"""From labelled runs to the numbers of a report: mean curves, aggregates across envs, and verdicts."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onefile_tools.report import intervals
from onefile_tools.report.intervals import Estimate
from onefile_tools.report.runs import Record, printable
from utils.errors import UserError

POINTS, RAW_POINTS = 100, 2000  # at most, on a curve that is smoothed and on one that is not
ALL_PAIRS_UP_TO = 4  # variants; more are each compared with a baseline

Scores = dict[str, dict[str, np.ndarray]]  # by variant and env


class Group(NamedTuple):
    """One variant on one env. Unfinished runs are counted only if there is no finished one."""

    env: str
    label: str
    counted: list[Record]
    unfinished: list[Record]

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.score for run in self.counted if not run.fault])

    @property
    def runs(self) -> list[Record]:
        return list({run.path: run for run in self.counted + self.unfinished}.values())

    @property
    def missing(self) -> int:
        """The seeds that broke or diverged are likely the worst, so the rest would flatter their variant."""
        return sum(bool(run.fault) or not run.finished for run in self.runs)


class Comparison(NamedTuple):
    variant: str
    against: str
    improvement: Estimate
    p_value: float  # allowing for the number of comparisons
    verdict: str
    reason: str  # why no scores could have given another verdict, if that is so
    missing: int  # runs of the two that are unfinished, or have no final score


def find_variant(records: list[Record], wanted: str) -> str:
    """The label that `wanted` is, or is one part of, or that the runs in that folder have."""
    labels = sorted({run.label for run in records})
    parts = set(wanted.split(", "))
    found = [wanted] if wanted in labels else [label for label in labels if parts <= set(label.split(", "))]
    if not found and Path(wanted).is_dir():
        found = sorted({run.label for run in records if run.path.absolute().is_relative_to(Path(wanted).absolute())})
    if len(found) != 1:
        nearest = found[:5] or difflib.get_close_matches(wanted, labels, n=5, cutoff=0)
        raise UserError(
            f"{wanted!r} names {len(found)} variants; choose one, such as {' or '.join(map(repr, nearest))}"
        )
    return found[0]


def rename(records: list[Record], names: Sequence[Sequence[str]]) -> list[str]:
    """Give variants the user's names, and return all labels in order: the named ones first, as they were given."""
    chosen = {find_variant(records, variant): printable(name) for variant, name in names}
    order = [*chosen.values(), *sorted({run.label for run in records} - chosen.keys())]
    if len(chosen) < len(names) or len(set(order)) < len(order):
        raise UserError("--label gives one variant two names, or two variants one; --ignore FLAG merges variants")
    for run in records:
        run.label = chosen.get(run.label, run.label)
    return order


def group_runs(records: list[Record], order: list[str]) -> list[Group]:
    members, place = defaultdict(list), {label: index for index, label in enumerate(order)}
    for run in sorted(records, key=lambda run: (run.env, place[run.label], len(run.seed), run.seed)):
        members[run.env, run.label].append(run)
    return [
        Group(env, label, [run for run in runs if run.finished] or runs, [run for run in runs if not run.finished])
        for (env, label), runs in members.items()
    ]


def central_curve(group: Group, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The median of a group's aligned curves, and its bounds unless a run is missing."""
    median, *bounds = intervals.median_and_bounds(values)
    low, high = (bound * np.nan if group.missing else bound for bound in bounds)
    return median, low, high


def aligned_curves(runs: list[Record], by_time: bool, smooth: float) -> tuple[np.ndarray, np.ndarray]:
    """x, and each run's values there, over the span that all of them cover."""
    runs = [run for run in runs if not run.fault] or runs  # one log that stops early would cut off the mean
    raw = [(run.curve.times if by_time else run.curve.steps, run.curve.values) for run in runs if len(run.curve.steps)]
    if not raw:
        return np.zeros(0), np.zeros((1, 0))
    curves = [_moving_average(x, y, smooth) for x, y in raw]
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.clip(curves[0][0], min(start, end), end))
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, POINTS if smooth else RAW_POINTS).round().astype(int))]
    return grid, np.array([np.interp(grid, x, y) for x, y in curves])


def _moving_average(x: np.ndarray, y: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """x is averaged too, so that a window which the run's start or end cuts short does not bend the curve."""
    if not share:
        return x, y
    first, past = np.searchsorted(x, x - share * x[-1] / 2), np.searchsorted(x, x + share * x[-1] / 2, "right")
    sums = np.pad(np.cumsum([x, y], axis=1), ((0, 0), (1, 0)))
    return tuple((sums[:, past] - sums[:, first]) / (past - first))


def normalized_scores(groups: list[Group], order: list[str], lower_is_better: bool = False) -> Scores:
    """From finished runs. In each env the worst final score is 0 and the best is 1."""
    scores: Scores = {label: {} for label in order}
    finished = (group for group in groups if group.counted[0].finished and len(group.scores))
    for env, members in itertools.groupby(finished, key=lambda group: group.env):
        finals = {group.label: -group.scores if lower_is_better else group.scores for group in members}
        everything = np.concatenate(list(finals.values()))
        lowest, span = everything.min(), np.ptp(everything) or 1
        for label, values in finals.items():
            scores[label][env] = (values - lowest) / span
    return {label: own for label, own in scores.items() if own}


def missing_runs(groups: list[Group], *labels: str) -> int:
    return sum(group.missing for group in groups if group.label in labels)


def marked(name: str, missing: int) -> str:
    return name + f" ({missing} run{'s' * (missing > 1)} missing)" * bool(missing)


def interquartile_means(groups: list[Group], scores: Scores) -> tuple[list[str], dict[str, Estimate]]:
    """The envs that every variant ran on, and each variant's interquartile mean over them."""
    envs = sorted(set.intersection(*map(set, scores.values()))) if scores else []
    if not envs:
        return [], {}
    means = {label: intervals.interquartile_mean([own[env] for env in envs]) for label, own in scores.items()}
    means |= {group.label: Estimate(np.nan) for group in groups if group.label not in means}
    return envs, {label: Estimate(mean.value) if missing_runs(groups, label) else mean for label, mean in means.items()}


def compare(groups: list[Group], scores: Scores, baseline: str | None) -> list[Comparison]:
    """Each variant against the baseline, or without one every pair, over the envs that the two share."""
    pairs = (
        [(label, baseline) for label in scores if label != baseline] if baseline else itertools.combinations(scores, 2)
    )
    shared = {(a, b): envs for a, b in pairs if (envs := sorted(scores[a].keys() & scores[b].keys()))}
    strata = {pair: [[scores[label][env] for env in envs] for label in pair] for pair, envs in shared.items()}
    tests = {pair: intervals.probability_of_improvement(*both) for pair, both in strata.items()}
    needed = {count: intervals.seeds_for_a_verdict(count, len(tests)) for count in set(map(len, shared.values()))}
    comparisons = []
    for pair, p_value in zip(tests, intervals.holm([p_value for _, p_value in tests.values()]), strict=True):
        improvement, seeds = tests[pair][0], needed[len(shared[pair])]
        verdict, reason = intervals.verdict(improvement, p_value), ""
        if missing := missing_runs(groups, *pair):
            improvement = Estimate(improvement.value)
            verdict, reason = "not shown", "a run is unfinished, or has no final score"
        elif verdict == "not shown" and min(map(len, itertools.chain(*strata[pair]))) < seeds:
            reason = f"needs {seeds} seeds"
        comparisons.append(Comparison(*pair, improvement, p_value, verdict, reason, missing))
    return comparisons

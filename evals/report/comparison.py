"""From labelled runs to the numbers of a report: mean curves, final scores, and aggregates across envs."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from evals.report.intervals import Estimate, bootstrap, interquartile_mean, mean_and_margin, probability_of_improvement
from evals.report.runs import Record

POINTS = 50  # on a curve


class Group(NamedTuple):
    """One variant on one env. Unfinished runs are counted only if there is no finished one."""

    env: str
    label: str
    counted: list[Record]
    unfinished: list[Record]


def group_runs(records: list[Record]) -> list[Group]:
    members = defaultdict(list)
    for run in sorted(records, key=lambda run: (run.env, run.label, len(run.seed), run.seed)):
        members[run.env, run.label].append(run)
    return [
        Group(env, label, [run for run in runs if run.finished] or runs, [run for run in runs if not run.finished])
        for (env, label), runs in members.items()
    ]


def final_score(run: Record, metric: str) -> float:
    """The last evaluation, or for any other tag the mean over the last tenth of the steps."""
    steps, values, _ = run.curve
    if metric == "eval/episodic_return":  # its steps are the episodes of the last evaluation
        return float(values.mean())
    return float(values[-1] if metric.startswith("eval/") else values[steps >= 0.9 * steps[-1]].mean())


def mean_curve(runs: list[Record], metric: str, by_time: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, the mean over the runs, and its margin, over the span that all of them cover."""
    smoothed = [(run.curve.times if by_time else run.curve.steps, run.curve.values) for run in runs]
    if not metric.startswith("eval/"):  # averaging the evaluations would hide a dip
        smoothed = [_binned(x, y) for x, y in smoothed]
    start, end = max(x[0] for x, _ in smoothed), min(x[-1] for x, _ in smoothed)
    grid = np.unique(np.clip(smoothed[0][0], min(start, end), end))
    return grid, *mean_and_margin(np.array([np.interp(grid, x, y) for x, y in smoothed]))


def _binned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(x) <= 2 * POINTS:
        return x, y
    bins = np.minimum(POINTS * x // max(x[-1], 1e-9), POINTS - 1).astype(int)
    counts = np.bincount(bins)
    return np.bincount(bins, x)[counts > 0] / counts[counts > 0], np.bincount(bins, y)[counts > 0] / counts[counts > 0]


def normalized_scores(groups: list[Group], metric: str) -> dict[str, dict[str, np.ndarray]]:
    """By variant and env, from finished runs. In each env the lowest final score is 0 and the highest is 1."""
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    finished = (group for group in groups if group.counted[0].finished)
    for env, members in itertools.groupby(finished, key=lambda group: group.env):
        finals = {group.label: np.array([final_score(run, metric) for run in group.counted]) for group in members}
        everything = np.concatenate(list(finals.values()))
        for label, values in finals.items():
            scores[label][env] = (values - everything.min()) / (np.ptp(everything) or 1)
    return scores


def interquartile_means(scores: dict[str, dict[str, np.ndarray]]) -> tuple[list[str], dict[str, Estimate]]:
    """The envs that every variant ran on, and each variant's interquartile mean over them."""
    envs = sorted(set.intersection(*map(set, scores.values()))) if scores else []
    if not envs:
        return [], {}
    return envs, {label: bootstrap(interquartile_mean, [own[env] for env in envs]) for label, own in scores.items()}


def improvements(scores: dict[str, dict[str, np.ndarray]]) -> dict[tuple[str, str], Estimate]:
    """For each pair of variants, over the envs that the two share."""
    estimates = {}
    for first, second in itertools.combinations(scores, 2):
        if envs := sorted(scores[first].keys() & scores[second].keys()):
            strata = ([scores[label][env] for env in envs] for label in (first, second))
            estimates[first, second] = bootstrap(probability_of_improvement, *strata)
    return estimates

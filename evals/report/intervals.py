"""Intervals and aggregates over seeds (Agarwal et al., "Deep RL at the Edge of the Statistical Precipice", 2021)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

FEWEST_SEEDS = 3  # for an interval
RESAMPLES = 5000

Strata = Sequence[np.ndarray]
"""For each env, the seeds' scores along the last axis."""


class Estimate(NamedTuple):
    """A value and its 95% interval, whose ends are NaN if there are too few seeds."""

    value: float
    low: float
    high: float


def mean_and_margin(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis: the mean, and half the width of Student's 95% interval."""
    mean = scores.mean(0)
    if len(scores) < FEWEST_SEEDS:
        return mean, mean * np.nan
    return mean, stats.t.ppf(0.975, len(scores) - 1) * scores.std(0, ddof=1) / np.sqrt(len(scores))


def interquartile_mean(scores: Strata) -> np.ndarray:
    return stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def probability_of_improvement(first: Strata, second: Strata) -> np.ndarray:
    """That a run of `first` beats a run of `second` on an env drawn at random. A tie counts half."""
    signs = (np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) for x, y in zip(first, second, strict=True))
    return (1 + np.mean(list(signs), axis=0)) / 2


def bootstrap(statistic: Callable[..., np.ndarray], *variants: Strata) -> Estimate:
    """The percentile interval from resampling each variant's seeds within each env."""
    value = float(statistic(*variants))
    if min(len(scores) for strata in variants for scores in strata) < FEWEST_SEEDS:
        return Estimate(value, np.nan, np.nan)
    rng = np.random.default_rng(0)
    resampled = ([rng.choice(scores, (RESAMPLES, len(scores))) for scores in strata] for strata in variants)
    return Estimate(value, *np.percentile(statistic(*resampled), [2.5, 97.5]))

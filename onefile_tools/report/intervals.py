"""Intervals, aggregates and tests over seeds.

The aggregates are those of Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021). Their intervals
are not: with few seeds, a bootstrap's is far too narrow. These hold whatever the shape of the scores, which
no interval of a mean does: it misses the seed in ten that fails. `benchmarks/coverage.py` measures how often they hold.
"""

from collections.abc import Sequence
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np
from scipy import special

from utils.scores import median_and_bounds as median_and_bounds

ALPHA = 0.05
FEWEST_RUNS = 6  # for the interval of a median: five seeds all fall on one side of it 6% of the time
FEWEST_TO_POOL = 30  # for that of an interquartile mean: with fewer, the band reaches past the last run
FEWEST_TO_COMPARE = 3  # for that of a probability of improvement

Strata = Sequence[np.ndarray]
"""For each env, the seeds' scores."""


class Estimate(NamedTuple):
    """A value and its 95% interval, whose ends are NaN if there are too few seeds."""

    value: float
    low: float = np.nan
    high: float = np.nan


def median(scores: np.ndarray) -> Estimate:
    return Estimate(*map(float, median_and_bounds(scores))) if len(scores) else Estimate(np.nan)


def interquartile_mean(scores: Strata) -> Estimate:
    """The mean of the middle half. The ends are that at the edges of Dvoretzky, Kiefer and Wolfowitz's band."""
    ordered = np.sort(np.concatenate(scores))
    count = len(ordered)
    value = float(ordered[count // 4 : count - count // 4].mean())
    if count < FEWEST_TO_POOL:
        return Estimate(value)
    shift, edges = np.sqrt(np.log(2 / ALPHA) / (2 * count)), np.arange(count + 1) / count
    low, high = (np.diff(edges.clip(0.25 + by, 0.75 + by)) @ ordered / 0.5 for by in (-shift, shift))
    return Estimate(value, low, high)


def probability_of_improvement(first: Strata, second: Strata) -> tuple[Estimate, float]:
    """That a run of `first` beats a run of `second` on an env drawn at random, and the p-value of the two being alike.

    A tie counts half. The test is Mann and Whitney's, averaged over the envs, in its normal form.
    """
    shares, variances = [], []
    for x, y in zip(first, second, strict=True):
        both = np.concatenate([x, y])
        ranks = (np.sort(both).searchsorted(both) + np.sort(both).searchsorted(both, "right") + 1) / 2
        shares.append((ranks[: len(x)].mean() - (len(x) + 1) / 2) / len(y))
        variances.append(ranks.var() / ((len(ranks) - 1) * len(x) * len(y)))
    share, error = float(np.mean(shares)), np.sqrt(sum(variances)) / len(shares)
    p_value = float(2 * special.ndtr(-abs(share - 0.5) / error)) if error else 1.0
    # Whatever the scores' shape, the share varies no more than that of heads in this many tosses (van Dantzig, 1951).
    tosses = len(first) * harmonic_mean([min(len(x), len(y)) for x, y in zip(first, second, strict=True)])
    if round(tosses, 6) < FEWEST_TO_COMPARE:
        return Estimate(share), p_value
    return Estimate(share, _lowest_chance(share, tosses), 1 - _lowest_chance(1 - share, tosses)), p_value


def seeds_for_a_verdict(envs: int, comparisons: int) -> int:
    """The fewest seeds in each env with which a variant that wins every time is shown to be better."""
    seeds = 1
    while True:
        losers = [np.arange(seeds)] * envs
        estimate, p_value = probability_of_improvement([scores + seeds for scores in losers], losers)
        if verdict(estimate, p_value * comparisons) == "better":
            return seeds
        seeds += 1


def holm(p_values: Sequence[float]) -> np.ndarray:
    """The p-values, raised so that the chance of any false verdict among them is that of one (Holm, 1979)."""
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)]


def verdict(improvement: Estimate, p_value: float) -> str:
    if p_value <= ALPHA and (improvement.low > 0.5 or improvement.high < 0.5):
        return "better" if improvement.value > 0.5 else "worse"
    return "not shown"


def _lowest_chance(share: float, tosses: float) -> float:
    """The lower end of Clopper and Pearson's binomial interval."""
    heads, tails = share * tosses, (1 - share) * tosses
    return float(special.betaincinv(heads, tails + 1, ALPHA / 2)) if heads > 1e-9 else 0.0

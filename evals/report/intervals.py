"""Intervals, aggregates and tests over seeds.

The aggregates are those of Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021). Their intervals
are not: with few seeds, a bootstrap's is far too narrow. `benchmarks/coverage.py` measures how often these hold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

ALPHA = 0.05
# Where three seeds in ten fail, five seeds all succeed 17% of the time, and nothing in them shows what they missed.
FEWEST_RUNS = 10  # for the interval of a mean or an interquartile mean
FEWEST_TO_COMPARE = 3  # for that of a probability of improvement

Strata = Sequence[np.ndarray]
"""For each env, the seeds' scores."""


class Estimate(NamedTuple):
    """A value and its 95% interval, whose ends are NaN if there are too few seeds."""

    value: float
    low: float = np.nan
    high: float = np.nan


def mean_and_margin(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis: the mean, and half the width of Student's 95% interval."""
    mean = scores.mean(0)
    if len(scores) < FEWEST_RUNS:
        return mean, mean * np.nan
    return mean, special.stdtrit(len(scores) - 1, 1 - ALPHA / 2) * scores.std(0, ddof=1) / np.sqrt(len(scores))


def mean(scores: np.ndarray) -> Estimate:
    value, margin = map(float, mean_and_margin(scores)) if len(scores) else (np.nan, np.nan)
    return Estimate(value, value - margin, value + margin)


def interquartile_mean(scores: Strata) -> Estimate:
    """The mean of the middle half's quantiles. The ends are the means of those quantiles' own binomial bounds."""
    ordered = np.sort(np.concatenate(scores))
    count = len(ordered)
    value = float(ordered[count // 4 : count - count // 4].mean())
    if count < FEWEST_RUNS:
        return Estimate(value)
    below, above = stats.binom.interval(1 - ALPHA, count, np.linspace(0.25, 0.75, 51))  # scores under each quantile
    return Estimate(value, *(ordered[rank.clip(0, count - 1).astype(int)].mean() for rank in (below - 1, above)))


def probability_of_improvement(first: Strata, second: Strata) -> tuple[Estimate, float]:
    """That a run of `first` beats a run of `second` on an env drawn at random, and the p-value of the two being alike.

    A tie counts half. The test is Mann and Whitney's, averaged over the envs, in its normal form.
    """
    shares, variances = [], []
    for x, y in zip(first, second, strict=True):
        ranks = stats.rankdata(np.concatenate([x, y]))
        shares.append((ranks[: len(x)].mean() - (len(x) + 1) / 2) / len(y))
        variances.append(ranks.var() / ((len(ranks) - 1) * len(x) * len(y)))
    share, error = float(np.mean(shares)), np.sqrt(sum(variances)) / len(shares)
    p_value = float(2 * special.ndtr(-abs(share - 0.5) / error)) if error else 1.0
    # Whatever the scores' shape, the share varies no more than that of heads in this many tosses (van Dantzig, 1951).
    tosses = len(first) * stats.hmean([min(len(x), len(y)) for x, y in zip(first, second, strict=True)])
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
    """The lower end of the mid-p binomial interval."""
    heads, tails = share * tosses, (1 - share) * tosses
    if heads < 1e-9:
        return 0.0

    def excess(chance: float) -> float:
        as_many, more = special.betainc(heads, tails + 1, chance), special.betainc(heads + 1, tails + 1e-12, chance)
        return (as_many + more) / 2 - ALPHA / 2

    return optimize.brentq(excess, 0, 1)

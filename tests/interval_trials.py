"""How often rl-report's 95% intervals hold the truth, and how often it calls one of two equal variants better."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import numpy as np

from onefile_tools.report import intervals

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def two_peaks(failures: float) -> Draw:
    return lambda rng, size: rng.normal(size=size) + 10 * (rng.random(size) > failures)


SHAPES: dict[str, Draw] = {"normal": lambda rng, size: rng.normal(size=size)}
SHAPES |= {f"{share:.0%} of seeds fail": two_peaks(share) for share in (0.5, 0.3, 0.1)}


def simulate(draw: Draw, seeds: int, envs: int, trials: int) -> dict[str, float]:
    """The share of right answers, for each interval that this many seeds are given."""
    rng, levels, gain = np.random.default_rng(0), 0.5 * np.arange(envs)[:, None], 1.0
    many, others = draw(rng, (2, envs, 100_000)) + levels
    middle, chance = intervals.interquartile_mean(list(many)).value, np.mean(many + gain > others)
    median, right = np.median(many[0]), defaultdict(list)
    for _ in range(trials):
        first, second = draw(rng, (2, envs, seeds)) + levels
        alike, p_value = intervals.probability_of_improvement(first, second)
        right["verdict on equals"].append(intervals.verdict(alike, p_value) == "not shown")
        for name, estimate, truth in (
            ("median", intervals.median(first[0]), median),
            ("interquartile mean", intervals.interquartile_mean(first), middle),
            ("improvement on an equal", alike, 0.5),
            ("improvement on a worse", intervals.probability_of_improvement(first + gain, second)[0], chance),
        ):
            if not np.isnan(estimate.low):
                right[name].append(estimate.low <= truth <= estimate.high)
    return {name: fmean(answers) for name, answers in right.items()}

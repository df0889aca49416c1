"""The numbers that finished episodes yield."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

SUCCESS_KEYS = ("success", "is_success")
FLAWS = ("cut_episodes", "failed_episodes")  # of an evaluation


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The entries of an `info` that are single finite numbers. True counts as 1."""
    numbers = {}
    for key, value in info.items():
        if isinstance(value, int | float | np.generic | np.ndarray):
            array = np.asarray(value)
            if array.size == 1 and array.dtype.kind in "biuf" and math.isfinite(array.item()):
                numbers[str(key)] = float(array.item())
    return numbers


def success_so_far(key: str, earlier: Any, given: Any) -> np.ndarray:
    """`success` holds if it ever did, as in Meta-World, and `is_success` as it was last given. NaN is no word."""
    return np.fmax(earlier, given) if key == "success" else np.where(np.isnan(given), earlier, given)


def follow_success(so_far: dict[str, float], info: Mapping[Any, Any]) -> None:
    """Take in a step of one env."""
    if "success" in info or "is_success" in info:
        for key, value in numbers_in({key: info.get(key) for key in SUCCESS_KEYS}).items():
            so_far[key] = float(success_so_far(key, so_far.get(key, math.nan), value))


def yes_or_no(info: Mapping[Any, Any]) -> list[str]:
    """The entries that say whether something happened. In an episode that lacks one, it did not."""
    is_bool = {str(key): type(value) is bool or getattr(value, "dtype", 0) == "bool" for key, value in info.items()}
    return [key for key in numbers_in(info) if is_bool[key] or key in SUCCESS_KEYS]


def summarize(last_infos: Sequence[Mapping[str, Any]]) -> tuple[list[float], dict[str, float]]:
    """Each episode's return, and the means: of the return, and of each number in the episodes' last `info`.

    Any episodes that were cut, or that failed and were replaced, are counted beside them.
    """
    returns = [info["episode"]["r"] for info in last_infos]
    no = {key: 0.0 for info in last_infos for key in yes_or_no(info)}
    numbers = [no | numbers_in(info) for info in last_infos]
    keys = sorted({key for episode in numbers for key in episode})
    means = {key: fmean(episode[key] for episode in numbers if key in episode) for key in keys}
    flaws = {key: sum(info["episode"].get(key, 0) for info in last_infos) for key in FLAWS}
    flaws["cut_at"] = max(info["episode"]["l"] * info["episode"].get("cut_episodes", 0) for info in last_infos)
    return returns, means | {"mean_return": fmean(returns)} | {key: count for key, count in flaws.items() if count}


def median_and_bounds(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the first axis. Each score falls below the median as a coin falls, so two order statistics bound it."""
    ordered, median, count = np.sort(scores, 0), np.median(scores, 0), len(scores)
    ways = accumulate(math.comb(count, below) for below in range(count))
    rank = next((rank for rank, total in enumerate(ways) if 40 * total >= 2**count), 0)  # 2.5% on each side
    return (median, ordered[rank - 1], ordered[-rank]) if rank else (median, median * np.nan, median * np.nan)

"""The numbers that finished episodes yield."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The entries of an `info` that are single finite numbers. True counts as 1."""
    numbers = {}
    for key, value in info.items():
        if isinstance(value, int | float | np.generic | np.ndarray):
            array = np.asarray(value)
            if array.size == 1 and array.dtype.kind in "biuf" and math.isfinite(array.item()):
                numbers[str(key)] = float(array.item())
    return numbers


def summarize(last_infos: Sequence[Mapping[str, Any]]) -> tuple[list[float], dict[str, float]]:
    """Each episode's return, and the means: of the return, and of each number in the episodes' last `info`."""
    returns = [info["episode"]["r"] for info in last_infos]
    numbers = [numbers_in(info) for info in last_infos]
    keys = sorted({key for episode in numbers for key in episode})
    means = {key: fmean(episode[key] for episode in numbers if key in episode) for key in keys}
    return returns, means | {"mean_return": fmean(returns)}

"""What one step of many envs gives."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

ALL = slice(None)
MOST_LOGGED = 16  # episodes of a batch that end in one step


class LastInfos(Mapping[int, dict[str, Any]]):
    """By env, the last `info` of a batch's ended episodes. It holds columns, and builds a dict only when asked."""

    def __init__(self, envs: np.ndarray, columns: dict[str, Any]) -> None:
        """`columns` has a row for each of `envs`. As in Gymnasium, `_key` says which rows have `key`."""
        self.envs, self.columns = envs, columns

    def __len__(self) -> int:
        return len(self.envs)

    def __iter__(self) -> Iterator[int]:
        return iter(self.envs.tolist())

    def __getitem__(self, env: int) -> dict[str, Any]:
        if env not in self.envs:
            raise KeyError(env)
        return _row(self.columns, int(np.searchsorted(self.envs, env)))

    def mean(self) -> dict[str, Any]:
        """One `info` for them all, whose `episode` has their number as `n`."""
        means = _means(self.columns)
        return means | {"episode": means["episode"] | {"n": len(self)}}


def _row(columns: dict[str, Any], row: int) -> dict[str, Any]:
    keys = [key for key in columns if key[0] != "_" and (f"_{key}" not in columns or columns[f"_{key}"][row])]
    return {key: _row(columns[key], row) if isinstance(columns[key], dict) else columns[key][row] for key in keys}


def _means(columns: dict[str, Any]) -> dict[str, Any]:
    means: dict[str, Any] = {}
    for key, values in columns.items():
        given = columns.get(f"_{key}", ALL)
        if isinstance(values, dict):
            means[key] = _means(values)
        elif key[0] != "_" and values.dtype.kind in "biuf" and values.size == len(values) and len(values[given]):
            means[key] = values[given].sum() / len(values if values.dtype == bool else values[given])
    return means


class Steps(NamedTuple):
    """One row per env. `next_obs` is an ended episode's true last observation; the new one is in `current_obs`."""

    next_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last_infos: Mapping[int, dict[str, Any]]  # by env, for the episodes that ended
    live: Any = ALL  # indexes the rows that are transitions. A batch may spend an env's step on its reset.

    def episodes(self, step: int) -> list[tuple[int, dict[str, Any]]]:
        """Each ended episode's own step and last `info`. The envs count in turn, and the last of them has `step`."""
        if not self.last_infos:
            return []
        if isinstance(self.last_infos, LastInfos) and len(self.last_infos) > MOST_LOGGED:
            return [(step, self.last_infos.mean())]
        stepped = np.arange(len(self.reward))[self.live]
        return [(step - int(np.count_nonzero(stepped > env)), info) for env, info in self.last_infos.items()]

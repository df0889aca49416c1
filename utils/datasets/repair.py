"""Sorts out flat columns as people save them: with a buffer's unfilled tail, from a vector env, without time-outs."""

import numpy as np

from utils.datasets.files import BLOCK, ENDINGS, Columns
from utils.errors import warn_once

MOST_ENVS = 1024
PROBE = 2000  # rows on which an order is tried


def repaired(columns: Columns, source: str, doubts: list[str], envs: int | None) -> Columns:
    """Each column is (rows, width). What is changed is said, and what may be misread joins `doubts`."""
    filled = _filled_rows(columns)
    if unfilled := len(columns["rewards"]) - filled:
        warn_once(f"the dataset {source} ends in {unfilled:,} rows of zeros, as an unfilled buffer; they are left out")
        columns = {key: column[:filled] for key, column in columns.items()}
    if (envs := envs or _interleaved_envs(columns, source, doubts)) > 1:
        warn_once(f"the dataset {source} has the rows of {envs} envs in turn; they are sorted by env")
        _sort_by_env(columns, envs)
    if "next_observations" in columns:
        _end_at_breaks(columns)
    return columns


def without_resets(columns: Columns, source: str) -> Columns:
    """A vector env's step after an episode's end only resets it, and pays 0. That is no transition."""
    ends, obs, pays = _ends(columns), columns["observations"], columns["rewards"][:, 0] != 0
    after = np.flatnonzero(ends[:-1]) + 1
    if "next_observations" in columns:  # it starts from the last observation, unless it is another env's first row
        after = after[(obs[after] == columns["next_observations"][after - 1]).all(1)]
        are_resets = 2 * len(after) > ends[:-1].sum() and not pays[after].any()
    else:
        unpaid = after[~pays[after] & ~ends[after]]
        after, are_resets = unpaid, 2 * len(unpaid) > max(len(after), 2) and pays.mean() > 0.5
    if not are_resets:
        return columns
    warn_once(f"the dataset {source} has {len(after):,} rows in which a vector env was only reset; they are left out")
    return {key: np.delete(column, after, axis=0) for key, column in columns.items()}


def _ends(columns: Columns) -> np.ndarray:
    return np.logical_or.reduce([columns[key][:, 0] > 0 for key in ENDINGS if key in columns])


def _filled_rows(columns: Columns) -> int:
    rows = len(columns["rewards"])
    for stop in range(rows, 0, -BLOCK):
        start = max(stop - BLOCK, 0)
        used = np.flatnonzero(np.logical_or.reduce([column[start:stop].any(1) for column in columns.values()]))
        if len(used):
            return start + used[-1] + 1
    return rows


def _interleaved_envs(columns: Columns, source: str, doubts: list[str]) -> int:
    """The distance in rows at which a step continues another."""
    obs = columns["observations"][: PROBE + MOST_ENVS]
    strides = range(1, min(MOST_ENVS, len(obs) // 4) + 1)
    if len(strides) < 2:
        return 1
    rows = np.arange(0, len(obs) - strides[-1], 1 + len(obs) // 200)
    if "next_observations" in columns:
        rows = rows[~_ends(columns)[rows]]
        following = columns["next_observations"][rows]
        fits = (stride for stride in strides if (obs[rows + stride] == following).all(1).sum() > len(rows) / 2)
        return next(fits, 1)

    # Without next observations, only nearness shows it. A daily cycle looks alike, but its time-outs do not.
    scaled = obs / (obs.std(0) + 1e-12)
    distances = np.array([np.median(np.abs(scaled[rows + stride] - scaled[rows]).sum(1)) for stride in strides])
    envs = 1 + int(np.argmax(distances <= 1.5 * distances.min()))
    if 3 * distances[envs - 1] >= distances[0]:
        return 1
    ends = np.flatnonzero(_ends(columns))
    if len(ends) >= envs and ends[envs - 1] - ends[0] == envs - 1:
        return envs
    doubts.append(
        f"in the dataset {source}, a row is far nearer to the one {envs} rows on than to the next, as if they were the "
        f"steps of {envs} envs in turn; give --interleaved {envs} if they are, or else --interleaved 1"
    )
    return 1


def _sort_by_env(columns: Columns, envs: int) -> None:
    env_of = np.arange(len(columns["rewards"])) % envs
    order = np.argsort(env_of, kind="stable")
    for key in columns:
        columns[key] = columns[key][order]
    if "next_observations" not in columns:  # which would show these ends
        columns["timeouts"] = np.maximum(columns.get("timeouts", 0), np.diff(env_of[order], append=envs)[:, None])


def _end_at_breaks(columns: Columns) -> None:
    """An episode ends where the next row does not start from this row's next observation."""
    obs, next_obs, ends = columns["observations"], columns["next_observations"], _ends(columns)
    breaks = np.zeros(len(obs), bool)
    for start in range(0, len(obs) - 1, BLOCK):
        stop = min(start + BLOCK, len(obs) - 1)
        breaks[start:stop] = (next_obs[start:stop] != obs[start + 1 : stop + 1]).any(1)
    unmarked = breaks & ~ends
    if 0 < unmarked.sum() < len(obs) / 2:  # shuffled rows break everywhere, and show no episodes
        ends |= breaks
        lengths = np.diff([-1, *np.flatnonzero(ends[:-1]), len(obs) - 1])
        ends[-1] |= lengths[-1] >= lengths[:-1].max()  # as long as any, so it is taken as whole
        columns["timeouts"] = ends[:, None].astype(np.float32)

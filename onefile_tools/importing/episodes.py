"""Finds the rows that truly follow one another, and writes them as Minari's episodes."""

from pathlib import Path

import h5py
import numpy as np

from utils.errors import UserError

JITTER = 0.25  # share of the usual step by which one may differ
MOST_DISORDER = 0.2  # share of the steps at which the clock may stand or go back


def in_order(episode: np.ndarray | None, time: np.ndarray | None, rows: int) -> np.ndarray | slice:
    """Each episode's rows together, in the file's order. A file with the newest first is read from its end."""
    order: np.ndarray | slice = slice(None)
    if episode is not None and not (np.diff(episode) >= 0).all():
        order = np.argsort(episode, kind="stable")
    if time is not None:
        steps = np.diff(time[order])
        steps = steps if episode is None else steps[np.diff(episode[order]) == 0]
        if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):
            return np.arange(rows)[order][::-1]
    return order


def steady_steps(time: np.ndarray, follows: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Which rows the next one follows after the usual time. Also the others, by their fault."""
    steps = np.diff(time)
    stands, goes_back = follows & (steps == 0), follows & (steps < 0)
    if np.count_nonzero(stands | goes_back) > MOST_DISORDER * follows.sum():
        raise UserError(
            f"the time stands or goes back after {np.count_nonzero(stands | goes_back):,} rows, first after line "
            f"{lines[np.argmax(stands | goes_back)]:,}; if several machines or runs share the table, add --episode. "
            "Otherwise sort it by time, or give finer times"
        )
    if not len(forward := steps[follows & (steps > 0)]):
        return np.zeros_like(follows), {}
    usual = np.quantile(forward, 0.5, method="lower", overwrite_input=True)
    print(f"a step takes {usual:g} (seconds, or a numeric time's own unit)")
    # Of two rows with one time, neither is known to belong to its neighbour.
    doubled = follows & (stands | np.append(stands[1:], False) | np.append(False, stands[:-1]))
    faults = {"a repeated time": doubled, "a clock that goes back": goes_back & ~doubled}
    faults["a missing time"] = follows & np.isnan(steps)
    faults["a step of another length"] = follows & (steps > 0) & (abs(steps - usual) > JITTER * usual) & ~doubled
    return follows & ~np.logical_or.reduce(list(faults.values())), faults


def write_episodes(
    path: Path, obs: np.ndarray, action: np.ndarray, reward: np.ndarray, ends: np.ndarray, spans: np.ndarray
) -> None:
    """`spans` has each episode's first row, and the row after its last step. `ends` marks the terminal rows.

    Minari's own writer visits every row in Python, and h5py's upper layer is slow for short episodes. The file is
    built in memory, since HDF5 crashes on a full disk.
    """
    kinds = {kind: h5py.h5t.py_create(kind, logical=True) for kind in map(np.dtype, (np.float32, bool))}
    whole, scalar = h5py.h5t.NATIVE_INT64, h5py.h5s.create(h5py.h5s.SCALAR)
    with h5py.File(path.with_suffix(".memory"), "w", "core", backing_store=False, libver="v108") as file:
        for number, (start, stop) in enumerate(spans.tolist()):
            terminated = bool(ends[stop - 1])
            last, seen = np.zeros(stop - start, bool), obs[start : stop + (not terminated)]
            last[-1] = True
            arrays = {
                b"observations": np.concatenate([seen, seen[-1:]]) if terminated else seen,
                b"actions": action[start:stop],
                b"rewards": reward[start:stop],
                b"terminations": last & terminated,
                b"truncations": last & (not terminated),
            }
            group = h5py.h5g.create(file.id, f"episode_{number}".encode())
            for name, array in arrays.items():
                stored = h5py.h5d.create(group, name, kinds[array.dtype], h5py.h5s.create_simple(array.shape))
                stored.write(h5py.h5s.ALL, h5py.h5s.ALL, array, kinds[array.dtype])
            for name, value in ((b"id", number), (b"total_steps", stop - start)):
                h5py.h5a.create(group, name, whole, scalar).write(np.array(value, np.int64), whole)
        file.flush()
        path.write_bytes(file.id.get_file_image())

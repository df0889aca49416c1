"""Logged transitions, checked against an env and ready to sample."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from utils.buffer import Batch
from utils.datasets.files import BLOCK, ENDINGS, Columns, read_columns
from utils.datasets.repair import repaired, without_resets
from utils.datasets.settings import DatasetArgs as DatasetArgs
from utils.datasets.settings import with_dataset_settings as with_dataset_settings
from utils.errors import UserError, warn
from utils.no_env import LoggedSpaces
from utils.normalize import Moments, init_moments, sane_range, update_moments

FURTHEST_ACTION = 1.5  # in half-widths from the middle of the env's bounds; unclipped noise stays within it
STRETCH = 200  # neighbouring rows are near copies, so rows are held out in stretches
HELD_OUT_BATCH = 1024


class Dataset:
    """The usable transitions of `source`, with `env`'s flat observations and actions in [-1, 1]. Rewards are raw.

    A share `holdout` of them is never sampled, and `held_out` is a batch of those. In a checkpoint the dataset is a
    fingerprint alone, and refuses to resume if the transitions have changed.
    """

    def __init__(
        self,
        source: str,
        env: Any,
        holdout: float | None = None,
        unit_actions: bool | None = None,
        interleaved: int | None = None,
    ) -> None:
        self.source, self._env, self._holdout, self.switches = source, env, holdout, env.columns.switches
        self._unit_actions, self._interleaved = unit_actions, interleaved
        self._doubts: list[str] = []
        self._read()

    def _read(self, verbatim: bool = False, keep_resets: bool = False) -> None:
        source, env = self.source, self._env
        space = None if isinstance(env.unwrapped, LoggedSpaces) else env.given.observation_space
        columns = self._checked(read_columns(source, self._doubts, space, verbatim, env.columns.observation_names), env)
        if not (verbatim or "padding" in columns):
            columns = repaired(columns, source, self._doubts, self._interleaved)
            columns = columns if keep_resets else without_resets(columns, source)
        self.obs, self.action, self.reward = columns["observations"], columns["actions"], columns["rewards"][:, 0]
        self.next_obs = columns.get("next_observations")
        flags = {key: columns.pop(key)[:, 0] > 0 for key in ENDINGS if key in columns}
        self.terminated = flags["terminals"]
        padding = columns.pop("padding")[:, 0] > 0 if "padding" in columns else None
        self._rescale_actions(env.action_box, padding)

        if padding is not None:
            ends, usable = padding, ~padding
        else:
            ends = np.logical_or.reduce(list(flags.values()))
            if len(flags) == 1:
                ends = _with_time_limits(ends, env.given.spec.max_episode_steps if env.given.spec else None)
            # A row needs its successor, unless termination hides it. The row after an end is another episode's.
            usable = np.append(~ends[:-1], False) | self.terminated | (self.next_obs is not None)
        self.rows = self._all_rows = np.flatnonzero(usable)
        self._ends = ends | self.terminated
        self.starts = np.flatnonzero(np.append(True, ends[:-1]) & usable)  # rows of `obs`
        if not len(self):
            raise UserError(f"the dataset {source} has no transition with a next observation or a termination")
        self.steps = len(self) if padding is not None else len(ends)

        self.returns = _episode_returns(self.reward, ends)
        digest = hashlib.sha256(self.returns.tobytes())
        for batch in self._blocks():
            for column in batch[:5]:
                digest.update(column)
        self.fingerprint = digest.hexdigest()
        self.held_out = self._hold_out(self._holdout) if self._holdout else None

    def _hold_out(self, share: float) -> Batch:
        """Evenly spread stretches, and the same ones in every run."""
        stretch = np.arange(len(self)) // np.clip(len(self) // 50, 1, STRETCH)
        is_held = (stretch + 0.5) * share % 1 + share >= 1
        held, kept = self.rows[is_held], self.rows[~is_held]
        if not (len(held) and len(kept)):
            raise UserError(f"{len(self)} transitions are too few for --holdout {share:g}; with 0, none is held out")
        self.rows = kept
        return self._transitions(held[np.linspace(0, len(held) - 1, min(len(held), HELD_OUT_BATCH)).astype(int)])

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        returns, usable = self.returns, len(self._all_rows)
        held = f", {usable - len(self):,} of them held out" if usable > len(self) else ""
        return (
            f"dataset: {len(returns):,} episodes, {self.steps:,} transitions ({usable:,} usable{held}), "
            f"return {returns.mean():.1f} ± {returns.std():.1f}, from {returns.min():.1f} to {returns.max():.1f}"
        )

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Batch:
        """Uniform transitions, with replacement. A shape of (n, batch size) gives a stack of n batches."""
        return self.take(rng.integers(len(self), size=shape))

    def take(self, indices: np.ndarray) -> Batch:
        return self._transitions(self.rows[indices])._replace(indices=indices)

    @cached_property
    def successor(self) -> np.ndarray:
        """As a `ReplayBuffer`'s: for each transition, the index of its episode's next one, or -1 if none is sampled."""
        goes_on = np.append(np.diff(self.rows) == 1, False) & ~self._ends[self.rows]
        return np.where(goes_on, np.arange(1, len(self) + 1), -1)

    def rewards_at(self, indices: np.ndarray) -> np.ndarray:
        return self.reward[self.rows[indices]]

    def take_of_all(self, rng: np.random.Generator, most: int) -> Batch:
        """Distinct transitions in a random order, held out or not."""
        return self._transitions(rng.choice(self._all_rows, min(most, len(self._all_rows)), replace=False))

    def reward_moments(self) -> tuple[float, float]:
        """The mean and the standard deviation, over transitions."""
        mean = sum(batch.reward.sum(dtype=np.float64) for batch in self._blocks()) / len(self)
        return mean, math.sqrt(sum(np.square(batch.reward - mean).sum() for batch in self._blocks()) / len(self))

    def _transitions(self, rows: np.ndarray) -> Batch:
        """The next observation of a terminal transition is its own observation, in every format."""
        obs, terminated = self.obs[rows], self.terminated[rows]
        if self.next_obs is None:
            next_obs = self.obs[rows + ~terminated]
        else:
            next_obs = np.where(terminated[..., None], obs, self.next_obs[rows])
        return Batch(obs, self.action[rows], self.reward[rows], next_obs, terminated.astype(np.float32), None, {})

    def obs_moments(self) -> Moments:
        moments = init_moments(self.obs.shape[1:])
        limits = sane_range(self.obs[np.random.default_rng(0).permutation(self.rows)[:BLOCK]])
        for batch in self._blocks():
            moments = update_moments(moments, batch.obs.clip(*limits))
        # A feature that never varies in the data keeps its unit. Otherwise its least change online would saturate.
        varies = np.sqrt(moments.variance) > 1e-5 * np.abs(moments.mean)
        return moments._replace(variance=np.where(varies, moments.variance, 1))

    def state_dict(self) -> dict[str, Any]:
        for doubt in self._doubts:  # only here, before a new run's first step, since a stored run goes on as it began
            raise UserError(doubt)
        return {"fingerprint": self.fingerprint}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._doubts.clear()
        if saved["fingerprint"] == self.fingerprint:
            return
        for fewer_repairs in ({"keep_resets": True}, {"verbatim": True}):
            with suppress(UserError):
                if saved["fingerprint"] != self.fingerprint:
                    self._read(**fewer_repairs)
        self._doubts.clear()
        if saved["fingerprint"] != self.fingerprint:
            raise UserError(
                f"the dataset {self.source} has changed since this run began; give the old one as --dataset"
            )
        warn(f"this run misread {self.source} when it began, and goes on so; a new run reads it rightly")

    def _blocks(self) -> Iterator[Batch]:
        for start in range(0, len(self), BLOCK):
            yield self.take(np.arange(start, min(start + BLOCK, len(self))))

    def _checked(self, columns: Columns, env: Any) -> Columns:
        """Each column as (rows, width), so that (N,) and (N, 1) are one."""
        rows = len(np.atleast_1d(columns["observations"]))
        widths = dict.fromkeys(("observations", "next_observations"), env.current_obs.size)
        widths["actions"] = env.action_size
        for key, column in columns.items():
            where, column = f"{key} in the dataset {self.source}", np.atleast_1d(column)
            if len(column) != rows:
                raise UserError(f"{where} has {len(column)} rows, but observations has {rows}")
            if not rows:
                raise UserError(f"the dataset {self.source} is empty")
            width, needed = math.prod(column.shape[1:]), widths.get(key, 1)
            if width != needed:
                fix = f"the env's have {needed}; check --env-id" if key in widths else "must have one"
                raise UserError(f"{where} has {width} numbers a row, but {fix}")
            columns[key] = column = column.reshape(rows, width)
            is_flag = key not in widths and key != "rewards"
            for start in range(0, rows, BLOCK):
                block = column[start : start + BLOCK]
                sound = (block == 0) | (block == 1) if is_flag else np.isfinite(block)
                if not sound.all():
                    row, entry = np.argwhere(~sound)[0]
                    value = "NaN" if np.isnan(block[row, entry]) else block[row, entry]
                    place = _place(start + row, columns["padding"].ravel() if "padding" in columns else None)
                    rule = "; a flag is 0 or 1" if is_flag else ""
                    raise UserError(f"{where} holds {value} in {place}{rule}")
        return columns

    def _rescale_actions(self, box: Any, padding: np.ndarray | None) -> None:
        low, high = box.low.ravel().astype(np.float64), box.high.ravel().astype(np.float64)
        middle, half_width = (high + low) / 2, np.where(high > low, (high - low) / 2, 1)
        reach = np.maximum(self.action.max(0), -self.action.min(0))
        fills_unit = reach.max() <= 1 and ((reach > 0.9) & (np.maximum(high, -low) > 1.1)).any()
        if self._unit_actions:
            middle, half_width = 0 * middle, np.ones_like(middle)
        elif fills_unit and self._unit_actions is None and padding is None:  # Minari stores the actions' space
            self._doubts.append(
                f"the actions in the dataset {self.source} fill [-1, 1], as in Stable-Baselines3's buffer, but the "
                f"env's are {box}; give --unit-actions to rescale them, or --no-unit-actions if they are the env's"
            )
        for start in range(0, len(self.action), BLOCK):
            block = self.action[start : start + BLOCK]
            unit = (block - middle) / half_width
            if padding is not None:
                unit[padding[start : start + BLOCK]] = 0
            if (np.abs(unit) > FURTHEST_ACTION).any():
                row, entry = np.argwhere(np.abs(unit) > FURTHEST_ACTION)[0]
                raise UserError(
                    f"the dataset {self.source} has the action {block[row, entry]:g} in {_place(start + row, padding)}"
                    f", far outside the env's bounds, {low[entry]:g} to {high[entry]:g}; check --env-id and the units, "
                    "and see --unit-actions"
                )
            block[:] = np.clip(unit, -1 + 1e-5, 1 - 1e-5)  # tanh never reaches 1


def _episode_returns(rewards: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """An unfinished last episode has no return, unless it is the only one."""
    at_ends, total = [], 0.0
    for start in range(0, len(rewards), BLOCK):
        totals = total + np.cumsum(rewards[start : start + BLOCK], dtype=np.float64)
        at_ends.append(totals[ends[start : start + BLOCK]])
        total = totals[-1]
    return np.diff(np.concatenate(at_ends) if ends.any() else [total], prepend=0).astype(np.float32)


def _place(row: int, padding: np.ndarray | None) -> str:
    if padding is None:
        return f"row {row}, counting from 0"
    earlier_ends = np.flatnonzero(np.append(1, padding[:row]))
    return f"row {row - earlier_ends[-1]} of episode {len(earlier_ends) - 1}, counting from 0"


def _with_time_limits(ends: np.ndarray, limit: int | None) -> np.ndarray:
    """For a file without time-outs: an episode also ends once it has lasted as long as the env allows."""
    if not limit:
        return ends
    ends, starts = ends.copy(), np.flatnonzero(np.append(True, ends))
    for start, stop in zip(starts, [*starts[1:], len(ends)], strict=True):
        ends[start + limit - 1 : stop : limit] = True
    return ends

"""Logged transitions, checked against an env and ready to sample."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np

from utils.buffer import Batch
from utils.datasets.files import ENDINGS, Columns, home_of, import_env_of, open_minari, read_columns
from utils.errors import UserError, warn
from utils.flags.env_arguments import parse_pairs
from utils.flags.saved import vet_wrappers
from utils.normalize import Moments, init_moments, update_moments
from utils.run_flags import run_flags

BLOCK = 16_384  # rows handled at once, so that no step copies a whole column
FURTHEST_ACTION = 1.5  # in half-widths from the middle of the env's bounds; unclipped noise stays within it

# Returns of a random and of an expert policy, from D4RL (Fu et al., 2020).
D4RL_SCORES = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
}


def with_dataset_settings(args: Any) -> Any:
    """`args`, with the env, wrappers and reference scores that `args.dataset` names wherever none were given."""
    if not args.dataset:
        raise UserError("--dataset is needed: an HDF5 or .npz file, or a Minari id such as D4RL/door/human-v2")
    source = Path(args.dataset).expanduser()
    args = dataclasses.replace(args, dataset=str(source.absolute())) if source.exists() else args
    flags = run_flags(args)
    minari = open_minari(args.dataset, flags.download_dataset, args.env_id.rpartition(":")[0])
    metadata = {} if minari is None else minari.storage.metadata
    env_id, env_kwargs, wrappers = args.env_id, flags.env_kwargs, flags.wrappers
    scores: tuple[float, ...] = ()

    spec = None if minari is None else minari._eval_env_spec or minari.env_spec
    if spec and _name(env_id or spec.id) == _name(spec.id):
        data = Path(minari.storage.data_path)
        if not env_id:
            module = import_env_of(data, metadata, spec.entry_point, spec.id)
            env_id = spec.id if spec.id in gym.registry and module == "gymnasium" else f"{module}:{spec.id}"
        if env_id.rpartition(":")[2] == spec.id:
            given = spec.kwargs | {"max_episode_steps": spec.max_episode_steps, "render_mode": None}
            unset = given.keys() - parse_pairs(env_kwargs).keys()
            env_kwargs = (
                *(f"{key}={json.dumps(given[key])}" for key in sorted(unset) if given[key] is not None),
                *env_kwargs,
            )
        if not wrappers and hasattr(args, "wrappers"):
            wrappers = tuple(metadata.get("wrappers", ()))
            vet_wrappers(wrappers, home_of(data))
        if len(spec.additional_wrappers) > len(wrappers):
            warn(f"the dataset's env had wrappers that this run lacks: {[w.name for w in spec.additional_wrappers]}")
        scores = tuple(metadata[key] for key in ("ref_min_score", "ref_max_score") if key in metadata)
    if not env_id:
        raise UserError(f"the dataset {args.dataset} names no env; give --env-id")
    scores = flags.reference_scores or (scores if len(scores) == 2 else D4RL_SCORES.get(_name(env_id), ()))
    found = dict(env_id=env_id, env_kwargs=env_kwargs, wrappers=wrappers, reference_scores=tuple(map(float, scores)))
    return dataclasses.replace(args, **{name: value for name, value in found.items() if hasattr(args, name)})


def _name(env_id: str) -> str:
    return env_id.rpartition(":")[2].rsplit("-v", 1)[0]


class Dataset:
    """The usable transitions of `source`, with `env`'s flat observations and actions in [-1, 1]. Rewards are raw.

    In a checkpoint it is a fingerprint alone, and refuses to resume if the transitions have changed.
    """

    def __init__(self, source: str, env: Any) -> None:
        self.source = source
        columns = self._checked(read_columns(source, env.given.observation_space), env)
        self.obs, self.action, self.reward = columns["observations"], columns["actions"], columns["rewards"][:, 0]
        self.next_obs = columns.get("next_observations")
        flags = {key: columns.pop(key)[:, 0] > 0 for key in ENDINGS if key in columns}
        self.terminated = flags["terminals"]
        padding = columns.pop("padding")[:, 0] > 0 if "padding" in columns else None
        self._rescale_actions(env.given.action_space, padding)

        if padding is not None:
            ends, usable = padding, ~padding
        else:
            ends = np.logical_or.reduce(list(flags.values()))
            if len(flags) == 1:
                ends = _with_time_limits(ends, env.given.spec.max_episode_steps if env.given.spec else None)
            # A row needs its successor, unless termination hides it. The row after an end is another episode's.
            usable = np.append(~ends[:-1], False) | self.terminated | (self.next_obs is not None)
        self.rows = np.flatnonzero(usable)
        if not len(self):
            raise UserError(f"the dataset {source} has no transition with a next observation or a termination")
        self.steps = len(self) if padding is not None else len(ends)

        self.returns = _episode_returns(self.reward, ends)
        digest = hashlib.sha256(self.returns.tobytes())
        for batch in self._blocks():
            for column in batch[:5]:
                digest.update(column)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        returns = self.returns
        return (
            f"dataset: {len(returns):,} episodes, {self.steps:,} transitions ({len(self):,} usable), "
            f"return {returns.mean():.1f} ± {returns.std():.1f}, from {returns.min():.1f} to {returns.max():.1f}"
        )

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Batch:
        """Uniform transitions, with replacement. A shape of (n, batch size) gives a stack of n batches."""
        return self.take(rng.integers(len(self), size=shape))

    def take(self, indices: np.ndarray) -> Batch:
        """The next observation of a terminal transition is its own observation, in every format."""
        rows = self.rows[indices]
        obs, terminated = self.obs[rows], self.terminated[rows]
        if self.next_obs is None:
            next_obs = self.obs[rows + ~terminated]
        else:
            next_obs = np.where(terminated[..., None], obs, self.next_obs[rows])
        return Batch(obs, self.action[rows], self.reward[rows], next_obs, terminated.astype(np.float32), indices, {})

    def obs_moments(self) -> Moments:
        moments = init_moments(self.obs.shape[1:])
        for batch in self._blocks():
            moments = update_moments(moments, batch.obs)
        # A feature that never varies in the data keeps its unit. Otherwise its least change online would saturate.
        varies = jnp.sqrt(moments.variance) > 1e-5 * jnp.abs(moments.mean)
        return moments._replace(variance=jnp.where(varies, moments.variance, 1))

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["fingerprint"] != self.fingerprint:
            raise UserError(
                f"the dataset {self.source} has changed since this run began; give the old one as --dataset"
            )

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
                    raise UserError(f"{where} holds {value} in {place}" + "; a flag is 0 or 1" * is_flag)
        return columns

    def _rescale_actions(self, box: Any, padding: np.ndarray | None) -> None:
        low, high = box.low.ravel().astype(np.float64), box.high.ravel().astype(np.float64)
        middle, half_width = (high + low) / 2, np.where(high > low, (high - low) / 2, 1)
        for start in range(0, len(self.action), BLOCK):
            block = self.action[start : start + BLOCK]
            unit = (block - middle) / half_width
            if padding is not None:
                unit[padding[start : start + BLOCK]] = 0
            if (np.abs(unit) > FURTHEST_ACTION).any():
                row, entry = np.argwhere(np.abs(unit) > FURTHEST_ACTION)[0]
                raise UserError(
                    f"the dataset {self.source} has the action {block[row, entry]:g} in {_place(start + row, padding)}"
                    f", far outside the env's bounds, {low[entry]:g} to {high[entry]:g}; check --env-id and the units"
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

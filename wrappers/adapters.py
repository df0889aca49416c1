"""Gymnasium's vector envs in one form, and as single envs for all that plays one episode at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from utils.archive import is_instance_of
from utils.columns import entries
from utils.errors import EnvFault
from wrappers.mixed import METHOD
from wrappers.spaces import checked_reset
from wrappers.steps import LastInfos


def by_leaf(space: gym.Space, function: Callable, *values: Any) -> Any:
    """`function` of the values' arrays, for each space within `space` that is no Dict or Tuple."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return function(*values)
    inner = {key: by_leaf(part, function, *(value[key] for value in values)) for key, part in entries(space).items()}
    return inner if isinstance(space, spaces.Dict) else tuple(inner.values())


def where_rows(rows: np.ndarray, these: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(rows.reshape(-1, *[1] * (np.ndim(others) - 1)), these, others)


def columns_of(info: dict[Any, Any], rows: np.ndarray) -> dict[str, Any]:
    """Copies of the `rows`, a mask, of each entry that has one for every env."""
    columns = {}
    for key, values in info.items():
        if isinstance(values, dict):
            columns[str(key)] = columns_of(values, rows)
        elif isinstance(values, np.ndarray) and values.shape[:1] == rows.shape:
            columns[str(key)] = values[rows]
    return columns


def spends_a_step_on_resets(batch: VectorEnv) -> bool:
    return batch.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP


def _to_numpy(value: Any) -> Any:
    """Copies, since a batch may reuse its arrays, and a wrapper may keep them or write to them."""
    if isinstance(value, dict):
        return {key: _to_numpy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_to_numpy, value))
    if is_instance_of(value, "torch", "Tensor"):
        return value.numpy(force=True).copy()
    return np.array(value) if isinstance(value, jax.Array | np.ndarray) else value


class InNumpy(VectorWrapper):
    """Lies around a user's batch. All above it see NumPy's arrays, and an ended episode's true last observation.

    A batch that resets within the step therefore appears as one that resets when it is asked to.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        if stated not in (*AutoresetMode, *(mode.value for mode in AutoresetMode)):
            raise EnvFault(f"the batch's autoreset_mode must be one of Gymnasium's AutoresetMode, not {stated!r}")
        self.resets_at_once = AutoresetMode(stated) == AutoresetMode.SAME_STEP
        self.metadata = env.metadata | {
            "autoreset_mode": AutoresetMode.DISABLED if self.resets_at_once else AutoresetMode(stated)
        }
        self.observation_space = batch_space(env.single_observation_space, env.num_envs)
        self.action_space = batch_space(env.single_action_space, env.num_envs)
        self.as_its_own: Callable = np.asarray

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        if self.resets_at_once and "reset_mask" in (options or {}):
            return self.after_resets
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        example = jax.tree.leaves(obs)[0]  # it takes the kind of array that it gives
        if is_instance_of(example, "torch", "Tensor"):
            import torch

            self.as_its_own = partial(torch.as_tensor, device=example.device)
        elif isinstance(example, jax.Array):
            self.as_its_own = jax.numpy.asarray
        return _to_numpy(obs), _to_numpy(info or {})

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        sent = by_leaf(self.single_action_space, self.as_its_own, actions)
        obs, reward, terminated, truncated, info = map(_to_numpy, self.env.step(sent))
        if {np.size(reward), np.size(terminated), np.size(truncated)} != {self.num_envs}:
            raise EnvFault("the batch's step must give a reward, terminated and truncated for each of its envs")
        reward = np.array(reward, float).ravel()
        terminated, truncated = np.array([np.ravel(terminated), np.ravel(truncated)], bool)
        if self.resets_at_once and (ended := terminated | truncated).any():
            self.after_resets = obs, info
            obs, info = self._last_obs(obs, info, ended), self._last_info(info, ended)
        return obs, reward, terminated, truncated, info or {}

    def _last_obs(self, obs: Any, info: dict[str, Any], ended: np.ndarray) -> Any:
        space, last = self.single_observation_space, info.get("final_obs")
        if last is None:
            raise EnvFault('under SAME_STEP, the batch must give the last observations as info["final_obs"]')
        if isinstance(last, np.ndarray) and last.dtype == object:  # Gymnasium's own have None where none ended
            rows: Any = create_empty_array(space, int(ended.sum()))
            last = concatenate(space, list(last[ended]), rows)
            last = by_leaf(space, lambda part: part[ended.cumsum() - 1], last)
        return by_leaf(space, partial(where_rows, ended), last, obs)

    def _last_info(self, info: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
        """Without `final_info`, the step's own `info` is taken to be the ended episodes'."""
        merged = {key: value for key, value in info.items() if not str(key).lstrip("_").startswith("final_")}
        if "final_info" not in info:
            return merged
        last, shape = info["final_info"], ended.shape
        for key in [key for key in merged | last if not str(key).startswith("_")]:
            has_last, has_own = (each.get(f"_{key}", np.full(shape, key in each)) for each in (last, info))
            pair = last.get(key, info.get(key)), info.get(key, last.get(key))
            if (
                all(np.shape(leaf)[:1] == shape for leaf in jax.tree.leaves(pair))
                and len(set(map(jax.tree.structure, pair))) == 1
            ):
                merged[key] = jax.tree.map(partial(where_rows, ended), *pair)
                merged[f"_{key}"] = np.where(ended, has_last, has_own)
        return merged


def _first_row(batch: VectorEnv, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    own_info = LastInfos(np.zeros(1, int), columns_of(info, np.ones(1, bool)))[0]
    try:
        return by_leaf(batch.single_observation_space, lambda rows: rows[0].copy(), obs), own_info
    except (LookupError, TypeError, AttributeError) as error:
        raise EnvFault(f"the batch's observations are not rows of {batch.single_observation_space}") from error


def _as_row(value: Any) -> np.ndarray:
    return np.asarray(value)[None]


def _step_one(batch: VectorEnv, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    obs, reward, terminated, truncated, info = batch.step(by_leaf(batch.single_action_space, _as_row, action))
    obs, info = _first_row(batch, obs, info)
    return obs, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info


class BatchOfOne(gym.Env):
    """Stands in for the single env that an id lacks."""

    def __init__(self, batch: VectorEnv) -> None:
        self.batch, self.spec, self.metadata, self.render_mode = batch, batch.spec, batch.metadata, batch.render_mode
        self.observation_space, self.action_space = batch.single_observation_space, batch.single_action_space
        self.last_action: Any = None  # of an episode that has ended

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self.last_action is not None and spends_a_step_on_resets(self.batch):
            _step_one(self.batch, self.last_action)  # Gymnasium's JAX batches owe that step even after a reset
        self.last_action = None
        return _first_row(self.batch, *self.batch.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        result = _step_one(self.batch, action)
        self.last_action = action if any(result[2:4]) else None
        return result

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.batch.unwrapped, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.batch.unwrapped, name)

    def render(self) -> Any:
        frames = _to_numpy(self.batch.render())
        return frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames

    def close(self) -> None:
        self.batch.close()


class _Below(VectorEnv):
    """The env under a `VectorLayer`, as a batch of one. It is looked up at each call, since a policy replaces it."""

    def __init__(self, layer: gym.Wrapper) -> None:
        self._env, self.num_envs = lambda: layer.env, 1
        self.metadata = layer.env.metadata | {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space, self.single_action_space = layer.env.observation_space, layer.env.action_space
        self.observation_space, self.action_space = map(
            batch_space, (layer.env.observation_space, layer.env.action_space)
        )

    def __getattr__(self, name: str) -> Any:
        """What a wrapper reads of the simulator."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self._env().get_wrapper_attr(name)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._env().reset(seed=seed, options=options)
        return by_leaf(self.single_observation_space, _as_row, obs), self._add_info({}, info, 0)

    def step(self, actions: Any) -> Any:
        obs, *columns, info = self._env().step(by_leaf(self.single_action_space, lambda rows: rows[0], actions))
        return by_leaf(self.single_observation_space, _as_row, obs), *map(_as_row, columns), self._add_info({}, info, 0)


class VectorLayer(gym.Wrapper):
    """A vector wrapper, around a single env."""

    def __init__(self, env: gym.Env, wrap: Callable[[VectorEnv], VectorEnv]) -> None:
        super().__init__(env)
        self.batch = wrap(_Below(self))
        if hasattr(type(self.batch), METHOD):
            self.action_masks = getattr(self.batch, METHOD)
        self.observation_space, self.action_space = self.batch.single_observation_space, self.batch.single_action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        return _first_row(self.batch, *self.batch.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return _step_one(self.batch, action)


def wrapped(kind: type, env: Any, *arguments: Any, **keywords: Any) -> Any:
    """`kind(env, ...)`. Around a single env, a vector wrapper becomes a layer of its own name and module."""
    if isinstance(env, VectorEnv) or not issubclass(kind, VectorWrapper):
        return kind(env, *arguments, **keywords)
    layer = type(kind.__name__, (VectorLayer,), {"__module__": kind.__module__})
    return layer(env, lambda below: kind(below, *arguments, **keywords))

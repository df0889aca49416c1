"""Wrappers that give every env the same spaces: flat float32 observations, and flat actions in [-1, 1]."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils.columns import entries, keys_in, places_of, switched
from utils.errors import EnvFault, UserError, warn_once
from wrappers.faults import OLD_RESET

# Envs write the largest float32 or int64 to mean that there is no bound.
LARGEST_BOUND = 1e18

Shape = tuple[int, ...]


class TakesBatches:
    """Marks a layer whose `observation` or `action` also takes a whole batch, with its leading shape as `batch`."""


def is_bounded(box: spaces.Box) -> bool:
    return max(np.abs(bound, dtype=np.float64).max(initial=0) for bound in (box.low, box.high)) < LARGEST_BOUND


def check_bounded(box: spaces.Box) -> None:
    if not is_bounded(box):
        raise UserError(f"the actions {box} are unbounded; give the env's Box its real lowest and highest values")


def unit_scaling(box: spaces.Box) -> Callable[..., np.ndarray]:
    """The map from [-1, 1] onto a box, in its shape and dtype. Equal bounds give their constant."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    half_span, is_whole = (high - low) / 2, not np.issubdtype(box.dtype, np.floating)
    if not is_whole and (low == -1).all() and (high == 1).all():  # as in most envs, so it is worth a shortcut
        return lambda unit, batch=(): np.array(unit, box.dtype).reshape(batch + low.shape)

    def scale(unit: Any, batch: Shape = ()) -> np.ndarray:
        unit = np.asarray(unit, np.float64).reshape(batch + low.shape)
        value = np.where(unit == 1, high, low + (unit + 1) * half_span)  # rounding must not pass the bound
        return np.asarray(np.rint(value) if is_whole else value, box.dtype)

    return scale


def leaves(space: gym.Space, path: tuple = ()) -> dict[tuple, Any]:
    """Every space within `space` that is no Dict or Tuple, by its keys."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    return {at: leaf for key, part in entries(space).items() for at, leaf in leaves(part, (*path, key)).items()}


def checked_reset(result: Any) -> tuple[Any, Any]:
    """What an env's `reset` gave. A bare observation of two numbers would unpack without complaint."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise EnvFault(OLD_RESET)
    return result[0], result[1]


def parts_of(space: gym.Space) -> dict[Any, slice]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise UserError(f"the observations {space} have no parts; only a Dict or a Tuple has")
    sizes = {key: spaces.flatdim(part) for key, part in entries(space).items()}
    return {
        key: slice(end - size, end) for (key, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True)
    }


def scaled_in_graph(box: spaces.Box, unit: Any, xp: Any) -> Any:
    """`unit_scaling` for a batch, with `xp` as jax.numpy or torch. Its result is (batch, numbers)."""
    low, high = (xp.asarray(bound.ravel().astype(np.float32)) for bound in (box.low, box.high))
    value = xp.minimum(xp.maximum(low * (1 - unit) / 2 + high * (1 + unit) / 2, low), high)  # exact at both ends
    return value if np.issubdtype(box.dtype, np.floating) else xp.round(value)


def flatten(space: gym.Space, value: Any, batch: Shape = ()) -> np.ndarray:
    """Gymnasium's `flatten`, but as new float32, and without first casting to the declared type in silence."""
    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        flat = np.array(value, np.float32).reshape((*batch, -1))
        if space.dtype.kind != "f" and not np.array_equal(np.ravel(value).astype(space.dtype), np.ravel(value)):  # type: ignore[union-attr]
            warn_once(
                f"the env gives values that its {space} cannot hold; they are used as they are. Declare it float32"
            )
        return flat
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.concatenate([flatten(part, value[key], batch) for key, part in entries(space).items()], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = np.reshape(value, (*batch, -1)) - np.ravel(space.start)
        choices = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if ((count % 1 != 0) | (count < 0) | (count >= choices)).any():
            raise ValueError(f"{space} cannot hold {value}")
        flat = np.zeros((*batch, choices.sum()), np.float32)
        np.put_along_axis(flat, (count + choices.cumsum() - choices).astype(int), 1, -1)
        return flat
    rows = [spaces.flatten(space, row) for row in value] if batch else spaces.flatten(space, value)  # as for Text
    return np.array(rows, np.float32)


class FreshObservation(gym.ObservationWrapper):
    """Copies each observation, since an env may reuse its array and a wrapper may keep it."""

    spec = property(lambda self: self.env.spec)  # type: ignore[assignment]

    def observation(self, observation: Any) -> Any:
        return observation.copy() if isinstance(observation, np.ndarray) else copy.deepcopy(observation)


class FlatObservation(gym.ObservationWrapper, TakesBatches):
    """Each observation as a new float32 vector. Discrete parts become one-hot. `names` pick from a Dict."""

    def __init__(self, env: gym.Env, names: Sequence[str] = ()) -> None:
        super().__init__(env)
        if not env.observation_space.is_np_flattenable:
            raise UserError(
                f"the observations {env.observation_space} have no fixed size; wrap the env so that they do"
            )
        self.given_space, self.size = env.observation_space, spaces.flatdim(env.observation_space)
        keys = keys_in(self.given_space)
        self.places = places_of(names, keys) if names and keys else None
        if names and keys and not self.places:
            raise UserError(
                f"the log's columns, {', '.join(names)}, are not the env's {', '.join(keys)}; "
                "give the env's name for each column, in the log's order, as --observation-names"
            )
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.places or range(self.size)),), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return self.observation(obs), info

    def observation(self, observation: Any, batch: Shape = ()) -> np.ndarray:
        try:
            flat = flatten(self.given_space, observation, batch)
        except (LookupError, TypeError, ValueError) as error:
            raise EnvFault(f"the env's observation does not fit its space, {self.given_space}: {error!r}") from error
        if flat.shape[-1] != self.size:
            raise EnvFault(f"the env gave {flat.shape[-1]} observed numbers, but its observation_space has {self.size}")
        return flat[..., self.places] if self.places else flat

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        """For an export: this layer around a policy for batches. The file's input is flat already."""
        return policy


class UnitAction(gym.ActionWrapper, TakesBatches):
    """Takes a vector in [-1, 1] for any bounded Box, and clips what lies outside.

    `action_range`, the lowest values and then the highest, makes that stand for a part of the Box.
    """

    scales_actions = True

    def __init__(self, env: gym.Env, action_range: Sequence[float] = (), switches: Sequence[int] = ()) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Box):
            raise UserError(
                f"this script needs continuous actions, a bounded Box, but the env has {env.action_space}; "
                "choose another env, or hybrid_sac_goal.py, which takes choices too"
            )
        self.box = _part_of(env.action_space, action_range) if action_range else env.action_space
        check_bounded(self.box)
        if any(place >= self.box.low.size for place in switches):
            raise UserError(f"--switches counts from 0, and the env has {self.box.low.size} action(s)")
        self.scale, self.switches = unit_scaling(self.box), switches
        self.action_space = spaces.Box(-1, 1, (self.box.low.size,), np.float32)

    def action(self, action: Any, batch: Shape = ()) -> np.ndarray:
        clipped = np.minimum(np.maximum(action, -1), 1)  # np.clip takes longer than a small env's step
        return self.scale(switched(clipped, self.switches), batch)

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        return lambda obs: scaled_in_graph(self.box, switched(policy(obs), self.switches, xp), xp)


def _part_of(box: spaces.Box, action_range: Sequence[float]) -> spaces.Box:
    said = f"--action-range {' '.join(f'{bound:g}' for bound in action_range)}, which a model from a log brings along,"
    if len(action_range) != 2 * box.low.size:
        raise UserError(f"{said} must have the env's {box.low.size} lowest and {box.low.size} highest action(s)")
    low, high = np.reshape(action_range, (2, *box.shape))
    slack = 1e-4 * np.maximum(abs(low), abs(high))  # for a log's rounding
    if (low > high).any() or (low < box.low - slack).any() or (high > box.high + slack).any():
        raise UserError(f"{said} does not lie within the env's actions, {box}; check --env-id and the units")
    low, high = (np.asarray(np.clip(bound, box.low, box.high), box.dtype) for bound in (low, high))
    return spaces.Box(low, high, dtype=box.dtype)  # type: ignore[arg-type]

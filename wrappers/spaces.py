"""Wrappers that give every env the same spaces: flat float32 observations, and flat actions in [-1, 1]."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils.errors import UserError

# Envs write the largest float32 or int64 to mean that there is no bound.
LARGEST_BOUND = 1e18


def check_bounded(box: spaces.Box) -> None:
    if max(np.abs(bound, dtype=np.float64).max(initial=0) for bound in (box.low, box.high)) >= LARGEST_BOUND:
        raise UserError(f"the actions {box} are unbounded; give the env's Box its real lowest and highest values")


def from_unit(box: spaces.Box, unit: Any) -> np.ndarray:
    """Map [-1, 1] onto a box, in its shape and dtype. Equal bounds give their constant."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    unit = np.asarray(unit, np.float64).reshape(box.shape)
    value = np.where(unit == 1, high, low + (unit + 1) * (high - low) / 2)  # rounding must not pass the bound
    return np.asarray(value if np.issubdtype(box.dtype, np.floating) else np.rint(value), box.dtype)


class FlatObservation(gym.ObservationWrapper):
    """Each observation as a new float32 vector. Discrete parts become one-hot."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not env.observation_space.is_np_flattenable:
            raise UserError(
                f"the observations {env.observation_space} have no fixed size; wrap the env so that they do"
            )
        self.size = spaces.flatdim(env.observation_space)
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.size,), np.float32)

    def observation(self, observation: Any) -> np.ndarray:
        flat = np.array(spaces.flatten(self.env.observation_space, observation), np.float32)
        if flat.size != self.size:
            raise UserError(f"the env gave {flat.size} observed numbers, but its observation_space has {self.size}")
        return flat


class UnitAction(gym.ActionWrapper):
    """Takes a vector in [-1, 1] for any bounded Box, and clips what lies outside."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Box):
            raise UserError(
                f"this script needs continuous actions, a bounded Box, but the env has {env.action_space}; "
                "choose another env, or hybrid_sac_goal.py for a choice with parameters"
            )
        self.box = env.action_space
        check_bounded(self.box)
        self.action_space = spaces.Box(-1, 1, (self.box.low.size,), np.float32)

    def action(self, action: Any) -> np.ndarray:
        return from_unit(self.box, np.clip(action, -1, 1))

"""Tiny envs whose true values are known, so that a wrong update shows as a wrong number."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Probe(gym.Env):
    """Starts every episode at observation 0."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (1,), np.float32)
        self.action_space: gym.Space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}


class DiscountProbe(Probe):
    """Pays 0, then 1, and terminates. V(0) = gamma and V(1) = 1."""

    def step(self, action: Any) -> Step:
        self.steps += 1
        last = self.steps == 2
        return np.ones(1, np.float32), float(last), last, False, {}


class TimeLimitProbe(Probe):
    """Pays 1 for ever, but is cut off after each step. V = 1 / (1 - gamma), or 1 if the cut stops the bootstrap."""

    def step(self, action: Any) -> Step:
        return np.zeros(1, np.float32), 1.0, False, False, {}


class BoundsProbe(Probe):
    """One step, with offset and unequal action bounds. The return is 1 at `BEST` and falls with the distance."""

    LOW, HIGH, BEST = np.array([10.0, -0.02]), np.array([30.0, 0.0]), np.array([25.0, -0.015])

    def __init__(self) -> None:
        super().__init__()
        self.action_space = spaces.Box(self.LOW, self.HIGH, dtype=np.float64)

    def step(self, action: Any) -> Step:
        error = (action - self.BEST) / ((self.HIGH - self.LOW) / 2)
        return np.zeros(1, np.float32), 1 - float(error @ error), True, False, {}


class ChoiceProbe(Probe):
    """One step, three choices. The best pays 1 with the right two parameters, but on average less than the others."""

    BEST = np.array([7.0, -0.5])

    def __init__(self) -> None:
        super().__init__()
        lure, safe = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (0,))
        best = spaces.Box(np.array([0.0, -1.0]), np.array([10.0, 1.0]), dtype=np.float64)
        self.action_space = spaces.Tuple((spaces.Discrete(3), lure, safe, best))

    def step(self, action: Any) -> Step:
        error = (action[3] - self.BEST) / [5, 1]
        rewards = 0.6 - 0.1 * abs(action[1][0]), 0.5, max(1 - error @ error, 0)
        return np.zeros(1, np.float32), float(rewards[action[0]]), True, False, {}

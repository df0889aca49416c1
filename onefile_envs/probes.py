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


class TerminalProbe(Probe):
    """Pays 1 and terminates, without moving. V = 1, or 1 / (1 - gamma) if that step bootstraps."""

    def step(self, action: Any) -> Step:
        return np.zeros(1, np.float32), 1.0, True, False, {}


class DiscountProbe(Probe):
    """Pays -1, then 1, and terminates. V(0) = gamma - 1 and V(1) = 1, so their mean is gamma / 2."""

    def step(self, action: Any) -> Step:
        self.steps += 1
        last = self.steps == 2
        return np.ones(1, np.float32), 1.0 if last else -1.0, last, False, {}


class LastObservationProbe(DiscountProbe):
    """The same two states, but it starts in either and is cut off after a step. V(0) needs the last observation."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = int(self.np_random.integers(2))
        return np.full(1, self.steps, np.float32), {}

    def step(self, action: Any) -> Step:
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, not terminated, info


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


class ReachProbe(BoundsProbe):
    """Four steps, each showing a random corner of the same bounds. The return is 1 there and -1 at the opposite one."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._show_corner(), {}

    def step(self, action: Any) -> Step:
        self.steps += 1
        unit = 2 * (action - self.LOW) / (self.HIGH - self.LOW) - 1
        reward = float(np.mean(1 - np.abs(unit - self.corner))) / 4
        return self._show_corner(), reward, self.steps == 4, False, {}

    def _show_corner(self) -> np.ndarray:
        self.corner = self.np_random.choice(np.array([-1, 1], np.float32), 2)
        return self.corner.copy()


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

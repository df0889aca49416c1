"""Steering-v0: stop within a circle, with three choices that share one Box.

It has the rules of Moving-v0 in Thomas Hirtz's gym-hybrid, with longer steps. `timestep=0.005` and `last_step=200` give
that env's. Points are complex numbers, x + iy.
"""

from cmath import rect
from math import cos, pi, sin
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACCELERATE, TURN, BRAKE = range(3)
RADIUS, PENALTY = 0.1, 0.001
MOST_THRUST, MOST_TURN, BRAKING = 0.5, pi / 2, 0.1


class SteeringEnv(gym.Env):
    """The Box has the thrust and the turn. Leaving the field, or running out of time, ends an episode with -1."""

    def __init__(self, timestep: float = 0.2, last_step: int = 50) -> None:
        self.timestep, self.last_step = timestep, last_step
        self.action_space = spaces.Tuple(
            (spaces.Discrete(3), spaces.Box(np.array([0, -1], np.float32), np.ones(2, "f")))
        )
        self.observation_space = spaces.Box(-np.inf, np.inf, (10,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.target = complex(*self.np_random.uniform(RADIUS - 1, 1 - RADIUS, 2))
        self.position, self.heading = complex(*self.np_random.uniform(-1, 1, 2)), self.np_random.uniform(0, 2 * pi)
        self.speed, self.steps = 0.0, 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        choice, (thrust, turn) = action[0], map(float, action[1])
        if choice == ACCELERATE:
            self.speed += MOST_THRUST * min(max(thrust, 0), 1)
        elif choice == TURN:
            self.heading += MOST_TURN * min(max(turn, -1), 1)
        else:
            self.speed = max(self.speed - BRAKING, 0)
        before = abs(self.target - self.position)
        self.position += rect(self.timestep * self.speed, self.heading)
        self.steps += 1

        distance = abs(self.target - self.position)
        stopped = distance < RADIUS and self.speed == 0
        failed = not stopped and (
            max(abs(self.position.real), abs(self.position.imag)) > 1 or self.steps > self.last_step
        )
        reward = -1.0 if failed else before - distance - PENALTY + stopped
        return self._observe(), reward, stopped or failed, False, {"is_success": stopped}

    def _observe(self) -> np.ndarray:
        here, there, distance = self.position, self.target, abs(self.target - self.position)
        own = here.real, here.imag, self.speed, cos(self.heading), sin(self.heading)
        return np.array([*own, there.real, there.imag, distance, distance <= RADIUS, self.steps / self.last_step])

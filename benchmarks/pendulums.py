"""Gymnasium's Pendulum-v1 as a NumPy batch, for `benchmarks.batches`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

LIMIT = 200


class Pendulums(gym.vector.VectorEnv):
    """All episodes are equally long, so they end together."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space = gym.spaces.Box(-8, 8, (3,))
    single_action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.angle, self.speed = self.np_random.uniform(-1, 1, (2, self.num_envs)) * [[np.pi], [1]]
        self.steps = 0
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> Any:
        torque = actions[:, 0].clip(-2, 2)
        cost = ((self.angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * self.speed**2 + 0.001 * torque**2
        self.speed = (self.speed + 0.05 * (15 * np.sin(self.angle) + 3 * torque)).clip(-8, 8)
        self.angle, self.steps = self.angle + 0.05 * self.speed, self.steps + 1
        return self._observe(), -cost, np.zeros(self.num_envs, bool), np.full(self.num_envs, self.steps == LIMIT), {}

    def _observe(self) -> np.ndarray:
        return np.stack([np.cos(self.angle), np.sin(self.angle), self.speed], 1, dtype=np.float32)


gym.register("Pendulums-v0", vector_entry_point="benchmarks.pendulums:Pendulums")

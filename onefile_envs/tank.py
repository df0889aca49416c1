"""A tank of water to keep at 50 °C, as a small plant whose truth is known.

    python -m onefile_envs.tank ROWS > tank.csv

writes the log of a sluggish, noisy controller, with a row a minute.
"""

import csv
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import gymnasium as gym
import numpy as np

SET_POINT, MEAN_AIR = 50.0, 15.0  # °C


class TankEnv(gym.Env):
    """Sees the water's and the air's temperature, and sets the heater in per cent. Error and heating both cost."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.temperatures = np.array([SET_POINT, MEAN_AIR])
        return self.temperatures.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        (water, air), heater = self.temperatures, float(action[0])
        drift = 0.035 * heater - (water - air) / 20, (MEAN_AIR - air) / 100
        self.temperatures = self.temperatures + self.np_random.normal(drift, (0.1, 0.2))
        return self.temperatures.astype(np.float32), -abs(water - SET_POINT) - heater / 100, False, False, {}


def logged_rows(count: int) -> Iterator[tuple[float, float, float, float]]:
    """Water, air, heater and reward."""
    env, rng = TankEnv(), np.random.default_rng(1)
    obs, _ = env.reset(seed=0)
    for _ in range(count):
        water, air = obs.tolist()
        heater = min(max(rng.normal(40 - 3 * (water - SET_POINT), 10), 0), 100)
        obs, reward, *_ = env.step([heater])
        yield water, air, heater, reward


if __name__ == "__main__":
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["time", "water", "air", "heater", "reward"])
    for minute, row in enumerate(logged_rows(int(sys.argv[1]))):
        table.writerow([datetime(2026, 1, 1) + timedelta(minutes=minute), *(f"{value:.4f}" for value in row)])

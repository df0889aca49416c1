"""Stands in where there is a log and no simulator. It has the log's spaces, and cannot step."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

NO_ENV = "NoEnv-v0"


class LoggedSpaces(gym.Env):
    """Each range is the lowest values, and then the highest."""

    def __init__(self, observation_range: Sequence[float], action_range: Sequence[float]) -> None:
        seen, chosen = (np.array(ends, np.float32).reshape(2, -1) for ends in (observation_range, action_range))
        self.observation_space, self.action_space = spaces.Box(seen[0], seen[1]), spaces.Box(chosen[0], chosen[1])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        raise NotImplementedError("there is only a log, and no env")


gym.register(NO_ENV, f"{__name__}:LoggedSpaces")

"""The observation wrappers that published results on Goal and Platform use."""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.goal import LENGTH, POST


class GoalObservation(gym.ObservationWrapper):
    """Appends the direction from the keeper to the ball, and the keeper's shadow on the goal line."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (17,), np.float64)
        self.nominal_low = np.append(env.get_wrapper_attr("nominal_low"), [-1, -1, -POST])
        self.nominal_high = np.append(env.get_wrapper_attr("nominal_high"), [1, 1, 2 * POST])  # lopsided, as published

    def observation(self, observation: np.ndarray) -> np.ndarray:
        keeper_x, keeper_y, ball_x, ball_y = observation[[5, 6, 10, 11]].tolist()
        angle = math.atan2(ball_y - keeper_y, ball_x - keeper_x)
        if keeper_x == ball_x:
            shadow = -POST if keeper_y < ball_y else POST
        else:
            shadow = ball_y + (LENGTH - ball_x) * (keeper_y - ball_y) / (keeper_x - ball_x)
        return np.append(observation, [math.cos(angle), math.sin(angle), min(max(shadow, -POST), 2 * POST)])


class ScaledState(gym.ObservationWrapper):
    """Maps the env's `nominal_low` and `nominal_high` to -1 and 1, without clipping."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.low, self.high = env.get_wrapper_attr("nominal_low"), env.get_wrapper_attr("nominal_high")
        assert isinstance(env.observation_space, spaces.Box)
        low, high = self.observation(env.observation_space.low), self.observation(env.observation_space.high)
        self.observation_space = spaces.Box(low, high, dtype=np.float64)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return 2 * (observation - self.low) / (self.high - self.low) - 1

"""The observation wrappers that published results on Goal and Platform use."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from onefile_envs.goal import LENGTH, POST, GoalEnv
from wrappers.spaces import Shape, TakesBatches


def published_view(env: gym.Env) -> gym.Env:
    """Goal's further features, and observations scaled by their nominal range if the env states one."""
    if isinstance(env.unwrapped, GoalEnv):
        env = GoalObservation(env)
    return ScaledState(env) if env.has_wrapper_attr("nominal_low") else env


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

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        def graph(obs: Any) -> Any:
            across, along = obs[:, 10:11] - obs[:, 5:6], obs[:, 11:12] - obs[:, 6:7]  # from the keeper to the ball
            distance = xp.sqrt(across * across + along * along)
            shadow = xp.clip(obs[:, 11:12] + (LENGTH - obs[:, 10:11]) * along / across, -POST, 2 * POST)
            shadow = xp.where(across == 0, xp.where(along > 0, -POST, POST), shadow)
            cos, sin = xp.where(distance > 0, across / distance, 1.0), xp.where(distance > 0, along / distance, 0.0)
            return policy(xp.concatenate([obs, cos, sin, shadow], axis=1))

        return graph


class ScaledState(gym.ObservationWrapper, TakesBatches):
    """Maps the env's `nominal_low` and `nominal_high` to -1 and 1, without clipping."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.low, self.high = env.get_wrapper_attr("nominal_low"), env.get_wrapper_attr("nominal_high")
        assert isinstance(env.observation_space, spaces.Box)
        low, high = self.observation(env.observation_space.low), self.observation(env.observation_space.high)
        self.observation_space = spaces.Box(low, high, dtype=np.float64)

    def observation(self, observation: np.ndarray, batch: Shape = ()) -> np.ndarray:
        return 2 * (observation - self.low) / (self.high - self.low) - 1

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        low, span = (xp.asarray(np.float32(values)) for values in (self.low, self.high - self.low))
        return lambda obs: policy(2 * (obs - low) / span - 1)

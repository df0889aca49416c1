"""The brittle star's own view of the world, for one env and for a batch.

The animal has no front. So the arm that points most nearly where it should go is called arm 0, the
others are counted from there, and every vector is given in that arm's frame. One gait then serves all
five directions. A body with unequal arms keeps its own numbering.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.brittle_star.body import ARMS
from envs.brittle_star.env import BrittleStarEnv, BrittleStarVectorEnv
from wrappers.spaces import UnitAction

ARM_DIRECTIONS = np.exp(2j * np.pi * np.arange(ARMS) / ARMS)  # vectors in the plane are complex numbers, x + iy


class OwnView:
    """Turns a batch of the env's observations into features, and a batch of actions back."""

    def __init__(self, env: BrittleStarEnv | BrittleStarVectorEnv) -> None:
        self.task, self.arms = env.task, np.array(env.body.arms)
        self.segments = int(self.arms.sum())
        self.symmetric = len(set(env.body.arms)) == 1
        self.arm_of_base = np.flatnonzero(self.arms)
        self.bases = (np.cumsum(self.arms) - self.arms)[self.arm_of_base]  # each arm's first segment
        directions = ARM_DIRECTIONS[self.arm_of_base]
        self.slope_from_bases = np.linalg.pinv(np.column_stack([directions.real, directions.imag])).T @ [1, 1j]
        self.low, self.high = env.body.model.actuator_ctrlrange.T
        self.action_size = len(self.low)

    def observe(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, and the leading arms that `command` needs."""
        sizes = [2 * self.segments] * 2 + [4 * self.segments, 3, 3, 3, 3, self.segments]
        angles, speeds, _, position, rotation, velocity, spin, touch, goal = np.split(obs, np.cumsum(sizes), axis=1)
        roll, pitch, yaw = rotation.T
        to_body = np.exp(-1j * yaw)

        if self.task == "directed":
            heading = planar(goal) * to_body
        elif self.task == "undirected":  # away from the start; the offset decides while the animal is still there
            heading = planar(position) * to_body + 0.1
        else:  # down the slope of the light, as the disk and the arms' bases sense it
            heading = (goal[:, -1:] - goal[:, self.bases]) @ self.slope_from_bases
        lead = np.rint(np.angle(heading) * ARMS / (2 * np.pi)).astype(int) % ARMS * self.symmetric

        up = -np.sin(pitch) + 1j * np.sin(roll) * np.cos(pitch)
        vectors = np.column_stack(
            [np.exp(1j * np.angle(heading)), up, planar(velocity) * to_body, planar(spin) * to_body]
        )
        vectors /= ARM_DIRECTIONS[lead, None]
        limbs = [renumber(values, lead) for values in (angles, speeds, np.tanh(touch))]
        distance = goal[:, 2:] if self.task == "directed" else goal[:, :0]
        disk = [vectors.real, vectors.imag, position[:, 2], velocity[:, 2], spin[:, 2], np.minimum(distance, 1)]
        return np.column_stack([*limbs, *disk]).astype(np.float32), lead

    def command(self, actions: np.ndarray, lead: np.ndarray) -> np.ndarray:
        """From actions in [-1, 1], counted from the leading arm, to the env's own."""
        unit = np.clip(renumber(actions, -lead), -1, 1)
        return (self.low + (unit + 1) / 2 * (self.high - self.low)).astype(np.float32)


def planar(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, 0] + 1j * vectors[:, 1]


def renumber(values: np.ndarray, lead: np.ndarray) -> np.ndarray:
    """Rotate each row of per-arm values so that it starts with its leading arm."""
    width = values.shape[1]
    return np.take_along_axis(values, (np.arange(width) + lead[:, None] * (width // ARMS)) % width, axis=1)


class OwnObservation(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.view = OwnView(env.unwrapped)  # type: ignore[arg-type]
        features = self.observation(np.zeros(spaces.flatdim(env.observation_space)))
        self.observation_space = spaces.Box(-np.inf, np.inf, features.shape, np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        features, self.lead = self.view.observe(observation[None])
        return features[0]


class OwnAction(gym.ActionWrapper):
    def __init__(self, env: OwnObservation) -> None:
        super().__init__(env)
        self.senses = env
        self.action_space = spaces.Box(-1, 1, (env.view.action_size,), np.float32)

    def action(self, action: Any) -> np.ndarray:
        return self.senses.view.command(np.asarray(action)[None], self.senses.lead)[0]


def star_wrappers(env: gym.Env) -> gym.Env:
    """The `wrap` of `make_env` that gives a brittle star its own view, and any other env actions in [-1, 1]."""
    return OwnAction(OwnObservation(env)) if isinstance(env.unwrapped, BrittleStarEnv) else UnitAction(env)

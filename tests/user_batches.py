"""Ids that offer only a batch. Tests reach them as `user_batches:Name-v0`."""

import gymnasium as gym
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorObservationWrapper, VectorWrapper
from user_envs import Mixed, Spaces


class Uneven(gym.Env):
    """Episodes of random lengths, which end in both ways. Its `success` comes and goes."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = gym.spaces.Dict(place=gym.spaces.Box(-99, 99, (1,)), time=gym.spaces.Discrete(9))
    action_space = gym.spaces.Box(2, 6, (1,))
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.random(1, np.float32), 0
        return {"place": self.place, "time": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place, self.time = self.place + action, self.time + 1
        falls, info = bool(self.np_random.random() < 0.2), {"height": float(self.place[0])}
        info |= {"success": self.time == 2} if self.time < 4 else {}
        return {"place": self.place, "time": self.time}, 1.0, falls, self.time == 5, info

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)


class OtherArrays(VectorWrapper):
    def __init__(self, env, arrays):
        super().__init__(env)
        if arrays == "torch":
            import torch

            self.kind, self.convert = torch.Tensor, torch.as_tensor
        else:
            self.kind, self.convert = jax.Array, jax.numpy.asarray

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return jax.tree.map(self.convert, obs), info

    def step(self, actions):
        assert isinstance(actions, self.kind)
        *results, info = self.env.step(np.asarray(actions))
        return *jax.tree.map(self.convert, results), info


KINDS = {"uneven": Uneven, "mixed": Mixed, "spaces": Spaces}


def batch(num_envs, kind="uneven", mode="NextStep", arrays=None, max_episode_steps=9, render_mode=None, **arguments):
    def make():
        return gym.wrappers.TimeLimit(KINDS[kind](**arguments), max_episode_steps)

    envs = SyncVectorEnv([make] * num_envs, copy=False, autoreset_mode=AutoresetMode(mode))
    envs.metadata = dict(envs.metadata)  # Gymnasium writes the mode into the class's own
    return OtherArrays(envs, arrays) if arrays else envs


class Shifted(VectorObservationWrapper):
    def observations(self, observations):
        return observations + 5


class Centred(VectorObservationWrapper):
    mean = 0

    def observations(self, observations):
        self.mean = 0.99 * self.mean + 0.01 * observations.mean(0)
        return observations - self.mean


class Moved(VectorObservationWrapper):
    def reset(self, **arguments):
        self.last, info = self.env.reset(**arguments)
        return 0 * self.last, info

    def observations(self, observations):
        moved, self.last = observations - self.last, observations
        return moved


class OnlyLeft(VectorWrapper):
    def action_masks(self):
        return (np.array([1, 0]),) * self.num_envs  # as `SyncVectorEnv.call` gives them


gym.register("Batch-v0", vector_entry_point=batch)

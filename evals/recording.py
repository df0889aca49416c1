"""`--record-dataset`: writes the episodes that an evaluation plays as a Minari dataset."""

import copy
import dataclasses
import json
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import WrapperSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from utils.datasets.storing import free_path, new_dataset
from utils.errors import UserError
from utils.flags import RunArgs
from wrappers import Episodes, Policy
from wrappers.layers import layers
from wrappers.unwrap import around


class Tap(gym.Wrapper):
    """Keeps what passes it, in the env's own spaces."""

    def __init__(self, env: gym.Env, episodes: list[dict[str, list]]) -> None:
        super().__init__(env)
        self.episodes = episodes

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.episodes.append({"observations": [copy.deepcopy(obs)], "steps": []})  # an env may reuse its array
        return obs, info

    def step(self, action: Any) -> Any:
        taken = np.array(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.episodes[-1]["observations"].append(copy.deepcopy(obs))
        self.episodes[-1]["steps"].append((taken, float(np.sum(reward)), bool(terminated), bool(truncated)))  # type: ignore[call-overload]
        return obs, reward, terminated, truncated, info


def _storable(wrapper: WrapperSpec) -> WrapperSpec:
    """Without its arguments, if one is a function or the like."""
    try:
        json.dumps(wrapper.kwargs)
    except TypeError:
        return dataclasses.replace(wrapper, kwargs=None)
    return wrapper


class Recording:
    """Refuses a malformed or taken id at once, before any episode is played."""

    def __init__(self, args: RunArgs) -> None:
        self.args, self.id = args, str(args.record_dataset)
        self.path = free_path(self.id, "--record-dataset")
        self.episodes: list[dict[str, list]] = []

    def tap(self, env: Episodes, policy: Policy) -> Policy:
        """Listen just above the user's wrappers, and return the policy with its noise."""
        if not isinstance(env.given.action_space, gym.spaces.Box):
            raise UserError(f"--record-dataset is for a Box of actions, and the env has {env.given.action_space}")
        layer = layers(env, above=env.given)[-1]
        layer.env, self.given = Tap(env.given, self.episodes), env.given
        rng = np.random.default_rng(self.args.seed)
        noise, size = self.args.record_noise, env.action_size
        return around(policy, lambda obs: np.clip(policy(obs) + rng.normal(0, noise, size), -1, 1))

    def keep_episode(self) -> None:
        """The tap has it already."""

    def write(self) -> None:
        env, spec = self.given, self.given.spec
        assert spec
        if callable(spec.entry_point):  # a spec is stored as JSON
            kind = type(env.unwrapped)
            spec = dataclasses.replace(spec, entry_point=f"{kind.__module__}:{kind.__qualname__}")
        if callable(maker := spec.vector_entry_point):
            spec = dataclasses.replace(spec, vector_entry_point=f"{maker.__module__}:{getattr(maker, '__name__', '')}")
        spec = dataclasses.replace(spec, additional_wrappers=tuple(map(_storable, spec.additional_wrappers)))
        described: gym.Env = gym.Env()  # given only a spec, Minari would build the env, and call its wrappers
        described.observation_space, described.action_space = env.observation_space, env.action_space
        described.spec = spec
        description = f"{self.args.exp_name} on {spec.id}, with action noise of {self.args.record_noise} half-widths"
        about = {"env": described, "algorithm_name": self.args.exp_name, "description": description}
        with new_dataset(self.id, "--record-dataset", **about) as dataset:
            dataset.update_dataset_from_buffer([self._buffer(episode) for episode in self.episodes])
            if module := self.args.env_id.rpartition(":")[0]:  # importing it registers the id
                dataset.storage.update_metadata({"env_module": module})
            if self.args.wrappers:
                dataset.storage.update_metadata({"wrappers": list(self.args.wrappers)})
            size = f"{dataset.total_episodes} episodes, {dataset.total_steps} steps"
        print(f"recorded {size}, as {self.id} in {self.path}")

    def _buffer(self, episode: dict[str, list]) -> Any:
        from minari.data_collector import EpisodeBuffer

        space, seen = self.given.observation_space, episode["observations"]
        actions, rewards, terminations, truncations = map(np.array, zip(*episode["steps"], strict=True))
        truncations[-1] |= not terminations[-1]  # an episode that the evaluation's cap cut off
        return EpisodeBuffer(
            observations=concatenate(space, seen, create_empty_array(space, len(seen))),  # type: ignore[arg-type]
            actions=actions,
            rewards=rewards,  # type: ignore[arg-type]
            terminations=terminations,  # type: ignore[arg-type]
            truncations=truncations,  # type: ignore[arg-type]
        )

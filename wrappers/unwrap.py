"""Turns a policy for the wrapped env into one for the plain env, with the wrappers inside it."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from utils.errors import UserError
from wrappers.episodes import Episodes, check_finite
from wrappers.layers import layers
from wrappers.mixed import MASK, ActionMask
from wrappers.spaces import FlatObservation
from wrappers.trials import Tape, refuse_simulator_reads

Policy = Callable[[Any], Any]
MAPPING_METHODS = {kind.step for kind in (gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)}


def start_episode(policy: Policy) -> None:
    """A policy that remembers has a `reset`."""
    if hasattr(policy, "reset"):
        policy.reset()


def around(policy: Policy, outer: Any) -> Policy:
    """`outer`, a function that calls `policy`, with that one's `reset`."""
    outer.reset = lambda: start_episode(policy)
    return outer


def unwrap_policy(policy: Policy, env: Episodes) -> Any:
    """From the plain env's observation to its action. Call its `reset()` when an episode starts.

    It also takes a batch, laid out as by a vector env, unless a wrapper remembers earlier steps.
    """

    def guarded(obs: np.ndarray) -> Any:
        check_finite("the observation", obs)
        return policy(obs)

    stack = layers(env.env, above=env.plain)
    if isinstance(env.plain, Tape):
        refuse_simulator_reads(env.plain, env, policy)
    unwrapped = (MappedPolicy if all(map(_only_maps, stack)) else RelayedPolicy)(around(policy, guarded), stack)
    unwrapped.reset()
    return unwrapped


def _expect_mask(stack: list[Any], info: dict | None) -> None:
    """The mask must come from the caller, since the env under these wrappers is not the one that is being played."""
    for layer in stack:
        if isinstance(layer, ActionMask):
            layer.needs_mask = layer.reads_info and (info is None or layer.ask is not None)
            layer.ask = layer.ask and (lambda: None)


def _only_maps(layer: gym.Wrapper) -> bool:
    resets = gym.Wrapper.reset, gym.ObservationWrapper.reset, FlatObservation.reset
    return isinstance(layer, ActionMask) or (type(layer).step in MAPPING_METHODS and type(layer).reset in resets)


def batch_size(space: gym.Space, obs: Any) -> int | None:
    """None for a single observation."""
    while isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        key: Any = next(iter(space.keys())) if isinstance(space, gym.spaces.Dict) else 0
        space, obs = space[key], obs[key]
    shape = np.shape(obs)
    return shape[0] if shape and shape[1:] == space.shape else None


class MappedPolicy:
    """For wrappers that only map an observation or an action."""

    def __init__(self, policy: Policy, stack: list[Any]) -> None:
        self.policy, self.stack = policy, stack

    def __call__(self, obs: Any, reward: float = 0.0, info: dict | None = None) -> Any:
        plain = self.stack[-1].env
        if (size := batch_size(plain.observation_space, obs)) is None:
            return self._act(obs, info)
        infos = [{MASK: mask} for mask in info[MASK]] if info and MASK in info else [info] * size
        rows = iterate(batch_space(plain.observation_space, size), obs)
        actions = [self._act(*pair) for pair in zip(rows, infos, strict=True)]
        batch: Any = create_empty_array(plain.action_space, size)
        return concatenate(plain.action_space, actions, batch)

    def _act(self, obs: Any, info: dict | None) -> Any:
        _expect_mask(self.stack, info)
        for layer in reversed(self.stack):
            obs = layer.observation_with(obs, info) if isinstance(layer, ActionMask) else obs
            obs = layer.observation(obs) if isinstance(layer, gym.ObservationWrapper) else obs
        action = self.policy(obs)
        for layer in self.stack:
            action = layer.action(action) if isinstance(layer, gym.ActionWrapper) else action
        return action

    def reset(self) -> None:
        start_episode(self.policy)


class Interrupted(BaseException):
    """Unwinds the wrappers from the middle of a step."""


class Relay(gym.Wrapper):
    """Stands where the plain env stood. Its `step` hands the action to the caller, and waits for what came of it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.sights: SimpleQueue[Any] = SimpleQueue()  # (obs, reward, info), or None when the episode is over
        self.actions: SimpleQueue[Any] = SimpleQueue()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        obs, _, info = self._wait()
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.actions.put(action)
        obs, reward, info = self._wait()
        return obs, reward, False, False, info

    def play(self, policy: Policy, outermost: gym.Env) -> None:
        try:
            obs, _ = outermost.reset()
            while True:
                obs, *_ = outermost.step(policy(obs))
        except Interrupted:
            pass
        except BaseException as error:
            self.actions.put(error)

    def _wait(self) -> Any:
        if (sight := self.sights.get()) is None:
            raise Interrupted
        return sight


class RelayedPolicy:
    """For wrappers that remember, or step the env more than once. They call the env, so they run on a thread."""

    def __init__(self, policy: Policy, stack: list[Any]) -> None:
        self.policy, self.outermost = policy, stack[0]
        stack[-1].env = self.relay = Relay(stack[-1].env)
        self.episode: threading.Thread | None = None
        weakref.finalize(self, self.relay.sights.put, None).atexit = False

    def __call__(self, obs: Any, reward: float = 0.0, info: dict | None = None) -> Any:
        if (batch_size(self.relay.observation_space, obs) or 1) > 1:
            raise UserError("this policy's wrappers remember earlier steps, so it takes no batch; load one per env")
        _expect_mask(layers(self.outermost), info)
        if not self.episode:
            self.episode = threading.Thread(target=self.relay.play, args=(self.policy, self.outermost), daemon=True)
            self.episode.start()
        self.relay.sights.put((obs, reward, info or {}))
        action = self.relay.actions.get()
        if isinstance(action, BaseException):
            self.episode = None
            raise action
        return action

    def reset(self) -> None:
        if self.episode:
            self.relay.sights.put(None)
            self.episode.join()
            self.episode, self.relay.actions = None, SimpleQueue()
        start_episode(self.policy)

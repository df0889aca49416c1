"""Trials of users' wrappers, for what a saved policy would lack: statistics, and the simulator's own state.

New copies of the wrappers are run on a tape of the env's first steps, so training's env takes no further step.
"""

import copy
from collections.abc import Callable
from contextlib import closing, suppress
from functools import reduce
from itertools import combinations, product
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils.errors import UnfitWrapper
from utils.generators import GlobalGenerators, generators_preserved
from wrappers.adapters import VectorLayer
from wrappers.layers import fingerprints, layers

TAPE_STEPS = 20
TRIAL_STEPS, LEAST_PASSES = 400, 40  # some statistics wait for their first samples
LIKE_PASSES = 10  # in each state of the simulator, so that no luck of the noise can tell the states apart
NOISE_FACTOR = 4  # a difference counts if it is so many times that between two like passes

Pass = list[np.ndarray]  # the observations, and the actions


class Tape(gym.Wrapper):
    """Lies under the user's wrappers, which `wraps` build anew, and keeps the start of the first episode."""

    spec = property(lambda self: self.env.spec)  # type: ignore[assignment]

    def __init__(self, env: gym.Env, wraps: list[Callable], outermost: gym.Env, names: str) -> None:
        super().__init__(env)
        self.wraps, self.names, self.is_full = wraps, names, False
        when_built = fingerprints(outermost)
        self.has_any_changed = lambda: fingerprints(outermost) != when_built
        self.frames: list[tuple[Any, Any, dict]] = []  # observation, reward, info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self.is_full = len(self.frames) > 1
        if not self.is_full:
            self.frames = [(copy.deepcopy(result[0]), 0.0, result[-1])]
        return result

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self.is_full:
            self.frames.append((copy.deepcopy(obs), reward, copy.copy(info)))
            self.is_full = terminated or truncated or len(self.frames) > TAPE_STEPS
        return obs, reward, terminated, truncated, info


class Playback(gym.Env):
    """Plays a tape, whatever the actions. Of the simulator it shows copies of the data, or if `live`, all of it."""

    def __init__(self, tape: Tape, live: bool = False) -> None:
        self._tape, self._live, self.was_read = tape, live, False
        self.observation_space, self.action_space = copy.deepcopy((tape.observation_space, tape.action_space))
        self.spec = tape.spec

    @property
    def unwrapped(self) -> Any:
        self.was_read = True
        return self._tape.unwrapped if self._live else self

    def __getattr__(self, name: str) -> Any:
        self.was_read, value = True, self._tape.get_wrapper_attr(name)
        if name == "action_masks" or (callable(value) and not self._live):  # a method may command a machine
            raise AttributeError(name)
        return value if self._live else vars(self).setdefault(name, copy.deepcopy(value))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        obs, _, info = self._tape.frames[0]
        return copy.deepcopy(obs), copy.copy(info)

    def step(self, action: Any) -> Any:
        self._actions.append(spaces.flatten(self.action_space, action))
        self._time, last = self._time + 1, len(self._tape.frames) - 1
        obs, reward, info = self._tape.frames[min(self._time, last)]
        return copy.deepcopy(obs), reward, False, self._time >= last, copy.copy(info)

    def _passes(self, wraps: list[Callable], count: int = 1) -> list[Pass]:
        """For each pass of new wrappers over the tape: all that they show to the policy, and send to the env."""
        with closing(reduce(lambda env, wrap: wrap(env), wraps, self)) as env:
            return [self._pass(env) for _ in range(count)]

    def _pass(self, env: gym.Env) -> Pass:
        GlobalGenerators.seed(0)
        env.action_space.seed(0)
        self._actions: list[Any] = []
        seen = [spaces.flatten(env.observation_space, env.reset(seed=0)[0])]
        for _ in self._tape.frames:
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            seen.append(spaces.flatten(env.observation_space, obs))
            if terminated or truncated:
                break
        return [np.hstack([[], *numbers]) for numbers in (seen, self._actions)]  # type: ignore[list-item]


def _distances(one: Pass, other: Pass) -> np.ndarray:
    pairs = [(a[: len(b)], b[: len(a)]) for a, b in zip(one, other, strict=True)]
    return np.array([np.linalg.norm((a - b)[~np.isclose(a, b, rtol=1e-6, atol=0)]) for a, b in pairs])


def _refusal(names: str, fix: str) -> UnfitWrapper:
    return UnfitWrapper(f"{names} gathers statistics in training, which evaluation and the model would lack; {fix}")


def refuse_statistics(env: gym.Env) -> None:
    """Evaluation and a saved policy get a new env, so statistics that a wrapper gathers would not reach them."""
    fixes = {
        gym.wrappers.NormalizeReward: "the script's --normalize-reward or --reward-scale, or a fixed factor",
        gym.wrappers.NormalizeObservation: "--normalize-obs where the script has it, or fixed bounds",
    }
    for layer in (each.batch if isinstance(each, VectorLayer) else each for each in layers(env)):
        for kind, fix in fixes.items():
            if isinstance(layer, (kind, getattr(gym.wrappers.vector, kind.__name__))) and layer.update_running_mean:  # type: ignore[union-attr]
                raise _refusal(type(layer).__name__, f"use {fix}")


def refuse_learning(tape: Tape) -> None:
    """The same, for any wrappers that treat an episode otherwise once they have seen many."""
    if not tape.has_any_changed():
        return
    drift = noise = np.zeros(2)
    wraps: list[Callable] = []
    with generators_preserved():
        for wrap in tape.wraps:
            with suppress(Exception):  # one that needs the real simulator is left out
                fresh = Playback(tape)._passes([*wraps, wrap])
                wraps.append(wrap)
        with suppress(Exception):
            first, *rest = Playback(tape)._passes(wraps, max(LEAST_PASSES, TRIAL_STEPS // len(tape.frames)))
            fresh, late = [first, *fresh, *Playback(tape)._passes(wraps)], rest[len(rest) // 2 :]
            noise = np.max(list(map(_distances, late, late[1:])), 0)
            drift = np.min([_distances(one, other) for one in fresh for other in late], 0)
    if (drift > NOISE_FACTOR * noise).any():
        raise _refusal(tape.names, "use --normalize-obs or fixed values, or let its reset clear what it remembers")


def try_steps(env: Any) -> None:
    """One step of what `make_env` gave, or as many as a trial of the user's wrappers needs."""
    ended = any(env.step(np.zeros(env.action_size))[2:4])
    if isinstance(env.plain, Tape):
        while not (ended or env.plain.is_full):
            ended = any(env.step(np.zeros(env.action_size))[2:4])
        refuse_learning(env.plain)


def refuse_simulator_reads(tape: Tape, env: gym.Env, policy: Callable) -> None:
    """A loaded policy gets only what `reset` and `step` return. `env` is stepped only if wrappers look further."""
    with generators_preserved():
        with suppress(Exception):
            (playback := Playback(tape))._passes(tape.wraps)
            if not playback.was_read:
                return
        obs = env.reset(seed=0)[0]
        while not tape.is_full:
            obs, _, terminated, truncated, _ = env.step(policy(obs))
            tape.is_full |= terminated or truncated
        midway = [Playback(tape, live=True)._passes(tape.wraps)[0] for _ in range(LIKE_PASSES)]
        env.reset(seed=1)
        at_start = [Playback(tape, live=True)._passes(tape.wraps)[0] for _ in range(LIKE_PASSES)]
    noise = np.max([_distances(*pair) for side in (midway, at_start) for pair in combinations(side, 2)], 0)
    if (np.min([_distances(*pair) for pair in product(midway, at_start)], 0) > noise).any():
        raise UnfitWrapper(
            f"{tape.names} reads the simulator itself, and a loaded policy cannot see the one that you step; "
            "let the env put those values into its observation or its info, or play the model with --evaluate"
        )

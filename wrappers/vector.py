"""Many envs stepped as one, for on-policy scripts. An env that ends is reset within the same step."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envs.brittle_star.env import BrittleStarEnv
from utils.errors import UserError
from wrappers.brittle_star import OwnView, star_wrappers
from wrappers.episodes import Episodes, check_finite
from wrappers.make import make_env, make_given


class Steps(NamedTuple):
    """One row per env. `next_obs` is an ended episode's true last observation; the new one is in `current_obs`."""

    next_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last_infos: dict[int, dict[str, Any]]  # by env, for the episodes that ended


class EnvList:
    """Any envs, stepped in turn."""

    replays_user_code = True

    def __init__(self, envs: list[Episodes]) -> None:
        self.envs, self.action_size = envs, envs[0].action_size

    @property
    def current_obs(self) -> np.ndarray:
        return np.array([env.current_obs for env in self.envs])

    def step(self, actions: np.ndarray) -> Steps:
        rows, last_infos = [], {}
        for index, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            obs, reward, terminated, truncated, info = env.step(action)
            rows.append((obs, reward, terminated, truncated))
            if terminated or truncated:
                last_infos[index] = info
                env.reset()
        next_obs, rewards, terminations, truncations = map(np.array, zip(*rows, strict=True))
        return Steps(next_obs, rewards, terminations, truncations, last_infos)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [env.state_dict() for env in self.envs]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for env, state in zip(self.envs, saved["envs"], strict=True):
            env.load_state_dict(state)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class StarBatch:
    """A brittle-star vector env, in the animal's own view."""

    def __init__(self, envs: Any, seed: int) -> None:
        self.envs, self.view = envs, OwnView(envs)
        self.action_size = self.view.action_size
        self.returns = np.zeros(envs.num_envs)
        self.current_obs, self.lead = self.view.observe(envs.reset(seed=seed)[0])

    def step(self, actions: np.ndarray) -> Steps:
        check_finite("the policy's action", actions)
        obs, rewards, terminated, truncated, infos = self.envs.step(self.view.command(actions, self.lead))
        self.current_obs, self.lead = next_obs, _ = self.view.observe(obs)
        self.returns += rewards
        ended = terminated | truncated
        last_infos = {
            int(index): {key: values[index] for key, values in infos.items() if not key.startswith("_")}
            | {"episode": {"r": float(self.returns[index]), "l": int(self.envs.steps[index])}}
            for index in np.flatnonzero(ended)
        }
        if last_infos:
            self.returns[ended] = 0
            self.current_obs, self.lead = self.view.observe(self.envs.reset(options={"reset_mask": ended})[0])
        return Steps(next_obs, rewards, terminated, truncated, last_infos)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": self.envs.state_dict(), "returns": self.returns}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.envs.load_state_dict(saved["envs"])
        self.returns[:] = saved["returns"]
        self.current_obs, self.lead = self.view.observe(self.envs.obs)

    def close(self) -> None:
        self.envs.close()


def make_star_or_other(args: Any, render_mode: str | None = None) -> Episodes:
    """`make_env` for a script with `--segments-per-arm`."""
    return make_env(args.env_id, args.seed, _env_kwargs(args), render_mode, wrap=star_wrappers)


def make_envs(args: Any, build_env: Callable[[Any], Episodes]) -> EnvList | StarBatch:
    """`args.num_envs` envs, seeded and reset. Brittle stars run on `args.backend` and `args.threads`."""
    with closing(build_env(args)) as env:
        is_star = isinstance(env.unwrapped, BrittleStarEnv)
    chosen = {name: value for name in ("backend", "threads") if (value := getattr(args, name))}
    if is_star:
        pairs = [*_env_kwargs(args), *(f"{name}={value}" for name, value in chosen.items())]
        return StarBatch(make_given(args.env_id, pairs, gym.make_vec, num_envs=args.num_envs), args.seed)
    if args.backend:
        raise UserError(f"--backend is for the brittle star, not for {args.env_id}; leave it out")
    seeds = np.random.SeedSequence(args.seed).generate_state(args.num_envs) >> 1
    return EnvList([build_env(replace(args, seed=int(seed))) for seed in seeds])


def _env_kwargs(args: Any) -> tuple[str, ...]:
    if args.segments_per_arm == (4,):  # the env's own default
        return args.env_kwargs
    if "BrittleStar" not in args.env_id:
        raise UserError(f"--segments-per-arm is for the brittle star, not for {args.env_id}; leave it out")
    return *args.env_kwargs, f"segments_per_arm={list(args.segments_per_arm)}"

"""The outermost wrapper: it knows the episode under way, and can rebuild it after a restart."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from utils.errors import NotFiniteError, UserError, warn
from utils.generators import GlobalGenerators


def check_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        index = np.flatnonzero(~np.isfinite(values))[0]
        raise NotFiniteError(f"{name} is {values.flat[index]} in entry {index}")


class Episodes(gym.Wrapper):
    """Tidies rewards, stops at a NaN, and adds the return and length to an episode's last `info`.

    An env with `state_dict` and `load_state_dict` is restored by them. Any other is rebuilt by going back
    to the random state before its last reset and replaying the actions since, because a copy or a pickle
    of a MuJoCo env loses its physics.
    """

    replays_user_code = True  # so an error in `load_state_dict` keeps its traceback

    def __init__(self, env: gym.Env, reference_scores: Sequence[float] = ()) -> None:
        super().__init__(env)
        if reference_scores and not len(reference_scores) == len(set(reference_scores)) == 2:
            raise UserError(f"--reference-scores takes two different returns, not {list(reference_scores)}")
        self.reference_scores = reference_scores
        self.saves_itself = hasattr(env.unwrapped, "state_dict") and hasattr(env.unwrapped, "load_state_dict")
        self.action_size = math.prod(env.action_space.shape or ())
        self.given: gym.Env = env  # `make_env` points this at the env below its own wrappers

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.origin = {"seed": seed, "env": self.np_random.bit_generator.state, "global": GlobalGenerators.state_dict()}
        self.actions = bytearray()
        self.episode_return, self.episode_length = 0.0, 0
        self.current_obs, info = self.env.reset(seed=seed, options=options)
        check_finite("the env's observation", self.current_obs)
        return self.current_obs, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.asarray(action, np.float32)
        check_finite("the policy's action", action)
        if not self.saves_itself:
            self.actions += action.tobytes()
        self.current_obs, given_reward, terminated, truncated, info = self.env.step(action)
        if np.size(given_reward) != 1:  # type: ignore[arg-type]
            raise UserError(f"the env's reward must be one number, not {given_reward}")
        reward = float(np.asarray(given_reward).item())
        if not math.isfinite(reward):
            raise NotFiniteError(f"the env's reward is {reward}")
        check_finite("the env's observation", self.current_obs)

        self.episode_return += reward
        self.episode_length += 1
        if terminated or truncated:
            info = {**info, **self.totals()}
        return self.current_obs, reward, bool(terminated), bool(truncated), info

    def __exit__(self, *_: object) -> None:  # type: ignore[override]
        self.close()  # as in Gymnasium, whose annotation says that an error might be swallowed

    def totals(self) -> dict[str, Any]:
        totals: dict[str, Any] = {"episode": {"r": self.episode_return, "l": self.episode_length}}
        if self.reference_scores:
            low, high = self.reference_scores
            totals["normalized_score"] = 100 * (self.episode_return - low) / (high - low)
        return totals

    def state_dict(self) -> dict[str, Any]:
        saved = {"obs": self.current_obs, "return": self.episode_return, "length": self.episode_length}
        if self.saves_itself:
            return saved | {"own": self.unwrapped.state_dict(), "generator": self.np_random.bit_generator.state}  # type: ignore[attr-defined]
        return saved | {"origin": self.origin, "actions": np.frombuffer(bytes(self.actions), np.float32)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["obs"].shape != self.current_obs.shape:
            raise UserError(
                f"the checkpoint has {saved['obs'].size} observed numbers, but the env has {self.current_obs.size}"
            )
        if "own" in saved:
            self.unwrapped.load_state_dict(saved["own"])  # type: ignore[attr-defined]
            self.np_random.bit_generator.state = saved["generator"]
            self.current_obs, self.episode_return, self.episode_length = saved["obs"], saved["return"], saved["length"]
            self.set_wrapper_attr("_elapsed_steps", saved["length"])  # TimeLimit's count
        elif not self._replay(saved):
            warn(
                "replaying the unfinished episode gave another result, so a new one starts and this resume is not "
                "exact; to mend that, draw only from the env's np_random, or give it state_dict and load_state_dict"
            )
            self.reset()

    def _replay(self, saved: dict[str, Any]) -> bool:
        self.np_random.bit_generator.state = saved["origin"]["env"]
        GlobalGenerators.load_state_dict(saved["origin"]["global"])
        self.reset(seed=saved["origin"]["seed"])
        if saved["actions"].size != saved["length"] * self.action_size:
            raise UserError(f"the checkpoint's actions do not have this env's size, {self.action_size}")
        for action in saved["actions"].reshape(-1, self.action_size):
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                return False
        return np.array_equal(self.current_obs, saved["obs"]) and self.episode_return == saved["return"]

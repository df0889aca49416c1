"""The outermost wrapper: it knows the episode under way, and can rebuild it after a restart."""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from utils.archive import has_state_dict
from utils.columns import LogColumns
from utils.errors import EnvFault, NotFiniteError, UserError, warn_once
from utils.generators import GlobalGenerators, set_state, state_of
from utils.scores import follow_success
from wrappers.faults import name_old_interface
from wrappers.layers import (
    fingerprints,
    is_foreign,
    layers,
    load_wrapper_states,
    may_draw_globally,
    may_remember,
    wrapper_states,
)
from wrappers.spaces import FlatObservation, UnitAction, parts_of

REPLAY_LIMIT = 10_000  # steps of one episode


def check_finite(name: str, values: np.ndarray) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:  # a third of the time of `all`
        index = np.flatnonzero(~np.isfinite(values))[0]
        raise NotFiniteError(f"{name} is {values.flat[index]} in entry {index}")


def totals(episode_return: Any, length: Any, reference_scores: Sequence[float]) -> dict[str, Any]:
    """What joins the last `info` of an episode, or of each in a batch."""
    added: dict[str, Any] = {"episode": {"r": episode_return, "l": length}}
    if reference_scores:
        low, high = reference_scores
        added["normalized_score"] = 100 * (episode_return - low) / (high - low)
    return added


class Episodes(gym.Wrapper):
    """Tidies rewards, stops at a NaN, and adds the return and length to an episode's last `info`.

    A layer with `state_dict` and `load_state_dict` is restored by them. Any other is rebuilt by going back
    to the state before the last reset and replaying the actions since, because a copy or a pickle
    of a MuJoCo env loses its physics.
    """

    make_batch: Callable[[int], Any]  # so many of `given` as one vector env; `make_env` sets it

    def __init__(self, env: gym.Env, reference_scores: Sequence[float] = ()) -> None:
        super().__init__(env)
        if reference_scores and not len(reference_scores) == len(set(reference_scores)) == 2:
            raise UserError(f"--reference-scores takes two different returns, not {list(reference_scores)}")
        self.reference_scores = reference_scores
        self.saves_itself = has_state_dict(env.unwrapped)
        self.action_size = math.prod(env.action_space.shape or ())
        self.plain: gym.Env = env  # `make_env` points this at what `gym.make` gave,
        self.given: gym.Env = env  # and this at the same in the user's wrappers
        self.columns = LogColumns()
        self.prefers_batch = False  # whether training uses `make_batch` unasked
        self.generators: AbstractContextManager = nullcontext()  # what the env takes for the global generators
        self.resets, self.is_closed = 0, False
        self.may_draw_globally = any(map(may_draw_globally, layers(env)))  # a swap costs more than a small env's step
        # Others' code may make a new generator at each reset, from the clock unless it is given a seed.
        self.seeds_every_reset, self.seeds = any(map(is_foreign, layers(env))), np.random.default_rng()

    @property
    def flattening(self) -> FlatObservation:
        return next(layer for layer in layers(self) if isinstance(layer, FlatObservation))

    @property
    def parts(self) -> dict[Any, slice]:
        """Where each entry of a Dict or Tuple observation lies in the flat vector."""
        return parts_of(self.flattening.given_space)

    @property
    def action_box(self) -> Any:
        """The env's own actions for which [-1, 1] stands."""
        scaled = (layer.box for layer in layers(self, above=self.given) if isinstance(layer, UnitAction))
        return next(scaled, self.given.action_space)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self.seeds = np.random.default_rng([seed, 1])  # not the stream that the env makes of it
        elif self.seeds_every_reset:
            seed = int(self.seeds.integers(2**31))
        with self.generators:
            self.origin: dict[str, Any] = {"seed": seed, "env": state_of(self.np_random)}
            self.origin["global"] = GlobalGenerators.state_dict()
            # Before its first reset, a layer may have no state to give; building it anew gives that.
            self.origin |= {"layers": copy.deepcopy(self._states())} if self._needs_origin() else {}
            try:
                self.current_obs, info = self.env.reset(seed=seed, options=options)
            except (TypeError, ValueError) as error:
                name_old_interface(error)
                raise
        self.origin["first"] = not self.resets
        if not self.resets:
            self.first_obs = self.current_obs
        self.resets, self.actions = self.resets + 1, bytearray()
        self.episode_return, self.episode_length = 0.0, 0
        self.success: dict[str, float] = {}
        check_finite("the env's observation", self.current_obs)
        return self.current_obs, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.asarray(action, np.float32)
        check_finite("the policy's action", action)
        if self.episode_length < REPLAY_LIMIT:
            self.actions += action.tobytes()
        try:
            with self.generators if self.may_draw_globally else nullcontext():
                self.current_obs, given_reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            name_old_interface(error)
            raise
        rewards = np.asarray(given_reward)
        if rewards.size != 1 or given_reward is None:
            raise EnvFault(f"the env's reward must be one number, not {given_reward}")
        reward = float(rewards.item())
        if not math.isfinite(reward):
            raise NotFiniteError(f"the env's reward is {reward}")
        check_finite("the env's observation", self.current_obs)

        self.episode_return += reward
        self.episode_length += 1
        follow_success(self.success, info)
        if terminated or truncated:
            info = self.last_info(info)
        return self.current_obs, reward, bool(terminated), bool(truncated), info

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.env.close()

    def __exit__(self, *_: object) -> None:  # type: ignore[override]
        self.close()  # as in Gymnasium, whose annotation says that an error might be swallowed

    def last_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """With the totals, and with copies of its arrays, which the env may write to again."""
        kept = {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in info.items()}
        return kept | self.success | totals(self.episode_return, self.episode_length, self.reference_scores)

    def state_dict(self) -> dict[str, Any]:
        saved = {"obs": self.current_obs, "return": self.episode_return, "length": self.episode_length}
        with self.generators:
            saved |= {"generator": state_of(self.np_random), "global": GlobalGenerators.state_dict()}
        saved |= self._states() | {"fingerprints": fingerprints(self.env), "success": self.success}
        saved["seeds"] = state_of(self.seeds) if self.seeds_every_reset else None
        if self._needs_replay() and len(self.actions) == 4 * self.action_size * self.episode_length:
            saved |= {"origin": self.origin, "actions": np.frombuffer(bytes(self.actions), np.float32)}
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "failures" in saved:
            return self._start_anew(saved)
        self.seeds_every_reset = saved["seeds"] is not None  # a run goes on as it began
        if saved["obs"].shape != self.current_obs.shape:
            raise UserError(
                f"the checkpoint has {saved['obs'].size} observed numbers, but the env has {self.current_obs.size}"
            )
        # An env that saves itself may not repeat itself, so it is replayed only if its wrappers need that.
        if "own" in saved and not self._forgotten(saved):
            problem = ""
            self.current_obs, self.episode_return, self.episode_length = saved["obs"], saved["return"], saved["length"]
            self.origin, self.success = saved.get("origin", self.origin), saved["success"]
            self.actions = bytearray(saved["actions"].tobytes() if "actions" in saved else b"")
        elif "actions" in saved:
            problem = "" if self._replay(saved) else "replaying the unfinished episode gave another result"
        elif saved["length"] > REPLAY_LIMIT:
            problem = f"the unfinished episode is past {REPLAY_LIMIT:,} steps, which is too long to replay"
        else:
            problem = "the checkpoint cannot rebuild what the env's wrappers remember"

        self._load_states(saved)
        if problem:
            warn_once(
                f"{problem}, so a new episode starts and this resume is not exact; an env that draws only from its "
                "np_random can be replayed, and a layer with state_dict and load_state_dict need not be"
            )
            self.reset()
        elif forgotten := self._forgotten(saved):
            warn_once(
                f"replaying the unfinished episode did not rebuild {', '.join(forgotten)}, so this resume is not exact "
                "if steps depend on that; give the wrapper state_dict and load_state_dict"
            )

    def _start_anew(self, saved: dict[str, Any]) -> None:
        """After a step that failed: the layers as they were last saved, and another seed, or it would fail again."""
        seed = int(np.random.default_rng([self.origin["seed"] or 0, 2, saved["failures"]]).integers(2**31))
        self._load_states(saved)
        with self.generators:
            GlobalGenerators.seed(seed)
        self.reset(seed=seed)

    def _needs_replay(self) -> bool:
        return not self.saves_itself or any(map(may_remember, layers(self.env)[:-1]))

    def _needs_origin(self) -> bool:
        return self.resets > 0 and any(map(has_state_dict, layers(self.env))) and self._needs_replay()

    def _forgotten(self, saved: dict[str, Any]) -> list[str]:
        """The wrappers' attributes that are not as they were."""
        then, now = saved["fingerprints"], fingerprints(self.env)
        return [name for name, checksum in then.items() if now.get(name) != checksum]

    def _states(self) -> dict[str, Any]:
        own = {"own": self.unwrapped.state_dict()} if self.saves_itself else {}  # type: ignore[attr-defined]
        return own | {"wrappers": wrapper_states(self.env)}

    def _load_states(self, saved: dict[str, Any]) -> None:
        """Whichever of the layers' and the generators' states `saved` has."""
        if "own" in saved:
            self.unwrapped.load_state_dict(copy.deepcopy(saved["own"]))  # type: ignore[attr-defined]
        load_wrapper_states(self.env, copy.deepcopy(saved.get("wrappers", {})))
        if "generator" in saved:
            set_state(self.np_random, saved["generator"])
        if saved.get("seeds"):
            set_state(self.seeds, saved["seeds"])
        if "global" in saved:
            with self.generators:
                GlobalGenerators.load_state_dict(saved["global"])

    def _replay(self, saved: dict[str, Any]) -> bool:
        origin = saved["origin"]
        is_there = self.resets == 1 and not self.episode_length and origin["seed"] == self.origin["seed"]
        if not (origin.get("first") and is_there):
            self._load_states(origin.get("layers", {}) | {"generator": origin["env"], "global": origin["global"]})
            self.reset(seed=origin["seed"])
        if saved["actions"].size != saved["length"] * self.action_size:
            raise UserError(f"the checkpoint's actions do not have this env's size, {self.action_size}")
        actions = saved["actions"].reshape(saved["length"], self.action_size)
        pause = 0.5 if sys.stderr.isatty() else 5
        for action in tqdm(actions, "replaying the unfinished episode", unit="step", delay=0.5, mininterval=pause):
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                return False
        return np.array_equal(self.current_obs, saved["obs"]) and self.episode_return == saved["return"]

"""Envs that step in one call. The script's view and the episodes' totals work on whole arrays."""

import copy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from utils.archive import has_state_dict
from utils.errors import UserError, warn
from utils.generators import set_state, state_of
from utils.scores import SUCCESS_KEYS, success_so_far
from wrappers.adapters import by_leaf, columns_of, spends_a_step_on_resets, where_rows
from wrappers.episodes import Episodes, check_finite, totals
from wrappers.layers import fingerprints, layers, load_wrapper_states, wrapper_states
from wrappers.mixed import ActionMask
from wrappers.spaces import TakesBatches
from wrappers.steps import ALL, LastInfos, Steps


def view_of(env: Episodes) -> list[Any]:
    """The script's layers, from the outermost inwards."""
    return layers(env.env, above=env.given)


def unfit_for_batches(env: Episodes) -> list[str]:
    return [type(layer).__name__ for layer in view_of(env) if not isinstance(layer, TakesBatches)]


def first_seed(seed: int, attempt: int) -> int:
    """Env i of a batch often takes seed + i, which runs with neighbouring seeds would share."""
    return int(np.random.default_rng([seed, 3, attempt]).integers(2**30))


class EnvBatch:
    """`count` envs like `first`, whose view it takes over."""

    returns: np.ndarray  # of each env's episode so far
    lengths: np.ndarray
    success: dict[str, np.ndarray]  # NaN where an episode has not said
    resetting: np.ndarray  # the envs whose next step is no transition

    def __init__(self, first: Episodes, count: int, seed: int) -> None:
        if unfit := unfit_for_batches(first):
            raise UserError(
                f"the script's {unfit[0]} takes one env at a time; give it as a vector wrapper in --wrappers"
            )
        self.batch: VectorEnv = first.make_batch(count)
        self.shape, self.seed, self.reference_scores = (count,), seed, first.reference_scores
        self.view = view_of(first)
        for layer in self.view:
            if isinstance(layer, ActionMask):
                layer.ask_of(layers(self.batch))
        try:
            self._start_all(0)
        except BaseException:
            self.close()
            raise

    @property
    def live(self) -> Any:
        return ~self.resetting if self.resetting.any() else ALL

    def step(self, actions: np.ndarray) -> Steps:
        check_finite("the policy's action", actions)
        sent, live = self._sent(np.asarray(actions, np.float32)), self.live
        self.raw_obs, reward, terminated, truncated, info = self.batch.step(sent)
        if live is not ALL:
            reward, terminated, truncated = np.where(live, reward, 0), terminated & live, truncated & live
        check_finite("the env's reward", reward)
        ended = terminated | truncated
        self.current_obs = next_obs = self._seen(info, ended)

        self.returns += reward
        self.lengths[live] += 1
        for key in info.keys() & SUCCESS_KEYS:
            given = np.where(info.get(f"_{key}", True) & ~self.resetting, np.ravel(info[key]), np.nan)
            self.success[key] = success_so_far(key, self.success.get(key, np.nan), given)
        last_infos = self._end_episodes(ended, info) if ended.any() else {}
        self.resetting = ended
        if not spends_a_step_on_resets(self.batch):
            self._reset_those_that_ended()
        elif ended.all():  # no env would gain from that step, so the loop need not see it
            self.raw_obs, *_, info = self.batch.step(sent)
            self.resetting = ~ended
            self.current_obs = self._seen(info, self.resetting)
        return Steps(next_obs, reward, terminated, truncated, last_infos, live)

    def state_dict(self) -> dict[str, Any]:
        simulator: Any = self.batch.unwrapped
        saved = {"obs": self.raw_obs, "seen": self.current_obs, "resetting": self.resetting}
        saved |= {"returns": self.returns, "lengths": self.lengths, "success": self.success}
        saved |= {"wrappers": wrapper_states(self.batch), "fingerprints": fingerprints(self.batch)}
        saved |= {"own": simulator.state_dict() if has_state_dict(simulator) else None}
        has_one = not isinstance(simulator.np_random, tuple)  # a batch of single envs gives each of theirs
        return {"envs": saved | {"generator": state_of(simulator.np_random) if has_one else None}}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """With `mid_step`, the layers are as they were last saved, and the episodes are new."""
        simulator: Any = self.batch.unwrapped
        saved = copy.deepcopy(stored["envs"]) or {"own": None, "wrappers": {}}
        load_wrapper_states(self.batch, saved["wrappers"])
        if saved["own"] is not None:
            simulator.load_state_dict(saved["own"])
        elif not stored.get("mid_step"):
            warn("the batch has no state_dict and load_state_dict, so new episodes start and this resume is not exact")
        if saved["own"] is None or stored.get("mid_step"):
            return self._start_all(stored["transitions"] + stored["failures"] + 1)
        if saved["generator"]:
            set_state(simulator.np_random, saved["generator"])
        self.raw_obs, self.resetting, self.success = saved["obs"], saved["resetting"], saved["success"]
        self.returns, self.lengths = saved["returns"], saved["lengths"]
        seen = self._seen(None, np.ones(self.shape, bool))  # a view may act by what it last saw
        self.current_obs = seen if saved["seen"] is None else saved["seen"]
        now = fingerprints(self.batch)
        if forgotten := [name for name, then in saved["fingerprints"].items() if now.get(name) != then]:
            warn(f"this resume lacks {', '.join(forgotten)}; if steps depend on that, give the wrapper a state_dict")

    def close(self) -> None:
        self.batch.close()

    def _start_all(self, attempt: int) -> None:
        self.raw_obs, info = self.batch.reset(seed=first_seed(self.seed, attempt))
        self.returns, self.lengths = np.zeros(self.shape), np.zeros(self.shape, int)
        self.resetting, self.success = np.zeros(self.shape, bool), {}
        self.current_obs = self._seen(info, self.resetting)

    def _reset_those_that_ended(self) -> None:
        ended, self.resetting = self.resetting, np.zeros(self.shape, bool)
        if ended.any():
            first_obs, info = self.batch.reset(options={"reset_mask": ended.copy()})
            space = self.batch.single_observation_space
            self.raw_obs = by_leaf(space, partial(where_rows, ended), first_obs, self.raw_obs)
            self.current_obs = where_rows(ended, self._seen(info, ~ended), self.current_obs)

    def _end_episodes(self, ended: np.ndarray, info: dict[str, Any]) -> LastInfos:
        columns = columns_of(info, ended)
        for key, so_far in self.success.items():
            columns[key] = np.nan_to_num(so_far[ended])
            columns.pop(f"_{key}", None)
            so_far[ended] = np.nan
        columns.pop("_episode", None)
        columns |= totals(self.returns[ended], self.lengths[ended], self.reference_scores)
        self.returns[ended], self.lengths[ended] = 0, 0
        return LastInfos(np.flatnonzero(ended), columns)

    def _seen(self, info: dict[str, Any] | None, ended: np.ndarray) -> np.ndarray:
        obs = self.raw_obs
        for layer in reversed(self.view):
            if isinstance(layer, ActionMask):
                obs = layer.observation_with(obs, None if info is None else layer.asked(info), ended, self.shape)
            elif isinstance(layer, gym.ObservationWrapper):
                obs = layer.observation(obs, self.shape)  # type: ignore[call-arg]
        check_finite("the env's observation", obs)
        return obs

    def _sent(self, actions: Any) -> Any:
        for layer in self.view:
            if isinstance(layer, gym.ActionWrapper):
                actions = layer.action(actions, self.shape)  # type: ignore[call-arg]
        return actions

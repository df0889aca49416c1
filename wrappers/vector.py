"""One env or many, stepped as one. An env that ends is reset within the same step."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from utils.errors import NotFiniteError, UserError, warn
from utils.flags import RunArgs
from utils.folder import has_checkpoint
from utils.generators import GlobalGenerators, OwnGenerators
from utils.machine import used_memory
from utils.memory import check_room, check_sizes
from wrappers.episodes import Episodes, Steps
from wrappers.make import checked
from wrappers.trials import Tape, refuse_learning, refuse_statistics
from wrappers.workers import Workers

ENVS_TO_WEIGH = 16  # their memory stands for that of the rest


class EnvList:
    """Any envs, stepped in turn."""

    def __init__(self, envs: list[Episodes]) -> None:
        self.envs = envs
        self.tape = envs[0].plain if isinstance(envs[0].plain, Tape) else None  # until its wrappers have been tried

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
        if self.tape and self.tape.is_full:
            refuse_learning(self.tape)
            self.tape = None
        next_obs, rewards, terminations, truncations = map(np.array, zip(*rows, strict=True))
        return Steps(next_obs, rewards, terminations, truncations, last_infos)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [env.state_dict() for env in self.envs]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.tape = None  # a stored run goes on
        for env, state in zip(self.envs, saved["envs"], strict=True):
            env.load_state_dict(state)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Envs:
    """What a training loop steps. `first` is an env like the others, for its spaces and attributes: do not step it."""

    def __init__(self, first: Episodes, batch: Any) -> None:
        self.first, self._batch, self._is_closed = first, batch, False
        self.observation_space, self.action_space = first.observation_space, first.action_space  # of one env
        self.action_size = first.action_size
        self.is_mid_step, self._failures = False, 0  # a step that raises or hangs leaves it in mid-step
        self._last_saved: dict[str, Any] | None = None

    @property
    def current_obs(self) -> np.ndarray:
        return self._batch.current_obs

    def step(self, actions: np.ndarray) -> Steps:
        self.is_mid_step = True
        try:
            steps = self._batch.step(actions)
        except NotFiniteError:
            self.is_mid_step = bool(np.isfinite(actions).all())  # or else the fault is the policy's
            raise
        self.is_mid_step = False
        return steps

    def state_dict(self) -> dict[str, Any]:
        if self.is_mid_step:  # the simulator cannot be asked
            return (self._last_saved or {"envs": None}) | {"failures": self._failures + 1, "mid_step": True}
        self._last_saved = copy.deepcopy(self._batch.state_dict())
        return self._last_saved | {"failures": self._failures}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._last_saved, self._failures = copy.deepcopy(saved), saved["failures"]
        is_list = isinstance(self._batch, EnvList | Workers)
        if self._last_saved.pop("mid_step", False):
            print("the run stopped in the middle of an env's step, so new episodes start")
            if is_list:
                states = saved["envs"] if isinstance(saved["envs"], list) else [{}] * len(self.current_obs)
                saved = {"envs": [state | {"failures": self._failures} for state in states]}
        if isinstance(saved["envs"], list) == is_list:
            if saved["envs"]:
                self._batch.load_state_dict(saved)
        else:
            warn("the env's wrappers have changed, so new episodes start and this resume is not exact")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._batch.close()

    def __enter__(self) -> "Envs":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def make_envs(args: RunArgs, build_env: Callable[[Any], Episodes], batch: Callable | None = None) -> Envs:
    """`args.num_envs` of `build_env(args)`, each with a seed of its own, and reset.

    `batch(first, args, seeds)` may give a faster way to step many envs like `first`, which it then closes.
    """
    if args.workers > args.num_envs:
        raise UserError(f"--workers {args.workers} needs an env for each; add --num-envs {args.workers}, or more")
    if 0 < args.total_timesteps < args.num_envs:
        raise UserError(f"--total-timesteps counts the steps of all envs, so it must be at least {args.num_envs}")
    check_sizes(args, 1, 1)
    seeds = [args.seed, *(np.random.SeedSequence(args.seed).generate_state(args.num_envs)[1:] >> 1).tolist()]

    with ExitStack() as on_failure:
        first = on_failure.enter_context(_build(build_env, args, seeds[0]))
        check_sizes(args, first.current_obs.size, first.action_size)
        if not has_checkpoint(args):
            refuse_statistics(first)
        stepped = batch(first, args, seeds) if batch else None
        if not stepped and args.workers > 1:
            first.close()
            stepped = Workers(partial(_build_all, build_env, args), seeds, args.workers)
        stepped = stepped or _build_all(build_env, args, seeds, first)
        on_failure.pop_all()
    if args.num_envs > 1:
        GlobalGenerators.seed(args.seed)  # whichever envs this process has built
    return Envs(first, stepped)


def _build(build_env: Callable[[Any], Episodes], args: RunArgs, seed: int) -> Episodes:
    env = checked(build_env(replace(args, seed=seed)))
    if args.num_envs > 1:
        env.generators = OwnGenerators()
    return env


def _build_all(
    build_env: Callable[[Any], Episodes], args: RunArgs, seeds: Sequence[int], first: Episodes | None = None
) -> EnvList:
    envs, count = [first or _build(build_env, args, seeds[0])], args.num_envs
    with ExitStack() as on_failure:
        on_failure.callback(EnvList(envs).close)
        memory = used_memory()
        for seed in seeds[1:]:
            try:
                envs.append(_build(build_env, args, seed))
            except Exception as error:
                raise UserError(
                    f"{len(envs)} env(s) could be built, but no more ({error!r}); lower --num-envs"
                ) from error
            if len(envs) == 1 + ENVS_TO_WEIGH:
                check_room({"--num-envs": (used_memory() - memory) / ENVS_TO_WEIGH * (count - len(envs))})
        on_failure.pop_all()
    return EnvList(envs)

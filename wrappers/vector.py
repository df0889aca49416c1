"""One env or many, stepped as one. An env that ends is reset within the same step."""

import copy
from collections.abc import Callable, Iterator, Sequence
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
from wrappers.batch import EnvBatch
from wrappers.episodes import Episodes
from wrappers.make import checked
from wrappers.steps import ALL, Steps
from wrappers.trials import Tape, refuse_learning, refuse_statistics, try_steps
from wrappers.workers import Workers

ENVS_TO_WEIGH = 16  # their memory stands for that of the rest


class EnvList:
    """Any envs, stepped in turn."""

    live = ALL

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

    def __init__(self, first: Episodes, stepped: Any, args: Any) -> None:
        self.first, self._stepped, self._is_closed = first, stepped, False
        self.args = args  # with the number of envs that could be built
        self.observation_space, self.action_space = first.observation_space, first.action_space  # of one env
        self.action_size = first.action_size
        self.is_mid_step, self._failures = False, 0  # a step that raises or hangs leaves it in mid-step
        self.skipped = 0  # rows so far that were no transitions
        self._transitions = 0
        self._last_saved: dict[str, Any] | None = None

    @property
    def current_obs(self) -> np.ndarray:
        return self._stepped.current_obs

    @property
    def live(self) -> Any:
        """Indexes the envs whose coming step is a transition."""
        return self._stepped.live

    def step_numbers(self, done: int, last: int) -> Iterator[tuple[int, int]]:
        """For each coming call of `step`: the transitions before it and after it, until those would pass `last`."""
        while (after := done + self._count(self.live)) <= last:
            yield done, after
            done = after

    def step(self, actions: np.ndarray) -> Steps:
        self.is_mid_step = True
        try:
            steps = self._stepped.step(actions)
        except NotFiniteError:
            self.is_mid_step = bool(np.isfinite(actions).all())  # or else the fault is the policy's
            raise
        self.is_mid_step = False
        self._transitions += (count := self._count(steps.live))
        self.skipped += self.args.num_envs - count
        return steps

    def state_dict(self) -> dict[str, Any]:
        counts = {"failures": self._failures, "skipped": self.skipped, "transitions": self._transitions}
        if self.is_mid_step:  # the simulator cannot be asked
            return (self._last_saved or {"envs": None}) | counts | {"failures": self._failures + 1, "mid_step": True}
        self._last_saved = copy.deepcopy(self._stepped.state_dict())
        return self._last_saved | counts

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._last_saved = copy.deepcopy(saved)
        self._failures, self.skipped, self._transitions = saved["failures"], saved["skipped"], saved["transitions"]
        is_list = not isinstance(self._stepped, EnvBatch)
        if self._last_saved.pop("mid_step", False):
            print("the run stopped in the middle of an env's step, so new episodes start")
            if is_list:
                states = saved["envs"] if isinstance(saved["envs"], list) else [{}] * len(self.current_obs)
                saved = {"envs": [state | {"failures": self._failures} for state in states]}
        if isinstance(saved["envs"], list) == is_list:
            self._stepped.load_state_dict(saved)
        else:
            warn("the env's wrappers have changed, so new episodes start and this resume is not exact")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._stepped.close()

    def __enter__(self) -> "Envs":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _count(self, live: Any) -> int:
        return self.args.num_envs if live is ALL else int(np.count_nonzero(live))


class NoMoreEnvs(UserError):
    """One env could be built, but not all."""


def make_envs(args: RunArgs, build_env: Callable[[Any], Episodes], one_will_do: bool = False) -> Envs:
    """`args.num_envs` of `build_env(args)`, each with a seed of its own, and reset.

    With `one_will_do`, there is one if the number is a preset's, and so many cannot be built: see `envs.args`.
    """
    try:
        return _make_envs(args, build_env)
    except NoMoreEnvs as error:
        if not (one_will_do and "num_envs" in args.from_preset) or has_checkpoint(args):
            raise
        print(f"the preset's {args.num_envs} envs cannot be built ({error.__cause__!r}), so the run has one")
    return _make_envs(replace(args, num_envs=1), build_env)


def _make_envs(args: RunArgs, build_env: Callable[[Any], Episodes]) -> Envs:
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
        if args.batched or first.prefers_batch:
            stepped: Any = _build_batch(first, args)
        elif args.workers > 1:
            first.close()
            stepped = Workers(partial(_build_all, build_env, args), seeds, args.workers)
        else:
            stepped = _build_all(build_env, args, seeds, first)
        on_failure.pop_all()
    if args.num_envs > 1 and not isinstance(stepped, EnvBatch):
        GlobalGenerators.seed(args.seed)  # whichever envs this process has built
    return Envs(first, stepped, args)


def _build_batch(first: Episodes, args: RunArgs) -> EnvBatch:
    if isinstance(first.plain, Tape) and not has_checkpoint(args):
        try_steps(first)
    first.close()
    GlobalGenerators.seed(args.seed)
    return EnvBatch(first, args.num_envs, args.seed)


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
                raise NoMoreEnvs(
                    f"{len(envs)} env(s) could be built, but no more ({error!r}); lower --num-envs"
                ) from error
            if len(envs) == 1 + ENVS_TO_WEIGH:
                check_room({"--num-envs": (used_memory() - memory) / ENVS_TO_WEIGH * (count - len(envs))})
        on_failure.pop_all()
    return EnvList(envs)

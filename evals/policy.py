"""Greedy evaluation, during a run and with `--evaluate`."""

import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium.wrappers import TimeLimit

from evals.video import Camera, check_rendering
from utils import folder, migrate
from utils.errors import NotFiniteError, UserError, warn, warn_once
from utils.events import read_curve
from utils.flags import RunArgs
from utils.generators import GlobalGenerators, generators_preserved
from utils.no_env import NO_ENV
from wrappers import Episodes, Policy
from wrappers.layers import layers
from wrappers.make import checked
from wrappers.trials import try_steps
from wrappers.unwrap import start_episode as start_episode

STEP_CAP = 10_000  # for an env without a time limit

__getattr__ = migrate.refuse_old_copy


class Watcher(Protocol):
    """Keeps something of the episodes that `--evaluate` plays."""

    def tap(self, env: Episodes, policy: Policy) -> Policy: ...
    def keep_episode(self) -> None: ...
    def write(self) -> None: ...


class Player:
    """Plays `greedy(state, args, env)` on a new `build_env(args, render_mode)`, touching nothing of training's."""

    def __init__(self, args: RunArgs, build_env: Callable, greedy: Callable, script: Path) -> None:
        self.args, self._greedy, self._script = args, greedy, script
        self._build_env = lambda render_mode: checked(build_env(args, render_mode))
        self.run_dir = folder.folder_of(args.evaluate) if args.evaluate else None  # its log has the episodes' lengths
        self._films = args.capture_video or args.upload_model
        if args.upload_model:
            from utils.run import hub

            self._repo_id = hub.repository(args, script)
        if self._films:
            try:
                with generators_preserved():
                    check_rendering(self._build_env)
            except UserError as error:
                if args.capture_video:
                    raise
                warn(f"the upload will have no video: {error}")
                self._films = False

    def upload(self, path: Path, results: dict[str, Any], video: Path) -> None:
        """If the flags ask for it."""
        if self.args.upload_model:
            from utils.run import hub

            hub.upload(self._repo_id, path, self.args, self._script, results, video if video.exists() else None)

    def try_env(self, step: bool) -> Exception | None:
        """What keeps one more env from being built, if anything does. With `step`, it must also step."""
        with generators_preserved():
            try:
                env = self._build_env(None)
            except Exception as error:
                return error
            with env:
                try:
                    if step:
                        try_steps(env)
                except NotImplementedError as error:
                    raise UserError(f"the env cannot step; to train without it, give --env-id {NO_ENV}") from error
        return None

    def play(self, state: Any, video: Path, watchers: Sequence[Watcher] = ()) -> Generator[dict, None, None]:
        """Yield the last `info` of each episode. The first is filmed into `video`, if the flags ask for it.

        An episode in which the simulator raises is replaced by one on a new env, since its seed would raise again.
        """
        played = failed = counted = 0
        with generators_preserved(), ExitStack() as stack:
            env, policy = self._open(state, stack, watchers)
            while played < self.args.eval_episodes:
                # A dataset must not hold the starts on which a policy learnt from it is then evaluated.
                key = (played + failed, 1) if self.args.record_dataset else (played + failed,)
                seed = int(np.random.SeedSequence(self.args.seed, spawn_key=key).generate_state(1)[0] >> 1)
                try:
                    info = self._episode(env, policy, seed, Camera(env, video) if self._films and not played else None)
                except NotFiniteError as error:
                    raise NotFiniteError(f"in evaluation, {error}") from error
                except Exception as error:
                    failed += 1
                    if isinstance(error, UserError) or watchers or failed > self.args.eval_episodes:
                        raise
                    if failed == 1:
                        traceback.print_exc()
                        warn("evaluation replaces the episodes that fail, and counts them as failed_episodes")
                    stack.close()
                    env, policy = self._open(state, stack, watchers)
                    continue
                info["episode"]["failed_episodes"], counted, played = failed - counted, failed, played + 1
                yield info
                for watcher in watchers:
                    watcher.keep_episode()

    def _open(self, state: Any, stack: ExitStack, watchers: Sequence[Watcher]) -> tuple[Episodes, Policy]:
        env = stack.enter_context(self._build_env("rgb_array" if self._films else None))
        policy = self._greedy(state, self.args, env)
        for watcher in watchers:
            policy = watcher.tap(env, policy)
        return env, policy

    def _steps(self, cap: int) -> Iterator[int]:
        """Up to `cap`, or to twice the longest episode that training saw end."""
        yield from range(cap)
        if self.run_dir:
            yield from range(cap, 2 * int(read_curve(self.run_dir, "charts/episodic_length").values.max(initial=0)))

    def _episode(self, env: Episodes, policy: Policy, seed: int, camera: Camera | None) -> dict[str, Any]:
        GlobalGenerators.seed(seed)
        obs, info = env.reset(seed=seed)
        start_episode(policy)
        limits = (layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit))
        try:
            for _ in self._steps(next(limits, STEP_CAP)):
                if camera:
                    camera.capture()
                obs, _, terminated, truncated, info = env.step(policy(obs))
                if terminated or truncated:
                    break
            else:
                info = env.last_info(info)
                info["episode"]["cut_episodes"] = 1
                warn_once(
                    f"evaluation cuts episodes at {env.episode_length} steps, and counts them as cut_episodes; "
                    "--env-kwargs max_episode_steps=N gives the task a limit"
                )
            if camera:
                camera.capture(last=True)
        finally:
            if camera:
                camera.close()
        return info

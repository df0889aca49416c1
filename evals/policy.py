"""Greedy evaluation, during a run and with `--evaluate`."""

import json
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from envs.logged import NO_ENV
from evals.damage import print_damage_table
from evals.export import check_export, export
from evals.gait import Gait, star_of
from evals.recording import Recording
from evals.video import Camera, check_rendering
from utils import folder
from utils.errors import NotFiniteError, UserError, warn
from utils.generators import GlobalGenerators, generators_preserved
from utils.run import hub
from utils.run.events import read_curve
from utils.run_flags import run_flags
from utils.scores import summarize
from wrappers.episodes import Episodes
from wrappers.layers import layers
from wrappers.make import Policy, checked
from wrappers.trials import Tape, refuse_learning

STEP_CAP = 10_000  # for an env without a time limit


def _try_steps(env: Episodes) -> None:
    """One step, or as many as a trial of the user's wrappers needs."""
    ended = any(env.step(np.zeros(env.action_size))[2:4])
    if isinstance(env.plain, Tape):
        while not (ended or env.plain.is_full):
            ended = any(env.step(np.zeros(env.action_size))[2:4])
        refuse_learning(env.plain)


class Evaluator:
    """Plays `greedy(state, args, env)` on a new `build_env(args, render_mode)`, touching nothing of training's."""

    def __init__(
        self,
        args: Any,
        build_env: Callable[[Any, str | None], Episodes],
        greedy: Callable[[Any, Any, Episodes], Policy],
    ) -> None:
        self.args, self._flags, self._greedy = args, run_flags(args), greedy
        self._with_args = lambda other: Evaluator(other, build_env, greedy)
        self._build_env = lambda render_mode: checked(build_env(args, render_mode))
        self._films = self._flags.capture_video or self._flags.upload_model
        self._warned_of_cap, evaluated = False, self._flags.evaluate
        self.run_dir = folder.folder_of(evaluated) if evaluated else None  # its log tells how long episodes get
        if self._flags.export:
            check_export(Path(self._flags.export))
        if self._flags.evaluate and args.env_id == NO_ENV and (self._films or not self._flags.export):
            raise UserError("this model was trained without an env; give --env-id to play it, or only --export FILE")
        self._recording = Recording(self._flags) if self._flags.evaluate and self._flags.record_dataset else None
        self._gait = Gait(self._flags.record_gait) if self._flags.evaluate and self._flags.record_gait else None
        if self._films:
            try:
                with generators_preserved():
                    check_rendering(self._build_env)
            except UserError as error:
                if self._flags.capture_video:
                    raise
                warn(f"the upload will have no video: {error}")
                self._films = False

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
                        _try_steps(env)
                except NotImplementedError as error:
                    raise UserError(f"the env cannot step; to train without it, give --env-id {NO_ENV}") from error
        return None

    def play(self, state: Any, video: Path) -> Generator[dict[str, Any], None, None]:
        """Yield the last `info` of each episode. The first is filmed into `video`, if the flags ask for it.

        An episode in which the simulator raises is replaced by one on a new env, since its seed would raise again.
        """
        played = failed = counted = 0
        with generators_preserved(), ExitStack() as stack:
            env, policy = self._open(state, stack)
            while played < self._flags.eval_episodes:
                # A dataset must not hold the starts on which a policy learnt from it is then evaluated.
                key = (played + failed, 1) if self._recording else (played + failed,)
                seed = int(np.random.SeedSequence(self._flags.seed, spawn_key=key).generate_state(1)[0] >> 1)
                try:
                    info = self._episode(env, policy, seed, Camera(env, video) if self._films and not played else None)
                except NotFiniteError as error:
                    raise NotFiniteError(f"in evaluation, {error}") from error
                except Exception as error:
                    if isinstance(error, UserError) or self._recording or self._gait:
                        raise
                    if (failed := failed + 1) > self._flags.eval_episodes:
                        raise
                    if failed == 1:
                        traceback.print_exc()
                        warn("evaluation replaces the episodes that fail, and counts them as failed_episodes")
                    stack.close()
                    env, policy = self._open(state, stack)
                    continue
                info["episode"]["failed_episodes"], counted, played = failed - counted, failed, played + 1
                yield info
                if self._gait:
                    self._gait.keep_episode()

    def _open(self, state: Any, stack: ExitStack) -> tuple[Episodes, Policy]:
        env = stack.enter_context(self._build_env("rgb_array" if self._films else None))
        policy = self._greedy(state, self.args, env)
        if self._gait:
            self._gait.watch(env)
        return env, self._recording.tap(env, policy) if self._recording else policy

    def report(self, state: Any, script: str | Path, torch_policy: Any = None) -> None:
        """`--evaluate`: play the loaded state and print the result as JSON. The run's folder is only read.

        For `--export`, a PyTorch script gives its greedy policy as a function on batches of tensors.
        """
        args, path = self.args, Path(self._flags.evaluate)
        folder.warn_if_edited(path, Path(script))
        repo_id = hub.repository(args, Path(script)) if self._flags.upload_model else None
        if self._flags.export:
            with self._build_env(None) as env:
                policy, without_wrappers = self._greedy(state, args, env), self._flags.export_without_wrappers
                export(Path(self._flags.export), env, policy, torch_policy, without_wrappers)
            if args.env_id == NO_ENV or not self._flags.eval_episodes:
                return
        if self._flags.damage_table:
            with self._build_env(None) as env:
                arms = star_of(env, "--damage-table").body.arms
            print_damage_table(args, arms, lambda flags: list(self._with_args(flags).play(state, Path())))
            return
        video = Path("videos", f"{folder.default_path(self._flags, time.time_ns()).name}.mp4")
        returns, means = summarize(list(self.play(state, video)))
        if self._recording:
            self._recording.write()
        if self._gait:
            self._gait.write()
        if video.exists():
            print(f"video: {video}")
        if repo_id:
            hub.upload(
                repo_id, path, args, Path(script), means | {"eval_returns": returns}, video if video.exists() else None
            )
        print(json.dumps(means | {"env_id": args.env_id, "returns": returns}))

    def _steps(self, cap: int) -> Iterator[int]:
        """Up to `cap`, or to twice the longest episode that training saw end."""
        yield from range(cap)
        if self.run_dir:
            yield from range(cap, 2 * int(read_curve(self.run_dir, "charts/episodic_length").values.max(initial=0)))

    def _episode(self, env: Episodes, policy: Policy, seed: int, camera: Camera | None) -> dict[str, Any]:
        GlobalGenerators.seed(seed)
        obs, info = env.reset(seed=seed)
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
                if not self._warned_of_cap:
                    warn(
                        f"evaluation cuts episodes at {env.episode_length} steps, and counts them as cut_episodes; "
                        "--env-kwargs max_episode_steps=N gives the task a limit"
                    )
                    self._warned_of_cap = True
            if camera:
                camera.capture(last=True)
        finally:
            if camera:
                camera.close()
        return info

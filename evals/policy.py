"""Greedy evaluation, during a run and with `--evaluate`."""

import json
import time
from collections.abc import Callable, Generator
from contextlib import closing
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
from utils.run_flags import run_flags
from utils.scores import summarize
from wrappers.episodes import Episodes
from wrappers.layers import layers
from wrappers.make import Policy, checked

STEP_CAP = 10_000  # for an env without a time limit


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
        self._warned_of_cap = False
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
        """What keeps one more env from being built, if anything does. With `step`, it also takes one."""
        with generators_preserved():
            try:
                env = self._build_env(None)
            except Exception as error:
                return error
            with env:
                try:
                    if step:
                        env.step(np.zeros(env.action_size))
                except NotImplementedError as error:
                    raise UserError(f"the env cannot step; to train without it, give --env-id {NO_ENV}") from error
        return None

    def play(self, state: Any, video: Path) -> Generator[dict[str, Any], None, None]:
        """Yield the last `info` of each episode. The first is filmed into `video`, if the flags ask for it."""
        with generators_preserved(), closing(self._build_env("rgb_array" if self._films else None)) as env:
            policy = self._greedy(state, self.args, env)
            if self._recording:
                policy = self._recording.tap(env, policy)
            if self._gait:
                self._gait.watch(env)
            for episode in range(self._flags.eval_episodes):
                # A dataset must not hold the starts on which a policy learnt from it is then evaluated.
                key = (episode, 1) if self._recording else (episode,)
                seed = int(np.random.SeedSequence(self._flags.seed, spawn_key=key).generate_state(1)[0] >> 1)
                try:
                    yield self._episode(env, policy, seed, Camera(env, video) if self._films and episode == 0 else None)
                except NotFiniteError as error:
                    raise NotFiniteError(f"in evaluation, {error}") from error
                if self._gait:
                    self._gait.keep_episode()

    def report(self, state: Any, script: str | Path, torch_policy: Any = None) -> None:
        """`--evaluate`: play the loaded state and print the result as JSON. The run's folder is only read.

        For `--export`, a PyTorch script gives its greedy policy as a function on batches of tensors.
        """
        args, path = self.args, Path(self._flags.evaluate)
        folder.warn_if_edited(path, Path(script))
        repo_id = hub.repository(args) if self._flags.upload_model else None
        if self._flags.export:
            with self._build_env(None) as env:
                export(Path(self._flags.export), env, self._greedy(state, args, env), torch_policy)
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
            hub.upload(repo_id, path, args, Path(script), returns, video if video.exists() else None)
        print(json.dumps(means | {"env_id": args.env_id, "returns": returns}))

    def _episode(self, env: Episodes, policy: Policy, seed: int, camera: Camera | None) -> dict[str, Any]:
        GlobalGenerators.seed(seed)
        obs, info = env.reset(seed=seed)
        limits = (layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit))
        cap = next(limits, STEP_CAP)
        try:
            for _ in range(cap):
                if camera:
                    camera.capture()
                obs, _, terminated, truncated, info = env.step(policy(obs))
                if terminated or truncated:
                    break
            else:
                info = env.last_info(info)
                if not self._warned_of_cap:
                    warn(
                        f"evaluation cuts episodes at {cap} steps; --env-kwargs max_episode_steps=N sets another limit"
                    )
                    self._warned_of_cap = True
            if camera:
                camera.capture(last=True)
        finally:
            if camera:
                camera.close()
        return info

"""A record of a script's own functions, with which its models are saved, loaded and played."""

import copy
import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evals.policy import Player, Watcher, start_episode
from utils import folder, migrate, models
from utils.archive import has_state_dict
from utils.compiling import full_precision
from utils.env_arguments import Unstored
from utils.errors import UserError, plain_errors, warn
from utils.flags import stored
from utils.flags.command_line import parse_args
from utils.flags.run_args import model_flags
from utils.generators import generators_preserved
from utils.machine import limit_threads
from utils.no_env import NO_ENV
from utils.scores import summarize
from wrappers import Episodes, Policy
from wrappers.make import checked
from wrappers.unwrap import unwrap_policy

CHECKED_ROWS = 16
TOLERANCE, SHARE_OF_TIES = 0.02, 0.25  # other machines round otherwise, and rounding decides a tie


@dataclass(frozen=True)
class Agent:
    args_type: Any
    build_env: Callable[..., Episodes]
    init_state: Callable[[Any, Episodes], Any]
    greedy: Callable[[Any, Any, Episodes], Policy]
    training_only: Sequence[str] = ()  # fields of `State` that a model leaves out
    targets: Mapping[str, str] = field(default_factory=dict)  # fields that it leaves out too, and loads as copies
    settle: Callable[[Any], Any] = lambda args: args  # fills in the defaults that depend on other flags
    inherit: Callable[[dict[str, Any]], dict[str, Any]] = dict  # from a model's flags to those that it passes on
    aliases: Mapping[str, str] = field(default_factory=dict)  # further names of flags
    listed: Callable[[Any], Sequence[str]] = lambda args: ()  # the networks that CleanRL's evaluation looks for
    torch_greedy: Callable[[Any], Callable] | None = None  # in a PyTorch script: `greedy`, on batches of tensors

    @property
    def script(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(self.init_state)))

    @property
    def suffix(self) -> str:
        return ".pth" if self.torch_greedy else ".cleanrl_model"

    def device(self, state: Any) -> str:
        if not self.torch_greedy:
            return jax.devices()[0].device_kind
        module = next(filter(has_state_dict, jax.tree.leaves(state, has_state_dict)))
        return str(next(module.parameters()).device)

    def main(self, train: Callable[[Any], Any], evaluate: Callable[[Any], None] | None = None) -> None:
        """Train or evaluate, as the command line says."""
        limit_threads()
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of a GPU that may be shared
        with plain_errors():
            args = self.parse(sys.argv[1:])
            if args.evaluate:
                (evaluate or self.evaluate)(args)
            elif folder.is_finished(args):
                print(f"{args.run_dir} is finished; a larger --total-timesteps extends it")
                raise SystemExit(0)
            else:
                train(args)

    def parse(self, argv: Sequence[str]) -> Any:
        return self.settled(parse_args(self.args_type, argv, self.aliases))

    def settled(self, args: Any) -> Any:
        """`args`, with the flags of the run that it resumes, or of the model that it plays or starts from."""
        if "is_settled" in vars(args):
            return args
        stored.refuse_idle_flags(args)
        config = folder.read_config(Path(args.run_dir)) if args.resume else None
        if config:
            args = stored.of_resumed_run(args, config)
        elif args.evaluate:
            args = stored.of_played_model(args, args.evaluate, self.inherit(models.read_model(args.evaluate).settings))
        elif args.init_from:
            args = stored.of_first_model(args, args.init_from, self.inherit(models.read_model(args.init_from).settings))
        migrate.refuse_old_id(args.env_id)
        if not args.evaluate:
            args = self.settle(args)
            if unstored := [text for text in (args.env_id, *args.env_kwargs, *args.wrappers) if type(text) is Unstored]:
                warn(f"{', '.join(unstored)} cannot be stored, so a resume or load_policy must be given the same again")
        if config:
            stored.check_same_run(args, config)
        args = copy.copy(args)
        vars(args)["is_settled"] = True
        return args

    def evaluator(self, args: Any) -> Player:
        return Player(args, self.build_env, self.greedy, self.script)

    def to_bytes(self, state: Any, args: Any, env: Episodes) -> bytes:
        """The checked observations lie around the env's first, from very near to far."""
        first, reach = env.first_obs, np.geomspace(1e-4, 1, CHECKED_ROWS)[:, None]
        noise = np.random.default_rng(0).normal(size=(CHECKED_ROWS, first.size))
        obs = (first + reach * noise * (1 + abs(first))).astype(np.float32)
        check = {"observations": obs, "actions": self._actions(state, args, env, obs)}
        model = models.Model(model_flags(args), models.weights_of(state, self._left_out(state)), check)
        return models.to_bytes(model, bool(self.torch_greedy), self.listed(args))

    def load(self, path: Any, state: Any, args: Any, env: Episodes) -> Any:
        """`state`, with the networks of the run or model file at `path`."""
        return self._with_model(models.read_model(path), state, args, env, path)

    def try_model(self, state: Any, args: Any, env: Episodes) -> None:
        """Load the model into the networks of another seed, where any that it lacks must show."""
        with generators_preserved():
            blank = self.init_state(replace(args, seed=args.seed ^ 1), env)
        name = "this run's model"
        self._with_model(models.from_bytes(self.to_bytes(state, args, env), name), blank, args, env, name)

    def check_resumed(self, state: Any, args: Any, env: Episodes, content: bytes, run_dir: Path) -> None:
        self._check(models.from_bytes(content, run_dir, folder.read_config(run_dir)), state, args, env, run_dir)

    def load_policy(self, path: str | Path, **overrides: Any) -> Policy:
        """A saved policy, from the env's own observation to its own action."""
        args = self.settled(self.args_type(evaluate=path, **overrides))
        with checked(self.build_env(args)) as env:
            state = self.load(path, self.init_state(args, env), args, env)
            return unwrap_policy(self.greedy(state, args, env), env)

    def loaded_state(self, args: Any) -> Any:
        """For --evaluate. The run's folder is only read."""
        try:
            with checked(self.build_env(args)) as env:
                return self.load(args.evaluate, self.init_state(args, env), args, env)
        except UserError as error:
            raise error if args.evaluate in str(error) else UserError(f"cannot play {args.evaluate}: {error}") from None

    def evaluate(self, args: Any, watchers: Sequence[Watcher] = ()) -> None:
        """--evaluate: export the model if asked, play it, and print the result as JSON."""
        from evals.export import check_export, export
        from evals.recording import Recording

        if args.env_id == NO_ENV and (args.capture_video or args.upload_model or not args.export):
            raise UserError("this model was trained without an env; give --env-id to play it, or only --export FILE")
        if args.export:
            check_export(Path(args.export))
        watchers = [*watchers, Recording(args)] if args.record_dataset else watchers
        state, evaluator = self.loaded_state(args), self.evaluator(args)
        if args.export:
            with self.build_env(args) as env, self._at_full_precision():
                policy, on_tensors = self.greedy(state, args, env), self.torch_greedy and self.torch_greedy(state)
                export(Path(args.export), env, policy, on_tensors, args.export_without_wrappers)
            if args.env_id == NO_ENV or not args.eval_episodes:
                return
        video = Path("videos", f"{folder.default_path(args, time.time_ns()).name}.mp4")
        returns, means = summarize(list(evaluator.play(state, video, watchers)))
        for watcher in watchers:
            watcher.write()
        if video.exists():
            print(f"video: {video}")
        evaluator.upload(Path(args.evaluate), means | {"eval_returns": returns}, video)
        print(json.dumps(means | {"env_id": args.env_id, "returns": returns}))

    def _at_full_precision(self) -> AbstractContextManager:
        return nullcontext() if self.torch_greedy else full_precision()  # that is PyTorch's default

    def _left_out(self, state: Any) -> list[str]:
        for name in sorted({*self.training_only, *self.targets, *self.targets.values()} - set(state._fields)):
            raise UserError(f"State has no field {name}; take it out of AGENT's training_only or targets")
        return [*self.training_only, *self.targets]

    def _with_model(self, model: models.Model, state: Any, args: Any, env: Episodes, source: str | Path) -> Any:
        state = models.with_weights(state, model, self._left_out(state), source)
        for target, network in self.targets.items():
            if has_state_dict(getattr(state, target)):
                getattr(state, target).load_state_dict(getattr(state, network).state_dict())
            else:
                state = state._replace(**{target: jax.tree.map(jnp.copy, getattr(state, network))})
        self._check(model, state, args, env, source)
        return state

    def _check(self, model: models.Model, state: Any, args: Any, env: Episodes, source: str | Path) -> None:
        """Weights can fit every shape and still be misread."""
        if model.own_script and model.own_script.read_bytes() != self.script.read_bytes():
            warn(f"{source} has no check of its actions, and is right only if this script acts as {model.own_script}")
        if model.check is None:
            return
        obs, then = model.check["observations"], model.check["actions"]
        now = self._actions(state, args, env, obs) if obs.shape[1:] == env.first_obs.shape else np.zeros(0)
        limit = TOLERANCE * abs(then).max(0) + 1e-6
        if now.shape != then.shape or (~(abs(now - then) <= limit)).any(1).mean() > SHARE_OF_TIES:
            raise UserError(
                f"{self.script.name} does not play {source} as it was trained; use the script and the flags that "
                "trained it, keep the networks of `greedy` out of training_only, and draw no random numbers there"
            )

    def _actions(self, state: Any, args: Any, env: Episodes, obs: np.ndarray) -> np.ndarray:
        with generators_preserved(), self._at_full_precision():
            policy = self.greedy(state, args, env)
            start_episode(policy)
            return np.array([np.ravel(policy(row)) for row in obs], np.float32)

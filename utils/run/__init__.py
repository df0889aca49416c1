"""One training run: its folder, logs, checkpoints and evaluations. The loop stays in the script."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import pstdev
from typing import Any, Self, TypeVar

import jax

from utils import folder
from utils.archive import FORMAT_VERSION, model_in
from utils.errors import EnvFault, NotFiniteError, UnfitWrapper, UserError, require_extra, warn
from utils.events import EventLog, markdown_table
from utils.flags.run_args import RunArgs, as_json, flags_of, outward_flags
from utils.generators import GlobalGenerators
from utils.machine import usable_cores
from utils.own_modules import note_modules
from utils.ranges import Role, with_role
from utils.run import checkpoint, start
from utils.run.console import Progress, unbreakable_output
from utils.run.keeping import Keeper
from utils.run.metrics import Metrics, Position, Unread
from utils.run.signals import StopSignals
from utils.run.tracking import Tracker
from utils.scores import summarize

StateT = TypeVar("StateT")


def passes_multiple(earlier: int, step: int, frequency: int) -> bool:
    return frequency > 0 and step // frequency > earlier // frequency


class Run:
    """Use as a context manager: `restore`, then `checkpoint_if_due` at the end of every step, then `finish`."""

    def __init__(self, args: RunArgs, agent: Any, scheduled: bool = True, offline_steps: int = 0) -> None:
        """`scheduled` says whether what is learnt at a step depends on `total_timesteps`, as a decaying rate does."""
        if args.track:
            require_extra("wandb", "wandb")
        self.args, self._agent, self._evaluator = args, agent, agent.evaluator(args)
        self.starts_from_model = bool(args.init_from) and not folder.has_checkpoint(args)
        self._model_name = folder.safe_name(args.exp_name) + agent.suffix
        self._best_name = ("best-so-far" if self._model_name == f"best{agent.suffix}" else "best") + agent.suffix
        self._scheduled, self._offline_steps = scheduled, offline_steps
        self._at, self._last_step = Position(), offline_steps + args.total_timesteps
        self._saved_step: int | None = None
        self._tracker: Tracker | None = None
        self._last_evaluation: tuple[int, list[float], dict[str, float]] | None = None
        self._whole: tuple[int, Any] | None = None  # the last step that is complete, and its state
        self._paused_with: dict[str, Any] | None = None  # training's global generators, during an evaluation
        self._has_second_env = self._is_rescuing = self._is_rescued = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._signals = stack.enter_context(StopSignals())
            stack.enter_context(unbreakable_output())
            self.dir = stack.enter_context(start.claim(self.args, self._agent.script, self._model_name))
            self._cleanup = stack.pop_all()
        self._keeper, self._evaluator.run_dir = Keeper(self.dir, {}), self.dir
        self._signals.when_overdue = self._give_up_waiting
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._signals.when_overdue = lambda: None
        with self._cleanup:
            if isinstance(error, Exception) and not isinstance(error, UnfitWrapper) and self._rescue():
                self._say_how_to_continue("the env failed")
            if isinstance(error, NotFiniteError) and self._whole and not error.step:
                try:  # a loss that broke first says more than the action that it spoilt
                    self._metrics.read()
                except NotFiniteError as cause:
                    error = cause
            tracker = None if isinstance(error, KeyboardInterrupt) else self._tracker
            if tracker and tracker.finish(failed=error is not None, signalled=isinstance(error, SystemExit)):
                raise SystemExit(0)  # an agent counts any other exit as a failure, and quits after a few
            is_refused = isinstance(error, UnfitWrapper) or (isinstance(error, EnvFault) and not self._at.step)
            if is_refused and self._saved_step is None:
                for name in self._keeper.created:  # so that the same command can follow once the env is mended
                    (self.dir / name).unlink()
        if isinstance(error, NotFiniteError) and self._whole:
            step = error.step or self._whole[0] + (0 if self._paused_with else 1)
            kept = "" if self._saved_step is None else f"; the checkpoint of step {self._saved_step} is kept"
            raise UserError(f"{error} at step {step}{kept}") from error

    def restore(self, state: StateT, envs: Any, **objects: Any) -> tuple[int, StateT]:
        """Start or resume, and return the steps already done and the state.

        `objects` join the checkpoint and are restored in place: NumPy generators and arrays, lists, deques, dicts,
        dataclasses, and anything with `state_dict` and `load_state_dict`.
        """
        for name, value in objects.items():
            if isinstance(value, int | float | str | jax.Array):
                raise UserError(f"a resume could not give {name} back in place; put it in State, or in a list")
        self._envs = envs
        if envs.args.num_envs != self.args.num_envs:
            self.args = dataclasses.replace(self.args, num_envs=envs.args.num_envs)
        self._objects = {name: checkpoint.as_leaf(value) for name, value in objects.items()} | {"envs": envs}
        device, config = self._agent.device(state), folder.read_config(self.dir)
        with self._signals.nothing_to_save():  # replaying an episode can take long
            if (self.dir / folder.CHECKPOINT).exists():
                state = self._load(state)
            else:  # what cannot be saved or loaded should fail now
                checkpoint.snapshot(self._tree(state))
                self._agent.try_model(state, self.args, envs.first)
            self._check_second_env()
        if self._saved_step and config and config["cores"] != len(usable_cores()):
            warn(f"this run began on {config['cores']} core(s); on another number, rounding may differ from here on")
        self._begin(config or start.new_config(self._agent.script, device), device)

        self._resumed_at, self._whole = self._at.step, (self._at.step, state)
        self._at.evaluation_owed &= self.args.eval_frequency > 0
        if self._at.evaluation_owed:
            self._evaluate_midway(self._at.step, state)
        elif self._at.evaluation_asked_at is not None:  # a loop may save before it evaluates
            self.evaluate_if_due(self._at.step, state)
        if self._at.evaluation_owed:  # cut short again, and the checkpoint still owes it
            raise self._stop()
        return self._at.step, state

    def log(self, step: int, metrics: Mapping[str, Any], every: int = 1) -> None:
        """Write the metrics once in `every` steps. They are read a step later. One that is not finite stops the run."""
        self._metrics.log(step, metrics, every)
        self._progress.add_metrics(step, metrics)

    def watch(self, step: int, metrics: Mapping[str, Any]) -> None:
        """As `log`, for metrics that are only checked."""
        self._metrics.unread.append(Unread(step, dict(metrics), due=[]))

    def log_episodes(self, step: int, steps: Any) -> None:
        """Every episode that ended in `steps`, which is what `envs.step` gave."""
        for own_step, info in steps.episodes(step):
            self.log_episode(own_step, info)

    def log_episode(self, step: int, info: Mapping[str, Any]) -> None:
        """`info` is that of the episode's last step."""
        self._metrics.log_episode(step, info)
        self._progress.add_return(info["episode"]["r"], info["episode"].get("n", 1))

    def evaluate_if_due(self, step: int, state: Any) -> dict[str, Any] | None:
        """What was measured, if anything: `mean_return`, `returns`, and the means of the numbers in `info`."""
        asked_at, self._at.evaluation_asked_at = self._at.evaluation_asked_at, step
        if passes_multiple(self._resumed_at if asked_at is None else asked_at, step, self.args.eval_frequency):
            self._evaluate_midway(step, state)
            if self._last_evaluation and self._last_evaluation[0] == step:
                return self._last_evaluation[2] | {"returns": list(self._last_evaluation[1])}
        return None

    def checkpoint_if_due(self, step: int, state: Any) -> None:
        """End the step. After a stop signal, this saves and exits."""
        due, stopping = passes_multiple(self._at.step, step, self.args.checkpoint_frequency), self._signals.received
        self._at.step, self._whole = step, (step, state)
        self._metrics.read_before(step)
        self._progress.advance(step)
        if due or stopping:
            self._save(state)
        if stopping:
            raise self._stop()

    def milestone(self, step: int, state: Any, model_name: str) -> None:
        """Between two steps: evaluate, and keep the model as it is now under another name."""
        self._keeper.write_model(model_name, self._model(state))
        self._evaluate_midway(step, state)
        self.checkpoint_if_due(step, state)

    def finish(self, state: Any, estimate: Callable[[], Mapping[str, float]] = dict) -> dict[str, Any]:
        """Save, close the training envs, evaluate, upload if asked, and return what `results.json` holds.

        `estimate` is called once all is saved. Its numbers join the results, and are logged under `eval/`.
        """
        step = self._at.step = max(self._at.step, self._at.evaluation_asked_at or 0)
        self._progress.close()
        if self.args.save_model:
            self._keeper.write_model(self._model_name, self._model(state))
        if self._saved_step != step:
            self._save(state)
        with self._paused(step, state):
            self._envs.close()  # a robot or a licensed simulator may allow only one connection
        if not self._evaluate(step, state):
            raise self._stop()

        _, returns, means = self._last_evaluation or (step, [], {})
        self._metrics.log_last_returns(step, returns)
        if estimates := dict(estimate()):
            self._metrics.write(step, {f"eval/{key}": value for key, value in estimates.items()})
        results = means | estimates | {"global_step": step, "total_timesteps": self.args.total_timesteps}
        results |= {"seconds": self._metrics.seconds(), "eval_returns": returns}  # type: ignore[dict-item]
        if self.args.upload_model:
            folder.write_bytes(self.dir / folder.UPLOAD_OWED, b"")
        folder.write_json(self.dir / folder.RESULTS, results)
        self._signals.release()  # nothing is left to lose

        self._print_results(step, returns, means, estimates)
        self._agent.try_model(state, self.args, self._envs.first)  # at the start, a target still hid as its network
        self._evaluator.upload(self.dir, results, self._video(step))
        return results

    def _print_results(self, step: int, returns: list[float], means: dict, estimates: dict) -> None:
        if returns:
            spread = f"standard deviation {pstdev(returns):.3g}, n = {len(returns)}"
            print(f"greedy return {means['mean_return']:.4g} ({spread})")
        if estimates:
            print(", ".join(f"{key.replace('_', ' ')} {value:.4g}" for key, value in estimates.items()))
        print(f"results, checkpoint and TensorBoard logs: {self.dir}")
        if self.args.save_model:
            print(f"model: {self.dir / self._model_name}")
        if best := self._keeper.config.get("best"):
            print(f"best evaluation, {best['mean_return']:.4g} at step {best['step']}: {self.dir / self._best_name}")
        if self._video(step).exists():
            print(f"video: {self._video(step)}")

    def _begin(self, config: dict[str, Any], device: str) -> None:
        args, step, before = self.args, self._at.step, set(os.listdir(self.dir))
        if args.track:
            self._tracker = Tracker(args, self.dir.resolve().name, config.get("wandb_id"), self._signals)
            config["wandb_id"] = self._tracker.run.id
            args = dataclasses.replace(args, **self._tracker.place)  # an agent's, for a resume by hand
        start.keep_script(self.dir, config, self._agent.script, step)
        note_modules(config, self._agent.script, has_trained=step > 0)
        self._keeper.config = config
        self._keeper.set_aside_results(args.total_timesteps)  # a run that is being extended is unfinished again
        if step > self._offline_steps and self._scheduled and "args" in config:
            self._keeper.note_schedule(step, args.total_timesteps)
        self._keeper.note(
            format_version=FORMAT_VERSION,
            args=as_json(flags_of(args)) | {"run_dir": None, "resume": False},  # the folder may move
            steering=with_role(type(args), Role.STEERS),
            model=self._model_name,
            checkpointed=self._saved_step is not None,
        )
        if self._tracker:
            self._tracker.save(self.dir / config["scripts"][-1])

        events = self._cleanup.enter_context(closing(EventLog(self.dir, step + 1 if step else 0, self._at.log_sizes)))
        self._keeper.created = {folder.CONFIG, *config["scripts"], events.path.name} - before
        if self._saved_step is None:
            events.text("hyperparameters", markdown_table(flags_of(args)))
        print(f"resuming {self.dir} from step {step}" if step else f"training in {self.dir} on {device}")
        self._progress = self._cleanup.enter_context(closing(Progress(step, self._last_step, self._offline_steps)))
        self._metrics = Metrics(events, self._tracker, self._at)

    def _model(self, state: Any) -> bytes:
        self._metrics.read()
        checkpoint.check_no_nan(state, self._at.step)
        return self._agent.to_bytes(state, self.args, self._envs.first)

    def _tree(self, state: Any) -> dict[str, Any]:
        # Leaves load in the order of their keys. The global generators come last, since replaying an env draws on them.
        return {"objects": self._objects, "state": state, "~generators": GlobalGenerators()}

    def _load(self, state: StateT) -> StateT:
        path = self.dir / folder.CHECKPOINT
        tree, position = checkpoint.load(path, self._tree(state))
        self._agent.check_resumed(tree["state"], self.args, self._envs.first, model_in(path), self.dir)
        self._at = Position(**position)
        self._saved_step = self._at.step
        if self._at.step > self._last_step:
            raise UserError(f"--total-timesteps would end at step {self._last_step}, but the run is at {self._at.step}")
        return tree["state"]

    def _save(self, state: Any) -> None:
        model = self._model(state)
        self._at.seconds, self._at.log_sizes = self._metrics.seconds(), self._metrics.events.sizes()
        checkpoint.save(self.dir / folder.CHECKPOINT, self._tree(state), dataclasses.asdict(self._at), model)
        self._saved_step = self._at.step
        if not self._keeper.config["checkpointed"]:
            self._keeper.note(checkpointed=True)

    def _stop(self) -> SystemExit:
        assert self._signals.received
        self._say_how_to_continue(self._signals.received.name)
        return SystemExit(128 + self._signals.received)

    def _say_how_to_continue(self, cause: str) -> None:
        self._progress.close()
        print(f"{cause}: saved at step {self._at.step}. To continue:")
        print(folder.command(self._agent.script, "--resume", "--run-dir", self.dir, *outward_flags(self.args)))

    @contextmanager
    def _paused(self, step: int, state: Any) -> Iterator[None]:
        """Around other work with the simulator, between two steps. An exception leaves the run paused."""
        self._whole, self._paused_with = (step, state), GlobalGenerators.state_dict()
        yield
        self._paused_with = None

    def _rescue(self) -> bool:
        """Save the last whole step, if the simulator has the floor. Anywhere else, the state may be half updated."""
        if self._is_rescuing or not (self._whole and self._whole[0] and (self._envs.is_mid_step or self._paused_with)):
            return self._is_rescued
        self._is_rescuing, (self._at.step, state) = True, self._whole
        if self._paused_with:
            GlobalGenerators.load_state_dict(self._paused_with)
        try:
            if self._envs.is_mid_step or self._saved_step != self._at.step:
                self._save(state)
            self._is_rescued = True
        except Exception as error:
            warn(f"step {self._at.step} could not be saved ({error}), so any earlier checkpoint stays")
        return self._is_rescued

    def _give_up_waiting(self) -> None:
        """Called from a signal handler, and so before the simulator can catch or delay an exception."""
        if self._rescue():
            raise self._stop()
        if self._whole and not self._is_rescuing and (self._envs.is_mid_step or self._paused_with):
            raise SystemExit(128 + (self._signals.received or 0))  # before the very first step has ended

    def _check_second_env(self) -> None:
        """Before training: can an evaluation's env be open beside training's? Tried only if the run needs that."""
        periodic = passes_multiple(self._at.step, self._last_step, self.args.eval_frequency)
        pretrains = self._at.step < self._offline_steps  # the env's first step would then come after training
        if (periodic or pretrains) and (failure := self._second_env_failure(step=pretrains)) and periodic:
            raise UserError(
                f"--eval-frequency needs a second env beside training's, which cannot be built ({failure!r}); "
                "with --eval-frequency 0, only the end is evaluated, once training's env is closed"
            )

    def _second_env_failure(self, step: bool = False) -> Exception | None:
        failure = self._evaluator.try_env(step) if self.args.eval_episodes and not self._has_second_env else None
        self._has_second_env = failure is None
        return failure

    def _evaluate_midway(self, step: int, state: Any) -> None:
        self._at.evaluation_owed = True
        with self._paused(step, state):
            failure = self._second_env_failure()
        self._at.evaluation_owed = False
        if failure:
            warn(f"step {step} is not evaluated, since a second env cannot be built ({failure!r})")
        elif self._evaluate(step, state) and self._last_evaluation:
            self._progress.say(f"step {step}: greedy return {self._last_evaluation[2]['mean_return']:.4g}")

    def _evaluate(self, step: int, state: Any) -> bool:
        """False if a stop signal cut this short after an episode. The resumed run then makes up for it."""
        if not self.args.eval_episodes or (self._last_evaluation and self._last_evaluation[0] == step):
            return True
        self._at.evaluation_owed, last_infos = True, []
        with self._paused(step, state), closing(self._evaluator.play(state, self._video(step))) as episodes:
            for info in episodes:
                last_infos.append(info)
                if self._signals.received:
                    return False
        returns, means = summarize(last_infos)
        self._at.evaluation_owed, self._last_evaluation = False, (step, returns, means)
        if self._at.logged_at.get("eval/mean_return") != step:
            self._at.logged_at["eval/mean_return"] = step
            self._metrics.write(
                step, {f"eval/{key}": value for key, value in means.items() if key != "episodic_return"}
            )
        if self.args.eval_frequency and self.args.save_model:
            self._keeper.keep_if_best(self._best_name, step, means["mean_return"], lambda: self._model(state))
        if self._tracker and self._video(step).exists():
            self._tracker.log_video(step, self._video(step))
        return True

    def _video(self, step: int) -> Path:
        return self.dir / "videos" / f"step-{step}.mp4"

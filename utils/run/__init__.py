"""One training run: its folder, logs, checkpoints and evaluations. The loop stays in the script."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import pstdev
from typing import Any, Generic, Protocol, TypeVar

import jax

from envs.machine import usable_cores
from utils import folder
from utils.errors import EnvFault, NotFiniteError, UnfitWrapper, UserError, require_extra, warn
from utils.flags.saved import check_same_run
from utils.generators import GlobalGenerators
from utils.ranges import check_ranges
from utils.run import checkpoint, hub, start
from utils.run.console import Progress, unbreakable_output
from utils.run.events import EventLog, markdown_table, read_curve
from utils.run.keeping import Keeper
from utils.run.signals import StopSignals
from utils.run.tracking import Tracker
from utils.run_flags import outward_flags, run_flags
from utils.scores import numbers_in, summarize, yes_or_no

StateT = TypeVar("StateT")


class Plays(Protocol):
    """What a run needs of `evals.policy.Evaluator`."""

    run_dir: Path | None

    def play(self, state: Any, video: Path) -> Generator[dict[str, Any], None, None]: ...


@dataclasses.dataclass
class Position:
    """How far the run has come. It is saved with the checkpoint."""

    step: int = 0
    seconds: float = 0.0
    evaluation_owed: bool = False
    evaluation_asked_at: int | None = None  # the last step given to `evaluate_if_due`
    logged_at: dict[str, int] = dataclasses.field(default_factory=dict)  # by tag
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    yes_or_no: list[str] = dataclasses.field(default_factory=list)  # keys of `info` that count as 0 where they lack


def passes_multiple(earlier: int, step: int, frequency: int) -> bool:
    return frequency > 0 and step // frequency > earlier // frequency


class Run(Generic[StateT]):
    """Use as a context manager: `restore`, then `checkpoint_if_due` at the end of every step, then `finish`."""

    def __init__(
        self,
        args: Any,
        script: str | Path,
        save_model: Callable[[StateT], bytes],
        evaluator: Plays,
        model_suffix: str = ".cleanrl_model",
        device: str | None = None,
        offline_steps: int = 0,
        scheduled: bool = True,
    ) -> None:
        """`scheduled` says whether what is learnt at a step depends on `total_timesteps`, as a decaying rate does."""
        check_ranges(args)
        self.args, self._flags = args, run_flags(args)
        if self._flags.track:
            require_extra("wandb", "wandb")
        if self._flags.upload_model and not self._flags.save_model:
            raise UserError("--upload-model needs the model; leave out --no-save-model")
        self._repo_id = hub.repository(args, Path(script)) if self._flags.upload_model else None
        self._script, self._save_model, self._evaluator = Path(script), save_model, evaluator
        self._model_name = folder.safe_name(self._flags.exp_name) + model_suffix
        self._device = device or jax.devices()[0].device_kind
        self._at, self._offline_steps, self._last_step = Position(), offline_steps, offline_steps + args.total_timesteps
        self._saved_step: int | None = None
        self._tracker: Tracker | None = None
        self._last_evaluation: tuple[int, list[float], dict[str, float]] | None = None
        self._best_name = ("best-so-far" if self._model_name == f"best{model_suffix}" else "best") + model_suffix
        self._unread: list[tuple[int, dict[str, Any]]] = []  # steps and metrics that `log` has not looked at
        self._step_under_way, self._has_second_env, self._scheduled = 0, False, scheduled
        self._envs: list[Any] = []
        self._whole: tuple[int, StateT] | None = None  # the last step that is complete, and its state
        self._generators: dict[str, Any] | None = None  # training's global ones, while it is paused
        self._is_rescuing = self._is_rescued = False

    def __enter__(self) -> "Run[StateT]":
        with ExitStack() as stack:
            self._signals = stack.enter_context(StopSignals())
            stack.enter_context(unbreakable_output())
            self.dir = stack.enter_context(start.claim(self._flags, self._script, self._model_name))
            self._cleanup = stack.pop_all()
        self._keeper, self._evaluator.run_dir = Keeper(self.dir, {}), self.dir
        self._signals.when_overdue = self._give_up_waiting
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._signals.when_overdue = lambda: None
        with self._cleanup:
            if isinstance(error, Exception) and not isinstance(error, UnfitWrapper) and self._rescue():
                self._say_how_to_continue("the env failed")
            if self._tracker and not isinstance(error, KeyboardInterrupt):
                self._tracker.finish(exit_code=int(error is not None), signalled=isinstance(error, SystemExit))
            is_refused = isinstance(error, UnfitWrapper) or (isinstance(error, EnvFault) and not self._at.step)
            if is_refused and self._saved_step is None:
                for name in self._keeper.created:  # so that the same command can follow once the env is mended
                    (self.dir / name).unlink()
        if isinstance(error, NotFiniteError):
            try:  # a loss that broke first says more than the action that it spoilt
                self._check_unread()
            except NotFiniteError as cause:
                error = cause
            kept = "" if self._saved_step is None else f"; the checkpoint of step {self._saved_step} is kept"
            raise UserError(f"{error} at step {self._step_under_way}{kept}") from error

    def restore(self, state: StateT, **objects: Any) -> tuple[int, StateT]:
        """Start or resume, and return the steps already done and the state.

        `objects` join the checkpoint and are restored in place: NumPy generators and arrays, lists, deques, dicts,
        and anything with `state_dict` and `load_state_dict`.
        """
        for name in (name for name, value in objects.items() if isinstance(value, int | float | str | jax.Array)):
            if not (self.dir / folder.CHECKPOINT).exists():
                raise UserError(f"a resume could not give {name} back in place; put it in State, or in a list")
        self._objects = {name: checkpoint.as_leaf(value) for name, value in objects.items()}
        self._envs = [value for value in objects.values() if getattr(value, "is_env", False)]
        config = folder.read_config(self.dir)
        if config:
            check_same_run(self.args, config)
        if (self.dir / folder.CHECKPOINT).exists():
            state = self._load(state)
            if config and config["cores"] != len(usable_cores()):
                warn(
                    f"this run began on {config['cores']} core(s); on another number, rounding may differ from here on"
                )
        else:
            checkpoint.snapshot(self._tree(state))  # what cannot be saved should fail now
            if self._flags.init_from:
                folder.warn_if_edited(self._flags.init_from, self._script)
        with self._signals.nothing_to_save():
            self._check_second_env()
        self._begin(config or start.new_config(self._script, self._device))
        self._resumed_at = self._at.step
        self._at.evaluation_owed &= self._flags.eval_frequency > 0
        if self._at.evaluation_owed:
            self._evaluate_midway(self._at.step, state)
        elif self._at.evaluation_asked_at is not None:  # a loop may save before it evaluates
            self.evaluate_if_due(self._at.step, state)
        if self._at.evaluation_owed:  # cut short again, and the checkpoint still owes it
            raise self._stop()
        self._step_under_way, self._whole = self._at.step + 1, (self._at.step, state)
        return self._at.step, state

    def log(self, step: int, metrics: Mapping[str, Any], every: int = 1) -> None:
        """Write the metrics once in `every` steps. A NaN or an infinity in any of them stops the run.

        They are looked at only when some are written, or the run saves, so that a GPU is not waited for in between.
        """
        logged_at = self._at.logged_at
        self._unread.append((step, dict(metrics)))
        if tags := [tag for tag in metrics if step // every > logged_at.get(tag, -every) // every]:
            self._check_unread()
            due = {tag: float(metrics[tag]) for tag in tags}
            if logged_at.get("charts/SPS", -1) < step:
                due["charts/SPS"] = int(step / self._seconds())
            logged_at.update(dict.fromkeys(due, step))
            self._write(step, due)

    def log_episodes(self, step: int, steps: Any) -> None:
        """Every episode that ended in `steps`, which is what `envs.step` gave."""
        for own_step, info in steps.episodes(step):
            self.log_episode(own_step, info)

    def log_episode(self, step: int, info: Mapping[str, Any]) -> None:
        """`info` is that of the episode's last step."""
        totals = {"charts/episodic_return": info["episode"]["r"], "charts/episodic_length": info["episode"]["l"]}
        for key in (key for key in yes_or_no(info) if key not in self._at.yes_or_no):
            self._at.yes_or_no.append(key)
            if not len(read_curve(self.dir, f"info/{key}").steps):
                for earlier in read_curve(self.dir, "charts/episodic_return").steps:
                    self._events.scalars(int(earlier), {f"info/{key}": 0})
        numbers = dict.fromkeys(self._at.yes_or_no, 0.0) | numbers_in(info)
        self._write(step, totals | {f"info/{key}": value for key, value in numbers.items()})
        self._progress.add_return(info["episode"]["r"])

    def evaluate_if_due(self, step: int, state: StateT) -> dict[str, Any] | None:
        """What was measured, if anything: `mean_return`, `returns`, and the means of the numbers in `info`."""
        asked_at, self._at.evaluation_asked_at = self._at.evaluation_asked_at, step
        if passes_multiple(self._resumed_at if asked_at is None else asked_at, step, self._flags.eval_frequency):
            self._evaluate_midway(step, state)
            if self._last_evaluation and self._last_evaluation[0] == step:
                return self._last_evaluation[2] | {"returns": list(self._last_evaluation[1])}
        return None

    def checkpoint_if_due(self, step: int, state: StateT) -> None:
        """End the step. After a stop signal, this saves and exits."""
        due, stopping = passes_multiple(self._at.step, step, self._flags.checkpoint_frequency), self._signals.received
        self._at.step = self._step_under_way = step
        self._whole = step, state
        self._progress.advance(step)
        if due or stopping:
            self._save(state)
        if stopping:
            raise self._stop()
        self._step_under_way = step + 1

    def milestone(self, step: int, state: StateT, model_name: str) -> None:
        """Between two steps: evaluate, and keep the model as it is now under another name."""
        self._keeper.write_model(model_name, self._model(state))
        self._evaluate_midway(step, state)
        self.checkpoint_if_due(step, state)

    def finish(self, state: StateT, estimate: Callable[[], Mapping[str, float]] | None = None) -> dict[str, Any]:
        """Save, close the training envs, evaluate, upload if asked, and return what `results.json` holds.

        `estimate` is called once all is saved. Its numbers join the results, and are logged under `eval/`.
        """
        step = self._step_under_way = self._at.step = max(self._at.step, self._at.evaluation_asked_at or 0)
        self._progress.close()
        if self._flags.save_model:
            self._keeper.write_model(self._model_name, self._model(state))
        if self._saved_step != step:
            self._save(state)
        with self._paused(step, state):
            for env in self._envs:
                env.close()  # a robot or a licensed simulator may allow only one connection
        if not self._evaluate(step, state):
            raise self._stop()

        _, returns, means = self._last_evaluation or (step, [], {})
        for episode, value in enumerate(returns):  # by episode, as CleanRL has it
            self._events.scalars(episode, {"eval/episodic_return": value})
            if self._tracker:
                self._tracker.log(step, {"eval/episodic_return": value})
        estimates = dict(estimate() if estimate else {})
        if estimates:
            self._write(step, {f"eval/{key}": value for key, value in estimates.items()})
        totals = {"global_step": step, "total_timesteps": self.args.total_timesteps, "seconds": self._seconds()}
        results = means | estimates | totals | {"eval_returns": returns}
        if self._repo_id:
            folder.write_bytes(self.dir / folder.UPLOAD_OWED, b"")
        folder.write_json(self.dir / folder.RESULTS, results)
        self._signals.release()  # nothing is left to lose

        video = self._video(step) if self._video(step).exists() else None
        if returns:
            spread = f"standard deviation {pstdev(returns):.3g}, n = {len(returns)}"
            print(f"greedy return {means['mean_return']:.4g} ({spread})")
        if estimates:
            print(", ".join(f"{key.replace('_', ' ')} {value:.4g}" for key, value in estimates.items()))
        print(f"results, checkpoint and TensorBoard logs: {self.dir}")
        if self._flags.save_model:
            print(f"model: {self.dir / self._model_name}")
        if best := self._keeper.config.get("best"):
            print(f"best evaluation, {best['mean_return']:.4g} at step {best['step']}: {self.dir / self._best_name}")
        if video:
            print(f"video: {video}")
        if self._repo_id:
            hub.upload(self._repo_id, self.dir, self.args, self._script, results, video)
        return results

    def _check_unread(self) -> None:
        unread, self._unread = self._unread, []
        for step, metrics in unread:
            if broken := [f"{tag} is {float(value)}" for tag, value in metrics.items() if not math.isfinite(value)]:
                self._step_under_way = step
                raise NotFiniteError(", ".join(sorted(broken, key=lambda text: "loss " not in text)))

    def _check_second_env(self) -> None:
        """Before training: can an evaluation's env be open beside training's? Tried only if the run needs that."""
        periodic = passes_multiple(self._at.step, self._last_step, self._flags.eval_frequency)
        pretrains = self._at.step < self._offline_steps  # the env's first step would then come after training
        if (periodic or pretrains) and (failure := self._second_env_failure(step=pretrains)) and periodic:
            raise UserError(
                f"--eval-frequency needs a second env beside training's, which cannot be built ({failure!r}); "
                "with --eval-frequency 0, only the end is evaluated, once training's env is closed"
            )

    def _second_env_failure(self, step: bool = False) -> Exception | None:
        if not self._has_second_env and self._flags.eval_episodes and hasattr(self._evaluator, "try_env"):
            if failure := self._evaluator.try_env(step):
                return failure
            self._has_second_env = True
        return None

    def _begin(self, config: dict[str, Any]) -> None:
        args, step, before = self.args, self._at.step, set(os.listdir(self.dir))
        if self._flags.track:
            self._tracker = Tracker(args, self.dir.resolve().name, config.get("wandb_id"), self._signals)
            config["wandb_id"] = self._tracker.run.id
        start.keep_script(self.dir, config, self._script, step)
        self._keeper.config = config
        self._keeper.set_aside_results(args.total_timesteps)  # a run that is being extended is unfinished again
        if step > self._offline_steps and self._scheduled and "args" in config:
            self._keeper.note_schedule(step, args.total_timesteps)
        self._keeper.note(
            format_version=folder.FORMAT_VERSION,
            args=dataclasses.asdict(args) | {"run_dir": None, "resume": False},  # the folder may move
            model=self._model_name,
            checkpointed=self._saved_step is not None,
        )
        if self._tracker:
            self._tracker.save(self.dir / config["scripts"][-1])

        self._events = EventLog(self.dir, step + 1 if step else 0, self._at.log_sizes)
        self._cleanup.callback(self._events.close)
        self._keeper.created = {folder.CONFIG, *config["scripts"], self._events.path.name} - before
        if self._saved_step is None:
            self._events.text("hyperparameters", markdown_table(dataclasses.asdict(args)))
        print(f"resuming {self.dir} from step {step}" if step else f"training in {self.dir} on {self._device}")
        self._progress = Progress(step, self._last_step)
        self._cleanup.callback(self._progress.close)
        self._started = time.monotonic() - self._at.seconds

    def _model(self, state: StateT) -> bytes:
        self._check_unread()
        checkpoint.check_no_nan(state)
        return self._save_model(state)

    def _tree(self, state: StateT) -> dict[str, Any]:
        # Leaves load in the order of their keys. The global generators come last, since replaying an env draws on them.
        return {"objects": self._objects, "state": state, "~generators": GlobalGenerators()}

    def _load(self, state: StateT) -> StateT:
        with self._signals.nothing_to_save():  # replaying an episode can take long
            tree, position = checkpoint.load(self.dir / folder.CHECKPOINT, self._tree(state))
        self._at = Position(**position)
        self._saved_step = self._at.step
        if self._at.step > self._last_step:
            raise UserError(f"--total-timesteps would end at step {self._last_step}, but the run is at {self._at.step}")
        return tree["state"]

    def _save(self, state: StateT) -> None:
        model = self._model(state)
        self._at.seconds, self._at.log_sizes = self._seconds(), self._events.sizes()
        position = dataclasses.asdict(self._at)
        checkpoint.save(self.dir / folder.CHECKPOINT, self._tree(state), position, model)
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
        print(folder.command(self._script, "--resume", "--run-dir", self.dir, *outward_flags(self.args)))

    @contextmanager
    def _paused(self, step: int, state: StateT) -> Iterator[None]:
        """Around other work with the simulator, between two steps. An exception leaves the run paused."""
        self._whole, self._generators = (step, state), GlobalGenerators.state_dict()
        yield
        self._generators = None

    def _rescue(self) -> bool:
        """Save the last whole step, if the simulator has the floor. Anywhere else, the state may be half updated."""
        mid_step = any(getattr(env, "is_mid_step", False) for env in self._envs)
        if self._is_rescuing or not (self._whole and self._whole[0] and (mid_step or self._generators)):
            return self._is_rescued
        self._is_rescuing, (self._at.step, state) = True, self._whole
        if self._generators:
            GlobalGenerators.load_state_dict(self._generators)
        try:
            if mid_step or self._saved_step != self._at.step:
                self._save(state)
        except Exception as error:
            warn(f"step {self._at.step} could not be saved ({error}), so any earlier checkpoint stays")
        else:
            self._is_rescued = True
        return self._is_rescued

    def _give_up_waiting(self) -> None:
        """Called from a signal handler, and so before the simulator can catch or delay an exception."""
        if self._rescue():
            raise self._stop()
        if not self._is_rescuing and any(getattr(env, "is_mid_step", False) for env in self._envs):
            raise SystemExit(128 + (self._signals.received or 0))  # in the very first step

    def _evaluate_midway(self, step: int, state: StateT) -> None:
        self._at.evaluation_owed = True
        with self._paused(step, state):
            failure = self._second_env_failure()
        self._at.evaluation_owed = False
        if failure:
            warn(f"step {step} is not evaluated, since a second env cannot be built ({failure!r})")
        else:
            self._evaluate(step, state)

    def _evaluate(self, step: int, state: StateT) -> bool:
        """False if a stop signal cut this short after an episode. The resumed run then makes up for it."""
        if not self._flags.eval_episodes or (self._last_evaluation and self._last_evaluation[0] == step):
            return True
        self._at.evaluation_owed, self._step_under_way = True, step
        last_infos: list[dict[str, Any]] = []
        with self._paused(step, state), closing(self._evaluator.play(state, self._video(step))) as episodes:
            for info in episodes:
                last_infos.append(info)
                if self._signals.received:
                    return False
        returns, means = summarize(last_infos)
        self._at.evaluation_owed, self._last_evaluation = False, (step, returns, means)
        if self._at.logged_at.get("eval/mean_return") != step:
            self._at.logged_at["eval/mean_return"] = step
            self._write(step, {f"eval/{key}": value for key, value in means.items() if key != "episodic_return"})
        if self._flags.eval_frequency and self._flags.save_model:
            self._keeper.keep_if_best(self._best_name, step, means["mean_return"], lambda: self._model(state))
        if self._tracker and self._video(step).exists():
            self._tracker.log_video(step, self._video(step))
        return True

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        self._events.scalars(step, values)
        if self._tracker:
            self._tracker.log(step, values)

    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _video(self, step: int) -> Path:
        return self.dir / "videos" / f"step-{step}.mp4"

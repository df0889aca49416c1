"""One training run: its folder, logs, checkpoints and evaluations. The loop stays in the script."""

import dataclasses
import math
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import pstdev
from typing import Any, Generic, Protocol, TypeVar

import jax

from envs.machine import usable_cores
from utils import folder
from utils.errors import NotFiniteError, UserError, require_extra, warn
from utils.generators import GlobalGenerators
from utils.ranges import check_ranges
from utils.run import checkpoint, hub
from utils.run.console import Progress, unbreakable_output
from utils.run.events import EventLog, markdown_table
from utils.run.signals import StopSignals
from utils.run.tracking import Tracker
from utils.scores import numbers_in, summarize

StateT = TypeVar("StateT")


class Plays(Protocol):
    """What a run needs of `evals.policy.Evaluator`."""

    def play(self, state: Any, video: Path) -> Generator[dict[str, Any], None, None]: ...


@dataclasses.dataclass
class Position:
    """How far the run has come. It is saved with the checkpoint."""

    step: int = 0
    seconds: float = 0.0
    evaluation_owed: bool = False
    logged_at: dict[str, int] = dataclasses.field(default_factory=dict)  # by tag
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)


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
    ) -> None:
        check_ranges(args)
        if args.track:
            require_extra("wandb", "wandb")
        if args.upload_model and not args.save_model:
            raise UserError("--upload-model needs the model; leave out --no-save-model")
        self.args = args
        self._repo_id = hub.repository(args) if args.upload_model else None
        self._script, self._save_model, self._evaluator = Path(script), save_model, evaluator
        self._model_name = folder.safe_name(args.exp_name) + model_suffix
        self._device = device or jax.devices()[0].device_kind
        self._at, self._last_step = Position(), offline_steps + args.total_timesteps
        self._saved_step: int | None = None
        self._tracker: Tracker | None = None
        self._last_evaluation: tuple[int, list[float], dict[str, float]] | None = None

    def __enter__(self) -> "Run[StateT]":
        with ExitStack() as stack:
            self._signals = stack.enter_context(StopSignals())
            stack.enter_context(unbreakable_output())
            self.dir = stack.enter_context(folder.claim(self.args))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._cleanup:
            if self._tracker and not isinstance(error, KeyboardInterrupt):
                self._tracker.finish(exit_code=int(error is not None), preempted=isinstance(error, SystemExit))
        if isinstance(error, NotFiniteError):
            kept = "" if self._saved_step is None else f"; the checkpoint of step {self._saved_step} is kept"
            raise UserError(f"{error} at step {self._step_under_way}{kept}") from error

    def restore(self, state: StateT, **objects: Any) -> tuple[int, StateT]:
        """Start or resume, and return the steps already done and the state.

        `objects` join the checkpoint and are restored in place: NumPy generators and arrays, and anything
        with `state_dict` and `load_state_dict`.
        """
        self._objects, self._step_under_way = objects, 0
        config = folder.read_config(self.dir)
        if config:
            folder.check_same_run(self.args, config)
        if (self.dir / folder.CHECKPOINT).exists():
            state = self._load(state)
            if config and config["cores"] != len(usable_cores()):
                warn(
                    f"this run began on {config['cores']} core(s); on another number, rounding may differ from here on"
                )
        else:
            checkpoint.snapshot(self._tree(state))  # what cannot be saved should fail now
        self._begin(config or folder.new_config(self._script, self._device))
        if self._at.evaluation_owed:
            self._evaluate(self._at.step, state)
        self._step_under_way = self._at.step + 1
        return self._at.step, state

    def log(self, step: int, metrics: Mapping[str, Any], every: int = 1) -> None:
        """Stop the run if a metric is NaN or infinite. Write the metrics once in `every` steps."""
        values = {tag: float(value) for tag, value in metrics.items()}
        broken = [f"{tag} is {value}" for tag, value in values.items() if not math.isfinite(value)]
        if broken:
            self._step_under_way = step
            raise NotFiniteError(", ".join(sorted(broken, key=lambda text: "loss " not in text)))
        logged_at = self._at.logged_at
        due = {tag: value for tag, value in values.items() if step // every > logged_at.get(tag, -every) // every}
        if due:
            if logged_at.get("charts/SPS") != step:
                due["charts/SPS"] = int(step / self._seconds())
            logged_at.update(dict.fromkeys(due, step))
            self._write(step, due)

    def log_episode(self, step: int, info: Mapping[str, Any]) -> None:
        """`info` is that of the episode's last step."""
        totals = {"charts/episodic_return": info["episode"]["r"], "charts/episodic_length": info["episode"]["l"]}
        self._write(step, totals | {f"info/{key}": value for key, value in numbers_in(info).items()})
        self._progress.add_return(info["episode"]["r"])

    def evaluate_if_due(self, step: int, state: StateT) -> None:
        if self._due(step, self.args.eval_frequency):
            self._evaluate(step, state)

    def checkpoint_if_due(self, step: int, state: StateT) -> None:
        """End the step. After a stop signal, this saves and exits."""
        due, stopping = self._due(step, self.args.checkpoint_frequency), self._signals.received
        self._at.step = self._step_under_way = step
        self._progress.advance(step)
        if due or stopping:
            self._save(state)
        if stopping:
            raise self._stop()
        self._step_under_way = step + 1

    def milestone(self, step: int, state: StateT, model_name: str) -> None:
        """Between two steps: evaluate, and keep the model as it is now under another name."""
        checkpoint.check_no_nan(state)
        folder.write_bytes(self.dir / model_name, self._save_model(state))
        self._evaluate_once(step, state)
        self.checkpoint_if_due(step, state)

    def finish(self, state: StateT) -> dict[str, Any]:
        """Save, evaluate, upload if asked, and return what `results.json` holds."""
        step = self._step_under_way = self._at.step
        self._progress.close()
        if self.args.save_model:
            checkpoint.check_no_nan(state)
            folder.write_bytes(self.dir / self._model_name, self._save_model(state))
        if self._saved_step != step:
            self._save(state)
        self._evaluate_once(step, state)
        if self._at.evaluation_owed or not self._last_evaluation:
            raise self._stop()

        _, returns, means = self._last_evaluation
        for episode, value in enumerate(returns):  # by episode, as CleanRL has it
            self._events.scalars(episode, {"eval/episodic_return": value})
            if self._tracker:
                self._tracker.log(step, {"eval/episodic_return": value})
        totals = {"global_step": step, "total_timesteps": self.args.total_timesteps, "seconds": self._seconds()}
        results = means | totals | {"eval_returns": returns}
        folder.write_json(self.dir / folder.RESULTS, results)
        self._signals.release()  # nothing is left to lose

        video = self._video(step) if self._video(step).exists() else None
        print(
            f"greedy return {means['mean_return']:.4g} (standard deviation {pstdev(returns):.3g}, n = {len(returns)})"
        )
        print(f"results, checkpoint and TensorBoard logs: {self.dir}")
        if self.args.save_model:
            print(f"model: {self.dir / self._model_name}")
        if video:
            print(f"video: {video}")
        if self._repo_id:
            hub.upload(self._repo_id, self.dir, self.args, self._script, returns, video)
        return results

    def _begin(self, config: dict[str, Any]) -> None:
        args, step = self.args, self._at.step
        if args.track:
            self._tracker = Tracker(args, self.dir.resolve().name, config.get("wandb_id"))
            config["wandb_id"] = self._tracker.run.id
        folder.keep_script(self.dir, config, self._script, step)
        flags = dataclasses.asdict(args) | {"run_dir": None, "resume": False}  # the folder may move
        folder.write_json(self.dir / folder.CONFIG, config | {"args": flags, "model": self._model_name})
        (self.dir / folder.RESULTS).unlink(missing_ok=True)  # a run that is being extended is unfinished again
        if self._tracker:
            self._tracker.save(self.dir / config["scripts"][-1])

        self._events = EventLog(self.dir, step + 1 if step else 0, self._at.log_sizes)
        self._cleanup.callback(self._events.close)
        if self._saved_step is None:
            self._events.text("hyperparameters", markdown_table(dataclasses.asdict(args)))
        print(f"resuming {self.dir} from step {step}" if step else f"training in {self.dir} on {self._device}")
        self._progress = Progress(step, self._last_step)
        self._cleanup.callback(self._progress.close)
        self._started = time.monotonic() - self._at.seconds

    def _tree(self, state: StateT) -> dict[str, Any]:
        # Leaves load in the order of their keys. The global generators come last, since replaying an env draws on them.
        return {"objects": self._objects, "state": state, "~generators": GlobalGenerators()}

    def _load(self, state: StateT) -> StateT:
        tree, position = checkpoint.load(self.dir / folder.CHECKPOINT, self._tree(state))
        self._at = Position(**position)
        self._saved_step = self._at.step
        if self._at.step > self._last_step:
            raise UserError(f"--total-timesteps would end at step {self._last_step}, but the run is at {self._at.step}")
        return tree["state"]

    def _save(self, state: StateT) -> None:
        checkpoint.check_no_nan(state)
        self._at.seconds, self._at.log_sizes = self._seconds(), self._events.sizes()
        position = dataclasses.asdict(self._at)
        checkpoint.save(self.dir / folder.CHECKPOINT, self._tree(state), position, self._save_model(state))
        self._saved_step = self._at.step

    def _stop(self) -> SystemExit:
        assert self._signals.received
        self._progress.close()
        print(f"{self._signals.received.name}: saved at step {self._at.step}. To continue:")
        print(folder.command(self._script, "--resume", "--run-dir", self.dir))
        return SystemExit(128 + self._signals.received)

    def _evaluate_once(self, step: int, state: StateT) -> None:
        if not (self._last_evaluation and self._last_evaluation[0] == step):
            self._evaluate(step, state)

    def _evaluate(self, step: int, state: StateT) -> None:
        """A stop signal cuts this short after an episode; the resumed run then makes up for it."""
        self._at.evaluation_owed, self._step_under_way = True, step
        last_infos: list[dict[str, Any]] = []
        with closing(self._evaluator.play(state, self._video(step))) as episodes:
            for info in episodes:
                last_infos.append(info)
                if self._signals.received:
                    return
        returns, means = summarize(last_infos)
        self._at.evaluation_owed, self._last_evaluation = False, (step, returns, means)
        if self._at.logged_at.get("eval/mean_return") != step:
            self._at.logged_at["eval/mean_return"] = step
            self._write(step, {f"eval/{key}": value for key, value in means.items() if key != "episodic_return"})
        if self._tracker and self._video(step).exists():
            self._tracker.log_video(step, self._video(step))

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        self._events.scalars(step, values)
        if self._tracker:
            self._tracker.log(step, values)

    def _due(self, step: int, frequency: int) -> bool:
        return frequency > 0 and step // frequency > self._at.step // frequency

    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _video(self, step: int) -> Path:
        return self.dir / "videos" / f"step-{step}.mp4"

"""Weights & Biases. Once a run has started, no failure here stops it."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from utils.errors import UserError, warn
from utils.flags.run_args import RunArgs, as_json, flags_of
from utils.run.signals import StopSignals

STOP_POLL_SECONDS = 16  # wandb asks every 15 seconds whether the run was stopped, and an agent kills after 30


class Tracker:
    """Starts a wandb run, or continues the one with `run_id`."""

    def __init__(self, args: RunArgs, name: str, run_id: str | None, signals: StopSignals) -> None:
        import wandb

        self.signals, self.stopped_on_purpose = signals, threading.Event()
        self.in_sweep = bool(os.environ.get("WANDB_SWEEP_ID"))
        # An agent sets these three itself.
        identity: dict[str, Any] = (
            {} if self.in_sweep else {"project": args.wandb_project_name, "entity": args.wandb_entity, "id": run_id}
        )
        try:
            settings = wandb.Settings(stop_fn=self._stop)
            self.run = wandb.init(name=name, resume="allow", reinit="create_new", settings=settings, **identity)
        except wandb.Error as error:
            raise UserError(f"wandb cannot start ({error}); run `wandb login`, or set WANDB_MODE=offline") from error
        self.failed = False
        with self._survived():
            swept = set(self.run.config.keys()) if self.in_sweep else set()  # these are locked
            unswept = {name: value for name, value in as_json(flags_of(args)).items() if name not in swept}
            self.run.config.update(unswept, allow_val_change=True)
            self.run.define_metric("*", step_metric="global_step")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if not self.failed:
            with self._survived():
                self.run.log({**values, "global_step": step})

    def log_video(self, step: int, path: Path) -> None:
        import wandb

        with self._survived():
            self.log(step, {"videos": wandb.Video(str(path), format="mp4")})

    def save(self, path: Path) -> None:
        with self._survived():
            self.run.save(path.absolute(), base_path=path.absolute().parent, policy="now", glob=False)

    @property
    def place(self) -> dict[str, Any]:
        """The flags that lead to this run's project."""
        return {"wandb_project_name": self.run.project, "wandb_entity": self.run.entity or None}

    def finish(self, failed: bool, signalled: bool) -> bool:
        """True if the run's sweep stopped it on purpose."""
        is_dismissed = signalled and self.in_sweep and self._was_stopped_on_purpose()
        with self._survived():
            if signalled and self.in_sweep and not is_dismissed:
                self.run.mark_preempting()  # with a non-zero exit, this puts the run back in the sweep's queue
            self.run.finish(exit_code=int(failed and not is_dismissed))
        return is_dismissed

    def _stop(self) -> None:
        """wandb calls this, on its own thread, for a run that was stopped from its page or by early termination."""
        self.stopped_on_purpose.set()
        self.signals.received = self.signals.received or signal.SIGTERM

    def _was_stopped_on_purpose(self) -> bool:
        # An agent passes such a stop on as a bare SIGTERM, like a preemption, and usually before wandb has told us.
        in_doubt = self.signals.received == signal.SIGTERM and not self.run.offline
        return self.stopped_on_purpose.wait(STOP_POLL_SECONDS if in_doubt else 0)

    @contextmanager
    def _survived(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                warn(f"wandb failed ({error!r}); the run goes on without it, and its TensorBoard log stays whole")
            self.failed = True

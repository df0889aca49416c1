"""Weights & Biases. Once a run has started, no failure here stops it."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from utils.errors import UserError, warn


class Tracker:
    """Starts a wandb run, or continues the one with `run_id`."""

    def __init__(self, args: Any, name: str, run_id: str | None) -> None:
        import wandb

        self.in_sweep = bool(os.environ.get("WANDB_SWEEP_ID"))
        # An agent sets these three itself.
        identity = (
            {} if self.in_sweep else {"project": args.wandb_project_name, "entity": args.wandb_entity, "id": run_id}
        )
        try:
            self.run = wandb.init(name=name, resume="allow", reinit="create_new", **identity)
        except wandb.Error as error:
            raise UserError(f"wandb cannot start ({error}); run `wandb login`, or set WANDB_MODE=offline") from error
        self.failed = False
        with self._survived():
            swept = set(self.run.config.keys()) if self.in_sweep else set()  # these are locked
            flags = {name: value for name, value in dataclasses.asdict(args).items() if name not in swept}
            self.run.config.update(flags, allow_val_change=True)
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

    def finish(self, exit_code: int, preempted: bool) -> None:
        with self._survived():
            if preempted and self.in_sweep:  # with a non-zero exit, this puts the run back in the sweep's queue
                self.run.mark_preempting()
            self.run.finish(exit_code=exit_code)

    @contextmanager
    def _survived(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                warn(f"wandb failed ({error!r}); the run goes on without it, and its TensorBoard log stays whole")
            self.failed = True

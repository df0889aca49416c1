"""A run's scalars, on their way to TensorBoard and wandb."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from utils.archive import is_instance_of
from utils.errors import NotFiniteError
from utils.events import EventLog, read_curve
from utils.run.tracking import Tracker
from utils.scores import numbers_in, yes_or_no


@dataclass
class Position:
    """How far the run and its log have come. It is saved with the checkpoint."""

    step: int = 0
    seconds: float = 0.0
    evaluation_owed: bool = False
    evaluation_asked_at: int | None = None  # the last step given to `evaluate_if_due`
    logged_at: dict[str, int] = field(default_factory=dict)  # by tag
    log_sizes: dict[str, int] = field(default_factory=dict)
    yes_or_no: list[str] = field(default_factory=list)  # keys of `info` that count as 0 where they lack


class Unread(NamedTuple):
    step: int
    metrics: dict[str, Any]
    due: list[str]  # the tags that are to be written


def as_floats(groups: list[dict[str, Any]]) -> list[dict[str, float]]:
    """All at once, since each value that is read alone waits for the device."""
    values = [value for group in groups for value in group.values()]
    if places := [place for place, value in enumerate(values) if is_instance_of(value, "torch", "Tensor")]:
        import torch

        device = values[places[0]].device
        together = torch.stack([values[place].detach().reshape(()).to(device, torch.float64) for place in places])
        for place, number in zip(places, together.tolist(), strict=True):
            values[place] = number
    for value in values:
        if isinstance(value, jax.Array):
            value.copy_to_host_async()  # `jax.device_get` does the same, at five times the cost
    numbers = (float(np.asarray(value)) for value in values)
    return [dict(zip(group, numbers, strict=False)) for group in groups]


class Metrics:
    def __init__(self, events: EventLog, tracker: Tracker | None, position: Position) -> None:
        self.events, self.tracker, self.at = events, tracker, position
        self.unread: list[Unread] = []
        self.first_due: int | None = None
        self.started = time.monotonic() - position.seconds

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.events.scalars(step, values)
        if self.tracker:
            self.tracker.log(step, values)

    def log(self, step: int, metrics: Mapping[str, Any], every: int) -> None:
        """Nothing is read here, since an update may still be running."""
        logged_at = self.at.logged_at
        due = [tag for tag in metrics if step // every > logged_at.get(tag, -every) // every]
        logged_at.update(dict.fromkeys(due, step))
        self.unread.append(Unread(step, dict(metrics), due))
        if due and self.first_due is None:
            self.first_due = step

    def read_before(self, step: int) -> None:
        """Write what is due from earlier steps, whose updates the policy has waited for."""
        if self.first_due is not None and self.first_due < step:
            self.read(before=step)

    def read(self, before: float = math.inf) -> None:
        """Check the metrics, and write those that are due."""
        ready = [entry for entry in self.unread if entry.step < before]
        self.unread = [entry for entry in self.unread if entry.step >= before]
        self.first_due = next((entry.step for entry in self.unread if entry.due), None)
        for entry, numbers in zip(ready, as_floats([entry.metrics for entry in ready]), strict=True):
            if broken := [f"{tag} is {value}" for tag, value in numbers.items() if not math.isfinite(value)]:
                raise NotFiniteError(", ".join(sorted(broken, key=lambda text: "loss " not in text)), entry.step)
            if not (values := {tag: numbers[tag] for tag in entry.due}):
                continue
            if self.at.logged_at.get("charts/SPS", -1) < entry.step:
                values["charts/SPS"], self.at.logged_at["charts/SPS"] = int(entry.step / self.seconds()), entry.step
            self.write(entry.step, values)

    def log_episode(self, step: int, info: Mapping[str, Any]) -> None:
        run_dir = self.events.path.parent
        for key in (key for key in yes_or_no(info) if key not in self.at.yes_or_no):
            self.at.yes_or_no.append(key)
            if not len(read_curve(run_dir, f"info/{key}").steps):
                for earlier in read_curve(run_dir, "charts/episodic_return").steps:
                    self.events.scalars(int(earlier), {f"info/{key}": 0})
        numbers = dict.fromkeys(self.at.yes_or_no, 0.0) | numbers_in(info)
        totals = {"charts/episodic_return": info["episode"]["r"], "charts/episodic_length": info["episode"]["l"]}
        self.write(step, totals | {f"info/{key}": value for key, value in numbers.items()})

    def log_last_returns(self, step: int, returns: list[float]) -> None:
        for episode, value in enumerate(returns):  # by episode, as CleanRL has it
            self.events.scalars(episode, {"eval/episodic_return": value})
            if self.tracker:
                self.tracker.log(step, {"eval/episodic_return": value})

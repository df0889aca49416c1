"""A run's scalars, on their way to TensorBoard and wandb."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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


class Metrics:
    def __init__(self, events: EventLog, tracker: Tracker | None, position: Position) -> None:
        self.events, self.tracker, self.at = events, tracker, position
        self.unread: list[tuple[int, dict[str, Any]]] = []
        self.started = time.monotonic() - position.seconds

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.events.scalars(step, values)
        if self.tracker:
            self.tracker.log(step, values)

    def log(self, step: int, metrics: Mapping[str, Any], every: int) -> None:
        logged_at = self.at.logged_at
        self.unread.append((step, dict(metrics)))
        if tags := [tag for tag in metrics if step // every > logged_at.get(tag, -every) // every]:
            self.check_unread()
            due = {tag: float(metrics[tag]) for tag in tags}
            if logged_at.get("charts/SPS", -1) < step:
                due["charts/SPS"] = int(step / self.seconds())
            logged_at.update(dict.fromkeys(due, step))
            self.write(step, due)

    def check_unread(self) -> None:
        """Metrics are looked at only when some are written, or the run saves, so that a GPU is not waited for."""
        unread, self.unread = self.unread, []
        for step, metrics in unread:
            if broken := [f"{tag} is {float(value)}" for tag, value in metrics.items() if not math.isfinite(value)]:
                raise NotFiniteError(", ".join(sorted(broken, key=lambda text: "loss " not in text)), step)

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

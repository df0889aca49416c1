"""What a person sees of a run: a progress bar on a terminal, occasional lines in a log file."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from statistics import fmean
from typing import Any, TextIO

from tqdm import tqdm

SECONDS_BETWEEN_LINES, SHOWN_RETURNS = 30, 10
NO_EPISODE = "no episode has ended"


class Unbreakable:
    """A stream that falls silent, instead of raising, once its terminal or pipe has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)


@contextmanager
def unbreakable_output() -> Iterator[None]:
    """Covers every print, an env's included."""
    with redirect_stdout(Unbreakable(sys.stdout)), redirect_stderr(Unbreakable(sys.stderr)):  # type: ignore[type-var]
        yield


class Progress:
    def __init__(self, step: int, total: int, offline_steps: int = 0) -> None:
        self.total, self.offline_steps, self.news = total, offline_steps, NO_EPISODE
        self.returns: deque[float] = deque(maxlen=SHOWN_RETURNS)
        self.line_step, self.line_time = step, time.monotonic()
        # `miniters`, or the bar would keep the stride of the much faster warm-up.
        self.bar = tqdm(
            initial=step, total=total, unit="step", disable=None, miniters=1, mininterval=0.5, smoothing=0.1
        )

    def add_return(self, value: float, episodes: int) -> None:
        self.returns.extend([value] * min(episodes, SHOWN_RETURNS))
        self._show(f"return {fmean(self.returns):.4g}")

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """The offline phase has no returns, so its losses are shown."""
        if 0 < step <= self.offline_steps:
            losses = (f"{tag.removeprefix('losses/')} {metrics[tag]:.3g}" for tag in metrics if "losses/" in tag)
            self._show(", ".join([f"offline {step / self.offline_steps:.0%}", *losses]))
        elif self.news.startswith("offline"):
            self._show(NO_EPISODE)

    def _show(self, news: str) -> None:
        self.news = news
        self.bar.set_postfix_str(news, refresh=False)

    def say(self, news: str) -> None:
        self.bar.write(news, file=sys.stdout)

    def advance(self, step: int) -> None:
        if not self.bar.disable:
            self.bar.update(step - self.bar.n)
        elif (elapsed := time.monotonic() - self.line_time) >= SECONDS_BETWEEN_LINES and step > self.line_step:
            rate = (step - self.line_step) / elapsed
            left = tqdm.format_interval((self.total - step) / rate)
            print(f"step {step}/{self.total}, {self.news}, {rate:.0f} steps/s, {left} left")
            self.line_step, self.line_time = step, time.monotonic()

    def close(self) -> None:
        self.bar.close()

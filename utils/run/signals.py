"""Turns a request to stop into a flag, so that the loop can save at a step's end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
PATIENCE_SECONDS, POLL_SECONDS = 10, 0.5


class StopSignals:
    """While entered, `received` is the last stop signal. A second Ctrl-C interrupts at once.

    If the loop has not stopped in good time, the main thread is made to call `when_overdue`, wherever it waits.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.is_urgent = self.is_overdue = False
        self.when_overdue: Callable[[], None] = lambda: None
        self.released, self.watchdog = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        self.previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            for number in (getattr(signal, name) for name in NAMES):
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self.previous[number] = signal.signal(number, self._note)
            self.watchdog.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @contextmanager
    def nothing_to_save(self) -> Iterator[None]:
        """While in here, a stop signal exits at once."""
        self.is_urgent = True
        try:
            if self.received:
                raise SystemExit(128 + self.received)
            yield
        finally:
            self.is_urgent = False

    def release(self) -> None:
        self.released.set()
        if self.watchdog.is_alive():
            self.watchdog.join()
        while self.previous:
            number, handler = self.previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _watch(self) -> None:
        waited = 0.0
        while not self.released.wait(POLL_SECONDS):
            if self.received:
                waited += POLL_SECONDS
            if waited >= PATIENCE_SECONDS:
                self.is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # only a signal ends a wait

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.is_overdue and number == signal.SIGTERM:
            return self.when_overdue()
        self.received = signal.Signals(number)
        if self.is_urgent:
            raise SystemExit(128 + number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

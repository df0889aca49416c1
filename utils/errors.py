"""Faults that the user can fix. The command line shows each as one line; anything else keeps its traceback."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path


class UserError(Exception):
    """Its message names the cause and the fix."""


class NotFiniteError(UserError):
    """A NaN or an infinity turned up. The run adds the step to the message."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step  # if it is not the one under way


class EnvFault(UserError):
    """The env breaks Gymnasium's interface. If that shows at a run's first step, the run leaves no folder."""


class UnfitWrapper(UserError):
    """A saved policy could not work with this wrapper. A new run that finds one leaves no folder."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around `main`: turn a `UserError` into one line and a non-zero exit."""
    try:
        yield
    except UserError as error:
        raise SystemExit(f"error: {one_line(error)}") from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


@contextmanager
def writing(path: Path, fix: str = "choose another --run-dir") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; make room, or {fix}") from error


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def warn(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(f"warning: {one_line(message)}", file=sys.stderr)


@cache
def warn_once(message: str) -> None:
    """For what every env of a run would say."""
    warn(message)


def install_hint(extra: str) -> str:
    command = [sys.executable, "-m", "pip", "install", "-c", "constraints.txt", "-e", f".[{extra}]"]
    return f"in a checkout of onefile-rl, run: {shlex.join(command)}"


@contextmanager
def importing_extra(extra: str) -> Iterator[None]:
    """Around a script's imports of an extra: one line if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SystemExit(f"error: {error.name} is not installed; {install_hint(extra)}") from None


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise UserError(f"{module} is not installed; {install_hint(extra)}")

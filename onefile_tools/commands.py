"""What the command-line tools share: one-line complaints, and starting a script on chosen cores."""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from utils.errors import UserError

PACKAGES = Path(__file__).parent.parent
SCRIPTS = ("td3_continuous_action_jax.py", "hybrid_sac_goal.py", "ppo_brittle_star_jax.py", "td3_offline2online_jax.py")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog, None, description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"takes a whole number above 0, not {text!r}")
    return int(text)


def script_at(path: Path) -> Path:
    """Outside a checkout, the bare name of one of the project's scripts means the installed one."""
    if str(path) in SCRIPTS and not path.exists():
        return PACKAGES / path
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise UserError(f"there is no script at {path}, or it cannot be read")
    return path


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="onefile-rl-", ignore_cleanup_errors=True)


def shared_compilations() -> dict[str, str]:
    """Variables with which this command's runs reuse what JAX compiled for the first. That is half of a short run."""
    ours = {"JAX_COMPILATION_CACHE_DIR": _scratch().name, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return {name: os.environ.get(name, value) for name, value in ours.items()}


def start_script(
    command: Sequence[object],
    home: Path,
    cores: Sequence[int] = (),
    variables: Mapping[str, str] = {},
    python: Sequence[str] = (sys.executable,),
    **options: Any,
) -> subprocess.Popen[Any]:
    """Python, with `command` as its arguments. It finds modules in `home`, the script's own folder.

    XLA sizes its thread pool by the cores that a process may use, so on Linux it is pinned to `cores`.
    """
    paths = [home.absolute(), *filter(None, [os.environ.get("PYTHONPATH")]), PACKAGES]
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)  # so that runs can share a GPU
    env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", **variables}
    if cores:
        env |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(len(cores)))
    pins = bool(cores) and hasattr(os, "sched_setaffinity")
    if pins:  # a child inherits the cores of the thread that starts it
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
    try:
        return subprocess.Popen([*python, *map(str, command)], env=env, stdin=subprocess.DEVNULL, **options)
    finally:
        if pins:
            os.sched_setaffinity(0, own_cores)


def last_line(text: str) -> str:
    return next((line.strip() for line in reversed(text.splitlines()) if line.strip()), "it printed nothing")

"""The three ways to measure a command. Each pins it to cores, which only Linux allows."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from onefile_tools.commands import last_line, start_script
from utils import folder
from utils.errors import UserError
from utils.events import read_curve

ROOT = Path(__file__).parent.parent
EPISODES, POINTS = 50, 24  # in a running mean, and in a kept curve
Numbers = dict[str, Any]


@contextmanager
def finished(
    command: Sequence[object], cores: Sequence[int], home: Path, minutes: float = np.inf
) -> Iterator[tuple[Path, np.ndarray]]:
    """Run Python in a new folder, for at most so many CPU minutes. Gives that folder, and rows of (clock, CPU time)."""
    with TemporaryDirectory() as scratch, Path(scratch, "out").open("w") as out, Path(scratch, "err").open("w") as err:
        times, process = [(time.time(), 0.0)], start_script(command, home, cores, cwd=scratch, stdout=out, stderr=err)
        try:
            usage = psutil.Process(process.pid)
            while process.poll() is None and times[-1][1] < 60 * minutes:
                time.sleep(0.1)
                times.append((time.time(), sum(usage.cpu_times()[:2])))
            if process.returncode:
                raise UserError(last_line(Path(err.name).read_text()))
        finally:
            process.kill()
            process.wait()
        yield Path(scratch), np.array(times)


def training(command: Sequence[object], cores: Sequence[int], home: Path, minutes: float = np.inf) -> Numbers:
    """A run's CPU minutes and scores. `curve` has rows of minutes, steps and the mean of the last 50 episodes."""
    with finished(command, cores, home, minutes) as (scratch, times):
        (run_dir,) = (scratch / "runs").iterdir()
        steps, returns, clock = read_curve(run_dir, "charts/episodic_return")
        results = folder.read_json(run_dir / folder.RESULTS) or {}
    used = np.interp(clock, *times.T) / 60
    ends = np.unique(np.searchsorted(used, np.linspace(0, used[-1], POINTS)))
    curve = [[used[end], steps[end], returns[max(end + 1 - EPISODES, 0) : end + 1].mean()] for end in ends]
    scores = {"greedy": results.get("mean_return"), "success": results.get("is_success", results.get("p_goal"))}
    numbers = {"minutes": times[-1, 1] / 60, "steps": steps[-1], "last": curve[-1][2], "curve": curve}
    return numbers | {name: score for name, score in scores.items() if score is not None}


def rate(command: Sequence[object], cores: Sequence[int], home: Path, after_step: int) -> Numbers:
    """Steps per second on the clock, between the times at which a script logs `charts/SPS` after a step."""
    with finished(command, cores, home) as (scratch, _):
        (run_dir,) = (scratch / "runs").iterdir()
        steps, _, clock = read_curve(run_dir, "charts/SPS")
    steps, clock = steps[steps > after_step], clock[steps > after_step]
    return {"rate": (steps[-1] - steps[0]) / (clock[-1] - clock[0])}


def printed(command: Sequence[object], cores: Sequence[int], home: Path) -> Numbers:
    """The JSON of the command's last line, and its seconds on the clock unless that has them."""
    with finished(command, cores, home) as (scratch, times):
        return {"seconds": times[-1, 0] - times[0, 0]} | json.loads(last_line((scratch / "out").read_text()))

"""Records and reads a script's training returns against the clock, on one core."""

import json
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock, Timeout

from benchmarks.timing import ROOT
from envs.machine import usable_cores
from utils.commands import start_script
from utils.events import Curve, read_curve
from utils.folder import write_json

FAST = (ROOT / "td3_continuous_action_jax.py", "--preset", "fast")
EPISODES = 10


def record(path: Path, command: Sequence[object], minutes: float | None) -> None:
    """Train for so long, or to the end, and keep the curve. Skips a run that is kept, or under way elsewhere."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), blocking=False), TemporaryDirectory() as scratch:
        if path.exists():
            return
        log, start = path.with_suffix(".log"), time.time()
        with log.open("w") as output:
            process = start_script(command, ROOT, usable_cores()[:1], cwd=scratch, stdout=output, stderr=output)
        try:
            if process.wait(minutes and 60 * minutes + 2):
                raise SystemExit(f"error: {command[0]} failed; see {log}")
        except subprocess.TimeoutExpired:
            pass
        finally:
            process.kill()
            process.wait()
        (run_dir,) = Path(scratch, "runs").iterdir()
        steps, returns, times = read_curve(run_dir, "charts/episodic_return")
        write_json(path, {"steps": steps.tolist(), "returns": returns.tolist(), "seconds": (times - start).tolist()})


def read(path: Path, episodes: int = EPISODES) -> Curve:
    """A kept curve. Each value is the mean of the last `episodes` returns, and times count from the process's start."""
    if not path.exists():
        raise SystemExit(f"{path} is still being made; the last process to finish prints the table")
    kept = json.loads(path.read_text())
    means = np.convolve(kept["returns"], np.ones(episodes) / episodes, "valid")
    return Curve(np.array(kept["steps"][episodes - 1 :]), means, np.array(kept["seconds"][episodes - 1 :]))


def return_after(curve: Curve, minutes: float) -> float:
    so_far = curve.values[curve.times <= 60 * minutes]
    return so_far[-1] if len(so_far) else np.nan


def minutes_to(curve: Curve, target: float) -> float:
    return curve.times[curve.values >= target].min(initial=np.inf) / 60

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
from utils.folder import write_json
from utils.run.events import Curve, read_curve

FAST = (ROOT / "td3_continuous_action_jax.py", "--preset", "fast")
TUNING_ENVS = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4")
SEEDS = (21, 22, 23)  # not used in tuning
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


def curve_path(out: Path, env_id: str, seed: int, minutes: float | None, flags: str = "") -> Path:
    length = f"-{minutes:g}min" if minutes else ""
    return out / env_id / f"seed{seed}{length}{flags.replace(' ', '_')}.json"


def record_fast(out: Path, env_id: str, seed: int, minutes: float | None, flags: str = "") -> None:
    command = [*FAST, "--env-id", env_id, "--seed", seed, *flags.split()]
    record(curve_path(out, env_id, seed, minutes, flags), command, minutes)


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


def mean_return_between(curve: Curve, start: float, end: float) -> float:
    """A mean over the clock, in minutes. One over episodes would count short, failed ones more."""
    return float(np.mean([return_after(curve, minutes) for minutes in np.linspace(start, end, 100)]))


def final_return(path: Path) -> float:
    """The mean of the last 100 training episodes."""
    return read(path, 100).values[-1]


def minutes_to(curve: Curve, target: float) -> float:
    return min(curve.times[curve.values >= target], default=np.inf) / 60

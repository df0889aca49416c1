"""Records and reads a script's training returns against its CPU time, on one core.

On a quiet machine that is the time on the clock. On a busy one it leaves out the waiting.
"""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from filelock import FileLock, Timeout

from benchmarks.timing import ROOT
from onefile_tools.commands import start_script
from utils import folder
from utils.events import Curve, read_curve
from utils.machine import usable_cores

TD3 = ROOT / "td3_continuous_action_jax.py"
FAST = (TD3, "--preset", "fast")
TUNING_ENVS = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4")
SEEDS = (31, 32, 33, 34, 35)  # not used in tuning
EPISODES = 50
POLLS_PER_LOOK = 40  # reading a log takes far longer than reading the clock


def running_mean(values: Sequence[float] | np.ndarray, window: int) -> np.ndarray:
    return np.convolve(values, np.ones(window) / window, "valid") if len(values) >= window else np.zeros(0)


def record(
    path: Path,
    command: Sequence[object],
    tag: str = "charts/episodic_return",
    enough: float = np.inf,
    window: int = 1,
    minutes: float = np.inf,
) -> None:
    """Train, and keep the curve of `tag`. Skips a run that is kept, or under way.

    It stops early after `minutes`, or once `window` values in a row have a mean of `enough`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), blocking=False), TemporaryDirectory() as scratch:
        if path.exists():
            return
        log, clock, cpu, memory = path.with_suffix(".log"), [time.time()], [0.0], 0
        with log.open("w") as output:
            process = start_script(command, ROOT, usable_cores()[:1], cwd=scratch, stdout=output, stderr=output)
        try:
            usage, is_over = psutil.Process(process.pid), False
            while process.poll() is None and not is_over:
                clock.append(time.time())
                cpu.append(sum(usage.cpu_times()[:2]))
                memory = max(memory, usage.memory_info().rss)
                time.sleep(0.5)
                if enough < np.inf and len(clock) % POLLS_PER_LOOK == 0:
                    curves = (read_curve(log.parent, tag) for log in Path(scratch).glob("runs/*/events.*"))
                    is_over = any((running_mean(curve.values, window) >= enough).any() for curve in curves)
                is_over |= cpu[-1] >= 60 * minutes
        finally:
            process.kill()
        if process.wait() and not is_over:
            raise SystemExit(f"error: the run failed; see {log}")
        (run_dir,) = Path(scratch, "runs").iterdir()
        steps, returns, times = read_curve(run_dir, tag)
        curve = {"steps": steps.tolist(), "returns": returns.tolist(), "seconds": np.interp(times, clock, cpu).tolist()}
        greedy = (folder.read_json(run_dir / folder.RESULTS) or {}).get("mean_return")
        folder.write_json(path, curve | {"all_seconds": cpu[-1], "memory": memory, "greedy": greedy})


def curve_path(out: Path, env_id: str, seed: int, variant: str = "") -> Path:
    return out / env_id / f"seed{seed}{variant.replace(' ', '_')}.json"


def record_fast(out: Path, env_id: str, seed: int, flags: str = "") -> None:
    record(curve_path(out, env_id, seed, flags), [*FAST, "--env-id", env_id, "--seed", seed, *flags.split()])


def kept(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise SystemExit(f"{path} is still being made; the last process to finish prints the table")
    return json.loads(path.read_text())


def read(path: Path, episodes: int = EPISODES) -> Curve:
    """A kept curve. Each value is the mean of the last `episodes` returns, and times count from the process's start."""
    run = kept(path)
    means = running_mean(run["returns"], episodes)
    return Curve(np.array(run["steps"][episodes - 1 :]), means, np.array(run["seconds"][episodes - 1 :]))


def final_return(path: Path) -> float:
    """NaN for a run with too few episodes, as are the two below."""
    return next(reversed(read(path).values), np.nan)


def best_return(path: Path) -> float:
    return max(read(path).values, default=np.nan)


def return_over_run(path: Path) -> float:
    """The curve's mean height, by steps: a mean by episodes would favour the short ones."""
    steps, returns, _ = read(path)
    return np.trapezoid(returns, steps) / (steps[-1] - steps[0]) if len(steps) > 1 else np.nan


def minutes_to(curve: Curve, target: float) -> float:
    return min(curve.times[curve.values >= target], default=np.inf) / 60


def median_and_each(values: Sequence[float], digits: int = 0) -> str:
    return f"{np.median(values):.{digits}f} ({', '.join(f'{value:.{digits}f}' for value in values)})"


def steady_rate(curve: Curve, after_step: int) -> float:
    steps, times = curve.steps[curve.steps > after_step], curve.times[curve.steps > after_step]
    return (steps[-1] - steps[0]) / (times[-1] - times[0])

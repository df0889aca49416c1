"""What the speed benchmarks share: pinning a process to cores, and timing a script by its own log."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from subprocess import PIPE

from onefile_tools.commands import start_script
from utils.events import read_curve
from utils.machine import usable_cores

ROOT = Path(__file__).parent.parent


def run_on_cores(command: Sequence[object], cores: int, cwd: str | Path = ROOT, home: Path = ROOT) -> str:
    """Run Python with `command` on so many cores (Linux only), and return what it prints."""
    allowed = usable_cores()[:cores]
    if len(allowed) < cores:
        raise SystemExit(f"error: cannot time on {cores} cores, since there are {len(allowed)}")
    process = start_script(command, home, allowed, cwd=cwd, stdout=PIPE, stderr=PIPE, text=True)
    output, complaints = process.communicate()
    if process.returncode:
        raise SystemExit(f"error: {command[0]} failed:\n{complaints}")
    return output


def training_rate(command: Sequence[object], cores: int, after_step: int, home: Path = ROOT) -> float:
    """Steps per second of a CleanRL-style script, between the times at which it logs `charts/SPS` after a step."""
    with tempfile.TemporaryDirectory() as scratch:
        run_on_cores(command, cores, scratch, home)
        (run_dir,) = Path(scratch, "runs").iterdir()
        steps, _, times = read_curve(run_dir, "charts/SPS")
    steps, times = steps[steps > after_step], times[steps > after_step]
    return (steps[-1] - steps[0]) / (times[-1] - times[0])


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Measure each in turn, so that a machine's drift meets all alike. Prints every figure and returns the medians."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            rates[name].append(measure())
    for name, seen in rates.items():
        print(f"{name:32} {median(seen):7.0f} steps/s   ({', '.join(f'{rate:.0f}' for rate in seen)})", flush=True)
    return {name: median(seen) for name, seen in rates.items()}

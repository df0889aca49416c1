"""TD3's training steps per second on Hopper-v4, against SBX, Stable-Baselines3 and CleanRL's own file.

All use two layers of 256, batches of 256, float32 and one update per step. Start-up, warm-up and
compilation are left out. Run it on a quiet machine.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import tyro

from benchmarks.timing import ROOT, alternate, run_on_cores, training_rate

OPERATIONS_PER_STEP = 410e6
WARM_UP, SETTLING = 500, 200
OURS, CEILING = "onefile-rl", "the matrix products alone"


def ceiling(cores: int) -> float:
    return float(run_on_cores(["-m", "benchmarks.products"], cores)) / OPERATIONS_PER_STEP


def hopper_rate(command: list[object], cores: int, steps: int, settling: int = SETTLING) -> float:
    """Steps per second over `steps` steps, which follow the warm-up and `settling` more."""
    flags = ["--env-id", "Hopper-v4", "--learning-starts", WARM_UP, "--total-timesteps", WARM_UP + settling + steps]
    return training_rate(command + flags, cores, WARM_UP + settling)


def main(cleanrl: Path | None = None, cores: tuple[int, ...] = (1, 2), steps: int = 1500, rounds: int = 3) -> None:
    """Time each contender for `steps` steps, `rounds` times in turn, on each number of `cores`."""
    commands: dict[str, list[object]] = {OURS: [ROOT / "td3_continuous_action_jax.py", "--eval-episodes", 1]}
    commands |= {"CleanRL": ["-m", "benchmarks.cleanrl", cleanrl.absolute()]} if cleanrl else {}
    commands |= {name: ["-m", "benchmarks.td3_peer", "--library", name] for name in ("sbx", "stable_baselines3")}
    for count in cores:
        print(f"on {count} core(s)")
        contenders: dict[str, Callable[[], float]] = {
            name: partial(hopper_rate, command, count, steps) for name, command in commands.items()
        }
        rates = alternate(contenders | {CEILING: partial(ceiling, count)}, rounds)
        print(", ".join(f"{rates[OURS] / rate:.2f}x {name}" for name, rate in rates.items() if name != OURS))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

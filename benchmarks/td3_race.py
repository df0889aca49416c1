"""How soon `--preset fast` has the return that a CleanRL-style TD3 has after 20 minutes, and where it ends.

Each run has one core, and its clock starts with its process. Curves are kept under --out, so the command can be
repeated, or started once for each core with `taskset -c N`. Run it on a quiet machine.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import matplotlib as mpl
import tyro
from matplotlib.figure import Figure

from benchmarks.racing import FAST, minutes_to, read, record, return_after
from evals.figures import STYLE

BASELINE_MINUTES = 20
DEADLINES = {"HalfCheetah-v4": 2, "Hopper-v4": 4, "Walker2d-v4": 4}  # in minutes


@mpl.rc_context(STYLE)
def draw(out: Path, names: list[str]) -> None:
    figure = Figure((11, 3.2), layout="constrained")
    for axes, env_id in zip(figure.subplots(1, len(DEADLINES)), DEADLINES, strict=True):
        for name in ["baseline.json", *names]:
            curve = read(out / env_id / name)
            axes.plot(curve.times / 60, curve.values, color="C0" if name in names else "C1", linewidth=0.9)
        axes.set(title=env_id, xlabel="minutes on one core", xlim=(0, BASELINE_MINUTES), xticks=range(0, 21, 4))
    figure.supylabel("return, last ten episodes", fontsize="medium")
    figure.legend(axes.lines[:2], ["CleanRL's TD3", "--preset fast, each seed"], loc="outside upper center", ncols=2)
    figure.savefig(out / "race.png", dpi=110)


def print_row(name: str, average: Callable, values: list[float], digits: int = 0) -> None:
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    print(f"  {name:34}{average(values):7.{digits}f}   ({each})")


def main(
    baseline: Path, out: Path = Path("runs/race"), seeds: tuple[int, ...] = (11, 12, 13), minutes: int | None = None
) -> None:
    """Our runs stop after `minutes`, or else after a million steps."""
    names = [f"seed{seed}-{minutes}min.json" if minutes else f"seed{seed}.json" for seed in seeds]
    for seed, name in zip(seeds, names, strict=True):
        for env_id in DEADLINES:
            record(out / env_id / "baseline.json", [baseline.absolute(), "--env-id", env_id], BASELINE_MINUTES)
            record(out / env_id / name, [*FAST, "--env-id", env_id, "--seed", seed], minutes)

    for env_id, deadline in DEADLINES.items():
        target = return_after(read(out / env_id / "baseline.json"), BASELINE_MINUTES)
        curves = [read(out / env_id / name) for name in names]
        print(f"{env_id}: the baseline has {target:.0f} after {BASELINE_MINUTES} minutes")
        print_row("minutes to reach that, median", median, [minutes_to(curve, target) for curve in curves], digits=2)
        print_row(f"return after {deadline} minutes, median", median, [return_after(c, deadline) for c in curves])
        if not minutes:
            print_row("last 100 episodes, mean", fmean, [read(out / env_id / name, 100).values[-1] for name in names])
    draw(out, names)
    print(f"figure: {out / 'race.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

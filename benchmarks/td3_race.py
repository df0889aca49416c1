"""How soon `--preset fast` has the return that a CleanRL-style TD3 has after 20 minutes, and where it ends.

Each run has one core, and its clock starts with its process. Curves are kept under --out, so the command can be
repeated, or started once for each core with `taskset -c N`. Run it on a quiet machine.
"""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean, median

import matplotlib as mpl
import tyro
from matplotlib.figure import Figure

from benchmarks.racing import (
    SEEDS,
    TUNING_ENVS,
    curve_path,
    final_return,
    minutes_to,
    read,
    record,
    record_fast,
    return_after,
)
from evals.report.figures import STYLE
from utils.run.events import Curve


@mpl.rc_context(STYLE)
def draw(baselines: dict[str, Curve], ours: dict[str, list[Curve]], minutes: float, path: Path) -> None:
    figure = Figure((3.7 * max(len(ours), 1.5), 3.2), layout="constrained")
    for axes, env_id in zip(figure.subplots(1, len(ours), squeeze=False)[0], ours, strict=True):
        axes.plot(baselines[env_id].times / 60, baselines[env_id].values, color="C1", linewidth=0.9, zorder=3)
        for curve in ours[env_id]:
            axes.plot(curve.times / 60, curve.values, color="C0", linewidth=0.6, alpha=0.7)
        axes.set(title=env_id, xlabel="minutes on one core", xlim=(0, minutes))
    figure.supylabel("return, last ten episodes", fontsize="medium")
    figure.legend(axes.lines[:2], ["CleanRL's TD3", "--preset fast, each seed"], loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def print_row(name: str, average: Callable, values: list[float], digits: int = 0) -> None:
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    print(f"  {name:34}{average(values):7.{digits}f}   ({each})")


def main(
    baseline: Path,
    out: Path = Path("runs/race"),
    envs: tuple[str, ...] = TUNING_ENVS,
    seeds: tuple[int, ...] = SEEDS,
    minutes: float | None = None,
    baseline_minutes: float = 20,
) -> None:
    """Our runs stop after `minutes`, or else after a million steps."""
    baseline_paths = {env_id: out / env_id / f"baseline-{baseline_minutes:g}min.json" for env_id in envs}
    for seed, env_id in product(seeds, envs):
        record(baseline_paths[env_id], [baseline.absolute(), "--env-id", env_id], baseline_minutes)
        record_fast(out, env_id, seed, minutes)

    paths = {env_id: [curve_path(out, env_id, seed, minutes) for seed in seeds] for env_id in envs}
    baselines = {env_id: read(baseline_paths[env_id]) for env_id in envs}
    ours = {env_id: [read(path) for path in paths[env_id]] for env_id in envs}
    for env_id, curves in ours.items():
        theirs = baselines[env_id]
        last, best = return_after(theirs, baseline_minutes), theirs.values[theirs.times <= 60 * baseline_minutes].max()
        print(f"{env_id}: the baseline has {last:.0f} after {baseline_minutes:g} minutes, and {best:.0f} at its best")
        print_row("minutes to the first, median", median, [minutes_to(curve, last) for curve in curves], digits=2)
        print_row("minutes to the best, median", median, [minutes_to(curve, best) for curve in curves], digits=2)
        for share in (0.1, 0.2):
            deadline = share * baseline_minutes
            if deadline <= (minutes or deadline):
                print_row(f"after {deadline:g} minutes, median", median, [return_after(c, deadline) for c in curves])
        if not minutes:
            print_row("last 100 episodes, mean", fmean, [final_return(path) for path in paths[env_id]])
            print_row("minutes in all, mean", fmean, [curve.times[-1] / 60 for curve in curves], digits=1)
    draw(baselines, ours, baseline_minutes, out / "race.png")
    print(f"figure: {out / 'race.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

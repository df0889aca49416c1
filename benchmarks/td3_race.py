"""How soon `--preset fast` has the return that a CleanRL-style TD3 has after 20 minutes, and where it ends.

Each run has one core, and its clock starts with its process. Curves are kept under --out, so the command can be
repeated, or started once for each core with `taskset -c N`. Run it on a quiet machine.
"""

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
def draw(out: Path, seeds: tuple[int, ...]) -> None:
    figure = Figure((12, 3.4), layout="constrained")
    for axes, env_id in zip(figure.subplots(1, len(DEADLINES)), DEADLINES, strict=True):
        for name in ["baseline", *(f"seed{seed}" for seed in seeds)]:
            curve = read(out / env_id / f"{name}.json")
            axes.plot(curve.times / 60, curve.values, color="C1" if name == "baseline" else "C0", linewidth=0.9)
        axes.set(title=env_id, xlabel="minutes on one core", xlim=(0, BASELINE_MINUTES))
    figure.supylabel("return, last ten episodes", fontsize="medium")
    figure.legend(axes.lines[:2], ["CleanRL's TD3", "--preset fast, each seed"], loc="outside upper center", ncols=2)
    figure.savefig(out / "race.png", dpi=110)


def main(baseline: Path, out: Path = Path("runs/race"), seeds: tuple[int, ...] = (11, 12, 13)) -> None:
    for seed in seeds:
        for env_id in DEADLINES:
            record(out / env_id / "baseline.json", [baseline.absolute(), "--env-id", env_id], BASELINE_MINUTES)
            record(out / env_id / f"seed{seed}.json", [*FAST, "--env-id", env_id, "--seed", seed], None)

    for env_id, deadline in DEADLINES.items():
        target = return_after(read(out / env_id / "baseline.json"), BASELINE_MINUTES)
        paths = [out / env_id / f"seed{seed}.json" for seed in seeds]
        print(f"{env_id}: the baseline has {target:.0f} after {BASELINE_MINUTES} minutes")
        rows = {
            "minutes to reach that, median": (median, ".1f", [minutes_to(read(path), target) for path in paths]),
            f"return after {deadline} minutes, median": (
                median,
                ".0f",
                [return_after(read(p), deadline) for p in paths],
            ),
            "last 100 episodes, mean": (fmean, ".0f", [read(path, episodes=100).values[-1] for path in paths]),
            "minutes in all, mean": (fmean, ".1f", [read(path).times[-1] / 60 for path in paths]),
        }
        for name, (average, style, values) in rows.items():
            print(f"  {name:34}{average(values):>7{style}}   ({', '.join(format(value, style) for value in values)})")
    draw(out, seeds)
    print(f"figure: {out / 'race.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""A million steps of `--preset fast --num-envs 8`: the score, and how much sooner they end than CleanRL's.

--cleanrl is the path of CleanRL's cleanrl/td3_continuous_action_jax.py. Its million steps are reckoned from its steady
rate. Each run has one core. Curves are kept under --out, so the command can be repeated, or started once for each core
with `taskset -c N`.
"""

from itertools import product
from pathlib import Path
from statistics import median

import matplotlib as mpl
import tyro
from matplotlib.figure import Figure

from benchmarks.racing import (
    SEEDS,
    TUNING_ENVS,
    curve_path,
    final_return,
    kept,
    minutes_to,
    read,
    record,
    record_fast,
    steady_rate,
)
from evals.report.figures import STYLE

PUBLISHED = {"HalfCheetah-v4": 9346, "Hopper-v4": 2940, "Walker2d-v4": 3686}  # CleanRL's JAX TD3, at a million steps
TIMED = ("--learning-starts", 500, "--total-timesteps", 5000)
STEPS_WITH_UPDATES = 975_000  # CleanRL's warm-up and start-up count as nothing


@mpl.rc_context(STYLE)
def draw(paths: dict[str, list[Path]], their_minutes: dict[str, float], path: Path) -> None:
    figure = Figure((3.4 * max(len(paths), 2), 3), layout="constrained")
    for axes, env_id in zip(figure.subplots(1, len(paths), squeeze=False)[0], paths, strict=True):
        for curve in map(read, paths[env_id]):
            (ours,) = axes.plot(curve.times / 60, curve.values, color="C0", linewidth=1)
        theirs = axes.axvline(their_minutes[env_id], color="C1", linestyle=":")
        if env_id in PUBLISHED:
            axes.plot(their_minutes[env_id], PUBLISHED[env_id], "o", color="C1")
        axes.set(title=env_id, xlabel="Minutes on one core", xscale="log", xlim=(0.3, None))
        axes.xaxis.set_major_formatter("{x:g}")
    figure.supylabel("Return, last 50 episodes", fontsize="medium")
    names = ["--preset fast, each seed", "CleanRL's millionth step, and its published score"]
    figure.legend([ours, theirs], names, loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def print_row(name: str, values: list[float], digits: int = 0) -> None:
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    print(f"  {name:34}{median(values):8.{digits}f}   ({each})")


def main(
    cleanrl: Path, out: Path = Path("runs/race"), envs: tuple[str, ...] = TUNING_ENVS, seeds: tuple[int, ...] = SEEDS
) -> None:
    timings = {env_id: out / env_id / "cleanrl.json" for env_id in envs}
    for seed, env_id in product(seeds, envs):
        record(timings[env_id], ["-m", "benchmarks.cleanrl", cleanrl.absolute(), "--env-id", env_id, *TIMED])
        record_fast(out, env_id, seed)

    paths = {env_id: [curve_path(out, env_id, seed) for seed in seeds] for env_id in envs}
    their_minutes = {env_id: STEPS_WITH_UPDATES / steady_rate(read(timings[env_id], 1), 900) / 60 for env_id in envs}
    for env_id, ours in paths.items():
        minutes = [kept(path)["all_seconds"] / 60 for path in ours]
        print(f"{env_id}: CleanRL needs {their_minutes[env_id]:.0f} minutes. Our medians, with each seed in brackets:")
        print_row("last 50 training episodes", [final_return(path) for path in ours])
        print_row("greedy return", [kept(path)["greedy"] for path in ours])
        print_row("minutes", minutes, digits=1)
        print_row("sooner by", [their_minutes[env_id] / each for each in minutes], digits=1)
        if env_id in PUBLISHED:
            print_row(f"minutes to {PUBLISHED[env_id]}", [minutes_to(read(p), PUBLISHED[env_id]) for p in ours], 1)
        print_row("peak memory, MB", [kept(path)["memory"] / 1e6 for path in ours])
    draw(paths, their_minutes, out / "race.png")
    print(f"figure: {out / 'race.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

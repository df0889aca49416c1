"""A million steps of `--preset fast`: the score, and how much sooner they end than CleanRL's.

--cleanrl is the path of CleanRL's cleanrl/td3_continuous_action_jax.py. Its million steps are reckoned from its steady
rate, timed just before each of our runs. Each of --rivals runs until it has CleanRL's published score, for at most
--rival-minutes and a million steps; one-env and first-release are today's preset and that release's, with one env.
Each run has one core. Curves are kept under --out, so the command can be repeated, or started once for each core with
`taskset -c N`.
"""

from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import Literal

import matplotlib as mpl
import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmarks.racing import (
    EPISODES,
    SEEDS,
    TD3,
    TUNING_ENVS,
    best_return,
    curve_path,
    final_return,
    kept,
    median_and_each,
    minutes_to,
    read,
    record,
    record_fast,
    steady_rate,
)
from benchmarks.timing import ROOT
from onefile_tools.report.figures import STYLE

PUBLISHED = {"HalfCheetah-v4": 9346, "Hopper-v4": 2940, "Walker2d-v4": 3686}  # CleanRL's JAX TD3, at a million steps
TIMED = ("--learning-starts", 500, "--total-timesteps", 5000)
STEPS_WITH_UPDATES = 975_000  # CleanRL's warm-up and start-up count as nothing
OURS = "--preset fast"
PEER = ("-m", "benchmarks.td3_rival", "--exploration-noise", 0.2, "--tau", 0.02)
RIVALS = {  # the peers have the best flags that were found for them
    "RLtools": (*PEER, "--library", "rltools"),
    "SBX": (*PEER, "--library", "sbx", "--normalize-obs", "--learning-rate", 3e-4, "--buffer-size", 300_000),
    "one-env": (TD3, "--preset", "fast", "--num-envs", 1),
    "first-release": (ROOT / "tests/data/release-1" / TD3.name, "--preset", "fast"),
}
# For one env only, since on Hopper these flags left SBX below a return of 200.
BETTER_ON = {("SBX", "HalfCheetah-v4"): ("--learning-rate", 1e-3, "--tau", 0.05, "--steps-per-update", 8)}

Runs = dict[str, list[Path]]  # each contender's curves on one env


def record_rival(path: Path, rival: str, env_id: str, seed: int, minutes: float) -> None:
    command = [*RIVALS[rival], *BETTER_ON.get((rival, env_id), ()), "--env-id", env_id, "--seed", seed]
    record(path, command, enough=PUBLISHED.get(env_id, np.inf), window=EPISODES, minutes=minutes)


@mpl.rc_context(STYLE)
def draw(runs: dict[str, Runs], their_minutes: dict[str, list[float]], path: Path) -> None:
    figure, legend = Figure((3.4 * max(len(runs), 2), 3), layout="constrained"), {}
    for axes, env_id in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        for index, (name, paths) in enumerate(runs[env_id].items()):
            for curve in map(read, paths):
                (legend[name],) = axes.plot(curve.times / 60, curve.values, color=f"C{index}", linewidth=1)
        minutes = median(their_minutes[env_id])
        legend["CleanRL's millionth step, and its published score"] = axes.axvline(minutes, color="k", linestyle=":")
        if env_id in PUBLISHED:
            axes.axhline(PUBLISHED[env_id], color="k", linestyle=":")
        axes.set(title=env_id, xlabel="Minutes on one core", xscale="log", xlim=(0.3, None))
        axes.xaxis.set_major_formatter("{x:g}")
    figure.supylabel("Return, last 50 episodes", fontsize="medium")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    figure.savefig(path, dpi=110)


def print_row(name: str, values: list[float], digits: int = 0) -> None:
    print(f"  {name:34}{median_and_each(values, digits)}")


def print_table(env_id: str, runs: Runs, their_minutes: list[float]) -> None:
    print(f"{env_id}: medians, with each seed in brackets")
    print_row("CleanRL's minutes", their_minutes)
    for name, paths in runs.items():
        minutes = [kept(path)["all_seconds"] / 60 for path in paths]
        print(f" {name}")
        print_row("last 50 training episodes", [final_return(path) for path in paths])
        print_row("minutes", minutes, digits=1)
        if env_id in PUBLISHED:
            print_row(f"minutes to {PUBLISHED[env_id]}", [minutes_to(read(p), PUBLISHED[env_id]) for p in paths], 1)
        if name == OURS:
            print_row("sooner by", list(np.divide(their_minutes, minutes)), digits=1)
            print_row("greedy return", [kept(path)["greedy"] for path in paths])
            print_row("peak memory, MB", [kept(path)["memory"] / 1e6 for path in paths])
        else:
            print_row("best 50 episodes in a row", [best_return(path) for path in paths])
            print_row("steps", [kept(path)["steps"][-1] for path in paths])


def main(
    cleanrl: Path,
    out: Path = Path("runs/race"),
    envs: tuple[str, ...] = TUNING_ENVS,
    seeds: tuple[int, ...] = SEEDS,
    rivals: tuple[Literal["RLtools", "SBX", "one-env", "first-release"], ...] = (),
    rival_minutes: tuple[float, ...] = (np.inf,),
) -> None:
    if not cleanrl.is_file():
        raise SystemExit(f"error: --cleanrl {cleanrl} is not a file")
    if len(rival_minutes) not in (1, len(envs)):
        raise SystemExit("error: --rival-minutes takes one number, or one for each env")
    runs: dict[str, Runs] = {env_id: {name: [] for name in (OURS, *rivals)} for env_id in envs}
    for seed, (env_id, limit) in product(seeds, zip(envs, cycle(rival_minutes))):
        timing = curve_path(out, env_id, seed, " cleanrl")
        record(timing, ["-m", "benchmarks.cleanrl", cleanrl.absolute(), "--env-id", env_id, *TIMED])
        record_fast(out, env_id, seed)
        runs[env_id][OURS].append(curve_path(out, env_id, seed))
        for rival in rivals:
            runs[env_id][rival].append(curve_path(out, env_id, seed, f" {rival} {limit:g}"))
            record_rival(runs[env_id][rival][-1], rival, env_id, seed, limit)

    their_minutes = {}
    for env_id in envs:
        timings = [read(curve_path(out, env_id, seed, " cleanrl"), episodes=1) for seed in seeds]
        their_minutes[env_id] = [STEPS_WITH_UPDATES / steady_rate(timing, 900) / 60 for timing in timings]
        print_table(env_id, runs[env_id], their_minutes[env_id])
    draw(runs, their_minutes, out / "race.png")
    print(f"figure: {out / 'race.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

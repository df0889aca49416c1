"""What a whole run of `--preset fast` loses when one of its flags goes back to the default.

Curves are kept under --out, so the command can be repeated, or started once for each core with `taskset -c N`.
"""

from itertools import product
from pathlib import Path

import tyro

from benchmarks.racing import (
    SEEDS,
    TUNING_ENVS,
    curve_path,
    final_return,
    kept,
    median_and_each,
    record_fast,
    return_over_run,
)
from td3_continuous_action_jax import PRESETS, Args
from utils.flags.spelling import spell


def cells(paths: list[Path]) -> str:
    scores = [median_and_each([score(path) for path in paths]) for score in (final_return, return_over_run)]
    return " | ".join([*scores, median_and_each([kept(path)["all_seconds"] / 60 for path in paths], digits=1)])


def main(
    without: tuple[str, ...] = tuple(PRESETS["fast"]),
    out: Path = Path("runs/race"),
    envs: tuple[str, ...] = TUNING_ENVS,
    seeds: tuple[int, ...] = SEEDS[:3],
    total_timesteps: int = Args.total_timesteps,
    env_kwargs: tuple[str, ...] = (),
) -> None:
    if unknown := set(without) - PRESETS["fast"].keys():
        raise SystemExit(f"error: the preset does not set {unknown.pop()}; choose from {', '.join(PRESETS['fast'])}")
    task = "" if total_timesteps == Args.total_timesteps else " " + spell("total_timesteps", total_timesteps)
    task += " " + spell("env_kwargs", env_kwargs) if env_kwargs else ""
    variants = ["", *(spell(name, getattr(Args(), name)) for name in without)]
    for seed, env_id, flags in product(seeds, envs, variants):
        record_fast(out, env_id, seed, flags + task)

    print("| | Median (each seed) | Last 50 episodes | Over the run | CPU minutes |\n|---|---|---|---|---|")
    for env_id, flags in product(envs, variants):
        paths = [curve_path(out, env_id, seed, flags + task) for seed in seeds]
        print(f"| {env_id} | `{flags or '--preset fast'}` | {cells(paths)} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

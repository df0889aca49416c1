"""What `--preset fast` loses when one of its flags goes back to the default.

The whole preset's curves are shared with `benchmarks.td3_race` through --out. As there, the command can be
repeated, or started once for each core with `taskset -c N`. Run it on a quiet machine.
"""

from itertools import product
from pathlib import Path

import numpy as np
import tyro

from benchmarks.racing import SEEDS, TUNING_ENVS, curve_path, final_return, mean_return_between, read, record_fast
from evals.intervals import Strata, bootstrap
from td3_continuous_action_jax import PRESETS, Args
from utils.spelling import spell


def share_kept(without: Strata, whole: Strata) -> np.ndarray:
    """The ratio of mean returns, averaged over envs."""
    return np.mean([ours.mean(-1) / theirs.mean(-1) for ours, theirs in zip(without, whole, strict=True)], axis=0)


def score(path: Path, minutes: float | None) -> float:
    return mean_return_between(read(path), minutes / 2, minutes) if minutes else final_return(path)


def main(
    without: tuple[str, ...] = ("hidden_sizes", "updates_per_step", "n_step", "critic_activation"),
    out: Path = Path("runs/race"),
    seeds: tuple[int, ...] = SEEDS,
    minutes: float | None = 1,
) -> None:
    """A run scores its mean return in the second half of `minutes`. With None, it takes a million steps."""
    if unknown := set(without) - PRESETS["fast"].keys():
        raise SystemExit(f"error: the preset does not set {unknown.pop()}; choose from {', '.join(PRESETS['fast'])}")
    variants = [spell(name, getattr(Args(), name)) for name in without]
    for seed, env_id in product(seeds, TUNING_ENVS):
        record_fast(out, env_id, seed, None)
        for flags in variants:
            record_fast(out, env_id, seed, minutes, flags)

    def scores(flags: str) -> list[np.ndarray]:
        paths = [
            [curve_path(out, env, seed, minutes if flags else None, flags) for seed in seeds] for env in TUNING_ENVS
        ]
        return [np.array([score(path, minutes) for path in row]) for row in paths]

    print(f"| | {' | '.join(TUNING_ENVS)} | Share kept |\n|---|{'---|' * len(TUNING_ENVS)}---|")
    for flags in ["", *variants]:
        cells = [f"{row.mean():.0f} ({', '.join(f'{value:.0f}' for value in row)})" for row in scores(flags)]
        share, low, high = bootstrap(share_kept, scores(flags), scores(""))
        kept = f"{share:.0%}" + (f" [{low:.0%}, {high:.0%}]" if flags and not np.isnan(low) else "")
        print(f"| `{flags or '--preset fast'}` | {' | '.join(cells)} | {kept} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

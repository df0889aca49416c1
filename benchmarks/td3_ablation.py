"""What `--preset fast` loses when one of its flags goes back to the default.

Curves are kept under --out, so the command can be repeated, or started once for each core with `taskset -c N`.
Run it on a quiet machine.
"""

from itertools import product
from pathlib import Path

import numpy as np
import tyro

from benchmarks.racing import SEEDS, TUNING_ENVS, curve_path, mean_return_between, read, record_fast
from evals.report.intervals import Strata, bootstrap
from td3_continuous_action_jax import PRESETS, Args
from utils.flags.spelling import spell


def share_kept(without: Strata, whole: Strata) -> np.ndarray:
    """The ratio of mean returns, averaged over envs."""
    return np.mean([ours.mean(-1) / theirs.mean(-1) for ours, theirs in zip(without, whole, strict=True)], axis=0)


def score(path: Path, minutes: float | None) -> float:
    """The mean return in the second half of `minutes`, or in the last tenth of a run that went to its end."""
    curve = read(path)
    end = minutes or curve.times[-1] / 60
    return mean_return_between(curve, (0.5 if minutes else 0.9) * end, end)


def main(
    without: tuple[str, ...] = ("hidden_sizes", "updates_per_step", "n_step", "critic_activation"),
    out: Path = Path("runs/race"),
    seeds: tuple[int, ...] = SEEDS,
    minutes: float = 1.5,
    total_timesteps: int | None = None,
) -> None:
    """Runs stop after `minutes`. With `total_timesteps` they go to their end instead, which a schedule needs."""
    if unknown := set(without) - PRESETS["fast"].keys():
        raise SystemExit(f"error: the preset does not set {unknown.pop()}; choose from {', '.join(PRESETS['fast'])}")
    variants = [spell(name, getattr(Args(), name)) for name in without]
    limit, length = (None, f"--total-timesteps {total_timesteps} ") if total_timesteps else (minutes, "")
    for seed, env_id, flags in product(seeds, TUNING_ENVS, ["", *variants]):
        record_fast(out, env_id, seed, limit, length + flags)

    def scores(flags: str) -> list[np.ndarray]:
        paths = [[curve_path(out, env_id, seed, limit, length + flags) for seed in seeds] for env_id in TUNING_ENVS]
        return [np.array([score(path, limit) for path in row]) for row in paths]

    print(f"| | {' | '.join(TUNING_ENVS)} | Share kept |\n|---|{'---|' * len(TUNING_ENVS)}---|")
    for flags in ["", *variants]:
        cells = [f"{row.mean():.0f} ({', '.join(f'{value:.0f}' for value in row)})" for row in scores(flags)]
        share, low, high = bootstrap(share_kept, scores(flags), scores(""))
        kept = f"{share:.0%}" + (f" [{low:.0%}, {high:.0%}]" if flags and not np.isnan(low) else "")
        print(f"| `{flags or '--preset fast'}` | {' | '.join(cells)} | {kept} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""The dip after the hand-over, with and without each remedy. All sides start from one offline result per seed, and have
the same length, so the same schedule of alpha.

The dip is (return at the hand-over - lowest later evaluation) / (return at the hand-over - a random policy's).
"""

from pathlib import Path
from statistics import fmean

import tyro

from benchmarks.timing import ROOT, run_on_cores
from utils.events import read_curve

PLAIN_MIXING = "--no-symmetric --preload 25000"
VARIANTS = ("", "--critic-warmup 0", PLAIN_MIXING, f"--critic-warmup 0 {PLAIN_MIXING}")


def train(run_dir: Path, *flags: object) -> Path:
    run_on_cores([ROOT / "td3_offline2online_jax.py", *flags, "--resume", "--run-dir", run_dir.absolute()], 1)
    return run_dir.absolute()


def main(
    dataset: str,
    random_return: float,
    offline_steps: int = 10_000,
    online_steps: int = 6000,
    width: int = 128,
    seeds: tuple[int, ...] = (11, 12, 13),
    out: Path = Path("runs/dip"),
) -> None:
    offline = f"--offline-steps {offline_steps} --hidden-dims {width} {width} --total-timesteps 0 --eval-episodes 0"
    online = f"--total-timesteps {online_steps} --eval-frequency 500 --eval-episodes 3"
    for number, variant in enumerate(VARIANTS):
        dips, ends = [], []
        for seed in seeds:
            start = train(out / f"offline-{seed}", "--dataset", dataset, "--seed", seed, *offline.split())
            flags = f"{online} {variant} --seed {seed}".split()
            returns = read_curve(
                train(out / f"{number}-{seed}", "--init-from", start, *flags), "eval/mean_return"
            ).values
            dips.append(max(returns[0] - returns[1:].min(), 0) / (returns[0] - random_return))
            ends.append(f"{returns[0]:.0f} to {returns[-1]:.0f}")
        each = ", ".join(f"{dip:.1%}" for dip in dips)
        print(f"{variant or 'the defaults'}: dip {fmean(dips):.1%} ({each}); {', '.join(ends)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

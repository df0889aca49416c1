"""What the offline script gains online, and whether it dips first. Each run has one core, and is resumed or reused.

The dip compares the offline policy, with the exploration's noise, with the worst 5,000 env steps in a row of training.
Each of --without is an ablation: flags that undo one departure.
"""

import shlex
from pathlib import Path
from statistics import fmean, median

import numpy as np
import tyro

import td3_offline2online_jax as o2o
from benchmarks.timing import ROOT, run_on_cores
from utils import folder
from utils.events import read_curve

WINDOW, BASELINE_STEPS = 5000, 20_000


def noisy_return(run_dir: Path) -> float:
    """Of the policy at the hand-over."""
    args = o2o.AGENT.settled(o2o.Args(evaluate=str(run_dir / folder.OFFLINE_RESULT)))
    state, rng, returns = o2o.AGENT.loaded_state(args), np.random.default_rng(0), []
    with o2o.build_env(args) as env:
        policy, obs = o2o.greedy(state, args, env), env.current_obs
        for _ in range(BASELINE_STEPS):
            noise = rng.normal(0, args.exploration_noise, env.action_size).clip(-args.max_noise, args.max_noise)
            obs, _, terminated, truncated, info = env.step(policy(obs) + noise)
            if terminated or truncated:
                returns.append(info["episode"]["r"])
                obs, _ = env.reset()
    return fmean(returns)


def lowest_return(run_dir: Path, first_step: int) -> float:
    steps, values, _ = read_curve(run_dir, "charts/episodic_return")
    return min(values[(steps > end - WINDOW) & (steps <= end)].mean() for end in steps[steps >= first_step + WINDOW])


def measure(run_dir: Path, flags: list[str], dip: bool) -> dict[str, float]:
    if not (run_dir / folder.RESULTS).exists():
        run_on_cores([ROOT / "td3_offline2online_jax.py", *flags, "--resume", "--run-dir", run_dir], 1, Path.cwd())
    results, greedy = folder.read_json(run_dir / folder.RESULTS) or {}, read_curve(run_dir, "eval/mean_return")
    hand_over = results["global_step"] - results["total_timesteps"]
    figures = {"offline": greedy.values[greedy.steps == hand_over][0], "end": results["mean_return"]}
    figures |= {"seconds": results["seconds"]}
    if dip:
        figures |= {"offline, with noise": noisy_return(run_dir), "lowest": lowest_return(run_dir, hand_over)}
    return figures


def main(
    flags: str,
    without: tuple[str, ...] = ("",),
    seeds: tuple[int, ...] = (11, 12, 13),
    dip: bool = False,
    out: Path = Path("runs/online"),
) -> None:
    for undone in without:
        words = shlex.split(f"{flags} {undone}")
        home = out / f"{folder.safe_name(' '.join(words))}-{folder.checksum(shlex.join(words).encode())[:6]}"
        runs = [measure(home / f"seed{seed}", [*words, "--seed", str(seed)], dip) for seed in seeds]
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        cells = (f"{name} {median(each):.0f} ({', '.join(f'{x:.0f}' for x in each)})" for name, each in columns.items())
        print(f"{shlex.join(words)}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

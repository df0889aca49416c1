"""Does `estimated_value` rank policies as their true discounted values do?

Each dataset gives ten policies, by training for different lengths and with different --loss-temp. The truth comes from
playing each in the env.
"""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from scipy.stats import spearmanr

import td3_offline2online_jax as o2o
from benchmarks.offline_data import tasks
from utils.folder import RESULTS, read_json
from wrappers.make import make_given

LENGTHS, TEMPERATURES = (20, 100, 300, 1000, 3000), (1.0, 10.0)
GAMMA, HORIZON, EPISODES = o2o.Args().gamma, 500, 20


def true_value(policy: Any, env_id: str) -> float:
    """From the env's own starts, without its time limit, as the estimate knows none."""
    env, total = make_given(env_id, ["max_episode_steps=-1"]), 0.0
    for episode in range(EPISODES):
        obs, _ = env.reset(seed=episode)
        for step in range(HORIZON):
            obs, reward, *_ = env.step(policy(obs))
            total += GAMMA**step * reward
    return total / EPISODES


def main(pendulum: tuple[Path, ...] = (), seed: int = 11, out: Path = Path("runs/offline")) -> None:
    for env_id, path in tasks(out, pendulum):
        rows = []
        for length, temperature in product(LENGTHS, TEMPERATURES):
            run_dir = out / f"{path.stem}-{length}-{temperature:g}-seed{seed}"
            flags: Any = dict(offline_steps=length, loss_temp=temperature, hidden_dims=(64, 64), seed=seed)
            results = read_json(run_dir / RESULTS) or o2o.train(
                o2o.Args(dataset=str(path), run_dir=str(run_dir), **flags)
            )
            truth = true_value(o2o.load_policy(run_dir), env_id)
            rows.append((results["estimated_value"], truth, results["logged_value"]))
        estimates, truths, logged = np.array(rows).T
        print(
            f"{path.name}: rank correlation {spearmanr(estimates, truths).statistic:.2f}, logged value {logged[0]:.0f}"
        )
        print(f"  estimated {estimates.round().tolist()}\n  true      {truths.round().tolist()}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

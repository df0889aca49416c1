"""Offline training on the tank's log, beside d3rlpy's IQL and TD3+BC, with equal updates, batches and layers."""

import json
from pathlib import Path

import numpy as np
import tyro

from benchmarks.measure import ROOT, finished
from onefile_envs.tank import logged_rows
from onefile_tools.commands import last_line
from utils.folder import RESULTS, read_json
from utils.machine import usable_cores

ROWS, UPDATES, WIDTH, SEED = 50_000, 15_000, 64, 11


def main(d3rlpy: Path, /) -> None:
    log, never, path = np.array(list(logged_rows(ROWS)), np.float32), np.zeros(ROWS), Path("tank.npz").absolute()
    np.savez(path, observations=log[:, :2], actions=log[:, 2:3], rewards=log[:, 3], terminals=never, timeouts=never)
    task, cores = ["--env-id", "HeatedTank-v0", "--dataset", path, "--seed", SEED], usable_cores()[:1]
    own = ["--offline-steps", UPDATES, "--hidden-dims", WIDTH, WIDTH, "--total-timesteps", 0, "--eval-frequency", 0]
    with finished([ROOT / "td3_offline2online_jax.py", *task, *own, "--run-dir", "run"], cores, ROOT) as (at, times):
        results = {"ours": [(read_json(at / "run" / RESULTS) or {})["mean_return"], times[-1, 1]]}
    for method in ("iql", "td3_bc"):
        command = ["-m", "benchmarks.peers.tank", "--method", method, "--updates", UPDATES, "--width", WIDTH, *task]
        with finished(command, cores, d3rlpy) as (at, times):
            results[method] = [float(last_line((at / "out").read_text())), times[-1, 1]]
    print(json.dumps(results))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

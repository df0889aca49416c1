"""What our stack costs around a batch, and how soon PPO solves Pendulum on one. The release steps plain envs."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import tyro

import ppo_brittle_star_jax as ppo
from benchmarks.measure import ROOT, finished
from benchmarks.peers.ppo import EPOCHS, GAE_LAMBDA, GAMMA, MINIBATCHES, WIDTH, greedy_return
from benchmarks.pendulums import LIMIT, Pendulums
from onefile_tools.commands import last_line
from utils.machine import usable_cores
from wrappers import make_envs

BATCH, SCRIPT = "benchmarks.pendulums:Pendulums-v0", Path(ppo.__file__).name
SHARED = f"--hidden-sizes {WIDTH} {WIDTH} --gamma {GAMMA} --gae-lambda {GAE_LAMBDA} --update-epochs {EPOCHS} "
SHARED += f"--num-minibatches {MINIBATCHES} --initial-std 0.8 --eval-episodes 0"
BEST = {  # of the few that were tried, on seeds 1 to 3
    "ours": "--num-envs 64 --num-steps 32 --learning-rate 4e-3 --total-timesteps 300000",
    "release": "--num-envs 64 --num-steps 32 --learning-rate 4e-3 --total-timesteps 200000",
    "stable_baselines3": "--num-envs 64 --num-steps 32 --learning-rate 4e-3 --total-timesteps 150000",
    "rejax": "--num-envs 64 --num-steps 32 --learning-rate 2e-3 --total-timesteps 600000",
}


def overhead(num_envs: int = 1024, rounds: int = 5) -> None:
    """Microseconds for each env step, over whole episodes."""
    bare, actions = Pendulums(num_envs), np.zeros((num_envs, 1), np.float32)

    def cost(step: Callable) -> float:
        bare.reset()
        start = time.perf_counter()
        for _ in range(5 * LIMIT):
            step(actions)
        return 1e6 * (time.perf_counter() - start) / (5 * LIMIT * num_envs)

    with make_envs(ppo.Args(env_id=BATCH, num_envs=num_envs), ppo.build_env) as envs:
        pairs = [(cost(bare.step), cost(lambda actions: envs.step(actions).episodes(0))) for _ in range(rounds)]
    alone, ours = map(median, zip(*pairs, strict=True))
    print(json.dumps({"alone": alone, "added": ours - alone}))


def race(name: str, seed: int, home: Path = ROOT) -> None:
    """The whole process's seconds on the clock, and the greedy return from 1,000 fixed starts."""
    is_ours = name in ("ours", "release")
    command: list[object] = ["-m", "benchmarks.peers.ppo", "--library", name]
    if is_ours:
        env_id = BATCH if name == "ours" else "Pendulum-v1"
        command = [home / SCRIPT, "--env-id", env_id, *SHARED.split(), "--run-dir", "run"]
    with finished([*command, *BEST[name].split(), "--seed", seed], usable_cores(), home) as (scratch, times):
        if is_ours:
            greedy = greedy_return(ppo.load_policy(scratch / "run", env_id="Pendulum-v1"))
        else:
            greedy = float(last_line((scratch / "out").read_text()))
    print(json.dumps({"seconds": times[-1, 0] - times[0, 0], "greedy": greedy}))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"overhead": overhead, "race": race}, description=__doc__)

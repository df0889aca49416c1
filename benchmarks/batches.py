"""What our stack costs around a batch, and how soon PPO solves Pendulum on one. Run it on a quiet machine.

In `race`, a time is the whole process's, on the clock. --release is a checkout of commit 36c9cf4, which steps plain
envs. Rejax pins an older Gymnasium, so install it apart: --rejax is a folder that `pip install --target` filled.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import tyro

import ppo_brittle_star_jax as ppo
from benchmarks.pendulums import LIMIT, Pendulums
from benchmarks.ppo_peer import EPOCHS, GAE_LAMBDA, GAMMA, MINIBATCHES, WIDTH, greedy_return
from benchmarks.racing import median_and_each
from benchmarks.timing import ROOT, run_on_cores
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
    print(f"the batch alone {alone:.3f} µs, and within our stack {ours:.3f} µs, which adds {ours - alone:.3f}")


def attempt(name: str, home: Path, seed: int, cores: int) -> tuple[float, float]:
    """The seconds, and the greedy return from 1,000 fixed starts."""
    flags, start = [*BEST[name].split(), "--seed", seed], time.perf_counter()
    if name not in ("ours", "release"):
        os.environ["PYTHONPATH"] = str(home)
        output = run_on_cores(["-m", "benchmarks.ppo_peer", "--library", name, *flags], cores)
        del os.environ["PYTHONPATH"]
        return time.perf_counter() - start, float(output.splitlines()[-1])
    with TemporaryDirectory() as run_dir:
        env_id = BATCH if name == "ours" else "Pendulum-v1"
        run_on_cores(
            [home / SCRIPT, "--env-id", env_id, *SHARED.split(), *flags, "--run-dir", run_dir], cores, home=home
        )
        return time.perf_counter() - start, greedy_return(ppo.load_policy(run_dir, env_id="Pendulum-v1"))


def race(release: Path, rejax: Path, seeds: tuple[int, ...] = (11, 12, 13), cores: int = 2) -> None:
    """Seconds until PPO has a policy with a greedy return above -200."""
    homes = {"ours": ROOT, "release": release.absolute(), "stable_baselines3": ROOT, "rejax": rejax.absolute()}
    rounds = [{name: attempt(name, home, seed, cores) for name, home in homes.items()} for seed in seeds]
    for name in homes:
        seconds, returns = zip(*(each[name] for each in rounds), strict=True)
        ratio = median(each[name][0] / each["ours"][0] for each in rounds)
        print(f"{name}: {median_and_each(seconds, 1)} s, {ratio:.1f}x ours; return {median_and_each(returns)}")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"overhead": overhead, "race": race}, description=__doc__)

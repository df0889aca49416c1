"""The brittle star's control steps per second: MJX, the native env, bare physics, and PPO's whole loop.

MJX runs wherever JAX does, so on a GPU give several --batches. Run it on a quiet machine.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from benchmarks.timing import ROOT, alternate, training_rate


def stepping(envs: Any, step: Callable[[np.ndarray], object], seconds: float) -> float:
    """Random actions, from the start of an episode."""
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(50)]
    step(actions[0])  # compiles
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        step(actions[steps % len(actions)])
        steps += 1
    return steps * envs.num_envs / elapsed


def main(
    batches: tuple[int, ...] = (16,), envs: int = 16, threads: int = 2, seconds: float = 5, rounds: int = 3
) -> None:
    make = partial(gym.make_vec, "onefile_envs:BrittleStarDirected-v0")
    native = make(envs, backend="native", threads=threads)
    training = [ROOT / "ppo_brittle_star_jax.py", "--backend", "native", "--num-envs", envs, "--eval-episodes", 1]
    training += ["--total-timesteps", 1280 * envs]
    contenders: dict[str, Callable[[], float]] = {
        "bare physics": partial(stepping, native, native.physics.step, seconds),  # type: ignore[attr-defined]
        "native env": partial(stepping, native, native.step, seconds),
        "PPO's loop": partial(training_rate, training, threads, after_step=128 * envs),
    }
    contenders["with --controller arm"] = partial(
        training_rate, [*training, "--controller", "arm"], threads, 128 * envs
    )
    for count in batches:
        mjx = make(count, backend="mjx")
        contenders[f"MJX, {count} envs"] = partial(stepping, mjx, mjx.step, seconds)
    physics, env, loop, arm_loop, *mjx_rates = alternate(contenders, rounds).values()
    print(f"PPO's loop is {loop / physics:.0%} of bare physics, and {arm_loop / physics:.0%} with --controller arm")
    if batches:
        print(f"the native env is {env / max(mjx_rates):.1f}x MJX")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

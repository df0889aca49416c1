"""Steps per second with eight workers and with one, if the env sleeps 20 ms a step. Run it on a quiet machine."""

import time
from functools import partial
from typing import Any

import gymnasium as gym
import tyro

from benchmarks.timing import ROOT, alternate, training_rate

SLOW = "--num-envs 8 --wrappers benchmarks.workers:Sleep --eval-episodes 0"
TD3 = "td3_continuous_action_jax.py --env-id Pendulum-v1 --learning-starts 80"
SAC = "hybrid_sac_goal.py --env-id Goal-v0 --learning-starts 80 --updates-per-step 1 --no-multi-pass"
COMMANDS = {
    "PPO": "ppo_brittle_star_jax.py --env-id Pendulum-v1",
    "TD3, fast": f"{TD3} --preset fast",
    "Hybrid SAC": SAC,
    "Hybrid SAC, 1/16, 32 envs": f"{SAC} --env-id Platform-v0 --updates-per-step 0.0625 --num-envs 32",
    "Hybrid SAC, 1/32, 32 envs": f"{SAC} --env-id Platform-v0 --updates-per-step 0.03125 --num-envs 32",
}


class Sleep(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return self.env.step(action)


def main(only: tuple[str, ...] = tuple(COMMANDS), cores: int = 2, rounds: int = 1) -> None:
    for name in only:
        script, *flags = COMMANDS[name].split()
        contenders = {}
        for workers, steps in ((1, 1024), (8, 3072)):
            command = [ROOT / script, *SLOW.split(), *flags, "--workers", workers, "--total-timesteps", steps]
            contenders[f"{name}, {workers} worker(s)"] = partial(training_rate, command, cores, after_step=300)
        one, eight = alternate(contenders, rounds).values()
        print(f"{name}: {eight / one:.1f}x")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""SBX's or Stable-Baselines3's TD3 with this project's settings, as a script that `td3_speed` can time."""

import importlib
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro
from stable_baselines3.common.noise import NormalActionNoise

from utils.events import EventLog


def main(library: Literal["sbx", "stable_baselines3"], env_id: str, learning_starts: int, total_timesteps: int) -> None:
    env = gym.make(env_id)
    zeros = np.zeros(gym.spaces.flatdim(env.action_space))
    model = importlib.import_module(library).TD3(
        "MlpPolicy",
        env,
        learning_rate=3e-4,
        batch_size=256,
        learning_starts=learning_starts,
        action_noise=NormalActionNoise(zeros, zeros + 0.1),
        policy_kwargs={"net_arch": [256, 256]},
        seed=1,
    )
    run_dir = Path("runs", library)
    run_dir.mkdir(parents=True)
    log = EventLog(run_dir, 0, {})

    def mark_time(*_: Any) -> bool:
        if model.num_timesteps % 100 == 0:
            log.scalars(model.num_timesteps, {"charts/SPS": 0})
        return True

    model.learn(total_timesteps, callback=mark_time)


if __name__ == "__main__":
    tyro.cli(main)

"""Trains d3rlpy's IQL or TD3+BC on a file, plays ten episodes from our evaluation's starts, and prints the mean."""

from pathlib import Path
from typing import Literal

import d3rlpy
import gymnasium as gym
import h5py
import numpy as np
import tyro

import onefile_envs  # noqa: F401 (registers the tank)


def main(method: Literal["iql", "td3_bc"], env_id: str, dataset: Path, updates: int, width: int, seed: int) -> None:
    """Settings are d3rlpy's defaults, with the scalers of its own reproductions, our batches and our expectile."""
    d3rlpy.seed(seed)
    file = np.load(dataset) if dataset.suffix == ".npz" else h5py.File(dataset)
    observations, actions, rewards, terminals = (
        file[key][:] for key in ("observations", "actions", "rewards", "terminals")
    )
    timeouts = (file["episode_terminals"][:] if "episode_terminals" in file else file["timeouts"]) - terminals
    timeouts[-1] = 1
    data = d3rlpy.dataset.MDPDataset(
        observations, actions, rewards, terminals, timeouts, action_space=d3rlpy.ActionSpace.CONTINUOUS
    )
    layers = d3rlpy.models.VectorEncoderFactory([width, width])
    shared = {
        "actor_encoder_factory": layers,
        "critic_encoder_factory": layers,
        "batch_size": 128,
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler(),
        "reward_scaler": d3rlpy.preprocessing.StandardRewardScaler(),
    }
    if method == "iql":
        learner = d3rlpy.algos.IQLConfig(value_encoder_factory=layers, expectile=0.8, **shared).create("cpu:0")
    else:
        learner = d3rlpy.algos.TD3PlusBCConfig(**shared).create("cpu:0")
    learner.fit(data, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)

    env, total = gym.make(env_id), 0.0
    for episode in range(10):
        obs, _ = env.reset(seed=int(np.random.SeedSequence(seed, spawn_key=(episode,)).generate_state(1)[0] >> 1))
        for _ in range(env.spec.max_episode_steps):  # type: ignore[union-attr, arg-type]
            obs, reward, *_ = env.step(learner.predict(obs[None])[0])
            total += float(reward)
    print(total / 10)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

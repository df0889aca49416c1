"""d3rlpy's fine-tuning on the door, for about as long as our runs take, of which a third is offline.

Its settings are its own, with scaled observations and rewards, and our layers, batches and mixing.
"""

import json
import time
from contextlib import suppress
from statistics import fmean
from typing import Any, Literal

import d3rlpy
import gymnasium as gym
import numpy as np
import tyro

import td3_offline2online_jax as o2o
from utils.datasets import Dataset

EPISODE = 200  # steps


def main(method: Literal["AWAC", "IQL", "Cal-QL"], seconds: float = 205, seed: int = 11) -> None:
    d3rlpy.seed(seed)
    args = o2o.AGENT.settled(o2o.Args(dataset="D4RL/door/human-v2", download_dataset=True, seed=seed))
    start = time.monotonic()
    ours = o2o.build_env(args)
    logged, env = Dataset(args.dataset, ours), gym.wrappers.RecordEpisodeStatistics(ours.env, buffer_length=10**6)
    rows = logged.take(np.arange(len(logged)))
    data = d3rlpy.dataset.MDPDataset(rows.obs, rows.action, rows.reward, rows.terminated, 1.0 * (logged.successor < 0))
    networks = ("actor", "critic", "value")[: 2 + (method == "IQL")]
    layers = {f"{name}_encoder_factory": d3rlpy.models.VectorEncoderFactory(args.hidden_dims) for name in networks}
    learner = getattr(d3rlpy.algos, method.replace("-", "") + "Config")(
        batch_size=args.batch_size,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        reward_scaler=d3rlpy.preprocessing.StandardRewardScaler(),
        **layers,
    ).create("cpu:0")

    def until(share: float) -> dict[str, Any]:
        def stop_if_late(*_: object) -> None:
            if time.monotonic() - start > share * seconds:
                raise TimeoutError

        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        return {"n_steps": 10**7, "n_steps_per_epoch": 10**7, "callback": stop_if_late} | quiet

    with suppress(TimeoutError):
        learner.fit(data, **until(1 / 3))
    buffer = d3rlpy.dataset.MixedReplayBuffer(d3rlpy.dataset.create_fifo_replay_buffer(10**6, env=env), data, 0.5)
    with suppress(TimeoutError):
        learner.fit_online(env, buffer, update_start_step=EPISODE + 1, **until(1))
    trained = len(env.return_queue)
    for _ in range(args.eval_episodes):
        obs, _ = env.reset()
        for _ in range(EPISODE):
            obs, *_ = env.step(learner.predict(obs[None])[0])
    print(json.dumps({"steps": EPISODE * trained, "greedy": fmean(list(env.return_queue)[trained:])}))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""d3rlpy's fine-tuning on the door, for as long as our runs in --ours took, and a figure of return against env steps.

Run it on one core, with d3rlpy on PYTHONPATH. Its settings are its own, with scaled observations and rewards, and our
layers, batches and mixing. A third of its time is offline.
"""

import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from matplotlib.figure import Figure

import td3_offline2online_jax as o2o
from utils import folder
from utils.datasets import Dataset
from utils.events import read_curve

METHODS = ("AWAC", "IQL", "Cal-QL")
EPISODE, SMOOTHING = 200, 20  # steps, and episodes


def fine_tune(method: str, seconds: float, seed: int) -> dict[str, Any]:
    import d3rlpy  # installed apart, as it pins an older Gymnasium

    d3rlpy.seed(seed)
    args, start = o2o.AGENT.settled(o2o.Args(dataset="D4RL/door/human-v2", seed=seed)), time.monotonic()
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
    training = list(env.return_queue)
    for _ in range(args.eval_episodes):
        obs, _ = env.reset()
        for _ in range(EPISODE):
            obs, *_ = env.step(learner.predict(obs[None])[0])
    return {"training": training, "greedy": fmean(list(env.return_queue)[len(training) :])}


def main(
    ours: Path, seed: int = 11, out: Path = Path("runs/door"), figure: Path = Path("docs/figures/door.png")
) -> None:
    runs = [path.parent for path in sorted(ours.glob(f"*/{folder.RESULTS}"))]
    seconds = median((folder.read_json(run / folder.RESULTS) or {})["seconds"] for run in runs)
    curves = [("onefile-rl", read_curve(run, "charts/episodic_return").values) for run in runs]
    out.mkdir(parents=True, exist_ok=True)
    for method in METHODS:
        result = folder.read_json(path := out / f"{method}-{seed}.json") or fine_tune(method, seconds, seed)
        folder.write_json(path, result)
        curves.append((f"d3rlpy's {method}", result["training"]))
        print(f"{method}: {result['greedy']:.0f} after {EPISODE * len(result['training']):,} steps and {seconds:.0f} s")

    drawing, names = Figure((6, 3.4), layout="constrained"), list(dict(curves))
    axes, legend = drawing.subplots(), {}
    for name, returns in curves:
        means = [fmean(returns[max(end - SMOOTHING, 0) : end]) for end in range(1, len(returns) + 1)]
        style: Any = {"color": f"C{names.index(name)}", "marker": "o", "markevery": [-1], "linewidth": 1.2}
        (legend[name],) = axes.plot(EPISODE * np.arange(1, len(means) + 1), means, **style)
    axes.set(xlabel="Env steps", ylabel=f"Training return, last {SMOOTHING} episodes", xlim=(0, None))
    axes.set_title(f"The door, from 25 demonstrations, in {seconds / 60:.1f} minutes of one core", fontsize="medium")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(legend.values(), legend.keys())
    drawing.savefig(figure, dpi=110)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Offline updates per second on Hopper's sizes, many to a compiled call against one; and how fast datasets load."""

import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import tyro

import td3_offline2online_jax as script
from benchmarks.timing import alternate
from utils.datasets import Dataset

ARGS = script.Args(env_id="Hopper-v5", loss_temp=1)


def load(rows: int) -> Dataset:
    rng, env = np.random.default_rng(0), script.build_env(ARGS)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "data.hdf5")
        with h5py.File(path, "w") as file:
            for key, shape in {"observations": (rows, 11), "actions": (rows, 3), "rewards": (rows,)}.items():
                file[key] = rng.random(shape, np.float32)
            file["terminals"], file["timeouts"] = np.zeros(rows, bool), np.arange(rows) % 1000 == 999
        tracemalloc.start()
        start, dataset = time.perf_counter(), Dataset(str(path), env)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{rows:,} rows, {path.stat().st_size / 1e6:.0f} MB: {seconds:.2f} s, {peak / 1e6:.0f} MB at the peak")
    return dataset


def update_rate(dataset: Dataset, args: script.Args, per_call: int, updates: int) -> float:
    rng, state = np.random.default_rng(0), script.init_state(args, script.build_env(args))
    times = []
    for _ in range(1 + updates // per_call):  # the first call compiles
        batches = dataset.sample(rng, (per_call, args.batch_size))
        state, metrics = script.offline_update(state, batches, np.zeros(per_call), args)
        float(metrics["losses/critic_loss"])  # the loop checks each call's losses
        times.append(time.perf_counter())
    return updates / (times[-1] - times[0])


def main(rows: tuple[int, ...] = (10**7, 10**6), widths: tuple[int, ...] = (256, 64), rounds: int = 3) -> None:
    for count in rows:
        dataset = load(count)
    for width in widths:
        rate = partial(update_rate, dataset, replace(ARGS, hidden_dims=(width, width)), updates=500)
        alternate({f"width {width}, {n} a call": partial(rate, n) for n in (script.UPDATES_PER_CALL, 1)}, rounds)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""The size of TD3's checkpoint with a full buffer, the time to save it, and the memory that this takes (Linux)."""

import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro

import td3_continuous_action_jax as td3
from utils.buffer import ReplayBuffer
from utils.events import read_curve
from utils.run import checkpoint

STEPS = 2000


class FullBuffer(ReplayBuffer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for column in self.columns.values():
            column.fill(0.5)
        self.added = self.capacity


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(env_id: str = "Hopper-v4") -> None:
    real_save, seen = checkpoint.save, {}

    def timed_save(*arguments: Any) -> None:
        seen["memory"], start = peak_megabytes(), time.perf_counter()
        real_save(*arguments)
        seen["seconds"] = time.perf_counter() - start

    with tempfile.TemporaryDirectory(dir=".") as run_dir:
        args = td3.Args(env_id=env_id, total_timesteps=STEPS, learning_starts=0, run_dir=run_dir, eval_episodes=1)
        with patch.object(td3, "ReplayBuffer", FullBuffer), patch.object(checkpoint, "save", timed_save):
            td3.train(args)
        size = Path(run_dir, "checkpoint.npz").stat().st_size
        steps, _, times = read_curve(Path(run_dir), "charts/SPS")
    between_saves = args.checkpoint_frequency * (times[-1] - times[1]) / (steps[-1] - steps[1])
    print(
        f"{env_id}: {size / 1e6:.0f} MB in {seen['seconds']:.2f} s, {seen['seconds'] / between_saves:.2%} of the time"
    )
    print(f"peak memory: {seen['memory']:.0f} MB before saving, {peak_megabytes():.0f} MB after")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Offline training beside d3rlpy's IQL and TD3+BC, with equal updates, batches and layers, on one core each.

A time is the whole process's CPU time, with ten evaluation episodes. d3rlpy pins an older Gymnasium, so install it
apart: --peer-path is a folder that `pip install --target` filled.
"""

import os
import resource
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import tyro

from benchmarks.offline_data import tasks
from benchmarks.timing import ROOT, run_on_cores
from utils.folder import RESULTS, read_json


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def score(method: str, flags: list[object], updates: int, width: int) -> float:
    if method != "ours":
        command = ["-m", "benchmarks.d3rlpy_peer", "--method", method, "--updates", updates, "--width", width]
        return float(run_on_cores([*command, *flags], 1).splitlines()[-1])
    with TemporaryDirectory() as scratch:
        own = ["--offline-steps", updates, "--hidden-dims", width, width, "--total-timesteps", 0, "--eval-frequency", 0]
        run_on_cores([ROOT / "td3_offline2online_jax.py", *flags, *own, "--run-dir", scratch], 1)
        return (read_json(Path(scratch, RESULTS)) or {})["mean_return"]


def main(
    peer_path: Path,
    pendulum: tuple[Path, ...] = (),
    updates: int = 15_000,
    width: int = 64,
    seeds: tuple[int, ...] = (11, 12, 13),
    out: Path = Path("runs/offline"),
) -> None:
    os.environ["PYTHONPATH"] = str(peer_path.absolute())
    for env_id, path in tasks(out, pendulum):
        returns: dict[str, list[float]] = {method: [] for method in ("ours", "iql", "td3_bc")}
        seconds = dict.fromkeys(returns, 0.0)
        for seed in seeds:
            for method, seen in returns.items():
                start = cpu_seconds()
                seen.append(score(method, ["--env-id", env_id, "--dataset", path, "--seed", seed], updates, width))
                seconds[method] += (cpu_seconds() - start) / len(seeds)
        for method, seen in returns.items():
            each, ratio = ", ".join(f"{value:.0f}" for value in seen), seconds[method] / seconds["ours"]
            print(
                f"{path.name} {method}: {fmean(seen):.0f} ({each}) in {seconds[method]:.0f} s, {ratio:.1f}x", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

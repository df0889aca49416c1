"""Hybrid SAC's training steps per second on Goal and one core: plain, compiled, and any scripts that log charts/SPS."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tyro

from benchmarks.timing import ROOT, alternate, training_rate
from wrappers.hybrid import hybrid_wrappers
from wrappers.make import make_env

WARM_UP, SETTLING = 500, 200


def env_rate(steps: int = 3000) -> float:
    env = make_env("Goal-v0", 0, wrap=hybrid_wrappers)
    actions, start = [env.action_space.sample() for _ in range(steps)], time.perf_counter()
    for action in actions:
        if env.step(action)[2]:
            env.reset()
    return steps / (time.perf_counter() - start)


def main(scripts: tuple[Path, ...] = (), steps: int = 2000, rounds: int = 3) -> None:
    ours = [ROOT / "hybrid_sac_goal.py", "--no-cuda"]
    commands = {"onefile-rl": ours, "with --compile": [*ours, "--compile"]}
    commands |= {script.name: [script.absolute()] for script in scripts}
    flags = ["--learning-starts", WARM_UP, "--total-timesteps", WARM_UP + SETTLING + steps]
    contenders: dict[str, Callable[[], float]] = {
        name: partial(training_rate, command + flags, 1, WARM_UP + SETTLING) for name, command in commands.items()
    }
    alternate(contenders | {"the env alone": env_rate}, rounds)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

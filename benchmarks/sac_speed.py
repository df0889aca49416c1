"""Hybrid SAC on one core: the minutes until it scores in three quarters of Goal's episodes, or the cost of many parts.

`race` takes the path of another version of the script, such as the first release's in tests/data/release-1.
"""

from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
import tyro

from benchmarks.racing import median_and_each, minutes_to, read, record
from benchmarks.timing import ROOT, alternate, run_on_cores, training_rate

SCRIPT = ROOT / "hybrid_sac_goal.py"
QUICK = (
    "--num-envs 16 --total-timesteps 64000 --updates-per-step 0.1875 --policy-frequency 2 --policy-steps 1 "
    "--q-lr 5e-3 --policy-lr 2e-3 --tau 0.3 --alpha 0.05 --alpha-d 0.4 --alpha-lr 1e-3"
)
SHARE, JUDGED = 0.75, "--no-cuda --eval-frequency 4000 --eval-episodes 300"


class Parts(gym.Env):
    """So many parts of five values, and two numbers. A step costs next to nothing."""

    observation_space = gym.spaces.Box(-1, 1, (10,))

    def __init__(self, parts: int) -> None:
        self.action_space = gym.spaces.Tuple((gym.spaces.MultiDiscrete([5] * parts), gym.spaces.Box(-1, 1, (2,))))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 10), {}

    def step(self, action: tuple) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.np_random.uniform(-1, 1, 10), float(action[0].mean()), False, False, {}


gym.register("Parts-v0", "benchmarks.sac_speed:Parts", max_episode_steps=100)


def race(other: Path, seeds: tuple[int, ...] = (31, 32, 33), flags: str = QUICK, out: Path = Path("runs/goal")) -> None:
    """Curves are kept under --out, so the command can be started once for each core with `taskset -c N`."""
    commands: dict[str, list[object]] = {"ours": [SCRIPT, *flags.split()], "other": [other.absolute()]}
    for seed, (name, command) in product(seeds, commands.items()):
        record(out / f"{name}{seed}.json", [*command, *JUDGED.split(), "--seed", seed], "eval/p_goal", enough=SHARE)
    for name in commands:
        curves = [read(out / f"{name}{seed}.json", episodes=1) for seed in seeds]
        minutes = [minutes_to(curve, SHARE) for curve in curves]
        each = ", ".join(f"{value:.1f}" for value in minutes)
        best = ", ".join(f"{curve.values.max():.2f}" for curve in curves)
        print(f"{name}: {median(minutes):.1f} minutes ({each}) until P(goal) is {SHARE}; its highest was {best}")


def parts(rounds: int = 3) -> None:
    """Steps per second with one discrete part, and with six."""
    command = [SCRIPT, "--no-cuda", "--env-id", "benchmarks.sac_speed:Parts-v0", "--eval-episodes", 0]
    command += ["--learning-starts", 200, "--total-timesteps", 2000, "--env-kwargs"]
    alternate({f"{n} part(s)": partial(training_rate, [*command, f"parts={n}"], 1, 200) for n in (1, 6)}, rounds)


def updates(release: Path, rounds: int = 3) -> None:
    """Milliseconds of an update: on Goal, beside a checkout of commit 36c9cf4, and with ever more choices."""
    cases = {"Goal": (ROOT, ["Goal-v0"]), "Goal, the release": (release.absolute(), ["Goal-v0"])}
    cases |= {f"{2**n} choices": (ROOT, ["HardMove-v0", f"actuators={n}"]) for n in (2, 8, 10)}
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _, (name, (home, env)) in product(range(rounds), cases.items()):
        times[name].append(float(run_on_cores([ROOT / "benchmarks/sac_update.py", *env], 1, home=home)))
    for name, each in times.items():
        print(f"{name}: {median_and_each(each, 2)} ms, {median(each) / median(times['4 choices']):.2f}x 4 choices")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"race": race, "parts": parts, "updates": updates}, description=__doc__)

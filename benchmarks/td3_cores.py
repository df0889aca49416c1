"""The fast preset's steps per second on one core and on two, against commit 36c9cf4's with eight envs.

--release is a checkout of that commit. Start-up, warm-up and compilation are left out. Run it on a quiet machine.
"""

from functools import partial
from itertools import product
from pathlib import Path

import tyro

from benchmarks.racing import TD3, TUNING_ENVS
from benchmarks.timing import alternate, training_rate

SETTLED = 7000


def main(
    release: Path,
    envs: tuple[str, ...] = TUNING_ENVS,
    cores: tuple[int, ...] = (1, 2),
    steps: int = 30_000,
    rounds: int = 3,
) -> None:
    theirs = release.absolute() / TD3.name
    for env_id, count in product(envs, cores):
        flags = ["--env-id", env_id, "--preset", "fast", "--eval-episodes", 0, "--total-timesteps", SETTLED + steps]
        contenders = {
            "ours": partial(training_rate, [TD3, *flags], count, SETTLED),
            "the release": partial(training_rate, [theirs, *flags, "--num-envs", 8], count, SETTLED, theirs.parent),
        }
        ours, released = alternate(contenders, rounds).values()
        print(f"{env_id} on {count} core(s): {ours / released:.2f}x")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""TD3's env steps per second on Hopper-v4, on the device that JAX picks: the defaults, the preset and CleanRL's file.

--cleanrl is the path of CleanRL's cleanrl/td3_continuous_action_jax.py. Start-up, warm-up and compilation are left out.
With JAX_PLATFORMS=cpu, it times the same machine without its GPU.
"""

from functools import partial
from pathlib import Path

import tyro

from benchmarks.racing import FAST, TD3
from benchmarks.td3_speed import hopper_rate
from benchmarks.timing import alternate, run_on_cores

SETTLING = 500
PRESET_LONGER_BY = 8  # its steps are quicker, so it needs more of them to be timed as well


def main(cleanrl: Path, cores: int = 2, steps: int = 3000, rounds: int = 3) -> None:
    if not cleanrl.is_file():
        raise SystemExit(f"error: --cleanrl {cleanrl} is not a file")
    device = run_on_cores(["-c", "import jax; print(jax.devices()[0].device_kind, jax.__version__)"], cores)
    print(f"{cores} core(s); device and JAX: {device.strip()}")

    rate = partial(hopper_rate, cores=cores, settling=SETTLING)
    contenders = {
        "CleanRL": partial(rate, ["-m", "benchmarks.cleanrl", cleanrl.absolute()], steps=steps),
        "the defaults": partial(rate, [TD3, "--eval-episodes", 0], steps=steps),
        "--preset fast": partial(rate, [*FAST, "--eval-episodes", 0], steps=PRESET_LONGER_BY * steps),
    }
    theirs, defaults, preset = alternate(contenders, rounds).values()
    print(f"the defaults are {defaults / theirs:.2f}x CleanRL, and the preset {preset / theirs:.2f}x")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

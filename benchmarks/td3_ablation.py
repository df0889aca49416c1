"""What a whole run of `--preset fast` loses when one of its flags goes back to the default.

Curves are kept under --out, so the command can be repeated, or started once for each core with `taskset -c N`.
"""

from itertools import product
from pathlib import Path
from statistics import median

import tyro

from benchmarks.racing import SEEDS, TUNING_ENVS, curve_path, final_return, kept, record_fast
from td3_continuous_action_jax import PRESETS, Args
from utils.flags.spelling import spell


def cell(paths: list[Path]) -> str:
    scores, minutes = [final_return(path) for path in paths], median(kept(path)["all_seconds"] for path in paths) / 60
    return f"{median(scores):.0f} ({', '.join(f'{score:.0f}' for score in scores)}) in {minutes:.1f} min"


def main(
    without: tuple[str, ...] = tuple(PRESETS["fast"]),
    out: Path = Path("runs/race"),
    envs: tuple[str, ...] = TUNING_ENVS,
    seeds: tuple[int, ...] = SEEDS[:3],
) -> None:
    if unknown := set(without) - PRESETS["fast"].keys():
        raise SystemExit(f"error: the preset does not set {unknown.pop()}; choose from {', '.join(PRESETS['fast'])}")
    variants = ["", *(spell(name, getattr(Args(), name)) for name in without)]
    for seed, env_id, flags in product(seeds, envs, variants):
        record_fast(out, env_id, seed, flags)

    print(f"| | {' | '.join(envs)} |\n|---|{'---|' * len(envs)}")
    for flags in variants:
        cells = [cell([curve_path(out, env_id, seed, flags) for seed in seeds]) for env_id in envs]
        print(f"| `{flags or '--preset fast'}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

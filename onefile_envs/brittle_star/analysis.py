"""`--evaluate` for the brittle star: with its gait recorded, or with each kind of damage to each arm."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from evals import Agent
from onefile_envs.brittle_star.damage import KINDS
from onefile_envs.brittle_star.gait import Gait, star_of
from onefile_envs.brittle_star.view import StarArgs
from utils.scores import median_and_bounds

OWN_KEYS = ("damage", "damaged_arm", "damage_chance", "segments_per_arm")  # `damage_step` stays as given


def analyse(agent: Agent, args: StarArgs) -> None:
    if not args.damage_table:
        agent.evaluate(args, [Gait(args.record_gait)] if args.record_gait else [])
        return
    state = agent.loaded_state(args)
    with agent.build_env(args) as env:
        arms = star_of(env, "--damage-table").body.arms
    print_damage_table(args, arms, lambda damaged: list(agent.evaluator(damaged).play(state, Path())))


def cases(args: StarArgs, arms: tuple[int, ...]) -> Iterator[tuple[str, int | None, Any]]:
    """Each row's kind, arm and flags. An amputated arm is left out of the body, so it is gone from the start."""
    others = tuple(pair for pair in args.env_kwargs if pair.partition("=")[0] not in OWN_KEYS)
    whole = dataclasses.replace(args, segments_per_arm=arms, env_kwargs=others)
    yield "intact", None, whole
    for kind in KINDS:
        for arm in np.flatnonzero(arms).tolist():
            if kind != "amputated":
                yield (
                    kind,
                    arm,
                    dataclasses.replace(whole, env_kwargs=(*others, f"damage={kind}", f"damaged_arm={arm}")),
                )
            elif any(rest := (*arms[:arm], 0, *arms[arm + 1 :])):
                yield kind, arm, dataclasses.replace(whole, segments_per_arm=rest)


def print_damage_table(args: StarArgs, arms: tuple[int, ...], play: Callable[[Any], list[dict[str, Any]]]) -> None:
    """`play(args)` gives each episode's last `info`. Every row has the same seeds, and so the same targets."""
    rows: list[dict[str, Any]] = []
    for kind, arm, flags in cases(args, arms):
        infos = play(flags)
        returns = [info["episode"]["r"] for info in infos]
        mean, (middle, *bounds) = fmean(returns), map(float, median_and_bounds(np.array(returns)))
        interval = None if np.isnan(bounds).any() else bounds
        arrived = sum(info.get("is_success", 0) for info in infos)
        if not rows:
            print("| Damage | Arm | Mean return | Median | Its 95% interval | Share of intact | Arrived |")
            print("|---" * 7 + "|")
        rows.append({"damage": kind, "arm": arm, "mean_return": mean, "median": middle, "interval": interval})
        rows[-1] |= {"arrived": arrived, "returns": returns}
        share = f"{mean / rows[0]['mean_return']:.0%}" if rows[0]["mean_return"] > 0 else ""
        cells = [kind, "" if arm is None else arm, f"{mean:.3g}", f"{middle:.3g}"]
        cells += [" to ".join(f"{end:.3g}" for end in interval or ()), share]
        cells += [f"{arrived} of {len(infos)}" if "is_success" in infos[0] else ""]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    intact = {key: rows[0][key] for key in ("mean_return", "returns")}
    print(json.dumps(intact | {"env_id": args.env_id, "damage_table": rows}))

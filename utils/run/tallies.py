"""The further tags under which Hybrid SAC logs its episodes."""

from typing import Any

import numpy as np

from utils.run import Run


def is_goal(env_id: str) -> bool:
    return env_id.rpartition(":")[2] in ("Goal", "Goal-v0")


def log_goals(run: Run, step: int, steps: Any, tally: np.ndarray) -> None:
    """`run.log_episodes`, and on Goal each hundred episodes' share of goals. `tally` counts both in between."""
    for own_step, info in steps.episodes(step):
        run.log_episode(own_step, info)
        totals = info["episode"]
        run.log(own_step, {"charts/episode_reward": totals["r"], "charts/episode_length": totals["l"]})
        tally += 1, info.get("p_goal", 0)
        if tally[0] == 100 and is_goal(run.args.env_id):
            run.log(own_step, {"charts/p_goal": tally[1] / 100})
            tally[:] = 0

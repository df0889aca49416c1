"""Runs CleanRL's own td3_continuous_action_jax.py, unedited, on Gymnasium 1.x.

    python -m benchmarks.peers.cleanrl PATH [its flags]

That file reads the ends of episodes as Gymnasium 0.29 reported them, so it is given a vector env that still does.
"""

import runpy
import sys
from typing import Any

import gymnasium as gym


class OldEndings(gym.vector.SyncVectorEnv):
    """For one env."""

    def __init__(self, makers: Any) -> None:
        super().__init__(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)

    def step(self, actions: Any) -> Any:
        *results, infos = super().step(actions)
        if "final_info" in infos:
            totals = {key: infos["final_info"]["episode"][key][0] for key in ("r", "l")}
            infos = {"final_info": [{"episode": totals}], "final_observation": infos["final_obs"]}
        return *results, infos


if __name__ == "__main__":
    gym.vector.SyncVectorEnv = OldEndings  # type: ignore[misc, assignment]
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")

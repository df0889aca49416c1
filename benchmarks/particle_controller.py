"""How often a hand-written controller succeeds on Catch Point and Hard Move. It pushes straight at the target."""

import json
from cmath import phase
from math import pi
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from onefile_envs.particle import CATCH, DAMPING, MOVE, RADIUS, TIMESTEP, HardMoveEnv


def control(obs: np.ndarray, env: Any) -> tuple:
    velocity, way = complex(*obs[:2]), complex(*obs[2:])
    if isinstance(env, HardMoveEnv):
        return (env.moves * way.conjugate()).real.argmax(), np.ones((len(env.moves), 1))
    arrives = abs(way - TIMESTEP * DAMPING * velocity) < RADIUS
    return CATCH if arrives else MOVE, [phase(1j * way.conjugate()) / pi], []


def main(episodes: int = 5000) -> None:
    shares = {}
    for env_id, kwargs in [("CatchPoint-v0", {}), *(("HardMove-v0", {"actuators": n}) for n in (4, 6, 8, 10))]:
        env, successes = gym.make(env_id, None, True, **kwargs), 0
        for episode in range(episodes):
            obs, info = env.reset(seed=episode)
            terminated = truncated = False
            while not (terminated or truncated):
                obs, _, terminated, truncated, info = env.step(control(obs, env.unwrapped))
            successes += info["is_success"]
        shares[env_id.removesuffix("-v0") + str(kwargs.get("actuators", ""))] = successes / episodes
    print(json.dumps(shares))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

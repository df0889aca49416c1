"""Prints the milliseconds of one update of Hybrid SAC, for an env id and its arguments. It suits 36c9cf4 too."""

import json
import sys
import time
from statistics import median

import numpy as np
import torch

import hybrid_sac_goal as sac
from utils.buffer import Batch

if __name__ == "__main__":
    args = sac.Args(env_id=sys.argv[1], env_kwargs=tuple(sys.argv[2:]), normalize_obs=len(sys.argv) > 2, cuda=False)
    env = sac.build_env(args)
    state, obs = sac.init_state(args, env), np.tile(env.current_obs, (args.batch_size, 1))
    actions, rewards = state.actor.layout.uniform(obs, np.random.default_rng(0)), torch.rand(args.batch_size)
    batch, times = Batch(torch.tensor(obs), torch.tensor(actions).float(), rewards, torch.tensor(obs), 0 * rewards), []
    for step in range(1, 151):
        start = time.perf_counter()
        sac.update(state, batch, step, 1.0, args)
        times.append(time.perf_counter() - start)
    print(json.dumps({"ms": 1000 * median(times)}))

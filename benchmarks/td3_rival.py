"""RLtools' or SBX's TD3, set up for speed, as a script that `td3_race` can time.

RLtools needs `pip install rltools pybind11`, a C++ compiler and OpenBLAS. Its compiler's time is not counted.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from utils.events import EventLog

WIDTH = BATCH_SIZE = 128
WARM_UP = 5000


@dataclass(frozen=True)
class Args:
    library: Literal["rltools", "sbx"]
    env_id: str = "Hopper-v4"
    seed: int = 1
    total_timesteps: int = 1_000_000
    steps_per_update: int = 4
    learning_rate: float = 1e-3
    tau: float = 0.005
    exploration_noise: float = 0.1
    buffer_size: int = 1_000_000
    normalize_obs: bool = False


class Scorer:
    """Logs the episodes of all of a run's envs, as our scripts do."""

    def __init__(self, args: Args) -> None:
        run_dir = Path("runs", args.library)
        run_dir.mkdir(parents=True)
        self.args, self.log, self.steps = args, EventLog(run_dir, 0, {}), 0

    def make_env(self) -> gym.Env:
        env = Scored(gym.make(self.args.env_id, disable_env_checker=True), self)
        env.reset(seed=self.args.seed)  # RLtools gives its env no seed
        return env


class Scored(gym.Wrapper):
    def __init__(self, env: gym.Env, scorer: Scorer) -> None:
        super().__init__(env)
        self.scorer, self.total = scorer, 0.0

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self.scorer.steps += 1
        self.total += float(reward)
        if terminated or truncated:
            self.scorer.log.scalars(self.scorer.steps, {"charts/episodic_return": self.total})
            self.total = 0.0
        return result


def train_rltools(args: Args, scorer: Scorer) -> None:
    import rltools

    def make_env() -> gym.Env:
        return gym.wrappers.NormalizeObservation(scorer.make_env()) if args.normalize_obs else scorer.make_env()

    every = args.steps_per_update
    module = rltools.TD3(
        make_env,
        enable_evaluation=False,
        interface_name=f"race_{os.getpid()}",  # runs side by side must not share a build
        ACTOR_BATCH_SIZE=BATCH_SIZE,
        CRITIC_BATCH_SIZE=BATCH_SIZE,
        ACTOR_HIDDEN_DIM=WIDTH,
        CRITIC_HIDDEN_DIM=WIDTH,
        CRITIC_TRAINING_INTERVAL=every,
        ACTOR_TRAINING_INTERVAL=2 * every,
        CRITIC_TARGET_UPDATE_INTERVAL=2 * every,
        ACTOR_TARGET_UPDATE_INTERVAL=2 * every,
        ACTOR_POLYAK=1 - args.tau,
        CRITIC_POLYAK=1 - args.tau,
        N_WARMUP_STEPS=WARM_UP,
        STEP_LIMIT=args.total_timesteps,
        REPLAY_BUFFER_CAP=args.buffer_size,
        EXPLORATION_NOISE=args.exploration_noise,
        OPTIMIZER_ALPHA=args.learning_rate,
    )
    state = module.State(args.seed)
    while not state.step():
        pass


def train_sbx(args: Args, scorer: Scorer) -> None:
    import sbx
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs: Any = DummyVecEnv([scorer.make_env] * 8)
    zeros = np.zeros(envs.action_space.shape)
    model = sbx.TD3(
        "MlpPolicy",
        VecNormalize(envs) if args.normalize_obs else envs,
        learning_rate=args.learning_rate,
        buffer_size=args.buffer_size,
        learning_starts=WARM_UP,
        batch_size=BATCH_SIZE,
        tau=args.tau / 2,  # its targets move with every critic step
        train_freq=args.steps_per_update,
        gradient_steps=envs.num_envs,
        action_noise=NormalActionNoise(zeros, zeros + args.exploration_noise),
        n_steps=2,
        policy_kwargs={"net_arch": [WIDTH, WIDTH]},
        seed=args.seed,
    )
    model.learn(args.total_timesteps)


def main(args: Args) -> None:
    {"rltools": train_rltools, "sbx": train_sbx}[args.library](args, Scorer(args))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))

"""RLtools' or SBX's TD3, set up for speed, or SBX's CrossQ. The time of RLtools' compiler is not counted."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from utils import folder
from utils.events import EventLog

WIDTH = BATCH_SIZE = 128
WARM_UP = 5000


@dataclass(frozen=True)
class Args:
    library: Literal["rltools", "sbx", "crossq"]
    env_id: str = "Hopper-v4"
    seed: int = 1
    total_timesteps: int = 1_000_000
    steps_per_update: int = 4
    learning_rate: float = 1e-3
    tau: float = 0.005
    exploration_noise: float = 0.1
    buffer_size: int = 1_000_000
    normalize_obs: bool = False
    cpu_minutes: float = 5  # CrossQ stops then, and is evaluated


class Scorer:
    """Logs the episodes of all of a run's envs, as our scripts do."""

    def __init__(self, args: Args) -> None:
        self.dir = Path("runs", args.library)
        self.dir.mkdir(parents=True)
        self.args, self.log, self.steps = args, EventLog(self.dir, 0, {}), 0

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


def train_crossq(args: Args, scorer: Scorer) -> None:
    """With sizes like the frugal preset's. On a CPU, its own critics of 2,048 units would hardly begin to learn."""
    import sbx
    from stable_baselines3.common.evaluation import evaluate_policy

    sizes: Any = {"batch_size": BATCH_SIZE, "policy_kwargs": {"net_arch": {"pi": [WIDTH] * 2, "qf": [2 * WIDTH] * 2}}}
    model = sbx.CrossQ("MlpPolicy", scorer.make_env(), learning_starts=2000, seed=args.seed, **sizes)
    model.learn(args.total_timesteps, callback=lambda *_: time.process_time() < 60 * args.cpu_minutes)
    mean_return, _ = evaluate_policy(model, gym.make(args.env_id), warn=False)
    folder.write_json(scorer.dir / folder.RESULTS, {"mean_return": mean_return})


def main(args: Args) -> None:
    {"rltools": train_rltools, "sbx": train_sbx, "crossq": train_crossq}[args.library](args, Scorer(args))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))

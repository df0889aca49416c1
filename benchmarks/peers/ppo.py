"""Stable-Baselines3's PPO on the batch of pendulums, or Rejax's on gymnax's own. Prints the greedy return."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import tyro

from benchmarks.pendulums import LIMIT, Pendulums

WIDTH, GAMMA, GAE_LAMBDA, EPOCHS, MINIBATCHES = 32, 0.95, 0.9, 8, 4


def stable_baselines3(envs: int, steps: int, rate: float, total: int, seed: int) -> Callable:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    class Batch(VecEnv):
        def reset(self) -> Any:
            return batch.reset(seed=seed)[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            obs, reward, _, truncated, _ = batch.step(self.actions)
            if not truncated.any():
                return obs, reward, truncated, [{}] * envs
            infos = [{"terminal_observation": row, "TimeLimit.truncated": True} for row in obs]
            return batch.reset()[0], reward, truncated, infos

        close = get_attr = set_attr = env_method = env_is_wrapped = lambda *_, **__: [None]  # type: ignore[assignment]

    batch = Pendulums(envs)
    env = VecNormalize(Batch(envs, batch.single_observation_space, batch.single_action_space), gamma=GAMMA)
    sizes: Any = {"n_steps": steps, "batch_size": envs * steps // MINIBATCHES, "n_epochs": EPOCHS}
    sizes |= {"policy_kwargs": {"net_arch": [WIDTH] * 2, "log_std_init": 0.5}, "device": "cpu", "seed": seed}
    model = PPO("MlpPolicy", env, lambda left: rate * max(left, 0), gamma=GAMMA, gae_lambda=GAE_LAMBDA, **sizes)
    model.learn(total)
    return lambda obs: model.predict(env.normalize_obs(obs), deterministic=True)[0]


def rejax(envs: int, steps: int, rate: float, total: int, seed: int) -> Callable:
    import jax
    from rejax import PPO

    sizes = {"num_envs": envs, "num_steps": steps, "num_epochs": EPOCHS, "num_minibatches": MINIBATCHES}
    rest = {"agent_kwargs": {"hidden_layer_sizes": (WIDTH, WIDTH)}, "gamma": GAMMA, "gae_lambda": GAE_LAMBDA}
    rest |= {"normalize_observations": True, "normalize_rewards": True, "ent_coef": 0.0, "max_grad_norm": 0.5}
    lengths = {"total_timesteps": total, "eval_freq": total, "skip_initial_evaluation": True}
    algorithm = PPO.create(env="Pendulum-v1", learning_rate=rate, **sizes, **rest, **lengths)
    state, _ = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)(jax.random.PRNGKey(seed))

    @jax.jit
    def greedy(obs: np.ndarray) -> jax.Array:
        obs = algorithm.normalize_obs(state.obs_rms_state, obs)
        return algorithm.actor.apply(state.actor_ts.params, obs, method="_action_dist").mean()

    return lambda obs: np.asarray(greedy(obs))


def greedy_return(policy: Callable) -> float:
    batch, total = Pendulums(1000), 0.0
    obs, _ = batch.reset(seed=0)
    for _ in range(LIMIT):
        obs, reward, *_ = batch.step(policy(obs))
        total += reward.mean()
    return total


def main(
    library: Literal["stable_baselines3", "rejax"],
    num_envs: int,
    num_steps: int,
    learning_rate: float,
    total_timesteps: int,
    seed: int,
) -> None:
    train = {"stable_baselines3": stable_baselines3, "rejax": rejax}[library]
    print(greedy_return(train(num_envs, num_steps, learning_rate, total_timesteps, seed)))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""A policy's value from logged data alone, by fitted Q evaluation (Le, Voloshin and Yue, 2019)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from utils.buffer import Batch
from utils.columns import switched
from utils.datasets import Dataset
from utils.normalize import normalize

UPDATES, BATCH_SIZE, LEARNING_RATE = 8000, 256, 2e-3
MOST_ROWS, CHUNK = 200_000, 10_000
ENOUGH_STARTS = 20
OUTPUT_UNIT = 10  # in rewards' standard deviations


class Value(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        x = jnp.concatenate([obs, action], axis=-1)
        for _ in range(2):
            x = nn.silu(nn.LayerNorm()(nn.Dense(64)(x)))
        return OUTPUT_UNIT * nn.Dense(1, kernel_init=nn.initializers.zeros)(x).squeeze(-1)


@partial(jax.jit, static_argnames="updates")
def fit(rows: Batch, next_action: Any, limits: Any, gamma: float, starts: tuple, updates: int) -> jax.Array:
    """Regress Q(s, a) on r + gamma Q'(s', `next_action`), and return its mean at `starts`, which are (s, a)."""
    q: Any = Value().apply
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, updates, alpha=0.01))
    # An error shrinks by gamma each time that the target catches up, so it must do so many times 1 / (1 - gamma).
    tau = jnp.clip(10 / (updates * (1 - gamma)), 0.05, 1)

    def update(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        params, target, moments = carry
        picked = jax.random.randint(key, (BATCH_SIZE,), 0, len(rows.reward))
        next_value = jnp.clip(q(target, rows.next_obs[picked], next_action[picked]), *limits)
        goal = rows.reward[picked] + gamma * (1 - rows.terminated[picked]) * next_value
        obs, action = rows.obs[picked], rows.action[picked]
        grads = jax.grad(lambda params: jnp.mean((q(params, obs, action) - goal) ** 2))(params)
        steps, moments = optimizer.update(grads, moments)
        params = optax.apply_updates(params, steps)
        return (params, optax.incremental_update(params, target, tau), moments), None

    params = Value().init(jax.random.PRNGKey(0), *starts)
    keys = jax.random.split(jax.random.PRNGKey(1), updates)
    (params, _, _), _ = jax.lax.scan(update, (params, params, optimizer.init(params)), keys)
    return jnp.clip(q(params, *starts), *limits).mean()


def estimate_values(dataset: Dataset, policy: Callable[[np.ndarray], Any], gamma: float) -> dict[str, float]:
    """The discounted values of `policy`, which takes batches, and of the logging policy, in the rewards' own unit.

    They are means over the episodes' starts, or over all logged states if there are few episodes. No seed enters,
    so the runs of a sweep are judged alike. Only a dataset with a part held out is judged.
    """
    if dataset.held_out is None:
        return {}

    def as_played(obs: np.ndarray) -> np.ndarray:
        return switched(policy(obs), dataset.switches)

    rng, moments = np.random.default_rng(0), dataset.obs_moments()
    rows = dataset.take_of_all(rng, MOST_ROWS)
    starts = dataset.obs[dataset.starts[:: 1 + len(dataset.starts) // CHUNK]]
    starts = starts if len(starts) >= ENOUGH_STARTS else rows.obs[:CHUNK]
    next_action = np.concatenate([as_played(rows.next_obs[at : at + CHUNK]) for at in range(0, len(rows.obs), CHUNK)])

    # The network learns Q - level, where level is the constant that best fits the Bellman equation.
    leak = 1 - gamma * (1 - rows.terminated.astype(np.float64))
    level = rows.reward.mean(dtype=np.float64) / leak.mean()
    rewards = rows.reward - level * leak
    unit = rewards.std() or 1.0
    extremes = np.append(rows.reward, [0.0] * int(rows.terminated.any()))
    limits = (np.array([extremes.min(), extremes.max()], np.float64) / (1 - gamma) - level) / unit
    obs, next_obs, seen = (normalize(moments, values) for values in (rows.obs, rows.next_obs, starts))
    rows = Batch(obs, rows.action, rewards / unit, next_obs, rows.terminated)

    ours = fit(rows, next_action, limits, gamma, (seen, as_played(starts)), UPDATES)
    # With the actions hidden, the same regression gives V of whichever policy made the data.
    blank = np.zeros_like(next_action)
    logged = fit(rows._replace(action=blank), blank, limits, gamma, (seen, 0 * as_played(starts)), UPDATES)
    return {"estimated_value": float(level + unit * ours), "logged_value": float(level + unit * logged)}

"""Running means and variances, as a small tree that lives in a script's state.

They are float64, on the host: in float32, a long run's newest values are too small a share to move the mean.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

CLIP = 10  # standard deviations
SETTLED = 100  # samples, from which on the moments can tell a wild reading


class Moments(NamedTuple):
    samples: Any
    mean: Any
    variance: Any


def init_moments(shape: tuple[int, ...]) -> Moments:
    return Moments(np.zeros(()), np.zeros(shape), np.ones(shape))


def update_moments(moments: Moments, values: Any) -> Moments:
    """Take in one value or a batch of them (Chan et al., 1979). Under `jit`, this is float32."""
    if not isinstance(values, jax.core.Tracer):
        moments, values = Moments(*(np.asarray(part, np.float64) for part in moments)), np.asarray(values)
    deviations = values.reshape(-1, *moments.mean.shape) - moments.mean
    samples = moments.samples + len(deviations)
    share, shift = len(deviations) / samples, deviations.sum(0) / len(deviations)
    variance = (1 - share) * (moments.variance + share * shift**2) + ((deviations - shift) ** 2).sum(0) / samples
    return Moments(samples, moments.mean + share * shift, variance)


def observe(moments: Moments, obs: np.ndarray, earlier: np.ndarray | None = None, live: Any = ...) -> Moments:
    """`update_moments` for observations, of which one wild reading must not blind the policy.

    `obs` is (envs, size), or (steps, envs, size). A step's readings are taken in as if they were at most `CLIP`
    standard deviations out, or so far that they add a tenth to the variance. Until the moments can judge that, they
    are made anew from `obs` and all `earlier` observations. `live` indexes the rows that count.
    """
    steps, obs = len(obs) if obs.ndim == 3 else 1, obs[live].reshape(-1, *moments.mean.shape)
    at_once = max(len(obs) // steps, 1)  # envs of one kind may all fail at the same step
    if moments.samples < max(SETTLED, 3 * at_once) and (earlier is not None or not moments.samples):
        seen = obs if earlier is None else np.concatenate([earlier, obs])
        anew = update_moments(init_moments(moments.mean.shape), seen.clip(*sane_range(seen, at_once)))
        return anew._replace(samples=moments.samples + len(obs))
    mean, variance = np.asarray(moments.mean), np.asarray(moments.variance)
    furthest = max(CLIP, math.sqrt(moments.samples / at_once / 10))
    if np.count_nonzero(abs(obs - mean) > furthest * np.sqrt(variance)):
        reach = furthest * _unit(np.sqrt(variance), mean)
        low, high = mean - reach, mean + reach
        if steps > 2:  # many steps that agree are no glitch
            own_low, own_high = sane_range(obs, at_once)
            low, high = np.minimum(low, own_low), np.maximum(high, own_high)
        obs = obs.clip(low, high)
    return update_moments(moments, obs)


def sane_range(values: np.ndarray, at_once: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For each column: the range of all but its few most extreme rows, and `CLIP` times as much on either side."""
    wild = min(max(math.ceil(math.sqrt(len(values)) / 5), at_once), (len(values) - 1) // 2)
    low, high = np.sort(values, axis=0)[[wild, -1 - wild]].astype(np.float64)
    reach = CLIP * _unit(high - low, low)
    return low - reach, high + reach


def _unit(spread: np.ndarray, level: np.ndarray) -> np.ndarray:
    """What has never varied may yet do so, by about its own size."""
    return np.where(spread > 0, spread, np.maximum(abs(level), 1))


def normalize(moments: Moments | None, values: ArrayLike) -> jax.Array:
    """Standard scores, clipped. Without moments, the values themselves. A row's parts may share moments."""
    if moments is None:
        return jnp.asarray(values)
    if moments.mean.ndim == 1 and np.shape(values)[-1:] > moments.mean.shape:
        parts = jnp.reshape(values, (*np.shape(values)[:-1], -1, moments.mean.size))
        return normalize(moments, parts).reshape(np.shape(values))
    # The floor scales with the value, so it hides a constant's rounding noise in any unit.
    spread = jnp.sqrt(moments.variance) + 1e-6 * jnp.abs(moments.mean) + 1e-12
    return jnp.clip((values - moments.mean) / spread, -CLIP, CLIP)

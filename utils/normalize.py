"""Running means and variances, as a small tree that lives in a script's state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from utils.errors import warn


class Moments(NamedTuple):
    samples: jax.Array
    mean: jax.Array
    variance: jax.Array


def init_moments(shape: tuple[int, ...]) -> Moments:
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))


@jax.jit
def update_moments(moments: Moments, values: ArrayLike) -> Moments:
    """Take in one value or a batch of them (Chan et al., 1979)."""
    values = jnp.reshape(values, (-1, *moments.mean.shape))
    samples = moments.samples + len(values)
    share = len(values) / samples
    shift = values.mean(0) - moments.mean
    variance = (1 - share) * moments.variance + share * values.var(0) + share * (1 - share) * shift**2
    return Moments(samples, moments.mean + share * shift, variance)


def normalize(moments: Moments | None, values: ArrayLike) -> jax.Array:
    """Standard scores, clipped to ±10. Without moments, the values themselves. A row's parts may share moments."""
    if moments is None:
        return jnp.asarray(values)
    if moments.mean.ndim == 1 and np.shape(values)[-1:] > moments.mean.shape:
        parts = jnp.reshape(values, (*np.shape(values)[:-1], -1, moments.mean.size))
        return normalize(moments, parts).reshape(np.shape(values))
    # The floor scales with the value, so it hides a constant's rounding noise in any unit.
    spread = jnp.sqrt(moments.variance) + 1e-6 * jnp.abs(moments.mean) + 1e-12
    return jnp.clip((values - moments.mean) / spread, -10, 10)


def warn_if_badly_scaled(obs: np.ndarray) -> None:
    """`obs` is (steps, features), from an env whose observations are not being normalised."""
    size = np.sqrt(np.square(obs[:: 1 + len(obs) // 2000], dtype=np.float64).mean(0))
    if size.max() > 100 or 0 < size.max() < 1e-3:
        warn(
            f"observations are badly scaled (the largest, number {size.argmax()}, is about {size.max():.3g}), "
            "so the policy may not learn; add --normalize-obs"
        )

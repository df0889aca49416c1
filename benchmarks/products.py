"""Prints the float32 operations per second of chained 256x256 products: the ceiling for TD3's update."""

import time

import jax
import jax.numpy as jnp

PRODUCTS, SIZE = 64, 256


@jax.jit
def chain(x: jax.Array, weights: jax.Array) -> jax.Array:
    for _ in range(PRODUCTS):
        x = x @ weights
    return x


def main() -> None:
    x, weights = jnp.ones((SIZE, SIZE)), jnp.full((SIZE, SIZE), 1 / SIZE)
    chain(x, weights).block_until_ready()
    calls, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 2:
        chain(x, weights).block_until_ready()
        calls += 1
    print(calls * PRODUCTS * 2 * SIZE**3 / seconds)


if __name__ == "__main__":
    main()

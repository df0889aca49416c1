"""Refuses sizes that cannot fit. The system hands out pages as they are written, so such a run would die hours in."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from envs.machine import usable_memory, used_memory
from utils.errors import UserError
from utils.ranges import flag
from utils.run_flags import run_flags

SMALLEST_ENV = 50_000  # bytes, most of them its random generators


def check_room(needs: Mapping[str, float]) -> None:
    """`needs` has the bytes that are yet to be taken, by the flag that asks for them."""
    needed, limit = used_memory() + sum(needs.values()), usable_memory()
    if needed > limit:
        raise UserError(
            f"this run needs at least {needed / 1e9:,.1f} GB of memory, and may use {limit / 1e9:,.1f} GB; "
            f"lower {max(needs, key=needs.__getitem__)}"
        )


def check_sizes(args: Any, obs_size: int, action_size: int) -> None:
    """Lower bounds, in float32, from whichever of the usual flags `args` has."""
    flags = vars(run_flags(args))
    layers = "hidden_dims" if "hidden_dims" in flags else "hidden_sizes"
    hidden, row = flags.get(layers, ()), 2 * obs_size + action_size + 2
    weights = sum(inputs * outputs for inputs, outputs in pairwise((obs_size, *hidden, action_size)))
    rollout = flags["num_envs"] * flags.get("num_steps", 0)
    needs = {
        "--num-envs": flags["num_envs"] * SMALLEST_ENV,
        "--workers": flags["workers"] * (flags["workers"] > 1) * used_memory() / 2,  # the rest is shared libraries
        "--num-envs or --num-steps": 4 * rollout * (2 * row + max(hidden, default=0)),
        "--buffer-size": 4 * min(flags.get("buffer_size", 0), flags["total_timesteps"]) * row,
        "--batch-size": 4 * flags.get("batch_size", 0) * (row + 4 * sum(hidden)),  # two critics, forwards and back
        flag(layers): 4 * weights * 2 * 4,  # two networks, each with its gradient and Adam's two moments
    }
    check_room(needs)

"""Refuses sizes that cannot fit. The system hands out pages as they are written, so such a run would die hours in."""

from collections.abc import Mapping
from itertools import pairwise

from utils.errors import UserError
from utils.flags import RunArgs
from utils.machine import usable_memory, used_memory
from utils.ranges import Role, flag, with_role

SMALLEST_ENV = 50_000  # bytes, most of them its random generators


def check_room(needs: Mapping[str, float]) -> None:
    """`needs` has the bytes that are yet to be taken, by the flag that asks for them."""
    needed, limit = used_memory() + sum(needs.values()), usable_memory()
    if needed > limit:
        raise UserError(
            f"this run needs at least {needed / 1e9:,.1f} GB of memory, and may use {limit / 1e9:,.1f} GB; "
            f"lower {max(needs, key=needs.__getitem__)}"
        )


def check_sizes(args: RunArgs, obs_size: int, action_size: int) -> None:
    """Lower bounds, in float32, from the flags whose types say that they take memory."""

    def sizes(role: Role) -> dict:
        return {flag(name): size for name in with_role(type(args), role) if (size := getattr(args, name))}

    needs: dict[str, float] = {"--num-envs": args.num_envs * SMALLEST_ENV}
    if args.workers > 1:
        needs["--workers"] = args.workers * used_memory() / 2  # the rest is shared libraries
    row, hidden = 2 * obs_size + action_size + 2, max(sizes(Role.WIDTHS).values(), key=sum, default=())
    for name, widths in sizes(Role.WIDTHS).items():
        weights = sum(inputs * outputs for inputs, outputs in pairwise((obs_size, *widths, action_size)))
        needs[name] = 4 * weights * 2 * 4  # two networks, each with its gradient and Adam's two moments
    for name, steps in sizes(Role.ROLLOUT).items():
        needs[f"--num-envs or {name}"] = 4 * args.num_envs * steps * (2 * row + max(hidden, default=0))
    for name, rows in sizes(Role.BUFFER).items():
        needs[name] = 4 * min(rows, args.total_timesteps) * row
    for name, rows in sizes(Role.BATCH).items():
        needs[name] = 4 * rows * (row + 4 * sum(hidden))  # two networks, forwards and back
    check_room(needs)

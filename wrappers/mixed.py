"""Any mix of choices and numbers as one row of actions, and the mask of allowed choices as part of the observation."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils.columns import entries
from utils.errors import EnvFault, UserError
from wrappers.spaces import (
    Shape,
    TakesBatches,
    check_bounded,
    checked_reset,
    leaves,
    parts_of,
    scaled_in_graph,
    unit_scaling,
)

MOST_PARTS, MOST_CHOICES = 100, 10_000
MASK, METHOD = "action_mask", "action_masks"


@dataclass(frozen=True)
class Layout:
    """A row has one choice for each of P discrete parts, counted from 0, and then D parameters in [-1, 1]."""

    parts: tuple[int, ...]  # the choices of each part, K in all. A space of numbers alone has one part of one choice.
    owners: np.ndarray  # (D,): which of the K choices uses each parameter, or K if all share it
    masked: bool = False  # whether the observation ends with K numbers, which are 0 for a forbidden choice

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.parts[:-1]])

    @property
    def is_exclusive(self) -> bool:
        """Whether it is one choice, whose values each have parameters of their own."""
        return len(self.parts) == 1 < self.parts[0] and self.owners.size > 0 and bool(self.owners.max() < self.parts[0])

    def best(self, scores: np.ndarray) -> np.ndarray:
        """From (..., K) to the highest of each part, (..., P)."""
        return np.stack(
            [scores[..., at : at + n].argmax(-1) for at, n in zip(self.starts, self.parts, strict=True)], -1
        )

    def uniform(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each observation, a row drawn from all that is allowed."""
        allowed = obs[:, -sum(self.parts) :] if self.masked else np.ones((len(obs), sum(self.parts)))
        counts = [part.cumsum(1).astype(int) for part in np.split(allowed, self.starts[1:], axis=1)]
        choices = [(count <= rng.integers(count[:, -1:])).sum(1) for count in counts]
        return np.column_stack([*choices, rng.uniform(-1, 1, (len(obs), len(self.owners)))])


def choices_of(space: Any) -> list[int]:
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    raise UserError(f"actions may mix Discrete, MultiDiscrete, MultiBinary and bounded Box, but the env's have {space}")


def own_boxes(space: gym.Space, path: tuple = ()) -> Iterator[tuple[tuple, tuple[tuple, int]]]:
    """The path of each Box that belongs to one value of a choice, with that choice's path and the value."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return
    inner = entries(space)
    for key, choice in inner.items():
        yield from own_boxes(choice, (*path, key))
        if not isinstance(choice, spaces.Discrete):
            continue
        rest = {(*path, other): part for other, part in inner.items() if other != key}
        nested = [(place, part) for place, part in rest.items() if isinstance(part, spaces.Tuple)]
        if len(rest) == len(nested) == 1:
            rest = {(*nested[0][0], index): part for index, part in enumerate(nested[0][1])}
        elif key != 0:  # a Dict's keys say nothing of which Box goes with which value
            rest = {}
        if len(rest) == choice.n and all(isinstance(part, spaces.Box) for part in rest.values()):
            yield from ((place, ((*path, key), value)) for value, place in enumerate(rest))


def assembler(space: gym.Space, places: Mapping[tuple, int], path: tuple = ()) -> Callable[[list], Any]:
    """The function that builds a value of `space` from a list, in which each leaf has its place."""
    if path in places:
        return itemgetter(places[path])
    keys = list(entries(space))  # type: ignore[arg-type]
    if isinstance(space, spaces.Tuple) and len(keys) > 1 and all((*path, key) in places for key in keys):
        return itemgetter(*(places[(*path, key)] for key in keys))  # a thousand Boxes in one call
    inner = {key: assembler(space[key], places, (*path, key)) for key in keys}  # type: ignore[index]
    if isinstance(space, spaces.Dict):
        return lambda values: {key: build(values) for key, build in inner.items()}
    return lambda values: tuple(build(values) for build in inner.values())


def stacked(boxes: list[spaces.Box]) -> list[spaces.Box]:
    """Each run of Boxes of one shape and type as one Box, with a further first axis."""
    runs = [list(run) for _, run in groupby(boxes, lambda box: (box.shape, box.dtype))]
    return [
        spaces.Box(np.stack([b.low for b in run]), np.stack([b.high for b in run]), dtype=run[0].dtype) for run in runs
    ]  # type: ignore[arg-type]


class ActionRow(gym.ActionWrapper, TakesBatches):
    """Takes a row as `layout` has it, and gives the env an action in its own form. It does not clip."""

    scales_actions = True

    def __init__(self, env: gym.Env, masked: bool = False) -> None:
        super().__init__(env)
        self.leaves = leaves(env.action_space)
        sizes = {path: choices_of(leaf) for path, leaf in self.leaves.items()}
        parts = [size for own in sizes.values() for size in own]
        if len(parts) > MOST_PARTS or sum(parts) > MOST_CHOICES:
            raise UserError(
                f"the actions have {len(parts):,} discrete parts with {sum(parts):,} values in all, "
                f"and the limits are {MOST_PARTS} and {MOST_CHOICES:,}"
            )
        self.boxes = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, spaces.Box)}
        self.has_choices, parts = bool(parts), parts or [1]
        self.owned, self.blocks = dict(own_boxes(env.action_space)), stacked(list(self.boxes.values()))
        first_column = dict(zip(sizes, np.cumsum([0, *map(sum, sizes.values())]), strict=False)) | {None: sum(parts)}
        owners = []
        for path, box in self.boxes.items():
            check_bounded(box)
            choice, value = self.owned.get(path, (None, 0))
            owners += [first_column[choice] + value] * box.low.size
        self.layout = Layout(tuple(parts), np.array(owners, int), masked)

        self.choices = {path: leaf for path, leaf in self.leaves.items() if path not in self.boxes}
        widths = [len(sizes[path]) for path in self.choices] + [block.low.size for block in self.blocks]
        ends = np.cumsum(widths, dtype=int) + (not self.has_choices)
        slices = [slice(end - width, end) for width, end in zip(widths, ends.tolist(), strict=True)]
        self.choice_slices, self.block_slices = slices[: len(self.choices)], slices[len(self.choices) :]
        self.scales = list(map(unit_scaling, self.blocks))
        self.assemble = assembler(env.action_space, {path: at for at, path in enumerate(self.choices | self.boxes)})
        low, high = [0] * len(parts) + [-1] * len(owners), [size - 1 for size in parts] + [1] * len(owners)
        self.action_space = spaces.Box(np.array(low, np.float32), np.array(high, np.float32))

    def action(self, action: Any, batch: Shape = ()) -> Any:
        values = []
        for leaf, place in zip(self.choices.values(), self.choice_slices, strict=True):
            chosen = (action[..., place].reshape(batch + leaf.shape) + getattr(leaf, "start", 0)).astype(leaf.dtype)
            values.append(int(chosen) if isinstance(leaf, spaces.Discrete) and not batch else chosen)
        for scale, place in zip(self.scales, self.block_slices, strict=True):
            block = scale(action[..., place], batch).swapaxes(0, len(batch))
            values += list(block) if block.ndim > 1 else map(np.array, block)
        return self.assemble(values)

    def reading(self) -> str:
        """How the space was read, in words."""
        shared = sum(box.low.size for path, box in self.boxes.items() if path not in self.owned)
        own = [str(box.low.size) for path, box in self.boxes.items() if path in self.owned]
        words = [f"a choice of {size}" for size in self.layout.parts if self.has_choices]
        words = words if len(words) < 2 else [f"{len(words)} choices, of {', '.join(map(str, self.layout.parts))}"]
        if own:
            listed = own if len(own) <= 10 else [*own[:3], "..."]
            words.append(f"parameters for each value ({', '.join(listed)})")
        if shared:
            words.append(f"{shared} number(s) that all choices share" if self.has_choices else f"{shared} number(s)")
        return f"actions: {'; '.join(words)}"

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        starts = [
            at
            for leaf in self.choices.values()
            for at in np.ravel(getattr(leaf, "start", np.zeros(leaf.shape))).tolist()
        ]

        def graph(obs: Any) -> tuple:
            rows = policy(obs)
            chosen = xp.asarray(rows[:, : len(starts)] + xp.asarray(np.array(starts, np.float32)), dtype=xp.int32)
            blocks = zip(self.blocks, self.block_slices, strict=True)
            parts = [scaled_in_graph(block, rows[:, place], xp) for block, place in blocks]
            numbers = (xp.concatenate(parts, axis=1),) if parts else ()
            return (chosen[:, 0] if len(starts) == 1 else chosen, *numbers) if starts else numbers

        return graph


def _numbers(mask: Any, batch: Shape) -> np.ndarray:
    """A mask that may be nested, as (*batch, numbers)."""
    is_nested = isinstance(mask, tuple | list)
    if batch and (getattr(mask, "dtype", None) == np.dtype(object) or (is_nested and np.ndim(mask[0]) == 1)):
        rows = [_numbers(row, ()) for row in mask]  # env by env, where a part's mask would have two axes
        mask = np.array([row if row.size else np.ones_like(max(rows, key=len)) for row in rows])
    elif is_nested:
        return np.concatenate([np.zeros((*batch, 0)), *(_numbers(part, batch) for part in mask)], -1)
    if mask is None:
        return np.zeros((*batch, 0))
    if np.shape(mask)[: len(batch)] != batch:
        raise EnvFault(f"the batch's {MASK} must have a row for each env, but has the shape {np.shape(mask)}")
    return np.reshape(mask, (*batch, -1))


class ActionMask(gym.Wrapper, TakesBatches):
    """Ends each observation with the allowed choices: the env's `action_mask`, or all where it gives none.

    With `mask_method`, an env that has `action_masks()` is asked where it gives none.
    """

    def __init__(self, env: gym.Env, layout: Layout, mask_method: bool = False) -> None:
        super().__init__(env)
        self.ask = env.get_wrapper_attr(METHOD) if mask_method and env.has_wrapper_attr(METHOD) else None
        self.mask_method = mask_method
        self.needs_mask = False  # for a loaded policy, which must not take a missing mask for a free choice
        self.starts, self.all_allowed = layout.starts, np.ones(sum(layout.parts), np.float32)
        self.is_observed = isinstance(env.observation_space, spaces.Dict) and MASK in env.observation_space.spaces
        self.reads_info = False  # until a mask has come that way
        parts = [("observation", env.observation_space), (MASK, spaces.Box(0, 1, self.all_allowed.shape))]
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return self.observation_with(obs, self.asked(info or {})), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        told = (info or {}) if terminated else self.asked(info or {})
        return self.observation_with(obs, told, terminated or truncated), reward, terminated, truncated, info

    def ask_of(self, stack: list[Any]) -> None:
        """From now on, the masks are those of a batch, whose layers `stack` has."""

        def refuse() -> None:
            raise EnvFault(f"the single env has {METHOD}(), so its batch needs that too, or an {MASK} in its info")

        methods = (getattr(layer, METHOD) for layer in stack if hasattr(layer, METHOD))
        self.ask = next(methods, self.ask and refuse) if self.mask_method else None

    def asked(self, info: dict[str, Any]) -> dict[str, Any]:
        return {MASK: self.ask()} if self.ask and not self.is_observed and info.get(MASK) is None else info

    def observation_with(
        self, obs: Any, info: Mapping[str, Any] | None, ended: Any = False, batch: Shape = ()
    ) -> dict[str, Any]:
        mask = obs[MASK] if self.is_observed else (info or {}).get(MASK)
        everything = np.broadcast_to(self.all_allowed, batch + self.all_allowed.shape) if batch else self.all_allowed
        if mask is None and self.needs_mask:
            raise UserError(
                f"this policy needs the env's {MASK}, so call it as policy(obs, info=info), "
                f'or with info={{"{MASK}": env.unwrapped.{METHOD}()}}'
            )
        if mask is None:
            return {"observation": obs, MASK: everything}
        self.reads_info = not self.is_observed
        if isinstance(mask, Mapping) and isinstance(self.action_space, spaces.Dict):
            mask = tuple(mask.get(key) for key in self.action_space)
        allowed = _numbers(mask, batch)
        if allowed.shape != everything.shape or not ((allowed == 0) | (allowed == 1)).all():
            raise EnvFault(
                f"the env's {MASK} must have a 0 or a 1 for each value of each discrete part, "
                f"{self.all_allowed.size} in all, but is {np.array2string(allowed, threshold=20).replace(chr(10), '')}"
            )
        is_given = (info or {}).get(f"_{MASK}", np.True_) if batch and not self.is_observed else np.True_
        has_a_choice = np.add.reduceat(allowed, self.starts, -1).all(-1)
        if (is_given & ~has_a_choice & ~np.asarray(ended, bool)).any():
            raise EnvFault(f"the env's {MASK} allows no choice, though the episode goes on")
        allowed = np.where(np.expand_dims(is_given & has_a_choice, -1), allowed, everything)
        return {"observation": obs, MASK: allowed}

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        def graph(obs: Any) -> Any:
            ones = xp.ones_like(obs[:, :1]) * xp.asarray(self.all_allowed)
            mask = obs[:, parts_of(self.env.observation_space)[MASK]] if self.is_observed else ones
            return policy(xp.concatenate([obs, mask], axis=1))

        return graph


def mixed_wrappers(env: gym.Env, masked: bool = False, mask_method: bool = False) -> gym.Env:
    """The `wrap` of `make_env` for any mix of choices and numbers. The wrapped env has a `layout`."""
    row = ActionRow(env)
    return ActionRow(ActionMask(env, row.layout, mask_method), masked=True) if masked and row.has_choices else row

"""Any mix of choices and numbers as one row of actions, and the mask of allowed choices as part of the observation."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils.columns import entries
from utils.errors import EnvFault, UserError
from wrappers.spaces import check_bounded, checked_reset, leaves, parts_of, scaled_in_graph, unit_scaling

MOST_PARTS, MOST_CHOICES = 100, 10_000
MASK, METHOD = "action_mask", "action_masks"


@dataclass(frozen=True)
class Layout:
    """A row has one choice for each of P discrete parts, counted from 0, and then D parameters in [-1, 1]."""

    parts: tuple[int, ...]  # the choices of each part, K in all. A space of numbers alone has one part of one choice.
    owner: np.ndarray  # (D, K): 1 where a choice uses a parameter. Every choice of the first part uses a shared one.
    masked: bool = False  # whether the observation ends with K numbers, which are 0 for a forbidden choice

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.parts[:-1]])

    @property
    def is_exclusive(self) -> bool:
        """Whether it is one choice, whose values each have parameters of their own."""
        return len(self.parts) == 1 < self.parts[0] and self.owner.size > 0 and bool((self.owner.sum(1) == 1).all())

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
        return np.column_stack([*choices, rng.uniform(-1, 1, (len(obs), len(self.owner)))])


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
        rest = {(*path, other): part for other, part in inner.items() if other != key}
        nested = [(place, part) for place, part in rest.items() if isinstance(part, spaces.Tuple)]
        if len(rest) == len(nested) == 1:
            rest = {(*nested[0][0], index): part for index, part in enumerate(nested[0][1])}
        elif key != 0:  # a Dict's keys say nothing of which Box goes with which value
            rest = {}
        has_one_each = isinstance(choice, spaces.Discrete) and len(rest) == choice.n
        if has_one_each and all(isinstance(part, spaces.Box) for part in rest.values()):
            yield from ((place, ((*path, key), value)) for value, place in enumerate(rest))
        yield from own_boxes(choice, (*path, key))


def assembled(space: gym.Space, values: Iterator[Any]) -> Any:
    """A value of `space`, from those of its leaves."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return next(values)
    inner = {key: assembled(part, values) for key, part in entries(space).items()}
    return inner if isinstance(space, spaces.Dict) else tuple(inner.values())


class ActionRow(gym.ActionWrapper):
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
        self.owned, columns = dict(own_boxes(env.action_space)), np.arange(sum(parts))
        first_column = dict(zip(sizes, np.cumsum([0, *map(sum, sizes.values())]), strict=False))
        owner = []
        for path, box in self.boxes.items():
            check_bounded(box)
            choice, value = self.owned.get(path, (None, 0))
            owner += [columns < parts[0] if choice is None else columns == first_column[choice] + value] * box.low.size
        self.layout = Layout(tuple(parts), np.reshape(owner, (len(owner), len(columns))), masked)

        self.scales = {path: unit_scaling(box) for path, box in self.boxes.items()}
        widths = {path: len(own) for path, own in sizes.items() if own}
        widths |= {path: box.low.size for path, box in self.boxes.items()}
        ends = np.cumsum(list(widths.values())) + (not self.has_choices)
        self.slices = {path: slice(end - widths[path], end) for path, end in zip(widths, ends.tolist(), strict=True)}
        low, high = [0] * len(parts) + [-1] * len(owner), [size - 1 for size in parts] + [1] * len(owner)
        self.action_space = spaces.Box(np.array(low, np.float32), np.array(high, np.float32))

    def action(self, action: Any) -> Any:
        return assembled(self.env.action_space, (self._value(path, action[self.slices[path]]) for path in self.leaves))

    def reading(self) -> str:
        """How the space was read, in words."""
        shared = sum(box.low.size for path, box in self.boxes.items() if path not in self.owned)
        own = [str(box.low.size) for path, box in self.boxes.items() if path in self.owned]
        words = [f"a choice of {size}" for size in self.layout.parts if self.has_choices]
        words = words if len(words) < 2 else [f"{len(words)} choices, of {', '.join(map(str, self.layout.parts))}"]
        if own:
            words.append(f"parameters for each value ({', '.join(own)})")
        if shared:
            words.append(f"{shared} number(s) that all choices share" if self.has_choices else f"{shared} number(s)")
        return f"actions: {'; '.join(words)}"

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        choices = [leaf for path, leaf in self.leaves.items() if path not in self.boxes]
        starts = [at for leaf in choices for at in np.ravel(getattr(leaf, "start", np.zeros(leaf.shape))).tolist()]

        def graph(obs: Any) -> tuple:
            rows = policy(obs)
            chosen = xp.asarray(rows[:, : len(starts)] + xp.asarray(np.array(starts, np.float32)), dtype=xp.int32)
            parts = [scaled_in_graph(box, rows[:, self.slices[path]], xp) for path, box in self.boxes.items()]
            numbers = (xp.concatenate(parts, axis=1),) if parts else ()
            return (chosen[:, 0] if len(starts) == 1 else chosen, *numbers) if starts else numbers

        return graph

    def _value(self, path: tuple, part: Any) -> Any:
        leaf: Any = self.leaves[path]
        if path in self.scales:
            return self.scales[path](part)
        if isinstance(leaf, spaces.Discrete):
            return int(leaf.start + part[0])
        return (np.reshape(part, leaf.shape) + getattr(leaf, "start", 0)).astype(leaf.dtype)


def _numbers(mask: Any) -> list:
    if isinstance(mask, tuple | list):
        return [number for part in mask for number in _numbers(part)]
    return [] if mask is None else np.ravel(mask).tolist()


class ActionMask(gym.Wrapper):
    """Ends each observation with the allowed choices: the env's `action_mask`, or all where it gives none.

    With `mask_method`, an env that has `action_masks()` is asked where it gives none.
    """

    def __init__(self, env: gym.Env, layout: Layout, mask_method: bool = False) -> None:
        super().__init__(env)
        self.ask = env.get_wrapper_attr(METHOD) if mask_method and env.has_wrapper_attr(METHOD) else None
        self.needs_mask = False  # for a loaded policy, which must not take a missing mask for a free choice
        self.starts, self.all_allowed = layout.starts, np.ones(sum(layout.parts), np.float32)
        self.is_observed = isinstance(env.observation_space, spaces.Dict) and MASK in env.observation_space.spaces
        self.reads_info = False  # until a mask has come that way
        parts = [("observation", env.observation_space), (MASK, spaces.Box(0, 1, self.all_allowed.shape))]
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return self.observation_with(obs, self._asked(info or {})), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        told = (info or {}) if terminated else self._asked(info or {})
        return self.observation_with(obs, told, terminated or truncated), reward, terminated, truncated, info

    def _asked(self, info: dict[str, Any]) -> dict[str, Any]:
        return {MASK: self.ask()} if self.ask and not self.is_observed and info.get(MASK) is None else info

    def observation_with(self, obs: Any, info: Mapping[str, Any] | None, ended: bool = False) -> dict[str, Any]:
        mask = obs[MASK] if self.is_observed else (info or {}).get(MASK)
        if mask is None and self.needs_mask:
            raise UserError(
                f"this policy needs the env's {MASK}, so call it as policy(obs, info=info), "
                f'or with info={{"{MASK}": env.unwrapped.{METHOD}()}}'
            )
        if mask is None:
            return {"observation": obs, MASK: self.all_allowed}
        self.reads_info = not self.is_observed
        if isinstance(mask, Mapping) and isinstance(self.action_space, spaces.Dict):
            mask = [mask.get(key) for key in self.action_space]
        allowed = np.array(_numbers(mask))
        if allowed.shape != self.all_allowed.shape or not np.isin(allowed, (0, 1)).all():
            raise EnvFault(
                f"the env's {MASK} must have a 0 or a 1 for each value of each discrete part, "
                f"{self.all_allowed.size} in all, but is {allowed.tolist()}"
            )
        if not np.add.reduceat(allowed, self.starts).all():
            if not ended:
                raise EnvFault(f"the env's {MASK}, {allowed.tolist()}, allows no choice, though the episode goes on")
            allowed = self.all_allowed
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

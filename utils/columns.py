"""The names and kinds of the numbers in a flat observation or action, by which a log meets an env."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class LogColumns(NamedTuple):
    """What a policy that was learnt from a log takes and gives."""

    observation_names: Sequence[str] = ()  # in the policy's order
    action_names: Sequence[str] = ()
    switches: Sequence[int] = ()  # places of the actions that are only ever at one of their bounds


def entries(space: spaces.Dict | spaces.Tuple) -> dict[Any, gym.Space]:
    return dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def names_in(space: gym.Space, name: str, one_hot: bool = True) -> list[str]:
    """A name for each number of a flattened value."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [each for key, part in entries(space).items() for each in names_in(part, f"{name}.{key}", one_hot)]
    size = spaces.flatdim(space) if one_hot else math.prod(space.shape or ())
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]


def keys_in(space: gym.Space) -> list[str]:
    """`names_in` for a Dict, as `level` or `arm.angle[0]`. The numbers of any other space have no names."""
    return [name[1:] for name in names_in(space, "")] if isinstance(space, spaces.Dict) else []


def places_of(names: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """None unless each name has a place of its own. Letter case does not count."""
    folded = [name.casefold() for name in known]
    if not all(name in known or folded.count(name.casefold()) == 1 for name in names):
        return None
    places = [known.index(name) if name in known else folded.index(name.casefold()) for name in names]
    return places if len(set(places)) == len(places) else None


def switched(action: Any, switches: Sequence[int], xp: Any = np) -> Any:
    """Actions in [-1, 1], with each switch at its nearer end."""
    if not len(switches):
        return action
    return xp.where(np.isin(np.arange(action.shape[-1]), switches), xp.where(action > 0, 1.0, -1.0), action)

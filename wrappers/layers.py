"""The one walk over an env's layers, and what a layer remembers."""

import inspect
import zlib
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorWrapper

from utils.archive import has_state_dict
from utils.generators import state_of

# These remember nothing that changes a step, or else what is saved for them.
UNDERSTOOD: set[type] = {wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker}
UNDERSTOOD |= {wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics}
OURS = (f"{__package__}.", "onefile_envs.")
NOT_MEMORY = ("env", "_cached_spec", "_saved_kwargs", "_metadata", "out")  # a vector wrapper fills `out` at each step


def layers(env: Any, above: gym.Env | None = None) -> list[Any]:
    """From `env` inwards: to the innermost env, or just the wrappers above the given layer."""
    found = []
    while env is not above:
        found.append(env)
        if not isinstance(env, (gym.Wrapper, VectorWrapper)):
            break
        env = env.env
    return found


def named_wrappers(env: Any) -> dict[str, Any]:
    """By class and count from the inside, so that a wrapper that is added later renames few others."""
    seen: Counter[str] = Counter()
    named = {}
    for layer in reversed(layers(env)[:-1]):
        name = type(layer).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = layer
    return named


def is_foreign(layer: Any) -> bool:
    """Whether it is neither this project's nor Gymnasium's."""
    return not type(layer).__module__.startswith((*OURS, "gymnasium."))


def may_remember(layer: Any) -> bool:
    """Whether a wrapper could hold something that is not saved."""
    is_ours = type(layer).__module__.startswith(OURS)
    return not (has_state_dict(layer) or is_ours or type(layer) in UNDERSTOOD)


def may_draw_globally(layer: Any) -> bool:
    """Whether it could use a global random generator. Our layers and Gymnasium's envs keep to `np_random`."""
    is_known = type(layer).__module__.startswith((*OURS, "gymnasium.envs."))
    return not (is_known or type(layer) in UNDERSTOOD)


def wrapper_states(env: Any) -> dict[str, Any]:
    return {
        name: layer.state_dict() if has_state_dict(layer) else layer._elapsed_steps
        for name, layer in named_wrappers(env).items()
        if has_state_dict(layer) or isinstance(layer, wrappers.TimeLimit)
    }


def load_wrapper_states(env: Any, saved: dict[str, Any]) -> None:
    for name, layer in named_wrappers(env).items():
        if name in saved and has_state_dict(layer):
            layer.load_state_dict(saved[name])
        elif name in saved:
            layer._elapsed_steps = saved[name]


def fingerprints(env: Any) -> dict[str, int]:
    """A checksum of each attribute of each wrapper that may remember. They show whether a resume rebuilt them."""
    return {
        f"{name}.{attribute}": zlib.crc32(_contents(value, depth=4))
        for name, layer in named_wrappers(env).items()
        if may_remember(layer)
        for attribute, value in vars(layer).items()
        if attribute not in NOT_MEMORY
    }


def _contents(value: Any, depth: int) -> bytes:
    if hasattr(type(value), "__array__"):
        with suppress(TypeError, RuntimeError):  # a tensor on a GPU, or with a gradient
            if not (array := np.asarray(value)).dtype.hasobject:
                return array.tobytes()
    if isinstance(value, int | float | str | bytes):
        return repr(value).encode()
    if not depth or isinstance(value, gym.Env | gym.Space | type | ModuleType):
        return b""
    if isinstance(value, FunctionType):
        value = inspect.getclosurevars(value).nonlocals
    if isinstance(value, np.random.Generator | np.random.RandomState):
        value = state_of(value)
    if isinstance(value, set | frozenset):
        return b",".join(sorted(_contents(item, depth - 1) for item in value))
    if not isinstance(value, list | tuple | deque):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items()
        return b",".join(_contents(key, depth - 1) + _contents(item, depth - 1) for key, item in value)
    return b",".join(_contents(item, depth - 1) for item in value)

"""Turns a value that was given from Python, or read from JSON, into one that a flag can hold, hash and store."""

import math
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np

from utils.env_arguments import spell_env, spell_pair, spell_wrapper
from utils.errors import UserError
from utils.ranges import Range, flag


def as_flag(name: str, value: Any, told: list[Any]) -> Any:
    """`told` has the parts of the flag's type."""
    if name == "env_id":
        return spell_env(value)
    if name == "env_kwargs" and isinstance(value, Mapping):
        return tuple(spell_pair(*pair) for pair in value.items())
    if name == "wrappers":
        return tuple(map(spell_wrapper, _as_tuple(value)))
    if value is None:
        return None
    if any(get_origin(part) is tuple for part in told):
        return tuple(_single(name, item, told) for item in _as_tuple(value))
    return _single(name, value, told)


def _as_tuple(value: Any) -> tuple:
    return tuple(value) if isinstance(value, list | tuple | np.ndarray) else (value,)


def _single(name: str, value: Any, told: list[Any]) -> Any:
    kinds = [part for part in told if isinstance(part, type)]
    if isinstance(value, list):
        return tuple(_single(name, item, told) for item in value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and int in kinds and float not in kinds:
        if not value.is_integer():
            raise UserError(f"{flag(name)} takes a whole number, not {value}")
        value = int(value)
    if isinstance(value, Path) and Path not in kinds:
        value = str(value)
    if isinstance(value, str) and str not in kinds:  # a path or a member of an enum is stored as its `str`
        members = {str(member): member for kind in kinds if issubclass(kind, Enum) for member in kind}
        value = Path(value) if Path in kinds else members.get(value, value)

    choices = [choice for part in told if get_origin(part) is Literal for choice in get_args(part)]
    if choices and not set(kinds) - {type(None)} and value not in choices:
        raise UserError(f"{flag(name)} must be one of {', '.join(map(str, choices))}, not {value!r}")
    for limits in (part for part in told if isinstance(part, Range)):
        if not (isinstance(value, int | float) and limits.low <= value <= limits.high and abs(value) != math.inf):
            raise UserError(f"{flag(name)} must be {limits.words}, not {value!r}")
    return value

"""The text of `--env-id`, `--env-kwargs` and `--wrappers`. Values are literals: nothing is evaluated."""

import ast
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from utils.errors import UserError

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
WORDS = BOOLEANS | {"inf": math.inf, "infinity": math.inf, "nan": math.nan, "null": None}
CONSTRUCTORS: dict[str, Any] = {"array": np.array, "Path": Path}
UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
LARGEST_ARRAY = 10_000  # that is stored as text


class Unstored(str):
    """Text that stands in a flag for a Python object, which only this process has."""

    value: Any


def _unstored(value: Any, prefix: str = "") -> Unstored:
    text = Unstored(f"{prefix}<python {getattr(value, '__name__', type(value).__name__)}>")
    text.value = value
    return text


def refuse_lost(text: str) -> None:
    if re.fullmatch(r"(\w+=)?<python .*>", text) and not isinstance(text, Unstored):
        raise UserError(f"{text} could not be stored; give it again from Python, to load_policy or in Args")


def _is_importable(value: Any, base: Any) -> bool:
    is_class = isinstance(value, type) and issubclass(value, base) and value.__module__ != "__main__"
    return is_class and getattr(sys.modules.get(value.__module__), value.__name__, None) is value


def spell_env(env: Any) -> str:
    """An id, a class or a function that makes an env."""
    if isinstance(env, str):
        return env
    if not callable(env):
        raise UserError(f"env_id takes an id, a class or a function that makes an env, not a {type(env).__name__}")
    return (
        f"{env.__module__}:{env.__name__}()" if _is_importable(env, gym.Env | gym.vector.VectorEnv) else _unstored(env)
    )


def spell_wrapper(wrapper: Any) -> str:
    if isinstance(wrapper, str):
        return wrapper
    if not _is_importable(wrapper, gym.Wrapper | gym.vector.VectorWrapper):
        return _unstored(wrapper)
    is_gymnasiums = getattr(gym.wrappers, wrapper.__name__, None) is wrapper
    return wrapper.__name__ if is_gymnasiums else f"{wrapper.__module__}:{wrapper.__name__}"


def spell_pair(key: str, value: Any) -> str:
    try:
        return f"{key}={_spelt(value)}"
    except TypeError:
        return _unstored(value, prefix=f"{key}=")


def _spelt(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and 0 < value.size <= LARGEST_ARRAY:
        return f"array({value.tolist()!r}, {value.dtype.name!r})"
    if isinstance(value, np.generic):
        return _spelt(value.item())
    if isinstance(value, Path):
        return f"Path({str(value)!r})"
    if type(value) is dict:
        return "{" + ", ".join(f"{_spelt(key)}: {_spelt(item)}" for key, item in value.items()) + "}"
    if type(value) is list:
        return f"[{', '.join(map(_spelt, value))}]"
    if type(value) is tuple:
        return f"({''.join(f'{_spelt(item)}, ' for item in value)})"
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    raise TypeError(type(value))


def literal(text: str) -> Any:
    """The JSON or Python value that `text` spells, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(*UNREADABLE):
            return parse(text)
    return text


class WrapperSpec(NamedTuple):
    module: str  # empty for one of Gymnasium's
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]


class SpellWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(WORDS[node.id.lower()]) if node.id.lower() in WORDS else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        make = CONSTRUCTORS.get(node.func.id) if isinstance(node.func, ast.Name) and not node.keywords else None
        return ast.Constant(make(*map(_literal, node.args))) if make else node


def parse_pairs(pairs: Sequence[str], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The keyword arguments that `--env-kwargs` stands for. The env's `defaults` say which kind each one is."""
    kwargs = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise UserError(f"--env-kwargs takes KEY=VALUE pairs, not {pair!r}")
        refuse_lost(pair)
        kwargs[key] = pair.value if isinstance(pair, Unstored) else _value(key, text, (defaults or {}).get(key, ...))
    return kwargs


def parse_wrapper(spec: str) -> WrapperSpec:
    refuse_lost(spec)
    with suppress(*UNREADABLE):
        if found := re.fullmatch(r"(?:([^:()\s]+):)?(\w+)\s*(\(.*\))?", spec.strip(), re.DOTALL):
            call = ast.parse(f"wrapper{found[3] or '()'}", mode="eval").body
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and all(k.arg for k in call.keywords):
                keywords = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
                return WrapperSpec(found[1] or "", found[2], list(map(_literal, call.args)), keywords)
    raise UserError(f'--wrappers takes Name, "Name(key=1)" or my_module:Name, with literal arguments, not {spec!r}')


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(SpellWords().visit(node))


def _read(text: str) -> Any:
    with suppress(*UNREADABLE):
        return json.loads(text)
    with suppress(*UNREADABLE):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _value(key: str, text: str, default: Any) -> Any:
    """`default` is `...` where it is not known."""
    value = _read(text)
    if isinstance(default, str) and not isinstance(value, Path):  # `off` may be a mode's name
        value = literal(text)
    unquoted_text = isinstance(value, str) and value == text
    as_text = f'for text, write "{key}={text!r}"'
    if text.endswith(",") or (unquoted_text and re.search(r"[,;\s][A-Za-z_]\w*=", text)):
        raise UserError(f"--env-kwargs {key}={text}: give each pair as a word of its own, as in a=1 b=2; {as_text}")
    if unquoted_text and text.startswith(("[", "(", "{")) and not isinstance(default, str):
        raise UserError(f"--env-kwargs {key}={text}: cannot read this list; leave out spaces, and quote its words")
    if unquoted_text and text.lower() == "none" and default is not ... and not isinstance(default, str):
        return None
    if unquoted_text and isinstance(default, bool):
        raise UserError(f"--env-kwargs {key} takes true or false, not {text!r}; {as_text}")
    if isinstance(default, float) and re.fullmatch(r"-?\d+,\d+", text):
        raise UserError(f"--env-kwargs {key} takes one number, not {text}; write a decimal point")

    is_limit = key == "max_episode_steps"
    if (is_limit or type(default) is int) and isinstance(value, float) and value.is_integer():
        value = int(value)
    if is_limit and value == math.inf:
        return -1  # Gymnasium's word for no limit
    if is_limit and not (value is None or (type(value) is int and (value > 0 or value == -1))):
        raise UserError(f"--env-kwargs max_episode_steps takes a whole number above 0, or inf, not {text!r}")
    return value

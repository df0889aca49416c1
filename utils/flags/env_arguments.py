"""The text of `--env-kwargs` and `--wrappers`. Values are literals: nothing is evaluated."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from utils.errors import UserError
from utils.flags.spelling import BOOLEANS, literal
from utils.folder import FORMAT_VERSION

WORDS = BOOLEANS | {"inf": math.inf, "infinity": math.inf, "nan": math.nan, "null": None}
UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


class WrapperSpec(NamedTuple):
    module: str  # empty for one of Gymnasium's
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]


class SpellWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(WORDS[node.id.lower()]) if node.id.lower() in WORDS else node


def parse_pairs(pairs: Sequence[str], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The keyword arguments that `--env-kwargs` stands for. The env's `defaults` say which kind each one is."""
    kwargs = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise UserError(f"--env-kwargs takes KEY=VALUE pairs, not {pair!r}")
        kwargs[key] = _value(key, text, (defaults or {}).get(key, ...))
    return kwargs


def as_format_1_read_it(pair: str) -> str:
    """Format 1 took words such as `no` and `inf` as text. This spells a pair so that it keeps that meaning."""
    key, _, text = pair.partition("=")
    with suppress(UserError):
        if repr(parse_pairs([pair], {key: None})[key]) == repr(literal(text)):
            return pair
    return f"{key}={literal(text)!r}"


def with_format(settings: dict[str, Any]) -> dict[str, Any]:
    """A model's settings, marked if format 1 would have read them otherwise. Any other model keeps its bytes."""
    differs = any(as_format_1_read_it(pair) != pair for pair in settings.get("env_kwargs", ()))
    return settings | ({"format_version": FORMAT_VERSION} if differs else {})


def parse_wrapper(spec: str) -> WrapperSpec:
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
    value = literal(text) if isinstance(default, str) else _read(text)  # `off` may be a mode's name
    unquoted_text = value == text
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

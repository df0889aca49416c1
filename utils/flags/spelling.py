"""Rewrites flags as people and wandb agents spell them into the one spelling that tyro reads."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, get_origin, get_type_hints

from utils.env_arguments import BOOLEANS, literal, spell_pair
from utils.errors import UserError
from utils.ranges import flag, parts


def respell(argv: Sequence[str], args_type: type, aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """For each field that `argv` sets, the arguments that make tyro set it."""
    annotations = {name: hint for name, hint in get_type_hints(args_type).items() if name != "presets"}
    switches = [name for name, annotation in annotations.items() if annotation in (bool, bool | None)]
    typed: dict[str, list[str]] = {}
    for spelt, values in group(argv):
        if spelt == "--_wandb":  # an agent's own notes, which it spells like a swept flag
            continue
        name = spelt.lstrip("-").replace("-", "_")
        negated = name not in annotations and aliases.get(name[3:], name[3:]) in switches and name.startswith("no_")
        name = name[3:] if negated else name
        name = aliases.get(name, name)
        if name not in annotations:
            known = [*annotations, *(f"no_{switch}" for switch in switches)]
            nearest = difflib.get_close_matches(name, known, n=1)
            raise UserError(
                f"unknown flag {spelt}; " + (f"did you mean {flag(nearest[0])}?" if nearest else "see --help")
            )

        if name in switches and not (values == ["None"] and annotations[name] is not bool):
            on = BOOLEANS.get(" ".join(values).lower()) if values else True
            if on is None:
                raise UserError(f"{spelt} takes true, false or nothing, not {' '.join(values)!r}")
            on = on != negated
            typed[name] = [spell(name, on) if annotations[name] is bool else f"{flag(name)}={on}"]
            continue

        kinds = [get_origin(part) or part for part in parts(annotations[name])]
        if tuple in kinds:
            values = [item for value in values for item in unbracket(value)]
        elif len(values) != 1:
            raise UserError(f"{spelt} takes one value, not {len(values)}")
        if int in kinds and not {float, str} & set(kinds):
            values = [value if value == "None" and type(None) in kinds else whole(spelt, value) for value in values]
        if tuple not in kinds:
            typed[name] = [f"{flag(name)}={values[0]}"]
        elif name in ("env_kwargs", "wrappers"):  # repeated, it accumulates
            typed[name] = typed.get(name, [flag(name)]) + [value for value in values if value != "None"]
        else:
            typed[name] = [flag(name), *values]
    return typed


def spell(name: str, value: Any) -> str:
    """A field's value as a person would type it."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return " ".join([flag(name), *map(str, value if isinstance(value, tuple | list) else [value])])


def group(argv: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the values that follow it."""
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            spelt, equals, value = word.partition("=")
            groups.append((spelt, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise UserError(f"expected a flag such as --env-id, not {word!r}; see --help")
    return groups


def unbracket(text: str) -> list[str]:
    """`[64, 64]` as separate values, and `{'g': 9}` as KEY=VALUE pairs."""
    value = literal(text)
    if isinstance(value, dict):
        return [spell_pair(*pair) for pair in value.items()]
    return [str(item) for item in value] if isinstance(value, list | tuple) else [text]


def whole(spelt: str, text: str) -> str:
    with suppress(ArithmeticError):
        number = Decimal(text)
        if number % 1 == 0:
            return str(int(number))
    raise UserError(f"{spelt} takes a whole number, not {text!r}")

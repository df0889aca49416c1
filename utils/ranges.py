"""Types for numeric flags. Each states its range once, for `--help` and for the check."""

import dataclasses
import math
import sys
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_type_hints

from tyro.conf import arg

from utils.errors import UserError

Value = TypeVar("Value")


class Range(NamedTuple):
    low: float
    high: float
    words: str


Count = Annotated[int, Range(0, math.inf, "0 or more"), arg(metavar="INT>=0")]
PositiveInt = Annotated[int, Range(1, math.inf, "1 or more"), arg(metavar="INT>=1")]
Seed = Annotated[int, Range(0, 2**32 - 1, "from 0 to 4294967295"), arg(metavar="INT>=0")]
Finite = Annotated[float, Range(-math.inf, math.inf, "a finite number")]
NonNegative = Annotated[float, Range(0, math.inf, "a finite number, 0 or more"), arg(metavar="FLOAT>=0")]
Positive = Annotated[float, Range(sys.float_info.min, math.inf, "a finite number above 0"), arg(metavar="FLOAT>0")]
Fraction = Annotated[float, Range(0, 1, "from 0 to 1"), arg(metavar="0..1")]
ProperFraction = Annotated[float, Range(0, math.nextafter(1, 0), "from 0 to below 1"), arg(metavar="0..<1")]


def keyword(default: Value, formerly: Any = ...) -> Value:
    """A field of `Args` that is given by name only, so that adding it moves no other field's position.

    `formerly` is its value for a run or a model that was saved before the field was there.
    """
    return dataclasses.field(default=default, kw_only=True, metadata={} if formerly is ... else {"formerly": formerly})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parts(annotation: Any) -> list[Any]:
    """An annotation and everything nested in it."""
    return [annotation, *(part for inner in get_args(annotation) for part in parts(inner))]


def check_ranges(args: Any) -> None:
    annotations = get_type_hints(type(args), include_extras=True)
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        for limits in parts(annotations[field.name]):
            if isinstance(limits, Range) and value is not None:
                for number in value if isinstance(value, tuple) else [value]:
                    if not limits.low <= number <= limits.high or abs(number) == math.inf:
                        raise UserError(f"{flag(field.name)} must be {limits.words}, not {number}")

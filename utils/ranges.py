"""Types for flags. Each tells the helpers what they must know of it: its range, or its role."""

import math
import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_type_hints

from tyro.conf import arg

Value = TypeVar("Value")


class Range(NamedTuple):
    low: float
    high: float
    words: str


class Role(Enum):
    STEERS = auto()
    MOVES = auto()
    OF_ENV = auto()
    SHAPES = auto()
    INITIALIZES = auto()
    WIDTHS = auto()
    BUFFER = auto()
    BATCH = auto()
    ROLLOUT = auto()


Count = Annotated[int, Range(0, math.inf, "0 or more"), arg(metavar="INT>=0")]
PositiveInt = Annotated[int, Range(1, math.inf, "1 or more"), arg(metavar="INT>=1")]
Seed = Annotated[int, Range(0, 2**32 - 1, "from 0 to 4294967295"), arg(metavar="INT>=0")]
Finite = Annotated[float, Range(-math.inf, math.inf, "a finite number")]
NonNegative = Annotated[float, Range(0, math.inf, "a finite number, 0 or more"), arg(metavar="FLOAT>=0")]
Positive = Annotated[float, Range(sys.float_info.min, math.inf, "a finite number above 0"), arg(metavar="FLOAT>0")]
Fraction = Annotated[float, Range(0, 1, "from 0 to 1"), arg(metavar="0..1")]
ProperFraction = Annotated[float, Range(0, math.nextafter(1, 0), "from 0 to below 1"), arg(metavar="0..<1")]

Steers = Annotated[Value, Role.STEERS]  # it does not change what is learnt, so a resume may, and no model keeps it
Moves = Annotated[Value, Role.MOVES]  # a file's place, which a resume may change
OfEnv = Annotated[Value, Role.OF_ENV]  # it describes the env, so another env does not inherit it
Shapes = Annotated[Value, Role.SHAPES]  # it gives the weights their meaning, so a model's value cannot be overruled
Initializes = Annotated[Value, Role.INITIALIZES]  # it has an effect only on new weights

# A run that could not fit in memory is refused by these.
Widths = Annotated[tuple[PositiveInt, ...], Role.WIDTHS, Role.SHAPES]
BufferSize = Annotated[PositiveInt, Role.BUFFER]
BatchSize = Annotated[PositiveInt, Role.BATCH]
RolloutSteps = Annotated[PositiveInt, Role.ROLLOUT]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parts(annotation: Any) -> list[Any]:
    """An annotation and everything nested in it."""
    return [annotation, *(part for inner in get_args(annotation) for part in parts(inner))]


def _annotations_of(args_type: type) -> dict[str, list[Any]]:
    """The parts of each flag's type."""
    hints = get_type_hints(args_type, include_extras=True)
    return {name: parts(hint) for name, hint in hints.items() if name != "presets"}


annotations_of: Callable[[type], dict[str, list[Any]]] = cache(_annotations_of)


def with_role(args_type: type, role: Role) -> list[str]:
    """A script that gives one of the run's flags another default need not repeat its role."""
    kinds = [kind for kind in reversed(args_type.__mro__) if "__dataclass_fields__" in vars(kind)]
    return list({name: None for kind in kinds for name, told in annotations_of(kind).items() if role in told})

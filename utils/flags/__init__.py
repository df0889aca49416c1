"""A script's flags: their types, those that every script has, and where their values come from."""

from utils.flags.run_args import RunArgs
from utils.ranges import (
    BatchSize,
    BufferSize,
    Count,
    Finite,
    Fraction,
    Initializes,
    NonNegative,
    Positive,
    PositiveInt,
    ProperFraction,
    RolloutSteps,
    Shapes,
    Steers,
    Widths,
)

__all__ = [
    "BatchSize",
    "BufferSize",
    "Count",
    "Finite",
    "Fraction",
    "Initializes",
    "NonNegative",
    "Positive",
    "PositiveInt",
    "ProperFraction",
    "RolloutSteps",
    "RunArgs",
    "Shapes",
    "Steers",
    "Widths",
]

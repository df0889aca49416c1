"""--reward-formula: arithmetic over columns. It is parsed, and never run as Python."""

import ast
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from utils.errors import UserError

LONGEST = 2000  # characters
OPERATORS: dict[type, Callable] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
OPERATORS |= {ast.Pow: np.power, ast.Mod: np.mod, ast.USub: np.negative, ast.UAdd: np.positive}
OPERATORS |= {ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal}
OPERATORS |= {ast.Eq: np.equal, ast.NotEq: np.not_equal}
OPERATORS |= {ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not}
FUNCTIONS: dict[tuple[str, int], Callable] = {("abs", 1): np.abs, ("sqrt", 1): np.sqrt, ("exp", 1): np.exp}
FUNCTIONS |= {("log", 1): np.log, ("min", 2): np.minimum, ("max", 2): np.maximum, ("clip", 3): np.clip}

Read = Callable[[str, bool], Any]  # a column's values, by its name and whether they are the next step's


class Formula:
    def __init__(self, text: str) -> None:
        self.inputs: dict[tuple[str, bool], None] = {}  # as the arguments of a `Read`
        if len(text) > LONGEST:
            raise UserError(f"--reward-formula may have {LONGEST} characters, and has {len(text)}")
        try:
            quoted = re.sub(r"`([^`]*)`", lambda name: repr(name[1]), text.strip())
            self.tree = ast.parse(quoted, mode="eval").body
            self(lambda *column: self.inputs.setdefault(column) or 1.0)
        except (SyntaxError, ValueError, RecursionError, OverflowError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(f"cannot read --reward-formula: {cause}; put a name with spaces in quotes") from None
        if not self.inputs:
            raise UserError("--reward-formula names no column")

    def __call__(self, read: Read) -> np.ndarray:
        with np.errstate(all="ignore"):
            return evaluate(self.tree, read, is_next=False)


def evaluate(node: ast.expr, read: Read, is_next: bool) -> Any:
    """A truth value is 0 or 1."""

    def of(part: ast.expr) -> Any:
        return evaluate(part, read, is_next)

    match node:
        case ast.Name(name) | ast.Constant(str(name)):
            return read(name, is_next)
        case ast.Constant(int(value) | float(value)):
            return np.float64(value)
        case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
            return 1.0 * OPERATORS[type(operator)](of(operand))
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return OPERATORS[type(operator)](of(left), of(right))
        case ast.BoolOp(operator, parts):
            return 1.0 * reduce(OPERATORS[type(operator)], map(of, parts))
        case ast.Compare(left, operators, others) if all(type(operator) in OPERATORS for operator in operators):
            sides = [of(left), *map(of, others)]
            holds = [OPERATORS[type(operator)](*sides[at : at + 2]) for at, operator in enumerate(operators)]
            return 1.0 * reduce(np.logical_and, holds)
        case ast.IfExp(test, body, otherwise):
            return np.where(of(test), of(body), of(otherwise))
        case ast.Call(ast.Name("next"), [part], []) if not is_next:
            return evaluate(part, read, is_next=True)
        case ast.Call(ast.Name(name), parts, []) if (name, len(parts)) in FUNCTIONS:
            return FUNCTIONS[name, len(parts)](*map(of, parts))
    raise UserError(
        f"--reward-formula cannot have {ast.unparse(node)[:80]}; it takes numbers, columns, + - * / ** %, comparisons, "
        "and, or, not, x if y else z, next(x), abs(x), sqrt(x), exp(x), log(x), min(x, y), max(x, y), clip(x, y, z)"
    )

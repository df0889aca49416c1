"""`jax.jit` for a function that takes `args`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax


def full_precision() -> AbstractContextManager:
    """A GPU rounds products to three digits. A CPU does not, and would only compile each function again."""
    return nullcontext() if jax.default_backend() == "cpu" else jax.default_matmul_precision("highest")


def jit(
    donate: str | None = None, static: Sequence[str] = (), on_host: Sequence[str] = (), runs_once: bool = False
) -> Callable[[Any], Any]:
    """`args` is static, without its seed and its folders, so that another run needs no new compilation.

    The function may reuse the memory of the argument `donate`. If it maps a state to (state, metrics), `on_host` names
    fields that it only reads. Those stay float64, where JAX would give them back as float32. What `runs_once`, as
    drawing the first weights does, is compiled in haste.
    """

    def decorate(function: Callable) -> Callable:
        options = {"xla_backend_optimization_level": 0} if runs_once else None
        compiled = jax.jit(
            function, static_argnames=("args", *static), donate_argnames=donate, compiler_options=options
        )
        place = list(inspect.signature(function).parameters).index("args")

        @functools.wraps(function)
        def call(*values: Any, **named: Any) -> Any:
            if "args" in named:
                result = compiled(*values, **named | {"args": named["args"].of_any_run})
            else:
                result = compiled(*values[:place], values[place].of_any_run, *values[place + 1 :], **named)
            if not on_host:
                return result
            state, metrics = result
            return state._replace(**{name: getattr(values[0], name) for name in on_host}), metrics

        return call

    return decorate

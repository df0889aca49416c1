"""`jax.jit` for a function that takes `args`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax


def jit(donate: str | None = None, static: Sequence[str] = (), on_host: Sequence[str] = ()) -> Callable[[Any], Any]:
    """`args` is static, without its seed and its folders, so that another run needs no new compilation.

    The function may reuse the memory of the argument `donate`. If it maps a state to (state, metrics), `on_host` names
    fields that it only reads. Those stay float64, where JAX would give them back as float32.
    """

    def decorate(function: Callable) -> Callable:
        compiled = jax.jit(function, static_argnames=("args", *static), donate_argnames=donate)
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

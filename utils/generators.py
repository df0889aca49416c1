"""Python's and NumPy's global random generators, which users' envs and other libraries draw from."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalGenerators:
    @staticmethod
    def seed(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)

    @staticmethod
    def state_dict() -> dict[str, Any]:
        return {"python": random.getstate(), "numpy": np.random.get_state()}

    @staticmethod
    def load_state_dict(saved: dict[str, Any]) -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])


class OwnGenerators:
    """A private copy of the global generators, which stands in for them while it is entered.

    Each of several envs has one, so what it draws does not depend on which others share its process.
    """

    def __init__(self) -> None:
        self.python, self.numpy = random.getstate(), copy.deepcopy(get_bit_generator())

    def __enter__(self) -> None:
        self.outer: Any = np.random.get_state()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        if self.outer[3]:  # NumPy draws normals in pairs, and a swap drops the one in hand
            np.random.set_state(self.outer)

    def _swap(self) -> None:
        python, numpy = random.getstate(), get_bit_generator()
        random.setstate(self.python)
        set_bit_generator(self.numpy)
        self.python, self.numpy = python, numpy


def state_of(generator: Any) -> dict[str, Any]:
    """Of a Generator, or of the older RandomState that dm_control has."""
    is_old = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_old else generator.bit_generator.state


def set_state(generator: Any, state: dict[str, Any]) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


@contextmanager
def generators_preserved() -> Iterator[None]:
    """PyTorch's too, if it is in use."""
    saved, torch = GlobalGenerators.state_dict(), sys.modules.get("torch")
    try:
        with torch.random.fork_rng([0] if torch.cuda.is_initialized() else []) if torch else nullcontext():
            yield
    finally:
        GlobalGenerators.load_state_dict(saved)

"""Python's and NumPy's global random generators, which users' envs and other libraries draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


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


@contextmanager
def generators_preserved() -> Iterator[None]:
    saved = GlobalGenerators.state_dict()
    try:
        yield
    finally:
        GlobalGenerators.load_state_dict(saved)

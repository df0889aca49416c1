"""A replay buffer in NumPy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil

from utils.errors import UserError


class Batch(NamedTuple):
    """Rows of the buffer. `reward`, `terminated` and `indices` have no trailing axis."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    indices: Any = None
    extra: Any = None  # the extra columns, by name


def join(*batches: Batch) -> Batch:
    """The batches' transitions, one after another."""
    return Batch(*map(np.concatenate, zip(*(batch[:5] for batch in batches), strict=True)))


def check_memory(rows: int, bytes_per_row: int, setting: str = "--buffer-size") -> None:
    # The system hands out pages as they are written, so without this the run would die hours in.
    needed, total = rows * bytes_per_row, psutil.virtual_memory().total
    if needed > total:
        raise UserError(
            f"a buffer of {rows:,} steps needs {needed / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f} GB; "
            f"set {setting} well below {total // bytes_per_row}"
        )


class ReplayBuffer:
    """The newest `capacity` transitions, as float32 columns. `extra` gives the row shape of each further column."""

    def __init__(
        self,
        capacity: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        extra: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        obs, action = observation_space.shape, action_space.shape
        shapes: dict[str, Any] = dict(obs=obs, action=action, reward=(), next_obs=obs, terminated=(), **extra or {})
        check_memory(capacity, 4 * sum(map(math.prod, shapes.values())))
        self.columns = {name: np.zeros((capacity, *shape), np.float32) for name, shape in shapes.items()}
        self.capacity = capacity
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, name: str) -> np.ndarray:
        """The filled part of a column. Writing to it changes the buffer."""
        return self.columns[name][: len(self)]

    def add(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, **extra: Any) -> int:
        """Store a transition over the oldest one, and return its index."""
        row = dict(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated, **extra)
        if row.keys() != self.columns.keys():
            raise TypeError(f"the buffer has the columns {list(self.columns)}, but got {list(row)}")
        index = self.added % self.capacity
        for name, value in row.items():
            self.columns[name][index] = value
        self.added += 1
        return index

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Batch:
        """Uniform rows, with replacement. A shape of (n, batch size) gives a stack of n batches."""
        return self.take(rng.integers(len(self), size=shape))

    def take(self, indices: np.ndarray) -> Batch:
        rows = {name: column.take(indices, axis=0) for name, column in self.columns.items()}
        transition = {name: rows.pop(name) for name in Batch._fields[:5]}
        return Batch(**transition, indices=indices, extra=rows)

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "columns": {name: self[name] for name in self.columns}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Takes the arrays out of `saved`, so that each is freed once it is copied."""
        self.added = saved["added"]
        shapes = {name: column.shape for name, column in saved["columns"].items()}
        needed = {name: self[name].shape for name in self.columns}
        if shapes != needed:
            raise ValueError(f"its columns are {shapes} there and {needed} here")
        for name in self.columns:
            self[name][:] = saved["columns"].pop(name)

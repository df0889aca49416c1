"""A replay buffer in NumPy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from utils.errors import UserError
from utils.machine import reservable_memory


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
    """The batches' transitions, one after another. An extra column is NaN in the rows of a batch that lacks it."""
    extras = [batch.extra or {} for batch in batches]
    joined = {}
    for name, example in {name: column for extra in extras for name, column in extra.items()}.items():
        blanks = [np.full((len(batch.reward), *example.shape[1:]), np.nan, np.float32) for batch in batches]
        joined[name] = np.concatenate([extra.get(name, blank) for extra, blank in zip(extras, blanks, strict=True)])
    columns = map(np.concatenate, zip(*(batch[:5] for batch in batches), strict=True))
    return Batch(*columns)._replace(extra=joined)


def check_memory(rows: int, bytes_per_row: int) -> None:
    """Refuse an array that could never be filled. `utils.memory` judges the part that a run will fill."""
    needed, total = rows * bytes_per_row, reservable_memory()
    if needed > total:
        raise UserError(
            f"a buffer of {rows:,} steps needs {needed / 1e9:,.1f} GB, and the limit here is {total / 1e9:,.1f} GB; "
            f"set --buffer-size well below {total // bytes_per_row}"
        )


class ReplayBuffer:
    """The newest `capacity` transitions, as float32 columns. `extra` gives the row shape of each further column.

    `successor` has, for each row, the index of the next step of its episode, or -1 if the buffer has none.
    """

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
        self.successor: np.ndarray = np.zeros(capacity, np.int32 if capacity < 2**31 else np.int64)
        self.capacity = capacity
        self.added = 0
        self.open_rows = np.array([-1])  # each env's newest row, counted over all ever added, if its episode goes on
        self.just_loaded = False

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, name: str) -> np.ndarray:
        """The filled part of a column. Writing to it changes the buffer."""
        return self.columns[name][: len(self)]

    def add_steps(self, obs: np.ndarray, actions: np.ndarray, steps: Any, **extra: Any) -> np.ndarray:
        """Store each transition in `steps`, which is what `envs.step(actions)` gave, and return their indices."""
        if len(self.open_rows) != len(obs):
            self.open_rows = np.full(len(obs), -1)
        row = dict(obs=obs, action=actions, reward=steps.reward, next_obs=steps.next_obs, terminated=steps.terminated)
        if row.keys() | extra.keys() != self.columns.keys():
            raise TypeError(f"the buffer has the columns {list(self.columns)}, but got {[*row, *extra]}")
        row |= {name: np.full((len(obs), *self.columns[name].shape[1:]), value) for name, value in extra.items()}
        row = {name: values[steps.live] for name, values in row.items()}
        obs, open_rows = row["obs"], self.open_rows[steps.live]
        counts = self.added + np.arange(len(obs))
        indices, earlier = counts % self.capacity, open_rows % self.capacity
        goes_on = open_rows >= max(self.added - self.capacity, 0)
        if self.just_loaded:  # a resume that could not rebuild an episode has started a new one
            goes_on = goes_on & (self.columns["next_obs"][earlier] == obs).reshape(len(obs), -1).all(-1)
        if goes_on.any():
            self.successor[earlier[goes_on]] = indices[goes_on]
        for name, values in row.items():
            self.columns[name][indices] = values
        self.successor[indices] = -1
        self.open_rows[steps.live] = np.where((steps.terminated | steps.truncated)[steps.live], -1, counts)
        self.added, self.just_loaded = self.added + len(obs), False
        return indices

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Batch:
        """Uniform rows, with replacement. A shape of (n, batch size) gives a stack of n batches."""
        return self.take(rng.integers(len(self), size=shape))

    def take(self, indices: np.ndarray) -> Batch:
        rows = {name: column.take(indices, axis=0) for name, column in self.columns.items()}
        transition = {name: rows.pop(name) for name in Batch._fields[:5]}
        return Batch(**transition, indices=indices, extra=rows)

    def rewards_at(self, indices: np.ndarray) -> np.ndarray:
        return self.columns["reward"][indices]

    def state_dict(self) -> dict[str, Any]:
        links = {"successor": self.successor[: len(self)], "open_rows": self.open_rows}
        return {"added": self.added, "columns": {name: self[name] for name in self.columns}} | links

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Takes the arrays out of `saved`, so that each is freed once it is copied."""
        self.added = saved["added"]
        shapes = {name: column.shape for name, column in saved["columns"].items()}
        needed = {name: self[name].shape for name in self.columns}
        if shapes != needed:
            raise ValueError(f"its columns are {shapes} there and {needed} here")
        for name in self.columns:
            self[name][:] = saved["columns"].pop(name)
        self.successor[: len(self)] = saved["successor"]
        self.open_rows, self.just_loaded = saved["open_rows"].copy(), True

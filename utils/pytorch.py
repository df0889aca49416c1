"""Plumbing for PyTorch scripts: the device, a normaliser, and a buffer that a checkpoint can hold."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import buffers

from utils.buffer import Batch, check_memory
from utils.errors import UserError
from utils.normalize import CLIP, Moments, init_moments, observe, update_moments


def set_up_torch(seed: int, cuda: bool, deterministic: bool, compile: bool) -> torch.device:
    if compile and not shutil.which(os.environ.get("CXX", "cl" if os.name == "nt" else "g++")):
        raise UserError("--compile needs a C++ compiler; install g++, set CXX, or leave the flag out")
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = deterministic
    torch.set_num_threads(1)  # the tensors are too small to share out
    torch.set_flush_denormal(True)  # a dead unit's Adam moments decay into them, and they are very slow
    return torch.device("cuda" if cuda and torch.cuda.is_available() else "cpu")


@cache
def compiled(function: Callable, enabled: bool) -> Callable:
    return torch.compile(function) if enabled else function


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    """One step, with gradients for this optimiser's parameters alone."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient
    optimizer.step()


def on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU would first wait for all its work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Standardize(torch.nn.Module):
    """Standard scores by running moments, clipped to ±10, as `utils.normalize` gives them.

    The moments stay in NumPy, where a step's few numbers cost far less, and are saved with the module.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = init_moments((size,))
        self.lowest, self.highest = np.full(size, np.inf), np.full(size, -np.inf)

    def take_in(self, batch: np.ndarray) -> None:
        values = batch.reshape(-1, self.lowest.size)
        self.lowest, self.highest = np.minimum(self.lowest, values.min(0)), np.maximum(self.highest, values.max(0))
        self.moments = update_moments(self.moments, values)

    def observe(self, obs: np.ndarray, earlier: np.ndarray) -> None:
        self.moments = observe(self.moments, obs, earlier)

    def root_mean_square(self) -> float:
        return float(np.sqrt((self.moments.variance + self.moments.mean**2).mean()))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        _, mean, variance = self.moments
        spread = np.sqrt(variance) + 1e-6 * np.abs(mean) + 1e-12
        mean, spread = on_device(np.array([mean, spread], np.float32), values.device)
        return ((values - mean) / spread).clamp(-CLIP, CLIP)

    def get_extra_state(self) -> torch.Tensor:
        return torch.from_numpy(np.hstack([*self.moments, self.lowest, self.highest]))

    def set_extra_state(self, state: torch.Tensor) -> None:
        mean, variance, self.lowest, self.highest = state[1:].cpu().numpy().reshape(4, -1)
        self.moments = Moments(state[0].item(), mean, variance)


class TorchGenerators:
    """PyTorch's global random generators, for the checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        torch.set_rng_state(saved["cpu"])
        if saved["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(saved["cuda"])


class TorchReplayBuffer:
    """Stable-Baselines3's buffer. It samples from NumPy's global generator, which every run saves."""

    COLUMNS = ("observations", "actions", "rewards", "next_observations", "dones")

    def __init__(
        self, capacity: int, observation_space: gym.Space, action_space: gym.Space, device: torch.device
    ) -> None:
        check_memory(capacity, 4 * (2 * gym.spaces.flatdim(observation_space) + gym.spaces.flatdim(action_space) + 3))
        self.store = buffers.ReplayBuffer(
            capacity, observation_space, action_space, device, handle_timeout_termination=False
        )
        self.store.to_torch = lambda array, copy=True: on_device(array, device)  # type: ignore[method-assign]

    def add_steps(self, obs: np.ndarray, actions: np.ndarray, steps: Any) -> None:
        """Store each transition in `steps`, which is what `envs.step(actions)` gave. Its own `add` takes one."""
        store, count = self.store, len(steps.reward[steps.live])
        rows = (store.pos + np.arange(count)) % store.buffer_size
        for name, values in zip(
            self.COLUMNS, (obs, actions, steps.reward, steps.next_obs, steps.terminated), strict=True
        ):
            getattr(store, name)[rows, 0] = values[steps.live]
        store.full |= store.pos + count >= store.buffer_size
        store.pos = (store.pos + count) % store.buffer_size

    @property
    def observations(self) -> np.ndarray:
        return self.store.observations[: self.store.size(), 0]

    def sample(self, batch_size: int) -> Batch:
        rows = self.store.sample(batch_size)
        return Batch(
            rows.observations, rows.actions, rows.rewards.flatten(), rows.next_observations, rows.dones.flatten()
        )

    def state_dict(self) -> dict[str, Any]:
        columns = {name: getattr(self.store, name)[: self.store.size()] for name in self.COLUMNS}
        return {"position": self.store.pos, "full": self.store.full, "columns": columns}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.store.pos, self.store.full = saved["position"], saved["full"]
        for name, column in self.state_dict()["columns"].items():
            if column.shape != saved["columns"][name].shape:
                raise ValueError(f"{name} has the shape {saved['columns'][name].shape} there and {column.shape} here")
            column[:] = saved["columns"][name]

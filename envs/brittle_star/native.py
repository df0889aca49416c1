"""The back end for CPUs: one MuJoCo simulation for each env, stepped on threads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import mujoco
import numpy as np

from envs.brittle_star.body import PHYSICS_STEPS

WARNINGS = mujoco.mjtWarning
UNSTABLE = [int(kind) for kind in (WARNINGS.mjWARN_BADQPOS, WARNINGS.mjWARN_BADQVEL, WARNINGS.mjWARN_BADQACC)]


class NativePhysics:
    def __init__(self, model: mujoco.MjModel, count: int, threads: int) -> None:
        self.model = model
        self.simulations = [mujoco.MjData(model) for _ in range(count)]
        self.helpers = min(threads, count) - 1  # the calling thread works too
        self.pool = ThreadPoolExecutor(max(self.helpers, 1))

    def place(self, mask: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Put the masked envs into their rows of `state`, and return all envs' sensors."""
        for index in np.flatnonzero(mask):
            data = self.simulations[index]
            mujoco.mj_resetData(self.model, data)
            data.qpos, data.qvel, warm_start = np.split(state[index], [self.model.nq, self.model.nq + self.model.nv])
            mujoco.mj_forward(self.model, data)
            data.qacc_warmstart = warm_start
        return self._sensors()

    def step(self, controls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One control step. Returns the sensors, and which simulations became unstable."""
        for data, control in zip(self.simulations, controls, strict=True):
            data.ctrl = control
        waiting = iter(self.simulations)  # shared, so that no thread idles while another has a queue
        shifts = [self.pool.submit(self._advance, waiting) for _ in range(self.helpers)]
        self._advance(waiting)
        for shift in shifts:
            shift.result()
        # MuJoCo meets a NaN by counting a warning and jumping to its default pose.
        warnings = np.array([data.warning.number for data in self.simulations])
        return self._sensors(), warnings[:, UNSTABLE].sum(-1) > 0

    def state(self) -> np.ndarray:
        """Positions, velocities and the solver's warm start, without which a restored run would drift."""
        return np.array([np.concatenate([data.qpos, data.qvel, data.qacc_warmstart]) for data in self.simulations])

    def close(self) -> None:
        self.pool.shutdown()

    def _advance(self, waiting: Iterator[mujoco.MjData]) -> None:
        for data in waiting:
            mujoco.mj_step(self.model, data, PHYSICS_STEPS)  # frees the GIL

    def _sensors(self) -> np.ndarray:
        return np.array([data.sensordata for data in self.simulations])

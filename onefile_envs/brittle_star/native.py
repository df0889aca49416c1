"""The default back end: one MuJoCo simulation for each env, stepped on threads."""

import copy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import mujoco
import numpy as np

from onefile_envs.brittle_star.body import PHYSICS_STEPS

WARNINGS = mujoco.mjtWarning
UNSTABLE = [int(kind) for kind in (WARNINGS.mjWARN_BADQPOS, WARNINGS.mjWARN_BADQVEL, WARNINGS.mjWARN_BADQACC)]


class NativePhysics:
    def __init__(self, model: mujoco.MjModel, count: int, threads: int) -> None:
        self.model = model
        self.simulations = [mujoco.MjData(model) for _ in range(count)]
        self.models = [model] * count
        self.senseless: dict[int, mujoco.MjModel] = {}  # a copy of each model, by its id, that computes no sensors
        self.set_model(0, model)
        self.helpers = min(threads, count) - 1  # the calling thread works too
        self.pool = ThreadPoolExecutor(max(self.helpers, 1))

    def set_model(self, index: int, model: mujoco.MjModel) -> None:
        """Give one env another model of the same shapes. The caller keeps it alive."""
        self.models[index] = model
        if id(model) not in self.senseless:
            self.senseless[id(model)] = copy.copy(model)
            self.senseless[id(model)].opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR

    def place(self, mask: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Put the masked envs into their rows of `state`, and return all envs' sensors."""
        for index in np.flatnonzero(mask):
            data = self.simulations[index]
            mujoco.mj_resetData(self.model, data)
            data.qpos, data.qvel, warm_start = np.split(state[index], [self.model.nq, self.model.nq + self.model.nv])
            mujoco.mj_forward(self.models[index], data)
            data.qacc_warmstart = warm_start
        return self._sensors()

    def step(self, controls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One control step. Returns the sensors, and which simulations became unstable."""
        for data, control in zip(self.simulations, controls, strict=True):
            data.ctrl = control
        waiting = iter(range(len(controls)))  # shared, so that no thread idles while another has a queue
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

    def _advance(self, waiting: Iterator[int]) -> None:
        for index in waiting:
            model, data = self.models[index], self.simulations[index]
            mujoco.mj_step(self.senseless[id(model)], data, PHYSICS_STEPS - 1)  # frees the GIL
            mujoco.mj_step(model, data)

    def _sensors(self) -> np.ndarray:
        return np.array([data.sensordata for data in self.simulations])

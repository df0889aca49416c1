"""MJX, for a GPU, compiled over the whole batch. It has the methods of `NativePhysics`."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from onefile_envs.brittle_star.body import PHYSICS_STEPS
from onefile_envs.extras import MissingExtra

try:
    from mujoco import mjx
except ImportError as error:
    raise MissingExtra("brittle-star", error) from error

LARGEST_VALUE = 1e10  # beyond it, native MuJoCo calls a simulation unstable
OWN_FIELDS = ("actuator_gainprm", "actuator_biasprm", "dof_armature")  # all that a limp or a locked arm changes


class MjxPhysics:
    def __init__(self, model: mujoco.MjModel, count: int) -> None:
        device_model: Any = mjx.put_model(model)
        blank = mjx.make_data(model)

        def unpack(state: jax.Array) -> mjx.Data:
            qpos, qvel, warm_start = jnp.split(state, [model.nq, model.nq + model.nv])
            return blank.replace(qpos=qpos, qvel=qvel, qacc_warmstart=warm_start)

        @jax.default_matmul_precision("highest")  # a GPU would round products to TF32
        def sense(own: dict, state: jax.Array) -> jax.Array:
            return mjx.forward(device_model.replace(**own), unpack(state)).sensordata

        @jax.default_matmul_precision("highest")
        def advance(own: dict, state: jax.Array, control: jax.Array) -> tuple[jax.Array, jax.Array]:
            def physics_step(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
                data = mjx.step(device_model.replace(**own), unpack(state).replace(ctrl=control))
                return jnp.concatenate([data.qpos, data.qvel, data.qacc_warmstart]), data.sensordata

            state, sensors = jax.lax.scan(physics_step, state, length=PHYSICS_STEPS)
            return state, sensors[-1]

        self._sense, self._advance = jax.jit(jax.vmap(sense)), jax.jit(jax.vmap(advance))
        self._state = jnp.zeros((count, model.nq + 2 * model.nv))
        self.models = [model] * count
        self._own: dict | None = None

    def set_model(self, index: int, model: mujoco.MjModel) -> None:
        if model is not self.models[index]:
            self.models[index], self._own = model, None

    def _own_fields(self) -> dict:
        self._own = self._own or {
            name: jnp.asarray(np.array([getattr(model, name) for model in self.models])) for name in OWN_FIELDS
        }
        return self._own

    def place(self, mask: np.ndarray, state: np.ndarray) -> np.ndarray:
        self._state = jnp.where(mask[:, None], state, self._state)
        return np.asarray(self._sense(self._own_fields(), self._state), np.float64)

    def step(self, controls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._state, sensors = self._advance(self._own_fields(), self._state, np.asarray(controls, np.float32))
        stable = (jnp.abs(self._state) < LARGEST_VALUE).all(-1) & jnp.isfinite(sensors).all(-1)
        return np.asarray(sensors, np.float64), ~np.asarray(stable)

    def state(self) -> np.ndarray:
        return np.asarray(self._state, np.float64)

    def close(self) -> None:
        """There are no threads to end."""

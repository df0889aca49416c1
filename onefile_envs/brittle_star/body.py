"""Builds the MuJoCo model of a body, and knows where its sensors lie."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from onefile_envs.extras import MissingExtra

ARMS = 5
MOST_SEGMENTS = 30  # per arm; beyond that, building and stepping the model are very slow
PHYSICS_STEPS = 10  # per control step
TIMESTEP = 0.004
SECONDS_PER_STEP = PHYSICS_STEPS * TIMESTEP
RED = 0.85, 0.15, 0.1  # for what is damaged


def arm_lengths(segments_per_arm: Any) -> tuple[int, ...]:
    """The number of segments of each of the five arms. Refuses an impossible body."""
    given = list(segments_per_arm) if isinstance(segments_per_arm, Sequence | np.ndarray) else [segments_per_arm]
    if len(given) not in (1, ARMS):
        problem = f"takes one number, or {ARMS} (one per arm, where 0 amputates)"
    elif not all(isinstance(count, int | np.integer) and 0 <= count <= MOST_SEGMENTS for count in given):
        problem = f"takes whole numbers from 0 to {MOST_SEGMENTS}"
    elif not any(given):
        problem = "must leave at least one segment"
    else:
        return tuple(map(int, given)) * (ARMS // len(given))
    raise gym.error.Error(f"impossible body: segments_per_arm (--segments-per-arm) {problem}, not {segments_per_arm}")


@cache
def _describe(arms: tuple[int, ...], control: str) -> tuple[str, dict[str, bytes]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # dm_control looks for a display, which building a model does not need
            from biorobot.brittle_star.mjcf.arena import aquarium
            from biorobot.brittle_star.mjcf.morphology import morphology
            from biorobot.brittle_star.mjcf.morphology.specification import default
    except ModuleNotFoundError as error:
        if sys.version_info >= (3, 13):
            raise gym.error.Error(
                "the brittle star needs Python 3.11 or 3.12, since dm-control's labmaze has no wheel for a newer one; "
                "delete .venv, and start with PYTHON=python3.12 ./run"
            ) from error
        raise MissingExtra("brittle-star", error) from error

    specification = default.default_brittle_star_morphology_specification(
        num_arms=ARMS,
        num_segments_per_arm=list(arms),
        use_p_control=control == "position",
        use_torque_control=control == "torque",
    )
    configuration = aquarium.AquariumArenaConfiguration(size=(10, 5), sand_ground_color=True, attach_target=True)
    arena = aquarium.MJCFAquariumArena(configuration)
    arena.attach(morphology.MJCFBrittleStarMorphology(specification), free_joint=True)
    return arena.get_mjcf_str(), arena.get_mjcf_assets()


class Body:
    """A compiled model, and where things lie in it and in its `sensordata`."""

    def __init__(self, arms: tuple[int, ...], control: str, solver_iterations: int, solver_ls_iterations: int) -> None:
        self.arms = arms
        self.model = model = mujoco.MjModel.from_xml_string(*_describe(arms, control))
        model.opt.timestep = TIMESTEP
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
        model.opt.iterations, model.opt.ls_iterations = solver_iterations, solver_ls_iterations

        self.arm_of_joint = np.repeat(np.arange(ARMS), 2 * np.array(arms))
        self.sockets = [model.geom(f"BrittleStarMorphology/central_disk_arm_connector_{arm}").id for arm in range(ARMS)]
        for arm in np.flatnonzero(np.array(arms) == 0):
            model.geom_rgba[self.sockets[arm], :3] = RED

        def sensed(kind: str) -> np.ndarray:
            sensors = np.flatnonzero(model.sensor_type == getattr(mujoco.mjtSensor, f"mjSENS_{kind}"))
            return np.concatenate([model.sensor_adr[i] + np.arange(model.sensor_dim[i]) for i in sensors])

        self.joints = np.concatenate([sensed(kind) for kind in ("JOINTPOS", "JOINTVEL", "JOINTACTFRC", "ACTUATORFRC")])
        self.positions = sensed("FRAMEPOS").reshape(-1, 3)  # the disk, then each segment
        self.quaternion = sensed("FRAMEQUAT")
        self.motion_and_touch = np.concatenate([sensed(kind) for kind in ("FRAMELINVEL", "FRAMEANGVEL", "TOUCH")])

        capsules = model.sensor_objid[model.sensor_type == mujoco.mjtSensor.mjSENS_FRAMEPOS][1:]
        radius, half_length = model.geom_size[capsules, :2].T
        self.areas = np.append(np.pi * 0.125**2, np.pi * radius**2 + 4 * radius * half_length)  # as `positions`

"""An arm that goes limp, locks or is lost within an episode. Each is another model with the same shapes."""

import copy

import mujoco
import numpy as np

from onefile_envs.brittle_star.body import RED, Body

KINDS = ("limp", "locked", "amputated")
UNHURT = -1
RIGID = 1e6  # kg m² of armature: no torque here can turn that by a visible angle
WEIGHTLESS = 1e-18  # below MuJoCo's mjMINVAL, so the water ignores such a body too


def damaged_model(body: Body, kind: str, arm: int) -> mujoco.MjModel:
    model, joints = copy.copy(body.model), np.flatnonzero(body.arm_of_joint == arm)
    segments = model.dof_bodyid[6 + joints]
    shapes = np.isin(model.geom_bodyid, segments)
    model.actuator_gainprm[joints] = model.actuator_biasprm[joints] = 0
    model.geom_rgba[shapes, :3] = model.geom_rgba[body.sockets[arm], :3] = RED
    if kind != "limp":
        model.dof_armature[6 + joints] = RIGID
    if kind == "amputated":
        model.body_mass[segments] = model.body_inertia[segments] = WEIGHTLESS
        model.geom_contype[shapes] = model.body_contype[segments] = model.geom_rgba[shapes, 3] = 0
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def inflict(body: Body, kind: str, arm: int, state: np.ndarray) -> None:
    """Change a row of the physics' state as the damage begins: a locked arm stops, and a lost one reads as zero."""
    joints = np.flatnonzero(body.arm_of_joint == arm)
    if kind != "limp":
        state[body.model.nq + 6 + joints] = 0
    if kind == "amputated":
        state[7 + joints] = 0

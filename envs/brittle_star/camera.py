"""Pictures of the animal, from a camera that follows it and keeps its target in view."""

import copy
from typing import Any

import mujoco
import numpy as np

# Unlike `mujoco.Renderer`, this reads MUJOCO_GL when it first draws, not when MuJoCo is imported.
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

WIDTH, HEIGHT = 640, 368


class FollowingCamera:
    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = copy.copy(model)  # the target moves in this copy alone
        self.model.vis.quality.shadowsize, self.model.vis.quality.offsamples = 1024, 0  # for servers without a GPU
        self.model.mat_reflectance[:] = 0
        self.data = mujoco.MjData(self.model)
        self.renderer = MujocoRenderer(self.model, self.data, width=WIDTH, height=HEIGHT, camera_id=-1)

    def picture(self, qpos: np.ndarray, target: np.ndarray | None) -> Any:
        self.model.body("target").pos = (0, 0, -10) if target is None else (*target, 0.05)
        self.data.qpos = qpos
        mujoco.mj_forward(self.model, self.data)

        camera = self.renderer._get_viewer("rgb_array").cam
        ahead = np.zeros(2) if target is None else target - qpos[:2]
        camera.lookat[:] = *(qpos[:2] + 0.4 * ahead), 0
        camera.distance, camera.elevation = 2.2 + 0.45 * np.hypot(*ahead), -45
        camera.azimuth = 90 if target is None else 90 + np.degrees(np.arctan2(target[1], target[0]))  # from the side
        return self.renderer.render("rgb_array")

    def close(self) -> None:
        self.renderer.close()

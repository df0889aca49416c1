"""Pictures of the animal from close by, over a grid, with its trail and an arrow towards its target."""

import copy
from itertools import pairwise
from typing import Any

import mujoco
import numpy as np

# Unlike `mujoco.Renderer`, this reads MUJOCO_GL when it first draws, not when MuJoCo is imported.
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer
from PIL import Image, ImageDraw

from onefile_envs.brittle_star.body import Body

WIDTH, HEIGHT = 640, 368
GRID, GRID_LINES = 0.25, 12  # metres between lines, and lines to each side of the animal
TRAIL_PIECES = 400
LINE, TRAIL, ARROW = (0.45, 0.37, 0.25, 1), (0, 0.3, 0.7, 1), (0.1, 0.1, 0.1, 1)


class FollowingCamera:
    def __init__(self, body: Body) -> None:
        self.model = copy.copy(body.model)  # the target moves in this copy alone
        self.model.geom_size[body.sockets] *= 1.15  # or a red socket would flicker in the disk's surface
        self.model.vis.quality.shadowsize, self.model.vis.quality.offsamples = 1024, 4
        self.model.mat_reflectance[:], self.model.mat_texid[:] = 0, -1
        self.data = mujoco.MjData(self.model)
        mujoco.mj_kinematics(self.model, self.data)
        limbs = self.model.geom_contype > 0
        self.reach = np.hypot(*self.data.geom_xpos[limbs, :2].T).max() + 0.05  # of the longest arm
        self.renderer = MujocoRenderer(self.model, self.data, width=WIDTH, height=HEIGHT, camera_id=-1)

    def picture(self, qpos: np.ndarray, colours: np.ndarray, path: np.ndarray, target: np.ndarray | None) -> Any:
        self.model.body("target").pos = (0, 0, -10) if target is None else (*target, 0.05)
        self.model.geom_rgba, self.data.qpos = colours, qpos
        mujoco.mj_forward(self.model, self.data)

        viewer, here = self.renderer._get_viewer("rgb_array"), qpos[:2]
        viewer.cam.lookat[:] = *here, 0
        viewer.cam.distance, viewer.cam.elevation = 3 * self.reach, -55
        viewer.cam.azimuth = (
            90 if target is None else 90 + np.degrees(np.arctan2(target[1], target[0]))
        )  # it walks right

        def draw(start: np.ndarray, end: np.ndarray, width: float, height: float, rgba: tuple) -> None:
            length, angle = np.hypot(*(end - start)), np.arctan2(*(end - start)[::-1])
            turn = np.array([np.cos(angle), -np.sin(angle), 0, np.sin(angle), np.cos(angle), 0, 0, 0, 1])
            size, centre = np.array([length / 2, width / 2, height]), np.append((start + end) / 2, 0)
            viewer.add_marker(type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=centre, mat=turn, rgba=np.array(rgba))

        middle, span = GRID * np.rint(here / GRID), GRID * GRID_LINES
        for offset in np.linspace(-span, span, 2 * GRID_LINES + 1):
            for along, across in (np.eye(2), np.eye(2)[::-1]):
                centre = middle + offset * across
                draw(centre - span * along, centre + span * along, 0.005, 0.001, LINE)
        for start, end in pairwise(path[::-1][:: 1 + len(path) // TRAIL_PIECES]):
            draw(start, end, 0.015, 0.002, TRAIL)
        caption = f"Squares of {GRID} m"
        if target is not None:
            distance = np.hypot(*(target - here))
            ahead = (target - here) / max(distance, 1e-9)
            tip, aside = here + 1.6 * self.reach * ahead, np.array([-ahead[1], ahead[0]])
            for tail in (0.4 * ahead, 0.12 * (ahead + aside), 0.12 * (ahead - aside)):
                if distance > 1.6 * self.reach:  # or else the target itself is in view
                    draw(tip - self.reach * tail, tip, 0.015, 0.003, ARROW)
            caption += f". Target {distance:.1f} m away"
        frame = Image.fromarray(self.renderer.render("rgb_array"))  # type: ignore[arg-type]
        ImageDraw.Draw(frame).text((10, 8), caption, "black", font_size=20, stroke_width=3, stroke_fill="#fddcab")
        return np.array(frame)

    def close(self) -> None:
        self.renderer.close()

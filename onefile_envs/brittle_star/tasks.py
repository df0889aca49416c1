"""The three tasks, as formulas on a batch of sensor readings. Both back ends share them.

A step's reward is the rise of the task's potential, and nothing else.
"""

from typing import NamedTuple

import numpy as np

from onefile_envs.brittle_star.body import Body

TASKS = ("directed", "undirected", "light_escape")
ARRIVAL_DISTANCE = 0.2


class Reading(NamedTuple):
    obs: np.ndarray
    potential: np.ndarray
    arrived: np.ndarray


def start_position(task: str) -> tuple[float, float, float]:
    return -7.5 if task == "light_escape" else 0.0, 0.0, 0.11


def light(x: np.ndarray) -> np.ndarray:
    """Falls from 1 to 0 along the aquarium, as biorobot's map does without noise."""
    return 1 - np.clip(25 * (x + 10), 0, 499) / 499


def euler_angles(quaternions: np.ndarray) -> np.ndarray:
    """Roll, pitch and yaw about the fixed x, y and z axes."""
    w, x, y, z = quaternions.T
    roll = np.arctan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    pitch = np.arcsin(np.clip(2 * (w * y - z * x), -1, 1))
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return np.array([roll, pitch, yaw]).T


def read(task: str, body: Body, sensors: np.ndarray, targets: np.ndarray) -> Reading:
    """`sensors` is (envs, sensor values) and `targets` is (envs, 2)."""
    disk = sensors[:, body.positions[0]]
    obs = [sensors[:, body.joints], disk, euler_angles(sensors[:, body.quaternion]), sensors[:, body.motion_and_touch]]
    arrived = np.zeros(len(sensors), bool)
    if task == "directed":
        offset = targets - disk[:, :2]
        distance = np.hypot(*offset.T)
        obs += [offset / np.maximum(distance, 1e-12)[:, None], distance[:, None]]
        potential, arrived = -distance, distance < ARRIVAL_DISTANCE
    elif task == "undirected":
        potential = np.hypot(*disk[:, :2].T)
    else:
        intake = light(sensors[:, body.positions[:, 0]])
        obs += [intake[:, 1:], intake[:, :1]]
        potential = -(intake * body.areas).sum(-1) / body.areas.sum()
    return Reading(np.concatenate(obs, axis=1), potential, arrived)

"""Films an episode as an mp4 file."""

import math
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from utils.errors import UserError, install_hint, require_extra, warn

MOST_FPS = 50


def check_rendering(build_env: Callable[[str | None], gym.Env]) -> None:
    """Draw one frame now, so that a machine which cannot says so before training."""
    require_extra("video", "moviepy")
    with closing(build_env(None)) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError("cannot film: the env has no rgb_array render mode; add one, or leave out --capture-video")
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("MUJOCO_GL", "egl")
    env = build_env("rgb_array")
    try:
        frame = env.render()
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"cannot film: the env cannot import {error.__cause__}; {install_hint('video')}") from error
    except Exception as error:
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            raise
        # Gymnasium's half-built viewer prints a traceback of its own when it is freed.
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        traceback.clear_frames(error.__traceback__)
        sys.unraisablehook = hook
        raise UserError(
            f"cannot film: MuJoCo fails to render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({error}); "
            "install EGL (apt install libegl1 libgl1-mesa-dri), or install libosmesa6 and set MUJOCO_GL=osmesa"
        ) from error
    env.close()
    as_picture(frame)


def as_picture(frame: Any) -> np.ndarray:
    """A frame as RGB bytes of even sizes, which players need. It may be grey, and have colours from 0 to 1."""
    picture = np.asarray(frame)
    picture = picture[..., None] if picture.ndim == 2 else picture
    if picture.ndim != 3 or picture.shape[2] not in (1, 3, 4) or min(picture.shape[:2]) < 2:
        given = "None" if frame is None else f"the shape {np.shape(frame)}"
        raise UserError(f"cannot film: the env's render gives {given}; return an array of (height, width, 3)")
    height, width = (size - size % 2 for size in picture.shape[:2])
    if picture.dtype.kind in "fb" and picture.max() < 1.5:
        picture = np.rint(255 * picture.astype(np.float32))
    return np.broadcast_to(picture[:height, :width, :3], (height, width, 3)).clip(0, 255).astype(np.uint8)


class Camera:
    """Streams frames to `path`. A failure costs the film and nothing else."""

    def __init__(self, env: gym.Env, path: Path) -> None:
        self.env, self.path = env, path
        fps = env.metadata.get("render_fps") or 30
        self.stride = math.ceil(fps / MOST_FPS)  # drawing is slow without a GPU
        self.fps = fps / self.stride
        self.calls = 0
        self.writer: Any = None
        self.failed = False

    def capture(self, last: bool = False) -> None:
        from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

        if not self.failed and (last or self.calls % self.stride == 0):
            try:
                picture = as_picture(self.env.render())
                if self.writer is None:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    self.writer = FFMPEG_VideoWriter(str(self.path.absolute()), picture.shape[1::-1], self.fps)
                self.writer.write_frame(picture)
            except (OSError, UserError) as error:  # a bad frame, a full disk, or a Ctrl-C that also reached ffmpeg
                warn(f"cannot write {self.path}: {str(error)[:200]}")
                self.failed = True
        self.calls += 1

    def close(self) -> None:
        with suppress(OSError):
            if self.writer:
                self.writer.close()
            if self.failed:
                self.path.unlink()

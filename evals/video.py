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
        env.render()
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
            frame: Any = self.env.render()
            height, width = (size - size % 2 for size in frame.shape[:2])  # players need even sizes
            try:
                if self.writer is None:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    self.writer = FFMPEG_VideoWriter(str(self.path.absolute()), (width, height), self.fps)
                self.writer.write_frame(frame[:height, :width, :3].astype("uint8"))
            except OSError as error:  # a full disk, or a Ctrl-C that also reached ffmpeg
                warn(f"cannot write {self.path}: {str(error)[:200]}")
                self.failed = True
        self.calls += 1

    def close(self) -> None:
        with suppress(OSError):
            if self.writer:
                self.writer.close()
            if self.failed:
                self.path.unlink()

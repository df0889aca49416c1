"""The data that the offline benchmarks share."""

from pathlib import Path

import numpy as np

from onefile_envs.tank import logged_rows

TANK_ROWS = 50_000


def tank_file(out: Path) -> Path:
    path = out.absolute() / "tank.npz"
    if not path.exists():
        out.mkdir(parents=True, exist_ok=True)
        log = np.array(list(logged_rows(TANK_ROWS)), np.float32)
        never = np.zeros(TANK_ROWS)
        np.savez(path, observations=log[:, :2], actions=log[:, 2:3], rewards=log[:, 3], terminals=never, timeouts=never)
    return path


def tasks(out: Path, pendulum_files: tuple[Path, ...]) -> list[tuple[str, Path]]:
    """Each env's id, with a file of its data."""
    return [("HeatedTank-v0", tank_file(out)), *(("Pendulum-v1", path.absolute()) for path in pendulum_files)]

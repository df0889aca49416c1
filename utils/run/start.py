"""Taking a folder for a run, without destroying what it holds."""

import itertools
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from utils.errors import UserError, writing
from utils.flags import RunArgs
from utils.folder import CHECKPOINT, CONFIG, LOCK, RESULTS, default_path, read_config, write_bytes
from utils.machine import usable_cores

LIBRARIES = "flax gymnasium jax jaxlib mujoco numpy onefile-rl optax stable_baselines3 torch"


@contextmanager
def claim(args: RunArgs, script: Path, model_name: str) -> Iterator[Path]:
    """Create or open the run's folder, and keep other processes out of it."""
    is_new = not (args.run_dir and os.path.lexists(args.run_dir))
    path = Path(args.run_dir) if args.run_dir else _new_folder(args)
    with writing(path):
        check_free(path, args.resume, script, model_name)  # before even the lock's file is made
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / LOCK)  # the system frees it when its process dies
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {path}; stop it, or choose another --run-dir") from None
    try:
        check_free(path, args.resume, script, model_name)  # another process may have held it in between
        yield path
    finally:
        lock.release()
        if is_new and not set(os.listdir(path)) - {LOCK}:  # refused before it began
            shutil.rmtree(path, ignore_errors=True)


def check_free(path: Path, resume: bool, script: Path, model_name: str) -> None:
    """Refuse a folder in which starting at step 0 would overwrite something, or mix two runs' logs."""
    config = read_config(path)
    if not resume and (config or (path / CHECKPOINT).exists()):
        held = CONFIG if config else CHECKPOINT
        raise UserError(
            f"{path} already holds a run; add --resume to continue it, or choose another --run-dir ({held})"
        )
    if (path / CHECKPOINT).exists():
        return
    if config:
        in_the_way = [str(path / name) for name in (model_name, RESULTS) if (path / name).exists()]
        if config["checkpointed"] or (path / RESULTS).exists():
            at_stake = ", ".join(in_the_way) or "the logs"
            raise UserError(
                f"{path / CHECKPOINT} is missing, and starting again would overwrite {at_stake}; "
                "put it back, or choose another --run-dir, with --init-from if there is a model to start from"
            )
        return  # it was killed before its first checkpoint

    copy = path / script.name
    patterns = "*.cleanrl_model", "events.out.tfevents.*", "videos/step-*.mp4"
    taken = [path / model_name, path / RESULTS, *(file for pattern in patterns for file in sorted(path.glob(pattern)))]
    if not (copy.is_file() and copy.read_bytes() == script.read_bytes()):
        taken.append(copy)
    for file in filter(os.path.lexists, taken):
        raise UserError(f"{file} is in the way of a new run; move it, or choose another --run-dir")


def _new_folder(args: RunArgs) -> Path:
    for second in itertools.count(int(time.time())):
        path = default_path(args, second)
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
                break
            except FileExistsError:  # another run began in the same second
                continue
    return path


def new_config(script: Path, device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    commit = None
    if shutil.which("git"):
        git = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=script.parent, capture_output=True, text=True, check=False
        )
        commit = git.stdout.strip() if git.returncode == 0 else None
    return {
        "versions": versions,
        "git_commit": commit,
        "device": device,
        "cores": len(usable_cores()),
        "scripts": [],
        "earlier_lengths": [],
        "checksums": {},
    }


def keep_script(path: Path, config: dict[str, Any], script: Path, step: int) -> None:
    """Copy the script into the run's folder, beside any other version that has run there."""
    name, kept = script.name, config["scripts"]
    if kept:
        last = path / kept[-1]
        if not last.exists() or last.read_bytes().splitlines() == script.read_bytes().splitlines():
            return
        name = f"{script.stem}.v{len(kept) + 1}-from-step-{step}.py"
        print(f"{script} differs from the run's own copy, so it is kept too, as {name}")
    write_bytes(path / name, script.read_bytes())
    kept.append(name)

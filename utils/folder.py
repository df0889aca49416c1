"""The run folder: its name, its lock, and the files that describe the run."""

import dataclasses
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from envs.machine import usable_cores
from utils.errors import UserError, warn
from utils.flags.spelling import parse_pairs
from utils.ranges import flag

FORMAT_VERSION = 1
CONFIG, RESULTS, CHECKPOINT, LOCK = "config.json", "results.json", "checkpoint.npz", ".lock"
OFFLINE_RESULT = "offline_result.cleanrl_model"

# These steer a run without changing what it learns, so a resume may change them.
STEERING_FLAGS = frozenset(
    {"total_timesteps", "eval_frequency", "eval_episodes", "checkpoint_frequency", "run_dir", "resume", "evaluate"}
    | {"track", "wandb_project_name", "wandb_entity", "capture_video", "save_model", "upload_model", "hf_entity"}
    | {"cuda", "compile", "threads", "backend", "download_dataset", "record_dataset", "record_noise"}
)
LIBRARIES = {
    "onefile-rl",
    "numpy",
    "gymnasium",
    "mujoco",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "torch",
    "stable_baselines3",
}


def safe_name(text: str) -> str:
    """`text` as part of a file name that every system takes."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:80].strip(".-") or "run"


def default_path(args: Any, suffix: object) -> Path:
    return Path("runs", f"{safe_name(args.env_id)}__{safe_name(args.exp_name)}__{args.seed}__{safe_name(str(suffix))}")


@contextmanager
def writing(path: Path, fix: str = "choose another --run-dir") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; make room, or {fix}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, (json.dumps(content, indent=2, default=str) + "\n").encode())


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error}") from error


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has the newer format {version}, and this release reads {FORMAT_VERSION}; upgrade onefile-rl"
        )


def read_config(path: Path) -> dict[str, Any] | None:
    config = read_json(path / CONFIG)
    if config is not None:
        if not (isinstance(config, dict) and isinstance(config.get("format_version"), int)):
            raise UserError(f"{path / CONFIG} is not the config of a run: it has no format_version")
        check_version(path / CONFIG, config["format_version"])
    return config


def folder_of(path: str | Path) -> Path:
    """The folder that `path`, a run folder or a model file, stands for."""
    return Path(path) if Path(path).is_dir() else Path(path).parent


def config_beside(path: str | Path) -> dict[str, Any] | None:
    """The config of a run folder, or of the run that wrote a model file."""
    if Path(path).is_dir():
        return read_config(Path(path))
    # A model that was copied elsewhere may lie beside some other config.json.
    config = read_json(Path(path).parent / CONFIG)
    return (
        read_config(Path(path).parent) if isinstance(config, dict) and config.get("model") == Path(path).name else None
    )


def is_finished(path: Path, total_timesteps: int) -> bool:
    results = read_json(path / RESULTS)
    return results is not None and results["total_timesteps"] >= total_timesteps


def has_checkpoint(args: Any) -> bool:
    """Whether this run will continue from a checkpoint."""
    return bool(args.resume and args.run_dir and Path(args.run_dir, CHECKPOINT).exists())


def offline_result(path: str | Path) -> Path:
    """The model that a run had at its hand-over. A model file stands for itself."""
    if not Path(path).is_dir():
        return Path(path)
    if not Path(path, OFFLINE_RESULT).exists():
        raise UserError(f"{path} has no offline result yet; finish it with --resume, or give a model file")
    return Path(path, OFFLINE_RESULT)


def frozen(value: Any) -> Any:
    """JSON's lists as tuples, since `Args` must be hashable."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def check_same_run(args: Any, config: dict[str, Any]) -> None:
    # A flag that is newer than the run counts as having had its default.
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    given, defaults = json.loads(json.dumps([dataclasses.asdict(args), defaults], default=str))
    for name, value in given.items():
        saved = config["args"].get(name, defaults[name])
        differs = parse_pairs(saved) != parse_pairs(value) if name == "env_kwargs" else saved != value
        # A dataset may move, since the checkpoint holds its fingerprint.
        if differs and name not in STEERING_FLAGS | {"dataset"}:
            raise UserError(
                f"{flag(name)} cannot change on resume: the run has {saved}, not {value}. "
                f"For a new run from its weights, use --init-from {args.run_dir}"
            )


@contextmanager
def claim(args: Any) -> Iterator[Path]:
    """Create or open the run's folder, and keep other processes out of it."""
    path = Path(args.run_dir) if args.run_dir else _new_folder(args)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / LOCK)  # the system frees it when its process dies
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {path}; stop it, or choose another --run-dir") from None
    try:
        if not args.resume and ((path / CONFIG).exists() or (path / CHECKPOINT).exists()):
            raise UserError(f"{path} already holds a run; add --resume to continue it, or choose another --run-dir")
        yield path
    finally:
        lock.release()
        if not set(os.listdir(path)) - {LOCK} and path.resolve() != Path.cwd():  # refused before it began
            shutil.rmtree(path, ignore_errors=True)


def _new_folder(args: Any) -> Path:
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
    installed = {library.name: library.version for library in metadata.distributions() if library.name in LIBRARIES}
    commit = None
    if shutil.which("git"):
        git = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=script.parent, capture_output=True, text=True, check=False
        )
        commit = git.stdout.strip() if git.returncode == 0 else None
    versions = {"python": platform.python_version(), **dict(sorted(installed.items()))}
    return {
        "format_version": FORMAT_VERSION,
        "versions": versions,
        "git_commit": commit,
        "device": device,
        "cores": len(usable_cores()),
        "scripts": [],
    }


def warn_if_edited(path: Path, config: dict[str, Any], script: Path) -> bool:
    """Say so if `script` is not the code that last trained this run."""
    copy = path / config["scripts"][-1]
    edited = copy.exists() and copy.read_bytes().splitlines() != script.read_bytes().splitlines()
    if edited:
        warn(
            f"{script} differs from the run's own copy, {copy}; a changed network can fit every shape and score wrongly"
        )
    return edited


def keep_script(path: Path, config: dict[str, Any], script: Path, step: int) -> None:
    """Copy the script into the run's folder, beside any other version that has run there."""
    if config["scripts"] and not warn_if_edited(path, config, script):
        return
    name = f"{script.stem}.v{len(config['scripts']) + 1}-from-step-{step}.py" if config["scripts"] else script.name
    write_bytes(path / name, script.read_bytes())
    config["scripts"].append(name)


def command(script: Path, *flags: object) -> str:
    """A line to paste into a shell in the current folder."""
    paths = [Path(sys.executable), script.absolute()]
    short = [path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path for path in paths]
    return shlex.join(map(str, [*short, *flags]))

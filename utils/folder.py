"""The run folder: its name, and reading and writing the files that describe the run."""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from utils.errors import UserError, warn
from utils.run_flags import run_flags

FORMAT_VERSION = 2
CONFIG, RESULTS, CHECKPOINT, LOCK = "config.json", "results.json", "checkpoint.npz", ".lock"
OFFLINE_RESULT, UPLOAD_OWED = "offline_result.cleanrl_model", ".upload-owed"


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


def as_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, default=str) + "\n").encode()


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, as_json(content))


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
        for name in (config.get("model", ""), *config.get("scripts", ())):
            if Path(name).name != name:  # or an upload would publish it
                raise UserError(f"{path / CONFIG} names {name}, which is not a file of that folder")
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
    is_ours = isinstance(config, dict) and "format_version" in config and "model" in config
    models = (config["model"], OFFLINE_RESULT, *config.get("checksums", ())) if config and is_ours else ()
    return read_config(Path(path).parent) if Path(path).name in models else None


def is_finished(path: Path, total_timesteps: int) -> bool:
    results = read_json(path / RESULTS)
    return results is not None and results["total_timesteps"] >= total_timesteps


def has_checkpoint(args: Any) -> bool:
    """Whether this run will continue from a checkpoint."""
    flags = run_flags(args)
    return bool(flags.resume and flags.run_dir and Path(flags.run_dir, CHECKPOINT).exists())


def offline_result(path: str | Path) -> Path:
    """The model that a run had at its hand-over. A model file stands for itself."""
    if not Path(path).is_dir():
        return Path(path)
    if not Path(path, OFFLINE_RESULT).exists():
        raise UserError(f"{path} has no offline result yet; finish it with --resume, or give a model file")
    return Path(path, OFFLINE_RESULT)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def warn_if_edited(path: str | Path, script: Path) -> bool:
    """Say so if `script` is not the code that last trained the run or model at `path`."""
    config = config_beside(path)
    copy = folder_of(path) / config["scripts"][-1] if config and config["scripts"] else None
    edited = bool(copy and copy.exists() and copy.read_bytes().splitlines() != script.read_bytes().splitlines())
    if edited:
        warn(
            f"{script} differs from the run's own copy, {copy}; a changed network can fit every shape and score wrongly"
        )
    return edited


def command(script: Path, *flags: object) -> str:
    """A line to paste into a shell in the current folder."""
    paths = [Path(sys.executable), script.absolute()]
    short = [path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path for path in paths]
    return shlex.join(map(str, [*short, *flags]))

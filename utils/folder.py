"""The run folder: its name, and reading and writing the files that describe the run."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from utils import migrate
from utils.archive import CHECKPOINT as CHECKPOINT
from utils.archive import RESULTS as RESULTS
from utils.archive import check_version
from utils.archive import checksum as checksum
from utils.errors import UserError, writing

CONFIG, LOCK, UPLOAD_OWED = "config.json", ".lock", ".upload-owed"
OFFLINE_RESULT = "offline_result.cleanrl_model"


def safe_name(text: str) -> str:
    """`text` as part of a file name that every system takes."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:80].strip(".-") or "run"


def default_path(args: Any, suffix: object) -> Path:
    return Path("runs", f"{safe_name(args.env_id)}__{safe_name(args.exp_name)}__{args.seed}__{safe_name(str(suffix))}")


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


def read_config(path: Path) -> dict[str, Any] | None:
    config = read_json(path / CONFIG)
    if config is None:
        return None
    if not (isinstance(config, dict) and isinstance(config.get("format_version"), int)):
        raise UserError(f"{path / CONFIG} is not the config of a run: it has no format_version")
    check_version(path / CONFIG, config["format_version"])
    for name in (config.get("model", ""), *config.get("scripts", ())):
        if Path(name).name != name:  # or an upload would publish it
            raise UserError(f"{path / CONFIG} names {name}, which is not a file of that folder")
    return {"checksums": {}} | migrate.config(config, path)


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


def is_finished(args: Any) -> bool:
    """Whether this run would resume one that has nothing left to do."""
    results = read_json(Path(args.run_dir, RESULTS)) if args.resume else None
    owes_upload = args.resume and args.upload_model and Path(args.run_dir, UPLOAD_OWED).exists()
    return bool(results and results["total_timesteps"] >= args.total_timesteps and not owes_upload)


def has_checkpoint(args: Any) -> bool:
    """Whether this run will continue from a checkpoint."""
    return args.resume and Path(args.run_dir, CHECKPOINT).exists()


def offline_result(path: Any) -> Path:
    """The model that a run had at its hand-over. A model file stands for itself."""
    if not Path(path).is_dir():
        return Path(path)
    if not Path(path, OFFLINE_RESULT).exists():
        raise UserError(f"{path} has no offline result yet; finish it with --resume, or give a model file")
    return Path(path, OFFLINE_RESULT)


def command(script: Path, *flags: object) -> str:
    """A line to paste into a shell in the current folder."""
    paths = [Path(sys.executable), script.absolute()]
    short = [path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path for path in paths]
    return shlex.join(map(str, [*short, *flags]))

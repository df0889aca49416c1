"""Takes this machine's absolute paths out of what is uploaded. Each keeps only its last name."""

import html
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.events import framed, records
from utils.models import is_for_torch, model_bytes, read_model, to_bytes

ROOT = r"""(?:(?<![^\s='"(\[,:;|])/(?=[\w.~])|(?<=://)/+|\b[A-Za-z]:\\+)"""
FOLDERS = re.compile(ROOT + r"""(?:[^'",;=|\n]*[/\\](?=[^\s'",;|]))?""")


def without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_paths, value))
    return FOLDERS.sub("", str(value)) if isinstance(value, str | Path) else value


def path_in(script: Path) -> str | None:
    """The first absolute path in a script, which cannot be changed without changing what it does."""
    found = re.search(ROOT + r"[\w.~ -]+[/\\]+[\w.][^\s'\"]*", script.read_text(errors="replace"))
    return found[0] if found else None


def check_script(script: Path) -> None:
    if path := path_in(script):
        raise UserError(f"--upload-model would publish the path {path} in {script}; make it relative, or a flag")


def log_without_paths(log: Path) -> bytes:
    """Without the table of flags, if that holds one. The config has the same."""

    def holds_path(record: bytes) -> bool:
        return b"text_summary" in record and bool(FOLDERS.search(html.unescape(record.decode(errors="replace"))))

    return b"".join(framed(record) for record in records(log) if not holds_path(record))


def model_without_paths(path: Path) -> tuple[bytes, dict[str, Any]]:
    """The model, and the flags that it held. A model without paths keeps its bytes."""
    content, model = model_bytes(path), read_model(path)
    if without_paths(model.settings) != model.settings:
        content = to_bytes(replace(model, settings=without_paths(model.settings)), is_for_torch(content))
    return content, model.settings

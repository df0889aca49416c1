"""Takes this machine's absolute paths out of what is uploaded. Each keeps only its last name."""

import html
import io
import re
from pathlib import Path
from typing import Any

from flax import serialization

from utils.errors import UserError
from utils.run.events import framed, records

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


def model_without_paths(content: bytes) -> tuple[bytes, dict[str, Any]]:
    """The model, and the flags that it held. A model without paths keeps its bytes."""
    if is_torch := content.startswith(b"PK"):
        import torch

        model, key = torch.load(io.BytesIO(content), "cpu", weights_only=True), "settings"
    else:
        model, key = serialization.msgpack_restore(content), "0"
    settings = model[key] if "env_id" in model.get(key, ()) else {}
    if without_paths(settings) == settings:
        return content, settings
    model[key], file = without_paths(settings), io.BytesIO()
    if is_torch:
        torch.save(model, file)
    return file.getvalue() if is_torch else serialization.msgpack_serialize(model), settings

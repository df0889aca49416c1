"""Reads the members of a checkpoint file, and names a tree's leaves as checkpoints and models do."""

import hashlib
import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from utils.errors import UserError

FORMAT_VERSION = 3
RESULTS, CHECKPOINT = "results.json", "checkpoint.npz"
INDEX, MODEL = "index.json", "model"


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has the newer format {version}, and this release reads {FORMAT_VERSION}; upgrade onefile-rl"
        )


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_instance_of(value: Any, module: str, name: str) -> bool:
    """Without importing a library that the script does not use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def has_state_dict(leaf: Any) -> bool:
    return hasattr(leaf, "state_dict") and hasattr(leaf, "load_state_dict")


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, has_state_dict)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@contextmanager
def open_archive(path: Path) -> Iterator[tuple[Callable[[str], np.ndarray], dict[str, Any]]]:
    """A function that reads an array by its name, and the index."""

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # zipfile and NumPy meet a bad byte with many kinds of error
            raise UserError(f"{path} is damaged ({error}); restore it from a backup, or start a new run") from error

    def read(name: str) -> np.ndarray:
        with reading(), archive.open(name + ".npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # the checksum is tested at the member's end
        return array

    with reading():
        archive = zipfile.ZipFile(path)
    with archive:
        header = json.loads(read(INDEX).tobytes())
        check_version(path, header["format_version"])
        yield read, header


def model_in(path: Path) -> bytes:
    with open_archive(path) as (read, _):
        return read(MODEL).tobytes()

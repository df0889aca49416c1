"""Writing a new Minari dataset, whole or not at all."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from utils.errors import UserError, require_extra, writing


def free_path(dataset_id: str, flag: str) -> Path:
    """Where the dataset will lie. Refuses an id that is malformed or taken."""
    require_extra("offline", "minari", "h5py", "PIL")
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage.datasets_root_dir import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UserError(f"{flag} takes an id such as hopper/mine-v0, not {dataset_id!r}") from None
    if root := os.environ.get("MINARI_DATASETS_PATH"):  # Minari cannot write under a relative one
        os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(root)
    try:
        path = get_dataset_path(dataset_id)
    except OSError as error:
        raise UserError(f"cannot write {error.filename}: {error.strerror}; set MINARI_DATASETS_PATH") from error
    if path.exists():
        raise UserError(f"the dataset {dataset_id} exists already, in {path}; choose another name or version")
    return path


@contextmanager
def new_dataset(dataset_id: str, flag: str, **described: Any) -> Iterator[Any]:
    """An empty dataset, to be filled in the block. `described` goes to Minari."""
    path = free_path(dataset_id, flag)
    import minari

    try:
        with writing(path, "set MINARI_DATASETS_PATH"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Minari asks for an author, an address and a link
            yield minari.create_dataset_from_buffers(dataset_id, [], jpeg_encoding=False, **described)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)  # half a dataset would hold on to the id
        raise

"""Writing a new Minari dataset, whole or not at all."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from filelock import FileLock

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
    """An empty dataset, to be filled in the block. It gets its id only once it is whole. `described` goes to Minari."""
    path = free_path(dataset_id, flag)
    import minari

    with writing(path, "set MINARI_DATASETS_PATH"), staging(path) as root, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Minari asks for an author, an address and a link
        with minari_root(root):
            dataset = minari.create_dataset_from_buffers(dataset_id, [], jpeg_encoding=False, **described)
        yield dataset
        free_path(dataset_id, flag)
        put_in_place(root, dataset_id)


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, for one process at a time. What a killed one left there goes."""
    root = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        shutil.rmtree(root, ignore_errors=True)
        try:
            yield root
        finally:
            shutil.rmtree(root, ignore_errors=True)


@contextmanager
def minari_root(root: Path) -> Iterator[None]:
    """Minari takes the place of its datasets only from the environment."""
    with patch.dict(os.environ, MINARI_DATASETS_PATH=str(root.absolute())):
        yield


def put_in_place(root: Path, dataset_id: str) -> None:
    """Move a dataset from under `root` to the others, with the notes on its namespaces that those lack."""
    from minari.storage.datasets_root_dir import get_dataset_path

    for file in filter(Path.is_file, root.rglob("*")):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    for part in [*(parent / "namespace_metadata.json" for parent in Path(dataset_id).parents), Path(dataset_id)]:
        if (root / part).exists() and not (get_dataset_path() / part).exists():
            (root / part).rename(get_dataset_path() / part)

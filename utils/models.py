"""Model files: finding one, and reading and writing Flax's format with every shape checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from utils import folder
from utils.archive import model_in, named_leaves
from utils.errors import UserError, warn_once
from utils.flags.env_arguments import with_format

FEW_BYTES = 16


def model_bytes(path: str | Path) -> bytes:
    """The model at `path`: a model file, or the newest of a run folder, finished or not."""
    path, config = Path(path), folder.config_beside(path)
    home = folder.folder_of(path)
    checkpoint = home / folder.CHECKPOINT
    # A run that is extended, or finishes under --no-save-model, leaves its earlier model file behind.
    is_newest = bool(config and (home / folder.RESULTS).exists() and config["args"].get("save_model", True))
    if path.is_dir():
        files = [path / config["model"]] if config else sorted(path.glob("*.cleanrl_model"))
        found = len(files) == 1 and files[0].exists()
        if checkpoint.exists() and not (found and is_newest):
            return model_in(checkpoint)
        if not found:
            raise UserError(f"{path} holds neither a checkpoint nor one model; give a run's folder or a model file")
        path = files[0]
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give a run's folder or a model file") from error
    if config:
        is_final = path.name == config["model"]
        written = config.get("checksums", {}).get(path.name)
        if written:
            is_damaged = folder.checksum(content) not in written
        else:  # format 1 has no checksums
            is_damaged = is_final and is_newest and _is_spoilt_copy(content, checkpoint)
        if is_damaged:
            raise UserError(
                f"{path} is damaged: it is not the file that its run saved. Restore it, or move it out of the folder, "
                "which then gives the checkpoint's model. If you changed it on purpose, it loads from its new place"
            )
        if is_final and not is_newest:
            warn_once(f"{path} may be older than its run, whose newest model is in {folder.CHECKPOINT}")
    return content


def _is_spoilt_copy(content: bytes, checkpoint: Path) -> bool:
    """Whether it is the checkpoint's model but for a few bytes. A script may have saved its best weights there."""
    try:
        sound = model_in(checkpoint)
    except UserError:  # then there is nothing to compare with
        return False
    return len(content) == len(sound) and 0 < np.not_equal(bytearray(content), bytearray(sound)).sum() <= FEW_BYTES


def to_bytes(model: Any) -> bytes:
    if isinstance(model, list) and isinstance(model[0], dict) and "env_id" in model[0]:
        model = [with_format(model[0]), *model[1:]]
    model = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, model)
    return serialization.to_bytes(model)  # mapping the tree has sorted its keys


def read_model(path: str | Path) -> dict[str, Any]:
    """A Flax model as nested dicts, in which a list has the keys "0", "1" and so on."""
    content = model_bytes(path)
    try:
        model = serialization.msgpack_restore(content)
    except Exception:  # msgpack meets a bad byte with many kinds of error
        model = None
    if not isinstance(model, dict):
        raise UserError(f"{path} is damaged, or is not a model of a JAX script")
    return model


def check_fit(path: str | Path, saved: dict[str, Any], needed: dict[str, Any]) -> None:
    """Refuse saved arrays whose names or shapes are not those needed."""
    for name in sorted(saved.keys() ^ needed.keys()):
        owner = "model" if name in saved else "script, with these flags,"
        raise UserError(f"{path} does not fit this script: only the {owner} has {name}")
    for name in sorted(needed):
        if np.shape(saved[name]) != np.shape(needed[name]):
            raise UserError(
                f"{path} does not fit this env or script: {name} has the shape {tuple(np.shape(saved[name]))} in the "
                f"model, but {tuple(np.shape(needed[name]))} is needed; check --env-id and --env-kwargs"
            )


def read_settings(path: str | Path, names: Sequence[str], otherwise: dict[str, Any] | None = None) -> dict[str, Any]:
    """The flags in a model of the layout [settings, weights], among which must be `names`.

    `otherwise` stands for them in a model of weights alone.
    """
    model = read_model(path)
    if otherwise is not None and not _has_settings(model):
        return otherwise
    settings = model.get("0")
    if not (isinstance(settings, dict) and settings.keys() >= set(names)):
        raise UserError(f"{path} is not a model of this script: it lacks the settings {', '.join(names)}")
    return {name: with_tuples(value) for name, value in settings.items()}


def restore_model(path: str | Path, like: Any, has_settings: bool | None = None) -> Any:
    """The weights at `path`, in the structure of `like`. Flax alone would accept wrong shapes.

    The file is [settings, weights], or the weights alone. Without `has_settings`, it may be either.
    """
    saved = read_model(path)
    if _has_settings(saved) if has_settings is None else has_settings:
        saved = saved.get("1", {})
    return _restore(path, saved, like)


def restore_appendix(path: str | Path, like: Any) -> Any:
    """The third entry of [settings, weights, appendix], which only further training needs. Without one, `like`."""
    model = read_model(path)
    saved = model.get("2") if _has_settings(model) else None
    return like if saved is None or like is None else _restore(path, saved, like)


def _restore(path: str | Path, saved: dict[str, Any], like: Any) -> Any:
    check_fit(path, named_leaves(saved), named_leaves(serialization.to_state_dict(like)))

    def placed(leaf: Any, value: Any) -> Any:
        return jnp.array(value) if isinstance(leaf, jax.Array) else np.array(value, np.asarray(leaf).dtype)

    return jax.tree.map(placed, like, serialization.from_state_dict(like, saved))


def _has_settings(model: dict[str, Any]) -> bool:
    return isinstance(model.get("0"), dict) and "env_id" in model["0"]


def with_tuples(value: Any) -> Any:
    """Flax stores a tuple as a dict with the keys "0", "1" and so on."""
    if isinstance(value, dict) and all(key.isdecimal() for key in value):
        return tuple(with_tuples(value[key]) for key in sorted(value, key=int))
    return value

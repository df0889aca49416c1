"""Model files: finding one, and reading and writing Flax's format with every shape checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from utils import folder
from utils.errors import UserError
from utils.run import checkpoint


def model_bytes(path: str | Path) -> bytes:
    """The model at `path`: a model file, or a run folder, finished or not."""
    path = Path(path)
    if path.is_dir():
        config = folder.read_config(path)
        files = [path / config["model"]] if config else sorted(path.glob("*.cleanrl_model"))
        found = len(files) == 1 and files[0].exists()
        if (path / folder.CHECKPOINT).exists() and not (found and (path / folder.RESULTS).exists()):
            return checkpoint.load_model(path / folder.CHECKPOINT)
        if not found:
            raise UserError(f"{path} holds neither a checkpoint nor one model; give a run's folder or a model file")
        path = files[0]
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give a run's folder or a model file") from error


def to_bytes(model: Any) -> bytes:
    return serialization.to_bytes(jax.tree.map(lambda leaf: leaf, model))  # mapping the tree sorts its keys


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


def read_settings(path: str | Path, names: Sequence[str]) -> dict[str, Any]:
    """The flags in a model of the layout [settings, weights]."""
    settings = read_model(path).get("0")
    if not (isinstance(settings, dict) and settings.keys() >= set(names)):
        raise UserError(f"{path} is not a model of this script: it lacks the settings {', '.join(names)}")
    # Flax stores a tuple as a dict with the keys "0", "1" and so on.
    values = {name: settings[name] for name in names}
    return {name: tuple(v[str(i)] for i in range(len(v))) if isinstance(v, dict) else v for name, v in values.items()}


def restore_model(path: str | Path, like: Any, has_settings: bool | None = None) -> Any:
    """The weights at `path`, in the structure of `like`. Flax alone would accept wrong shapes.

    The file is [settings, weights], or the weights alone. Without `has_settings`, it may be either.
    """
    saved = read_model(path)
    if has_settings is None:
        has_settings = isinstance(saved.get("0"), dict) and "env_id" in saved["0"]
    saved = saved.get("1", {}) if has_settings else saved
    check_fit(path, checkpoint.named_leaves(saved), checkpoint.named_leaves(serialization.to_state_dict(like)))
    return jax.tree.map(jnp.array, serialization.from_state_dict(like, saved))

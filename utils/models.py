"""Model files: a learner's flags and weights, and some observations with the actions that it gave them."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util

from utils import folder, migrate
from utils.archive import FORMAT_VERSION, check_version, has_state_dict, is_instance_of, model_in, named_leaves
from utils.errors import UserError, warn_once

TUCKED = "onefile-rl"  # in CleanRL's layout, the key in the first network under which all the rest lies


@dataclass
class Model:
    settings: dict[str, Any]
    weights: dict[str, Any]  # nested dicts of arrays, by the fields of the script's `State`
    check: dict[str, np.ndarray] | None = None  # observations, and actions
    own_script: Path | None = None  # without a check: the edited script that trained it, if there is one


def weights_of(state: Any, training_only: Collection[str]) -> dict[str, Any]:
    flat: dict[str, np.ndarray] = {}
    for path, leaf in named_leaves(state).items():
        if path.partition("/")[0] in training_only or is_instance_of(leaf, "torch.optim", "Optimizer"):
            continue
        if has_state_dict(leaf):
            flat |= {f"{path}/{key}": _array(part) for key, part in leaf.state_dict().items()}
        else:
            flat[path] = _array(leaf)
    return traverse_util.unflatten_dict(flat, "/")


def _array(leaf: Any) -> np.ndarray:
    if is_instance_of(leaf, "torch", "Tensor"):
        return leaf.numpy(force=True)
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def with_weights(state: Any, model: Model, training_only: Collection[str], source: str | Path) -> Any:
    """`state`, with each field that the model has. Flax and PyTorch alone would accept some wrong shapes."""
    needed = weights_of(state, training_only)
    weights = migrate.with_own_networks(model.weights, list(needed))
    flat = named_leaves({name: weights[name] for name in weights if name in needed or not model.check})
    wanted = named_leaves({name: needed[name] for name in needed if weights.get(name) is not None})
    for name in sorted(flat.keys() ^ wanted.keys()):
        owner = "model" if name in flat else "script, with these flags,"
        raise UserError(f"{source} does not fit this script: only the {owner} has {name}")
    for name, array in sorted(wanted.items()):
        if np.shape(flat[name]) != array.shape:
            raise UserError(
                f"{source} does not fit this env or script: {name} has the shape {np.shape(flat[name])} in the "
                f"model, but {array.shape} is needed; check the script, --env-id and --env-kwargs"
            )
    leaves = [_loaded(leaf, path, flat) for path, leaf in named_leaves(state).items()]
    return jax.tree.unflatten(jax.tree.structure(state, has_state_dict), leaves)


def _loaded(leaf: Any, path: str, flat: dict[str, np.ndarray]) -> Any:
    if has_state_dict(leaf):
        if own := {name.removeprefix(f"{path}/"): flat[name] for name in flat if name.startswith(f"{path}/")}:
            leaf.load_state_dict(_as_tensors(own) if is_instance_of(leaf, "torch.nn", "Module") else own)
        return leaf
    if path not in flat:
        return leaf
    if _is_key(leaf):
        return jax.random.wrap_key_data(jnp.array(flat[path]), impl=jax.random.key_impl(leaf))
    if is_instance_of(leaf, "torch", "Tensor"):  # in place, since an optimiser may hold it
        leaf.data.copy_(_as_tensors(flat[path]))
        return leaf
    return jnp.array(flat[path]) if isinstance(leaf, jax.Array) else np.array(flat[path], np.asarray(leaf).dtype)


def _as_tensors(arrays: Any) -> Any:
    import torch

    return jax.tree.map(torch.tensor, arrays)


def to_bytes(model: Model, for_torch: bool, listed: Sequence[str] = ()) -> bytes:
    """`listed` has the paths of the networks that the file must show as a plain list, as CleanRL reads it."""
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "settings": model.settings}
    arrays = {"weights": model.weights, "check": model.check}
    if for_torch:
        import torch

        torch.save(record | _as_tensors(arrays), file := io.BytesIO())
        return file.getvalue()
    record |= jax.tree.map(np.asarray, arrays)  # a copy of the dicts
    if listed:  # Flax ignores further keys in a dict, though not further entries in a list
        places = [_place(record, path) for path in listed]
        networks = {str(index): parent.pop(key) for index, (parent, key) in enumerate(places)}
        networks["0"][TUCKED] = record | {"listed": list(listed)}
        record = networks
    return serialization.msgpack_serialize(record)


def _place(record: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    parent, (*above, key) = record["weights"], path.split("/")
    for name in above:
        parent = parent[name]
    return parent, key


def _decoded(content: bytes) -> dict[str, Any]:
    if is_for_torch(content):
        import torch

        record = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return jax.tree.map(lambda leaf: leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf, dict(record))
    stored = serialization.msgpack_restore(content)
    if record := stored.get("0", {}).pop(TUCKED, None):
        for index, path in enumerate(record["listed"]):
            parent, key = _place(record, path)
            parent[key] = stored[str(index)]
    return record or stored


def is_for_torch(content: bytes) -> bool:
    return content.startswith(b"PK")


def from_bytes(content: bytes, path: str | Path, config: dict[str, Any] | None = None) -> Model:
    try:
        record = _decoded(content)
        if "pi_d.weight" in record:
            raise UserError(
                f"{path} is a goal.pth of Golakiya's hybrid-sac; it depends on that script's defects (tanh applied "
                "twice, parameters sent to the wrong action) and would score wrongly here, so train a new model"
            )
        if "check" not in record:
            return Model(**migrate.model(record, config, folder.folder_of(path)))
        check_version(Path(path), record["format_version"])
        return Model(record["settings"], record["weights"], record["check"])
    except UserError:
        raise
    except Exception as error:  # msgpack and PyTorch meet a bad byte with many kinds of error
        raise UserError(f"{path} is damaged, or is not a model") from error


def read_model(path: str | Path) -> Model:
    return from_bytes(model_bytes(path), path, folder.config_beside(path))


def model_bytes(path: str | Path) -> bytes:
    """The model at `path`: a model file, or the newest of a run folder, finished or not."""
    path, config, home = Path(path), folder.config_beside(path), folder.folder_of(path)
    # A run that is extended, or finishes under --no-save-model, leaves its earlier model file behind.
    is_newest = bool(config and (home / folder.RESULTS).exists() and config["args"].get("save_model", True))
    if path.is_dir():
        files = [path / config["model"]] if config else sorted(path.glob("*.cleanrl_model"))
        found = len(files) == 1 and files[0].exists()
        if (home / folder.CHECKPOINT).exists() and not (found and is_newest):
            return model_in(home / folder.CHECKPOINT)
        if not found:
            raise UserError(f"{path} holds neither a checkpoint nor one model; give a run's folder or a model file")
        path = files[0]
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give a run's folder or a model file") from error
    written = config["checksums"].get(path.name) if config else None
    if written and folder.checksum(content) not in written:
        raise UserError(
            f"{path} is damaged: it is not the file that its run saved. Restore it, or move it out of the folder, "
            "which then gives the checkpoint's model. If you changed it on purpose, it loads from its new place"
        )
    if config and path.name == config["model"] and not is_newest:
        warn_once(f"{path} may be older than its run, whose newest model is in {folder.CHECKPOINT}")
    return content

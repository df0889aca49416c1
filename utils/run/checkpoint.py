"""The checkpoint file: an `.npz` of arrays named by path, and a JSON index of all the rest. Nothing is pickled."""

import dataclasses
import json
from collections import deque, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from utils import folder, migrate
from utils.archive import FORMAT_VERSION, INDEX, MODEL, has_state_dict, is_instance_of, named_leaves, open_archive
from utils.errors import NotFiniteError, UserError


class Container:
    """Lets a list, deque or dict be saved at whatever length it has, and refilled in place."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def state_dict(self) -> Any:
        return self.items

    def load_state_dict(self, saved: Any) -> None:
        _refill(self.items, saved)


def as_leaf(value: Any) -> Any:
    """One of a run's objects, as it stands in the tree."""
    if dataclasses.is_dataclass(value) and not has_state_dict(value):
        return Container(vars(value))
    if isinstance(value, list | deque | dict):
        with suppress(UserError):  # it holds modules, so it is a tree with a fixed shape
            _encode(value, "", {})
            return Container(value)
    return value


def save(path: Path, tree: dict[str, Any], progress: dict[str, Any], model: bytes) -> None:
    """Replace the checkpoint. Arrays stream from where they lie, so a full buffer is not copied."""
    arrays, index = snapshot(tree)
    header = {"format_version": FORMAT_VERSION, "progress": progress, "leaves": index}
    for name, content in ((INDEX, json.dumps(header).encode()), (MODEL, model)):
        arrays[name] = np.frombuffer(content, np.uint8)
    with folder.replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load(path: Path, tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`tree` with the saved values, and the saved progress. Objects and generators are restored in place."""
    with open_archive(path) as (archive, header):
        leaves = named_leaves(tree)
        containers = {name: leaf.items for name, leaf in leaves.items() if isinstance(leaf, Container)}
        readers: dict[str, Any] = {name: partial(_decode, node, archive) for name, node in header["leaves"].items()}
        saved = migrate.checkpoint(header["format_version"], readers, containers)
        for name in sorted(leaves.keys() ^ saved.keys()):
            raise UserError(
                f"{path} does not fit this script: only the {'script' if name in leaves else 'checkpoint'} has {name}"
            )
        restored = []
        for name, leaf in leaves.items():
            try:
                restored.append(_restore(leaf, saved[name]()))
            except (ValueError, KeyError, RuntimeError, TypeError) as error:
                if name == "objects/envs":  # the simulator's own error keeps its traceback
                    raise
                raise UserError(f"{path} does not fit this script: {name}: {error}") from error
    return jax.tree.unflatten(jax.tree.structure(tree, has_state_dict), restored), header["progress"]


def snapshot(tree: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the index that stand for `tree`. Refuses what cannot be saved."""
    arrays: dict[str, np.ndarray] = {}
    index = {}
    for name, leaf in named_leaves(tree).items():
        if has_state_dict(leaf):
            leaf = leaf.state_dict()
        index[name] = _encode(leaf, name, arrays)
    return arrays, index


def check_no_nan(state: Any, step: int) -> None:
    for name, array in snapshot({"state": state})[0].items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise NotFiniteError(f"{name} holds a NaN", step)


def _refill(current: Any, saved: Any) -> Any:
    """`saved`, in the objects of `current` wherever they fit, since the caller may have names of its own for them."""
    if isinstance(current, dict) and isinstance(saved, dict):
        items = {key: _refill(current.get(key), value) for key, value in saved.items()}
        current.clear()
        current.update(items)
        return current
    if isinstance(current, list | deque) and isinstance(saved, list | deque):
        values = [_refill(old, value) for old, value in zip(chain(current, repeat(None)), saved, strict=False)]
        current.clear()
        current.extend(values)
        return current
    if isinstance(current, tuple) and type(saved) is type(current) and len(saved) == len(current):
        return getattr(current, "_make", tuple)(map(_refill, current, saved))
    alike = type(current) is type(saved) is np.ndarray and (saved.shape, saved.dtype) == (current.shape, current.dtype)
    return _restore(current, saved) if alike or isinstance(current, np.random.Generator) else saved


def _restore(leaf: Any, value: Any) -> Any:
    if has_state_dict(leaf):
        leaf.load_state_dict(value)
        return leaf
    if isinstance(leaf, np.random.Generator):
        leaf.bit_generator.state = value.bit_generator.state
        return leaf
    if np.shape(leaf) != np.shape(value):
        raise ValueError(f"its shape is {np.shape(value)} there and {np.shape(leaf)} here")
    if isinstance(leaf, np.ndarray) and isinstance(value, np.ndarray):
        leaf[...] = value  # in place, since the caller keeps its own name for it
        return leaf
    return value


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON. Containers become `[kind, ...]` and arrays move into `arrays`."""
    if isinstance(value, np.random.Generator):
        return ["generator", _encode(value.bit_generator.state, name, arrays)]
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return ["key", _encode(jax.random.key_data(value), name, arrays), str(jax.random.key_impl(value))]
    is_tensor = is_instance_of(value, "torch", "Tensor")
    if isinstance(value, np.ndarray | np.generic | jax.Array) or is_tensor:
        array = value.numpy(force=True) if is_tensor else np.asarray(value)
        if not array.dtype.hasobject:
            while name in arrays:
                name += "_"
            arrays[name] = array
            if isinstance(value, jax.Array):  # a weak type, as of `jnp.array(0.0)`, changes later arithmetic
                return ["jax", name, array.dtype.name, value.weak_type]
            return ["tensor" if is_tensor else "scalar" if isinstance(value, np.generic) else "array", name]
    elif value is None or isinstance(value, bool | int | float | str):
        return value
    elif isinstance(value, Mapping):
        return ["dict", [[_encode(k, name, arrays), _encode(v, f"{name}/{k}", arrays)] for k, v in value.items()]]
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        return ["named", _encode(value._asdict(), name, arrays), type(value).__name__]
    elif type(value) in (list, tuple, deque):
        items = [_encode(item, f"{name}/{position}", arrays) for position, item in enumerate(value)]
        return [type(value).__name__, items, getattr(value, "maxlen", None)]
    raise UserError(
        f"cannot checkpoint {name}, a {type(value).__name__}: give it state_dict and load_state_dict, "
        "which may hold arrays, numbers, text, generators, and plain lists, tuples, deques and dicts of them"
    )


def _decode(node: Any, read: Any) -> Any:
    match node:
        case ["generator", encoded]:
            state = _decode(encoded, read)
            bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case ["key", data, implementation]:
            return jax.random.wrap_key_data(_decode(data, read), impl=implementation)
        case ["jax", name, dtype, weak]:
            array = read(name).view(dtype)  # NumPy stores bfloat16 as raw bytes
            return jnp.array(array.item() if weak and array.ndim == 0 else array)
        case ["tensor", name]:
            import torch

            return torch.from_numpy(read(name))
        case ["scalar", name]:
            return read(name)[()]
        case ["array", name]:
            return read(name)
        case ["dict", items]:
            return {_decode(key, read): _decode(item, read) for key, item in items}
        case ["named", encoded, name]:
            fields = _decode(encoded, read)
            # Among the classes that are already defined, since a name from a file imports nothing.
            known = {(kind.__name__, getattr(kind, "_fields", None)): kind for kind in tuple.__subclasses__()}
            return (known.get((name, tuple(fields))) or namedtuple(name, fields))(**fields)
        case [kind, items, maxlen]:
            values = [_decode(item, read) for item in items]
            return deque(values, maxlen) if kind == "deque" else tuple(values) if kind == "tuple" else values
    return node

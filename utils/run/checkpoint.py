"""The checkpoint file: an `.npz` of arrays named by path, and a JSON index of all the rest. Nothing is pickled."""

import json
import sys
from collections import deque, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from utils import folder
from utils.archive import INDEX, MODEL, has_state_dict, named_leaves, open_archive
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
    if isinstance(value, list | deque | dict):
        with suppress(UserError):  # it holds modules, so it is a tree with a fixed shape
            _encode(value, "", {})
            return Container(value)
    return value


def save(path: Path, tree: dict[str, Any], progress: dict[str, Any], model: bytes) -> None:
    """Replace the checkpoint. Arrays stream from where they lie, so a full buffer is not copied."""
    arrays, index = snapshot(tree)
    header = {"format_version": folder.FORMAT_VERSION, "progress": progress, "leaves": index}
    for name, content in ((INDEX, json.dumps(header).encode()), (MODEL, model)):
        arrays[name] = np.frombuffer(content, np.uint8)
    with folder.replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load(path: Path, tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`tree` with the saved values, and the saved progress. Objects and generators are restored in place."""
    with open_archive(path) as (archive, header):
        leaves, saved = named_leaves(tree), header["leaves"]
        _upgrade(saved, leaves, archive)
        for name in sorted(leaves.keys() ^ saved.keys()):
            raise UserError(
                f"{path} does not fit this script: only the {'script' if name in leaves else 'checkpoint'} has {name}"
            )
        restored = []
        for name, leaf in leaves.items():
            value = saved[name].items if isinstance(saved[name], Container) else _decode(saved[name], archive)
            try:
                restored.append(_restore(leaf, value))
            except (ValueError, KeyError, RuntimeError, TypeError) as error:
                if getattr(leaf, "is_env", False):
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


def check_no_nan(state: Any) -> None:
    for name, array in snapshot({"state": state})[0].items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise NotFiniteError(f"{name} holds a NaN")


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _upgrade(saved: dict[str, Any], leaves: dict[str, Any], read: Any) -> None:
    """Bring the names of format 1 up to date. It called a lone env `env`, and spread a container over its leaves."""
    if "objects/env" in saved and "objects/env" not in leaves:
        saved.setdefault("objects/envs", saved.pop("objects/env"))
    for name, leaf in leaves.items():
        if isinstance(leaf, Container) and name not in saved:
            inner = [path for path in saved if path.startswith(f"{name}/")]
            flat = {path.removeprefix(f"{name}/"): _decode(saved.pop(path), read) for path in inner}
            saved[name] = Container(_nest(flat, leaf.items))


def _nest(flat: dict[str, Any], like: Any) -> Any:
    """Leaves, by their paths, as one container. Where it has not grown, it has the very structure of `like`."""
    if "" in flat:
        return flat[""]
    if flat.keys() == (paths := named_leaves(like)).keys():
        return jax.tree.unflatten(jax.tree.structure(like), [flat[path] for path in paths])
    groups: dict[str, dict[str, Any]] = {}
    for path, value in flat.items():
        key, _, rest = path.partition("/")
        groups.setdefault(key, {})[rest] = value
    if not isinstance(like, dict) and all(key.isdecimal() for key in groups):
        return [_nest(group, None) for group in groups.values()]
    known = like if isinstance(like, dict) else {}
    keys = {key: key for key in groups} | {str(key): key for key in known}
    return {keys[key]: _nest(group, known.get(keys[key])) for key, group in groups.items()}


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
    if isinstance(value, np.ndarray | np.generic | jax.Array) or _is_tensor(value):
        array = value.numpy(force=True) if _is_tensor(value) else np.asarray(value)  # type: ignore[union-attr]
        if not array.dtype.hasobject:
            while name in arrays:
                name += "_"
            arrays[name] = array
            if isinstance(value, jax.Array):  # a weak type, as of `jnp.array(0.0)`, changes later arithmetic
                return ["jax", name, array.dtype.name, value.weak_type]
            return ["tensor" if _is_tensor(value) else "scalar" if isinstance(value, np.generic) else "array", name]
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

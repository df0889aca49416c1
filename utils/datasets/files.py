"""Reads the dataset formats into flat columns under D4RL's names. `utils.datasets` checks and uses them."""

import json
import math
import os
import re
import shlex
import shutil
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import psutil
from filelock import FileLock
from gymnasium import spaces

from utils import migrate
from utils.columns import keys_in, places_of
from utils.datasets.storing import minari_root, put_in_place, staging
from utils.errors import UserError, require_extra
from utils.imports import import_module, vet_import, wrapper_classes
from utils.machine import usable_memory, used_memory
from utils.no_env import NO_ENV

REQUIRED = ("observations", "actions", "rewards", "terminals")
ENDINGS = ("terminals", "timeouts", "truncations", "episode_terminals", "dones")
STANDARD_KEYS = (*REQUIRED, "timeouts", "truncations", "episode_terminals", "next_observations")
SPELLINGS = {
    "observations": ("obs", "observation", "state", "states"),
    "actions": ("action", "act", "acts"),
    "rewards": ("reward", "rew", "rews"),
    "terminals": ("terminal", "terminated", "terminateds", "termination", "terminations"),
    "timeouts": ("timeout", "time_outs", "truncated", "truncateds", "truncation"),
    "dones": ("done",),
    "next_observations": ("next_obs", "next_observation", "next_state", "next_states", "obs_next", "new_obs", "obs2"),
}
BLOCK = 16_384  # rows handled at once, so that no step copies a whole column
FILE_SUFFIXES = (".h5", ".hdf5", ".hdf", ".npz")

Columns = dict[str, np.ndarray]
"""float32, one row per step. A Minari episode's last observation has a row of its own, marked in `padding`."""


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # h5py, zipfile, NumPy and Minari meet a bad byte with many kinds of error
        raise UserError(f"cannot read the dataset {source}: {error or type(error).__name__}") from error


def check_room(source: str, needed: int) -> None:
    available = min(psutil.virtual_memory().available, usable_memory() - used_memory())
    if needed > available:
        raise UserError(
            f"the dataset {source} needs {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free"
        )


def open_minari(source: str, download: bool = False, env_module: str = "") -> Any:
    """The Minari dataset with this id, or in this folder. None if `source` is a file of another format.

    `env_module` is one that the user has named for its env.
    """
    path = Path(source)
    folders = [path, path / "data"] + [path.parent] * (path.name == "main_data.hdf5")
    data = next((folder for folder in folders if (folder / "metadata.json").is_file()), None)
    if path.is_file() and not data:
        return None
    if not data and (path.is_absolute() or path.suffix.lower() in FILE_SUFFIXES):
        raise UserError(f"there is no dataset at {source}; give a file, a Minari dataset's folder, or a Minari id")
    require_extra("offline", "minari", "h5py", "PIL")
    import minari
    from minari.storage.datasets_root_dir import get_dataset_path

    with reading(source), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the env's packages, which making the env reports by name
        remote, local_id = re.fullmatch(r"(?:(\w+://[^/]+)/)?(.*)", source, re.DOTALL).groups()  # type: ignore[union-attr]
        data = data or get_dataset_path(local_id) / "data"
        if download and not _is_whole(data) and not path.exists():
            with FileLock(get_dataset_path() / ".download.lock"):  # the runs of a launch all start at once
                if not _is_whole(data):
                    _download(local_id, remote, data.parent)
        if not data.exists():
            raise UserError(
                f"{source} is neither a file nor a Minari dataset on this machine; --download-dataset fetches one"
            )
        if not _is_whole(data):
            raise UserError(f"{data} is damaged or half downloaded; with its id, --download-dataset fetches it again")
        _vet_spec(source, data, env_module)
        return minari.MinariDataset(data)


def _is_whole(data: Path) -> bool:
    import h5py

    try:
        if json.loads((data / "metadata.json").read_bytes()).get("data_format", "hdf5") == "hdf5":
            h5py.File(data / "main_data.hdf5", "r").close()  # this compares the file's length with its header's
    except (FileNotFoundError, ValueError):
        return False
    except OSError as error:
        if error.errno:  # it is locked or forbidden, and may be sound
            raise
        return False
    return True


def _download(dataset_id: str, remote: str | None, home: Path) -> None:
    """No run sees half of it, and what is there goes only once the new copy is whole."""
    import minari

    # Minari would ask its default remote for the namespace, whichever the id names.
    with staging(home) as root, patch.dict(os.environ, {"MINARI_REMOTE": remote} if remote else {}):
        with minari_root(root):
            minari.download_dataset(dataset_id)
        if not _is_whole(root / dataset_id / "data"):
            raise UserError(f"the download of {dataset_id} is damaged; try again")
        shutil.rmtree(home, ignore_errors=True)
        put_in_place(root, dataset_id)


def import_env_of(data: Path, metadata: Mapping[str, Any], entry_point: object, env_id: str) -> str:
    """Import the module that registers a Minari dataset's env, unless it came with the dataset. Returns its name."""
    named, entry_point = migrate.dataset_env(dict(metadata), entry_point)
    module = named or entry_point.partition(":")[0].partition(".")[0]
    if module != "gymnasium":
        vet_import(module, home_of(data), shlex.join(["--env-id", f"{module}:{env_id}"]))
        if not find_spec(top := module.partition(".")[0]):
            needed = shlex.join(metadata.get("requirements") or [top.replace("_", "-")])
            raise UserError(
                f"the dataset's env, {env_id}, needs the module {top}; install the package {needed}, "
                f"or train offline only with --env-id {NO_ENV}"
            )
        import_module(module)
    return module


def home_of(data: Path) -> Path:
    """The dataset's whole folder."""
    return data.absolute().parent if data.absolute().name == "data" else data


def _vet_spec(source: str, data: Path, env_module: str) -> None:
    """Minari learns spaces that a dataset lacks by calling its entry point and its wrappers, whatever they are."""
    metadata = json.loads((data / "metadata.json").read_bytes())
    if metadata.keys() >= {"observation_space", "action_space"}:
        return
    spec = json.loads(metadata["env_spec"])
    if env_module:
        import_module(env_module)
    elif spec["id"] not in gym.registry:
        import_env_of(data, metadata, spec["entry_point"], spec["id"])
    registered = [known.entry_point for known in gym.registry.values()]
    allowed = {f"{kind.__module__}:{kind.__name__}" if isinstance(kind, type) else kind for kind in registered}
    classes = wrapper_classes(gym.wrappers).values()
    wrappers = {wrapper["entry_point"] for wrapper in spec.get("additional_wrappers", ())}
    for name in ({spec["entry_point"]} - allowed) | (wrappers - {f"{k.__module__}:{k.__name__}" for k in classes}):
        raise UserError(
            f"the dataset {source} lacks its spaces, and would learn them by running {name}, "
            "which is neither a registered env nor one of Gymnasium's wrappers"
        )


def read_columns(
    source: str,
    doubts: list[str],
    observation_space: gym.Space | None = None,
    verbatim: bool = False,
    names: Sequence[str] = (),
) -> Columns:
    """`observation_space` is the env's own. It, or else `names`, sets the order of named observations.

    What may be misread joins `doubts`. `verbatim` reads only the keys that have their standard names.
    """
    dataset = open_minari(source)
    with reading(source):
        if dataset is not None:
            space = observation_space if observation_space and not names else dataset.observation_space
            columns = _read_minari(source, dataset, space)
            places = places_of(names, observation_names(dataset))  # other names stand for the columns in their order
            if places and places != list(range(columns["observations"].shape[1])):
                columns["observations"] = columns["observations"][:, places]
            return columns
        with open(source, "rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
        return (_read_npz if is_zip else _read_hdf5)(source, doubts, verbatim)


def observation_names(dataset: Any) -> list[str]:
    return dataset.storage.metadata.get("observation_names") or keys_in(dataset.observation_space)


def _present(source: str, file: Mapping[str, Any], doubts: list[str], verbatim: bool) -> dict[str, str]:
    """The file's own name for each key that it has."""
    names = {key: key for key in STANDARD_KEYS if key in file}
    for key, others in () if verbatim else SPELLINGS.items():
        if key not in names and (found := [name for name in file if name.lower() in (key, *others)]):
            names[key] = found[0]
    if missing := [key for key in REQUIRED if key not in names]:
        has = ", ".join(list(file)[:12])
        unclear = ". A done may be a time-out, so save the true ends as terminals" if "dones" in names else ""
        raise UserError(f"the dataset {source} lacks {', '.join(missing)}; it has {has}{unclear}")
    has_ends = len(names.keys() & set(ENDINGS)) > 1
    lacking = {"timeouts": "trunc|time.?out|termin"} if not has_ends else {}
    lacking |= {"next_observations": "next.?(obs|state)"} if "next_observations" not in names else {}
    for key, signs in lacking.items():
        for name in (name for name in file if name not in names.values() and re.search(signs, name, re.IGNORECASE)):
            doubts.append(f"the dataset {source} has {name}, which is not read; rename it to {key}, or take it out")
    return names


def _read_npz(source: str, doubts: list[str], verbatim: bool) -> Columns:
    with zipfile.ZipFile(source) as archive, np.load(source, allow_pickle=False) as file:
        names = _present(source, file, doubts, verbatim)
        sizes = [archive.getinfo(f"{name}.npy").file_size for name in names.values()]
        check_room(source, sum(sizes) + max(sizes) // 2)  # one float64 array and its float32 copy meet in memory
        with np.errstate(over="ignore"):  # the infinity is then refused by its row
            return {key: np.ascontiguousarray(file[name], np.float32) for key, name in names.items()}


def _read_d3rlpy_2(source: str, file: Any) -> Columns:
    """It has each episode's arrays under numbered names."""
    episodes = range(int(file["num_episodes"][()]))
    if "observations_0" not in file:
        raise UserError(f"the dataset {source} has no episode, or observations in several parts; join those into one")
    if file["actions_0"].dtype.kind != "f":
        raise UserError(f"the dataset {source} has discrete actions, and this script needs continuous ones")
    check_room(source, 8 * sum(file[f"{key}_{episode}"].size for episode in episodes for key in REQUIRED[:3]))
    parts = {key: [np.asarray(file[f"{key}_{episode}"], np.float32) for episode in episodes] for key in REQUIRED[:3]}
    last_rows = np.cumsum([len(rewards) for rewards in parts["rewards"]]) - 1
    terminals, timeouts = np.zeros((2, last_rows[-1] + 1), np.float32)
    terminals[last_rows], timeouts[last_rows] = [file[f"terminated_{episode}"][()] for episode in episodes], 1
    return {key: np.concatenate(parts.pop(key)) for key in REQUIRED[:3]} | dict(terminals=terminals, timeouts=timeouts)


def _read_hdf5(source: str, doubts: list[str], verbatim: bool) -> Columns:
    require_extra("offline", "h5py")
    import h5py

    if not h5py.is_hdf5(source):
        raise UserError(f"the dataset {source} is neither an HDF5 nor an .npz file; rl-import reads a table")
    with h5py.File(source, "r") as file:
        if "num_episodes" in file and "columns" in file:
            return _read_d3rlpy_2(source, file)
        stored = {key: file[name] for key, name in _present(source, file, doubts, verbatim).items()}
        if "discrete_action" in file and file["discrete_action"][()]:
            raise UserError(f"the dataset {source} has discrete actions, and this script needs continuous ones")
        if "episode_terminals" in file and "discrete_action" in file and "version" not in file:
            raise UserError(
                f"the dataset {source} has no `version`, and early d3rlpy stored each reward one row late; "
                "see that row i holds the reward for action i, then add the entry version = '1.0'"
            )
        for key, array in stored.items():
            if not isinstance(array, h5py.Dataset):
                raise UserError(f"{key} in the dataset {source} is a group; flatten it into one array")
        check_room(source, 4 * sum(array.size for array in stored.values()))
        # HDF5 converts numbers as it reads, but not booleans.
        arrays = {key: array if array.dtype == bool else array.astype(np.float32) for key, array in stored.items()}
        return {key: np.asarray(array[()], np.float32) for key, array in arrays.items()}


def _read_minari(source: str, dataset: Any, observation_space: gym.Space) -> Columns:
    if not isinstance(dataset.action_space, spaces.Box):
        raise UserError(f"the dataset {source} has the actions {dataset.action_space}, and this script needs a Box")
    theirs, ours = _layout(dataset.observation_space), _layout(observation_space)
    if theirs != ours:
        raise UserError(f"the dataset {source} has observations of size {theirs}, but the env's have {ours}")
    rows = dataset.total_steps + dataset.total_episodes
    shapes = {"observations": (spaces.flatdim(observation_space),), "actions": (math.prod(dataset.action_space.shape),)}
    shapes |= dict.fromkeys(("rewards", "terminals", "timeouts", "padding"), ())  # type: ignore[arg-type]
    check_room(source, 4 * rows * sum(map(math.prod, shapes.values())))
    columns = {key: np.zeros((rows, *shape), np.float32) for key, shape in shapes.items()}

    start = 0
    for episode in dataset.iterate_episodes():
        obs, steps = _flatten(observation_space, episode.observations), len(episode.rewards)
        lengths = {"actions": len(episode.actions), "terminations": len(episode.terminations)}
        for key, length in (lengths | {"observations after the first": len(obs) - 1}).items():
            if length != steps:
                raise UserError(f"episode {episode.id} of the dataset {source} has {steps} rewards but {length} {key}")
        end = start + steps
        columns["observations"][start : end + 1] = obs
        columns["actions"][start:end] = np.reshape(episode.actions, (steps, *shapes["actions"]))
        columns["rewards"][start:end] = np.ravel(episode.rewards)
        columns["terminals"][start:end] = np.ravel(episode.terminations)
        columns["timeouts"][end] = columns["padding"][end] = 1
        start = end + 1
    return {key: column[:start] for key, column in columns.items()}


def _layout(space: gym.Space) -> Any:
    """The sizes of a space's parts. Dicts compare equal in any order."""
    if isinstance(space, spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    return tuple(map(_layout, space)) if isinstance(space, spaces.Tuple) else spaces.flatdim(space)


def _flatten(space: gym.Space, values: Any) -> np.ndarray:
    """Gymnasium's `flatten`, for a whole episode at once."""
    if isinstance(space, spaces.Dict):
        return np.hstack([_flatten(part, values[key]) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.hstack([_flatten(part, rows) for part, rows in zip(space, values, strict=True)])
    if isinstance(space, spaces.Box):
        return np.reshape(values, (len(values), -1))
    return np.array([spaces.flatten(space, value) for value in values])

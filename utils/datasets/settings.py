"""The flags that a dataset implies: its env with arguments and wrappers, or a stand-in if it has none."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from utils.columns import LogColumns
from utils.datasets.files import home_of, import_env_of, observation_names, open_minari, read_columns
from utils.env_arguments import parse_pairs
from utils.errors import UserError, warn_once
from utils.flags import Count, Finite, PositiveInt, ProperFraction, RunArgs, Steers
from utils.folder import has_checkpoint
from utils.imports import vet_wrappers
from utils.no_env import NO_ENV
from utils.ranges import Moves, OfEnv, flag

# Returns of a random and of an expert policy, from D4RL (Fu et al., 2020).
D4RL_SCORES = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
}
NEED_AN_ENV = ("total_timesteps", "eval_frequency", "eval_episodes", "capture_video", "upload_model", "wrappers")
HOLDOUT_WITHOUT_ENV = 0.1
ONLY_WATCH = ("RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection")  # they change no step


@dataclass(frozen=True, kw_only=True)
class DatasetArgs(RunArgs):
    dataset: Moves[str] = ""  # an HDF5 file of D4RL or d3rlpy, an .npz file, or a Minari id or folder; see rl-import
    download_dataset: Steers[bool] = False  # fetch a Minari id that is not on this machine
    reference_scores: OfEnv[tuple[Finite, ...]] = ()  # returns that score 0 and 100; by default the data's, or D4RL's
    action_range: tuple[Finite, ...] = ()  # lowest actions, then highest; by default the env's, or the log's
    unit_actions: bool | None = None  # whether a file's actions span [-1, 1], and not the env's own units
    interleaved: PositiveInt | None = None  # envs whose rows a file holds in turn, where the data does not show it
    observation_names: tuple[str, ...] = ()  # each column's key in the env's Dict; by default the dataset's names
    action_names: tuple[str, ...] = ()  # for an exported file; by default the dataset's
    switches: tuple[Count, ...] = ()  # places of the actions that are on or off, from 0; by default the dataset's
    holdout: ProperFraction | None = None  # share of the data kept to judge by; by default 0.1 without an env

    @property
    def has_env(self) -> bool:
        return self.env_id != NO_ENV

    @property
    def columns(self) -> LogColumns:
        return LogColumns(self.observation_names, self.action_names, self.switches)


ArgsT = TypeVar("ArgsT", bound=DatasetArgs)


def with_dataset_settings(args: ArgsT) -> ArgsT:
    """`args`, with what `args.dataset` names wherever nothing was given."""
    if not args.dataset:
        raise UserError("--dataset is needed: an HDF5 or .npz file, or a Minari id such as D4RL/door/human-v2")
    path = Path(args.dataset).expanduser()
    source = str(path.absolute()) if path.exists() else args.dataset
    minari = open_minari(source, args.download_dataset, args.env_id.rpartition(":")[0])
    spec = None if minari is None else minari._eval_env_spec or minari.env_spec
    found: dict[str, Any] = {}
    if args.env_id == NO_ENV or not (args.env_id or spec):
        found = _without_env(args, source, minari)
    elif spec and _name(args.env_id or spec.id) == _name(spec.id):
        found = _recorded_env(args, minari, spec)
    if minari is not None and not has_checkpoint(args):
        found = _columns(args, minari, found.get("env_id") == NO_ENV) | found
    scores = args.reference_scores or found.get("reference_scores")
    scores = scores or D4RL_SCORES.get(_name(found.get("env_id", args.env_id)), ())
    found |= {"dataset": source, "reference_scores": tuple(map(float, scores))}
    return replace(args, **found)


def _columns(args: DatasetArgs, minari: Any, has_no_env: bool) -> dict[str, Any]:
    """A Dict's keys are kept only without an env, which would set their order."""
    metadata, box = minari.storage.metadata, minari.action_space
    found = {key: tuple(metadata.get(key, ())) for key in LogColumns._fields}
    if has_no_env:
        found["observation_names"] = tuple(observation_names(minari))
    if found["switches"]:  # their two values are their bounds
        found["action_range"] = tuple(float(str(bound)) for bound in (*box.low, *box.high))
    size = gym.spaces.flatdim(minari.observation_space)
    if "observation_names" in args.given and len(args.observation_names) not in (0, size):
        raise UserError(f"--observation-names takes a name for each of the dataset's {size} observed numbers")
    return {key: getattr(args, key) or value for key, value in found.items()}


def _name(env_id: str) -> str:
    return env_id.rpartition(":")[2].rsplit("-v", 1)[0]


def _arguments(spec: EnvSpec) -> dict[str, str]:
    given = spec.kwargs | {"max_episode_steps": spec.max_episode_steps, "render_mode": None}
    return {key: f"{key}={json.dumps(given[key])}" for key in sorted(given) if given[key] is not None}


def _recorded_env(args: DatasetArgs, minari: Any, spec: EnvSpec) -> dict[str, Any]:
    metadata, data = minari.storage.metadata, Path(minari.storage.data_path)
    env_id, env_kwargs, wrappers = args.env_id, args.env_kwargs, args.wrappers
    recorded = minari.env_spec or spec
    if not env_id:
        module = import_env_of(data, metadata, spec.entry_point, spec.id)
        env_id = spec.id if spec.id in gym.registry and module == "gymnasium" else f"{module}:{spec.id}"
    if env_id.rpartition(":")[2] == spec.id:
        given = parse_pairs(env_kwargs)
        env_kwargs = (*(pair for key, pair in _arguments(spec).items() if key not in given), *env_kwargs)
        then, now = _arguments(recorded), _arguments(spec)
        if differing := [key for key in then | now if then.get(key) != now.get(key) and key not in given]:
            spelt = [shlex.join(pairs[key] for key in differing if key in pairs) or "none" for pairs in (now, then)]
            warn_once(
                f"this run uses the dataset's evaluation env, with {spelt[0]}, but the data was recorded with "
                f"{spelt[1]}; give those as --env-kwargs to have the recorded task"
            )
    if recorded.id != spec.id:
        warn_once(f"this run uses the dataset's evaluation env, {spec.id}, but the data was recorded in {recorded.id}")

    had = [wrapper for wrapper in recorded.additional_wrappers if wrapper.name not in ONLY_WATCH]
    if not (wrappers or has_checkpoint(args)):
        wrappers = tuple(metadata.get("wrappers") or _respelt(had))
        vet_wrappers(wrappers, home_of(data))
    if had and not (wrappers or args.env_id):
        raise UserError(
            f"the dataset's env had wrappers that cannot be rebuilt ({', '.join(wrapper.name for wrapper in had)}); "
            f"name them with --wrappers, or type --env-id {env_id} if the data fits the env without them"
        )
    scores = tuple(metadata[key] for key in ("ref_min_score", "ref_max_score") if key in metadata)
    return dict(env_id=env_id, env_kwargs=env_kwargs, wrappers=wrappers, reference_scores=scores if scores[1:] else ())


def _respelt(wrappers: list[Any]) -> list[str]:
    """As for --wrappers, if they are all Gymnasium's, with known arguments and without statistics."""
    ours = (w.entry_point.startswith("gymnasium.wrappers.") and not w.name.startswith("Normalize") for w in wrappers)
    if not all(ours) or any(wrapper.kwargs is None for wrapper in wrappers):
        return []
    return [f"{w.name}({', '.join(f'{key}={value!r}' for key, value in w.kwargs.items())})" for w in wrappers]


def _without_env(args: DatasetArgs, source: str, minari: Any) -> dict[str, Any]:
    for name in NEED_AN_ENV:
        if args.given.get(name):
            raise UserError(
                f"{flag(name)} needs an env, and the dataset {args.dataset} names no env; "
                f"give --env-id, or leave {flag(name)} out to train offline only"
            )
    found: dict[str, Any] = dict(env_id=NO_ENV, total_timesteps=0, eval_frequency=0, eval_episodes=0)
    found["holdout"] = HOLDOUT_WITHOUT_ENV if args.holdout is None else args.holdout
    if args.env_id == NO_ENV and args.env_kwargs:  # from a run or a model
        return found

    columns = read_columns(source, [], names=args.observation_names)
    steps = columns["padding"] == 0 if "padding" in columns else True
    actions = _range(columns["actions"], steps)
    if minari is not None and minari.action_space.is_bounded():
        actions = [*minari.action_space.low.ravel(), *minari.action_space.high.ravel()]
    arguments = {
        "observation_range": _range(columns["observations"], True),
        "action_range": args.action_range or actions,
    }
    arguments = {key: [float(str(np.float32(value))) for value in values] for key, values in arguments.items()}
    pairs = tuple(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in arguments.items())
    return found | {"env_kwargs": pairs, "action_range": tuple(arguments["action_range"])}


def _range(column: np.ndarray, rows: Any) -> list[float]:
    """Of the finite numbers in these rows. `Dataset` refuses any other, by its place."""
    if not column.size:
        raise UserError("the dataset is empty")
    column = column.reshape(len(np.atleast_1d(column)), -1)
    counts = np.isfinite(column) & np.reshape(rows, (-1, 1))
    bounds = [column.min(0, where=counts, initial=np.inf), column.max(0, where=counts, initial=-np.inf)]
    return np.nan_to_num(bounds, posinf=0, neginf=0).ravel().tolist()

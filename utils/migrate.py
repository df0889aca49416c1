"""Turns what earlier releases stored into today's format, in memory. No other module knows of other formats.

Format 2 added checksums, several envs and wrappers. In format 3, a model holds all flags and a check of its actions.
"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import jax
import numpy as np

from utils.archive import CHECKPOINT, FORMAT_VERSION, RESULTS, checksum, model_in, named_leaves, open_archive
from utils.env_arguments import literal, parse_pairs
from utils.errors import UserError, warn
from utils.events import first_flags, read_curve

Reader = Callable[[], Any]

STEERING = """total_timesteps eval_frequency eval_episodes checkpoint_frequency run_dir resume evaluate track
wandb_project_name wandb_entity capture_video save_model upload_model hf_entity cuda compile threads workers backend
download_dataset record_dataset record_noise export record_gait damage_table""".split()  # noqa: SIM905
# What a script did before it had a flag, where that is not the flag's default.
SAC_MODEL: dict[str, Any] = dict.fromkeys(("action_mask", "mask_method", "normalize_reward", "normalize_obs"), False)
SAC_MODEL |= {"multi_pass": False, "critic_norm": False, "embedding_size": 0, "drawn_choices": None}
SAC_RUN = SAC_MODEL | {"updates_per_step": 1.0, "max_alpha": None, "equal_weights": False}
PPO_MODEL = {"controller": "central", "mirror": False}
OFFLINE_MODEL = {"critic_activation": "relu", "value_unit": 1.0}
OFFLINE_RUN = OFFLINE_MODEL | {
    "n_step": 1,
    "pull": 0.0,
    "average_critics": False,
    "anneal_lr": False,
    "track_obs": False,
}
CLEANRL_MODEL = {"hidden_sizes": [256, 256], "critic_activation": "relu", "normalize_reward": False}
CLEANRL_MODEL |= {"actor_sizes": None, "xqc": False}
RELEASED_SCRIPTS = {"1eb8ba48a5cc", "427b3ad32061", "ce1c6b06b160", "e85aeaab331c"}  # their checksums' starts
RELEASED_SCRIPTS |= {"55fb413ba7b3", "0aa2ebcf8571", "ece49ae34dc9", "39ecb5efcf66"}
OUR_ENVS = r"(Goal|Platform|Steering|HeatedTank|NoEnv|Probe\w+|BrittleStar\w+)(-v0)?"
OUR_MODULES = r"envs\.(goal|platform|steering|tank|probes|brittle_star\.env):\w+"
UNHURT_STAR = {"generators": [], "wounds": -1, "work": 0}
FEW_BYTES = 16


def config(stored: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    flags: dict[str, Any] = {"wrappers": [], "num_envs": 1} | _flags(stored["args"], stored["format_version"])
    flags = (SAC_RUN if "log_std_min" in flags else PPO_MODEL if "segments_per_arm" in flags else {}) | flags
    if "noise_scale" in flags:  # which was the exploration's too
        flags = OFFLINE_RUN | {"exploration_noise": flags["noise_scale"]} | flags
    new: dict[str, Any] = {"steering": STEERING, "earlier_lengths": _earlier_lengths(flags, run_dir)}
    if stored["format_version"] == 1:
        model, frequency = run_dir / stored.get("model", RESULTS), stored["args"].get("checkpoint_frequency", 0)
        logged_past_one = frequency > 0 and (read_curve(run_dir, "charts/SPS").steps >= frequency).sum() > 1
        new |= {"checkpointed": model.exists() or bool(logged_past_one), "checksums": _checksums(model)}
    return new | stored | {"format_version": FORMAT_VERSION, "args": flags}


def _flags(flags: dict[str, Any], version: int) -> dict[str, Any]:
    flags = dict(flags)
    if version == 1 and "env_kwargs" in flags:
        flags["env_kwargs"] = list(map(as_format_1_read_it, flags["env_kwargs"]))
    if "env_id" in flags:
        flags["env_id"] = moved_name(flags["env_id"])
    if flags.get("env_id") == "NoEnv-v0":  # a log's names were arguments of the env that stood in
        names = [pair for pair in flags["env_kwargs"] if pair.startswith(("observation_names=", "action_names="))]
        flags |= parse_pairs(names) | {"env_kwargs": [pair for pair in flags["env_kwargs"] if pair not in names]}
    if isinstance(flags.get("wrappers"), list):  # the script's own view does what those of wrappers.hybrid did
        kept = [spec for spec in flags["wrappers"] if not spec.startswith("wrappers.hybrid:")]
        flags["wrappers"] = [spec.replace("wrappers.goal:", "onefile_envs.published:") for spec in kept]
    return flags


def moved_name(name: str) -> str:
    """An env's id or entry point. The project's own were in the package `envs`."""
    return f"onefile_{name}" if re.fullmatch(f"envs:{OUR_ENVS}|{OUR_MODULES}", name) else name


def refuse_old_id(env_id: str) -> None:
    own = PathFinder.find_spec("envs", [os.getcwd(), *sys.path])
    if moved_name(env_id) != env_id and not (own and own.origin):
        raise UserError(f"{env_id} is now {moved_name(env_id)}; see CHANGELOG.md")


def refuse_old_copy(name: str) -> None:
    """For a name that `evals.policy` lacks. Every released script imports this one first."""
    if name == "Evaluator":
        raise SystemExit("error: this is a copy of an earlier release's script; CHANGELOG.md says how to upgrade it")
    raise AttributeError(name)


def as_format_1_read_it(pair: str) -> str:
    """Format 1 took words such as `no` and `inf` as text. This spells a pair so that it keeps that meaning."""
    key, _, text = pair.partition("=")
    with suppress(UserError):
        if repr(parse_pairs([pair], {key: None})[key]) == repr(literal(text)):
            return pair
    return f"{key}={literal(text)!r}"


def as_the_run_read_them(given: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The command that began a run goes on meaning what it meant."""
    meant = {}
    if "env_id" in given and given["env_id"] != moved_name(given["env_id"]) == stored["env_id"]:
        meant["env_id"] = stored["env_id"]
    if "env_kwargs" in given:
        then = {pair: as_format_1_read_it(pair) for pair in given["env_kwargs"]}
        meant["env_kwargs"] = [
            old if old != pair and old in stored["env_kwargs"] else pair for pair, old in then.items()
        ]
        if texts := [pair for pair in meant["env_kwargs"] if pair not in then]:
            warn(f"this run began with {' '.join(texts)}, and goes on so")
    return given | meant


def _earlier_lengths(flags: dict[str, Any], run_dir: Path) -> list[list[int]]:
    """A run that was extended under a schedule shows it only in the flags that its log begins with."""
    if not any(map(flags.get, ("anneal_lr", "noise_decay", "decay_speed"))):
        return []
    first = int(first_flags(run_dir).get("total_timesteps", flags["total_timesteps"]))
    return [] if first == flags["total_timesteps"] else [[first, first]]


def _checksums(model: Path) -> dict[str, list[str]]:
    """A model that is its checkpoint's but for a few bytes is damaged. Another may be one that a script saved."""
    with suppress(OSError, UserError):
        sound, content = model_in(model.with_name(CHECKPOINT)), model.read_bytes()
        if len(content) == len(sound) and np.not_equal(bytearray(content), bytearray(sound)).sum() <= FEW_BYTES:
            return {model.name: [checksum(sound)]}
    return {}


def model(stored: dict[str, Any], run_config: dict[str, Any] | None, run_dir: Path) -> dict[str, Any]:
    """A model without a check of its actions: of an earlier release, or of CleanRL."""
    if "weights" in stored:
        former, settings, weights = SAC_MODEL, dict(stored["settings"]), stored["weights"]
        weights["actor"].pop("owner", None)  # it follows from the env
    else:
        has_settings = "env_id" in stored["0"]
        settings = {name: _with_lists(value) for name, value in stored["0"].items()} if has_settings else {}
        former, weights = _flax_weights(settings, _in_order(stored["1"] if has_settings else stored))
        if has_settings and stored.get("2"):
            weights["return_moments" if former is PPO_MODEL else "return_stats"] = stored["2"]
    if run_config and run_config["args"].get("clip_target"):  # only the checkpoint held the targets' limit
        with suppress(UserError), open_archive(run_dir / CHECKPOINT) as (read, _):
            weights["value_limit"] = read("state/value_limit")
    version = settings.pop("format_version", 1)
    settings = former | _flags(settings, version) | (run_config["args"] if run_config else {})

    script = run_dir / run_config["scripts"][-1] if run_config and run_config["scripts"] else None
    is_own = script and script.exists() and checksum(script.read_bytes())[:12] not in RELEASED_SCRIPTS
    return {"settings": settings, "weights": weights, "own_script": script if is_own else None}


def _flax_weights(settings: dict[str, Any], entries: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that such a model implies, and its list's entries by their fields. A copy's own are #0, #1, ..."""
    if "hidden_dims" in settings:
        former, names = OFFLINE_MODEL, ["actor", "critics", "value", "obs_moments", "reward_scale"]
    elif "segments_per_arm" in settings:
        former, names = PPO_MODEL, ["actor", "critic", "obs_moments"]
    else:
        standardizes = isinstance(entries[-1], dict) and "variance" in entries[-1]
        former, names = CLEANRL_MODEL | {"normalize_obs": standardizes}, ["actor", "critics"]
        entries = [entries[0], {"0": entries[1], "1": entries[2]}, *entries[3:]]
        if standardizes:
            entries, names = [entries[-1], *entries[:-1]], ["obs_moments", *names]
    names += [f"#{count}" for count in range(len(entries) - len(names))]
    return former, dict(zip(names, entries, strict=True))


def with_own_networks(weights: dict[str, Any], fields: list[str]) -> dict[str, Any]:
    """What a copy added to the end of its model's list belongs to the fields that it added to `State`."""
    added = [name for name in weights if name.startswith("#")]
    free = [name for name in fields if name not in (*weights, "value_limit", "return_stats", "return_moments")]
    renamed = dict(zip(added, free, strict=False))
    return {renamed.get(name, name): value for name, value in weights.items()}


def _in_order(entries: dict[str, Any]) -> list[Any]:
    return [entries[key] for key in sorted(entries, key=int)]


def _with_lists(value: Any) -> Any:
    """Flax stores a tuple as a dict with the keys "0", "1" and so on."""
    is_list = isinstance(value, dict) and all(key.isdecimal() for key in value)
    return list(map(_with_lists, _in_order(value))) if is_list else value


def dataset_env(metadata: dict[str, Any], entry_point: object) -> tuple[str | None, str]:
    """The module that a Minari dataset names for its env, and that env's entry point."""
    moved = moved_name(str(entry_point))
    return metadata.get("env_module") if moved == str(entry_point) else "onefile_envs", moved


def checkpoint(version: int, saved: dict[str, Reader], containers: dict[str, Any]) -> dict[str, Reader]:
    """`saved` reads each leaf. `containers` has the script's lists and dicts, which format 1 spread over leaves."""
    if version == FORMAT_VERSION:
        return saved
    saved = {"objects/envs" if name == "objects/env" else name: read for name, read in saved.items()}
    if rewards := saved.get("objects/rollout/reward"):  # every row was a transition
        saved["objects/rollout/live"] = lambda: np.ones_like(rewards())
    for name, like in containers.items():
        if inner := [path for path in saved if path.startswith(f"{name}/")]:
            saved[name] = partial(_nest, {path.removeprefix(f"{name}/"): saved.pop(path)() for path in inner}, like)
        saved.setdefault(name, like.copy)
    return {name: partial(_leaf, name, read, containers.get(name)) for name, read in saved.items()}


def _leaf(name: str, read: Reader, container: Any) -> Any:
    value = read()
    if re.fullmatch(r"state/((obs|return)_moments/.*|returns|return_stats/.*)", name):  # these were on the device
        return np.array(value, np.float64)
    if isinstance(container, dict) and isinstance(value, np.ndarray):  # a record's fields were an array's entries
        return dict(zip(container, value.tolist(), strict=True))
    if name == "state/actor" and isinstance(value, dict):
        value.pop("owner", None)
    if name == "objects/envs":
        envs = value.get("envs", [value])
        counts = {"failures": 0, "skipped": 0, "transitions": 0}
        return counts | {"envs": list(map(_episode, envs)) if isinstance(envs, list) else _stars(value)}
    if name == "objects/buffer" and "added" in value and "successor" not in value:
        return value | _links(value["columns"], value["added"])
    return value


def _episode(saved: dict[str, Any]) -> dict[str, Any]:
    wrappers = {"TimeLimit": saved["length"]} if "own" in saved else {}
    return {"wrappers": wrappers, "fingerprints": {}, "success": {}, "seeds": None} | saved


def _stars(saved: dict[str, Any]) -> dict[str, Any]:
    """The only batch was the brittle star's, which was reset within the step."""
    own = UNHURT_STAR | saved["envs"]
    episodes = {"obs": own["obs"], "resetting": own["ended"], "returns": saved["returns"], "lengths": own["steps"]}
    return episodes | {"own": own, "seen": None, "generator": None, "success": {}, "wrappers": {}, "fingerprints": {}}


def _links(columns: dict[str, np.ndarray], added: int) -> dict[str, np.ndarray]:
    """Format 1 had one env, so a row's successor is the next, if that starts where it ends."""
    count, goes_on = len(columns["obs"]), columns["terminated"] == 0
    following, newest = (np.arange(count) + 1) % max(count, 1), (added - 1) % max(count, 1)
    follows = goes_on & (columns["next_obs"] == columns["obs"][following]).all(-1) & (np.arange(count) != newest)
    open_row = added - 1 if added and goes_on[newest] else -1
    return {"successor": np.where(follows, following, -1), "open_rows": np.array([open_row])}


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

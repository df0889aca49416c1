"""The envs on which published figures were measured without standardising, and so the default of --normalize-obs."""

import dataclasses
from pathlib import Path
from typing import Any

import gymnasium as gym

import envs  # noqa: F401 (registers the project's envs)
from utils import folder
from utils.flags.env_arguments import parse_wrapper
from utils.flags.saved import ModelSettings, flags_in, flags_of_model
from utils.run_flags import run_flags

ENTRY_POINTS = ("gymnasium.envs.", "envs.goal:", "envs.platform:")


def is_benchmark(env_id: str) -> bool:
    module, _, name = env_id.rpartition(":")
    specs = [spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    return module in ("", "envs", "gymnasium") and any(str(spec.entry_point).startswith(ENTRY_POINTS) for spec in specs)


def with_normalization(args: Any, model_settings: ModelSettings) -> Any:
    """`args`, with a `normalize_obs` of None settled: as the run or the model had it, or else by the env."""
    if args.normalize_obs is not None:
        return args
    flags = run_flags(args)
    if config := folder.read_config(Path(flags.run_dir)) if flags.resume and flags.run_dir else None:
        standardizes = flags_in(config).get("normalize_obs", False)
    elif flags.init_from:
        standardizes = flags_of_model(flags.init_from, model_settings, type(args))["normalize_obs"]
    else:  # a wrapper of the user's own may give a benchmark any units
        standardizes = not is_benchmark(args.env_id) or any(parse_wrapper(spec).module for spec in flags.wrappers)
    return dataclasses.replace(args, normalize_obs=standardizes)

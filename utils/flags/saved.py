"""The flags that a run or a model saved, and what to say where they differ from a script's."""

import dataclasses
import json
import shlex
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from utils import folder
from utils.errors import UserError, warn
from utils.flags.env_arguments import as_format_1_read_it, parse_pairs, parse_wrapper
from utils.flags.spelling import spell
from utils.imports import vet_import
from utils.ranges import flag
from utils.run_flags import OPTIONAL_FLAGS, STEERING_FLAGS, frozen, model_flags, run_flags

ModelSettings = Callable[[str | Path], dict[str, Any]]
"""Reads, from the model at a path, the flags that it was built with."""

ENV_FLAGS = ("env_id", "env_kwargs", "wrappers")
MEANINGS: dict[str, Callable] = {"env_kwargs": parse_pairs, "wrappers": lambda specs: list(map(parse_wrapper, specs))}


def former_values(args_type: Any) -> dict[str, Any]:
    return {f.name: f.metadata["formerly"] for f in dataclasses.fields(args_type) if "formerly" in f.metadata}


def defaults_of(args_type: Any) -> dict[str, Any]:
    """For the flags that a stored run lacks."""
    defaults = {f.name: f.default for f in dataclasses.fields(args_type) if f.default is not dataclasses.MISSING}
    return defaults | former_values(args_type)


def flags_in(config: dict[str, Any] | None) -> dict[str, Any]:
    flags = {name: frozen(value) for name, value in (config or {}).get("args", {}).items()}
    if config and config["format_version"] == 1 and "env_kwargs" in flags:
        flags["env_kwargs"] = tuple(map(as_format_1_read_it, flags["env_kwargs"]))
    return flags


def flags_of_model(path: str | Path, model_settings: ModelSettings, args_type: Any) -> dict[str, Any]:
    """All that is known to give the weights at `path` their meaning: from the model, and from its run's config."""
    flags, of_model = flags_in(folder.config_beside(path)), dict(model_settings(path))
    of_run = {name: flags[name] for name in model_flags(flags)}
    of_model = flags_in({"format_version": of_model.pop("format_version", 1), "args": of_model})
    # A file from someone else must not start an upload, say.
    of_model = {name: value for name, value in of_model.items() if name not in STEERING_FLAGS | {"init_from"}}
    shaping = model_flags([field.name for field in dataclasses.fields(args_type)])
    former = {name: value for name, value in former_values(args_type).items() if name in shaping}
    return former | of_run | of_model | {name: of_run[name] for name in ENV_FLAGS if name in of_run}


def warn_of_differences(path: str | Path, settings: dict[str, Any], args: Any, typed: Collection[str]) -> None:
    """Weights can fit every shape and still be misread, so name each flag that is not as they were trained."""
    now = as_json(args)

    def spelt(names: list[str], values: dict[str, Any]) -> str:
        return " ".join(spell(name, frozen(values[name])) for name in names)

    changed = [name for name in settings if name in typed and name in now and frozen(now[name]) != settings[name]]
    meant_to_vary = ("env_id", "env_kwargs", "segments_per_arm" if now.get("policy_segments") else "")
    if changed := [name for name in changed if name not in meant_to_vary]:
        warn(f"you overrule {spelt(changed, settings)}, which the model was trained with")
    if foreign := [name for name in settings if name not in now and settings[name] != ()]:
        warn(f"{path} was trained with {spelt(foreign, settings)}, which this script lacks")
    unknown = [name for name in model_flags(now) if name not in (*settings, *typed, *OPTIONAL_FLAGS, "env_id")]
    if unknown := [name for name in unknown if name != "env_kwargs" or "env_id" in settings]:
        warn(f"{path} does not record {', '.join(map(flag, unknown))}; type any that was not at its default")


def vet_modules(path: str | Path, saved: dict[str, Any], args: Any, typed: Collection[str]) -> None:
    """Apply the rule for other people's files to each module that `args` has from the files at `path`."""
    flags, source = run_flags(args), folder.folder_of(path)
    module = flags.env_id.rpartition(":")[0] if "env_id" in saved and "env_id" not in typed else ""
    if module:
        vet_import(module, source, shlex.join(["--env-id", flags.env_id]))
    if "wrappers" in saved and "wrappers" not in typed:
        vet_wrappers(flags.wrappers, source, vetted=module)


def vet_wrappers(specs: Collection[str], source: Path, vetted: str = "") -> None:
    for module in dict.fromkeys(filter(None, (spec.partition("(")[0].rpartition(":")[0].strip() for spec in specs))):
        if module != vetted:
            vet_import(module, source, shlex.join(["--wrappers", *specs]))


def check_same_run(args: Any, config: dict[str, Any]) -> None:
    # A flag that is newer than the run has its former value or its default there, whatever a preset now says.
    had = json.loads(json.dumps(defaults_of(args) | flags_in(config), default=str))
    for name, value in as_json(args).items():
        meaning, saved = MEANINGS.get(name, lambda value: value), had.get(name, value)
        # A dataset may move, since the checkpoint holds its fingerprint.
        if saved != value and meaning(saved) != meaning(value) and name not in STEERING_FLAGS | {"dataset"}:
            raise UserError(
                f"{flag(name)} cannot change on resume: the run has {saved}, not {value}. "
                f"For a new run from its weights, use --init-from {args.run_dir}"
            )


def as_json(args: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(args), default=str))

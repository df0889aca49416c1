"""Resolves a script's `Args` once: its defaults, a preset, what a run or a model saved, and last what was typed."""

import dataclasses
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import redirect_stderr
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import tyro

from envs.machine import limit_threads
from utils import folder
from utils.errors import UserError, warn
from utils.flags.env_arguments import as_format_1_read_it, parse_pairs
from utils.flags.help import show_help
from utils.flags.saved import (
    ModelSettings,
    check_same_run,
    defaults_of,
    flags_in,
    flags_of_model,
    vet_modules,
    warn_of_differences,
)
from utils.flags.spelling import respell, spell
from utils.ranges import check_ranges, flag, parts
from utils.run_flags import OUTWARD_FLAGS, STEERING_FLAGS, frozen, run_flags

ArgsT = TypeVar("ArgsT")


def with_presets(presets: Mapping[str, Mapping[str, Any]]) -> Callable[[type[ArgsT]], type[ArgsT]]:
    """Make `Args(preset=NAME)` take that preset's values for the fields that are not given."""

    def decorate(args_type: Any) -> Any:
        plain_init = args_type.__init__

        @functools.wraps(plain_init)
        def init(self: Any, *positional: Any, **given: Any) -> None:
            name = given.get("preset")
            if name is not None and name not in presets:
                raise UserError(f"there is no preset {name!r}; choose from {', '.join(presets)}")
            plain_init(self, *positional, **{**(presets[name] if name else {}), **given})

        args_type.__init__, args_type.presets = init, presets
        return args_type

    return decorate


def parse_args(
    args_type: type[ArgsT],
    model_settings: ModelSettings,
    argv: Sequence[str] | None = None,
    aliases: Mapping[str, str] | None = None,
    with_init_from: Mapping[str, Any] | None = None,
    new_weights_only: Collection[str] = (),
    complete: Callable[[ArgsT, Collection[str]], ArgsT] | None = None,
) -> ArgsT:
    """Parse the command line. Exits if told to resume a finished run.

    `aliases` maps further flag names to fields. `with_init_from` holds the defaults that `--init-from` changes,
    and `new_weights_only` the flags that it would leave without effect. For training, `complete` gets the result and
    the names of the typed flags.
    """
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        show_help(args_type, argv, aliases or {})
    limit_threads()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of a GPU that others may share
    typed = respell(argv, args_type, aliases or {})
    args = _parse(args_type, typed, {})
    preset = {"preset": args.preset} if "preset" in typed else {}
    if preset:
        args = _parse(args_type, typed, preset)

    flags = run_flags(args)
    _refuse_idle_flags(flags, typed)
    if flags.evaluate:
        saved, settings = _saved_for_playing(flags.evaluate, model_settings, args_type, "env_id" in typed)
        args = _parse(args_type, typed, saved)
        vet_modules(flags.evaluate, saved, args, typed)
        warn_of_differences(flags.evaluate, settings, args, typed)
        return args

    implied: dict[str, Any] = {}
    if os.environ.get("WANDB_SWEEP_ID"):
        # An agent starts a preempted run again with no sign but the same id, so the id names the folder.
        run_dir = flags.run_dir or str(folder.default_path(flags, os.environ["WANDB_RUN_ID"]))
        implied = {"track": True, "resume": True, "run_dir": run_dir}
        args = _parse(args_type, typed, preset | implied)
        flags = run_flags(args)
    if flags.resume and not flags.run_dir:
        raise UserError("--resume needs --run-dir, the folder of the run to continue")

    if config := folder.read_config(Path(flags.run_dir)) if flags.resume else None:
        args = _resumed(args_type, typed, Path(flags.run_dir), config, implied)
    elif flags.init_from:
        for name in set(new_weights_only) & typed.keys():
            raise UserError(
                f"{flag(name)} is for new weights, and --init-from takes the model's; leave one of them out"
            )
        source, settings = (
            flags_in(folder.config_beside(flags.init_from)),
            flags_of_model(flags.init_from, model_settings, args_type),
        )
        data = {name: source[name] for name in ("dataset", "reference_scores") if name in source}
        saved = data | settings | dict(with_init_from or {})
        wanted, args = args, _parse(args_type, typed, preset | saved | implied)
        names = getattr(args, "presets", {}).get(preset.get("preset"), ())
        if kept := [spell(name, saved[name]) for name in names if getattr(args, name) != getattr(wanted, name)]:
            warn(f"the model overrules the preset with {' '.join(kept)}")
        vet_modules(flags.init_from, saved, args, typed)
        warn_of_differences(flags.init_from, settings, args, typed)
    return complete(args, typed) if complete else args


def saved_args(args_type: type[ArgsT], model_settings: ModelSettings, path: str | Path, **overrides: Any) -> ArgsT:
    """The `Args` that rebuild the model at `path` and its env."""
    saved, settings = _saved_for_playing(path, model_settings, args_type, "env_id" in overrides)
    args = _with_values(args_type, _for_env(saved, overrides.get("env_id")) | overrides)
    vet_modules(path, saved, args, overrides)
    warn_of_differences(path, settings, args, overrides)
    if script := getattr(model_settings, "__globals__", {}).get("__file__"):  # a notebook has none
        folder.warn_if_edited(path, Path(script))
    return args


def _refuse_idle_flags(flags: Any, typed: Collection[str]) -> None:
    if flags.evaluate and (flags.resume or flags.init_from):
        raise UserError("--evaluate does not train, so it cannot go with --resume or --init-from")
    if flags.record_dataset and not flags.evaluate:
        raise UserError("--record-dataset records what --evaluate PATH plays; add that flag")
    if flags.hf_public and not flags.upload_model:
        raise UserError("--hf-public opens what --upload-model uploads; add that flag")
    if flags.export_without_wrappers and not flags.export:
        raise UserError("--export-without-wrappers is for the file that --export FILE writes; add that flag")
    if flags.export and not flags.evaluate:
        raise UserError("--export writes the model that --evaluate PATH names; add that flag")
    for name in ("record_gait", "damage_table"):
        if getattr(flags, name) and not (flags.evaluate and flags.eval_episodes):
            raise UserError(f"{flag(name)} needs the episodes that --evaluate PATH plays")
    for name in ("record_gait", "record_dataset", "capture_video", "upload_model"):
        if flags.damage_table and getattr(flags, name):
            raise UserError(f"--damage-table plays many bodies, and {flag(name)} is for one; give each its own command")
    if flags.record_noise and not flags.record_dataset:
        raise UserError("--record-noise is the noise of a recording; add --record-dataset ID, or leave it out")
    if not flags.eval_episodes:
        for name in ("evaluate", "eval_frequency", "capture_video"):
            if name in typed and getattr(flags, name) and not (name == "evaluate" and flags.export):
                raise UserError(f"{flag(name)} needs episodes to play, and --eval-episodes is 0")
    of_training = ("run_dir", "track", "eval_frequency", "checkpoint_frequency", "num_envs", "workers")
    if flags.evaluate and (idle := [flag(name) for name in of_training if name in typed and getattr(flags, name)]):
        warn(f"--evaluate plays one env and writes no run, so it ignores {', '.join(idle)}")


def _resumed(
    args_type: Any, typed: dict[str, list[str]], run_dir: Path, config: dict[str, Any], implied: dict[str, Any]
) -> Any:
    saved = {name: value for name, value in flags_in(config).items() if name not in OUTWARD_FLAGS}
    if "env_kwargs" in typed:  # the command that began the run goes on meaning what it meant
        spelling = {pair: as_format_1_read_it(pair) for pair in typed["env_kwargs"][1:]}
        pairs = [then if then in saved.get("env_kwargs", ()) else pair for pair, then in spelling.items()]
        if texts := [pair for pair in pairs if pair not in spelling]:
            warn(f"this run began with {' '.join(texts)}, and goes on so")
        typed = typed | {"env_kwargs": ["--env-kwargs", *pairs]}
    args = _parse(args_type, typed, defaults_of(args_type) | saved | implied)
    check_same_run(args, config)
    _refuse_idle_flags(run_flags(args), typed)
    flags = run_flags(args)
    owes_upload = flags.upload_model and (run_dir / folder.UPLOAD_OWED).exists()
    if folder.is_finished(run_dir, args.total_timesteps) and not owes_upload:
        print(f"{run_dir} is finished; a larger --total-timesteps extends it")
        raise SystemExit(0)
    vet_modules(run_dir, saved, args, typed)
    for name in ("track", "upload_model"):
        if flags_in(config).get(name) and not getattr(flags, name) and name not in typed:
            print(f"this run had {flag(name)}, which is on only where it is typed")
    return args


def _saved_for_playing(
    path: str | Path, model_settings: ModelSettings, args_type: Any, env_given: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags to play with, and those of them that the model depends on."""
    once_only = STEERING_FLAGS - {"eval_episodes", "total_timesteps"} | {"init_from"}
    saved = {name: value for name, value in flags_in(folder.config_beside(path)).items() if name not in once_only}
    if not saved.get("eval_episodes"):
        saved.pop("eval_episodes", None)
    settings = flags_of_model(path, model_settings, args_type)
    if "env_id" not in settings and not env_given:
        raise UserError(
            f"{path} does not say which env it plays; give --env-id and any --env-kwargs (from Python, env_id=...)"
        )
    return saved | settings, settings


def _for_env(saved: dict[str, Any], env_id: str | None) -> dict[str, Any]:
    """Saved env arguments belong to the saved env, so another env does not get them."""
    return saved if env_id in (None, saved.get("env_id")) else saved | {"env_kwargs": ()}


def _with_values(args_type: Any, values: dict[str, Any]) -> Any:
    names, hints = {field.name for field in dataclasses.fields(args_type)}, get_type_hints(args_type)
    return args_type(**{name: _revived(value, hints[name]) for name, value in values.items() if name in names})


def _revived(value: Any, annotation: Any) -> Any:
    """A saved value as its field's type. A path or a member of an enum was saved as its `str`."""
    kinds = [kind for kind in parts(annotation) if isinstance(kind, type)]
    if isinstance(value, str) and str not in kinds:
        members = {str(member): member for kind in kinds if issubclass(kind, Enum) for member in kind}
        return Path(value) if Path in kinds else members.get(value, value)
    return frozen(value)


def _parse(args_type: Any, typed: dict[str, list[str]], saved: dict[str, Any]) -> Any:
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            words = [word for words in typed.values() for word in words]
            args = tyro.cli(args_type, args=words, default=_with_values(args_type, saved))
    except SystemExit:
        # tyro draws a box around its message.
        lines = re.findall(r"│(.*)│", re.sub(r"\x1b\[[\d;]*m", "", complaint.getvalue()))
        raise UserError(re.split("──|For full helptext", " ".join(lines))[0] or complaint.getvalue()) from None

    pairs = [*_for_env(saved, args.env_id).get("env_kwargs", ()), *typed.get("env_kwargs", [])[1:]]
    if hasattr(args, "env_kwargs"):  # a later pair overrides an earlier or a saved one, key by key
        pairs = pairs if "env_kwargs" in saved else list(args.env_kwargs)
        args = dataclasses.replace(args, env_kwargs=tuple({pair.partition("=")[0]: pair for pair in pairs}.values()))
    parse_pairs(run_flags(args).env_kwargs)
    check_ranges(args)
    return args

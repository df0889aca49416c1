"""Resolves a script's `Args` once: its defaults, a preset, what a run or a model saved, and last what was typed."""

import dataclasses
import functools
import io
import os
import re
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import tyro

from utils import folder
from utils.errors import UserError, warn
from utils.flags.spelling import parse_pairs, respell, spell
from utils.ranges import check_ranges, flag

ArgsT = TypeVar("ArgsT")
ModelSettings = Callable[[str | Path], dict[str, Any]]
"""Reads, from the model at a path, the flags that it was built with."""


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
) -> ArgsT:
    """Parse the command line. Exits if told to resume a finished run.

    `aliases` maps further flag names to fields. `with_init_from` holds the defaults that `--init-from` changes.
    """
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        _show_help(args_type, argv, aliases or {})
    typed = respell(argv, args_type, aliases or {})
    args = _parse(args_type, typed, {})
    preset = {"preset": args.preset} if "preset" in typed else {}
    if preset:
        args = _parse(args_type, typed, preset)

    if args.evaluate:
        if args.resume or args.init_from:
            raise UserError("--evaluate does not train, so it cannot go with --resume or --init-from")
        return _parse(args_type, typed, _saved_for_playing(args.evaluate, model_settings, "env_id" in typed))

    if getattr(args, "record_dataset", None):
        raise UserError("--record-dataset records what --evaluate PATH plays; add that flag")

    implied: dict[str, Any] = {}
    if os.environ.get("WANDB_SWEEP_ID"):
        # An agent starts a preempted run again with no sign but the same id, so the id names the folder.
        run_dir = args.run_dir or str(folder.default_path(args, os.environ["WANDB_RUN_ID"]))
        implied = {"track": True, "resume": True, "run_dir": run_dir}
        args = _parse(args_type, typed, preset | implied)
    if args.resume and not args.run_dir:
        raise UserError("--resume needs --run-dir, the folder of the run to continue")

    config = folder.read_config(Path(args.run_dir)) if args.resume else None
    if config:
        args = _parse(args_type, typed, config["args"] | implied)
        folder.check_same_run(args, config)
        if folder.is_finished(Path(args.run_dir), args.total_timesteps):
            print(f"{args.run_dir} is finished; a larger --total-timesteps extends it")
            raise SystemExit(0)
    elif args.init_from:
        source = (folder.config_beside(args.init_from) or {}).get("args", {})
        task = {
            name: source[name] for name in ("env_id", "env_kwargs", "dataset", "reference_scores") if name in source
        }
        settings = model_settings(args.init_from)
        saved = task | settings | dict(with_init_from or {})
        wanted, args = args, _parse(args_type, typed, preset | saved | implied)
        names = getattr(args, "presets", {}).get(preset.get("preset"), ())
        if kept := [spell(name, saved[name]) for name in names if getattr(args, name) != getattr(wanted, name)]:
            warn(f"the model overrules the preset with {' '.join(kept)}")
        names = [name for name in typed if name in settings and name not in ("env_id", "env_kwargs")]
        if lost := [spell(name, settings[name]) for name in names if getattr(args, name) != settings[name]]:
            warn(f"you overrule {' '.join(lost)}, which the model was trained with")
    return args


def saved_args(args_type: type[ArgsT], model_settings: ModelSettings, path: str | Path, **overrides: Any) -> ArgsT:
    """The `Args` that rebuild the model at `path` and its env."""
    saved = _saved_for_playing(path, model_settings, "env_id" in overrides)
    return _with_values(args_type, _for_env(saved, overrides.get("env_id")) | overrides)


def _show_help(args_type: Any, argv: Sequence[str], aliases: Mapping[str, str]) -> None:
    """Above the flags stand the script's docstring, what each preset stands for, and the flags' other names."""
    notes, chosen = [], {}
    pairs = set(pairwise(part for word in argv for part in word.split("=", 1)))
    for name, values in getattr(args_type, "presets", {}).items():
        notes.append(f"The preset {name} stands for: {' '.join(spell(*pair) for pair in values.items())}")
        if ("--preset", name) in pairs:
            chosen = {"preset": name}
    if aliases:
        notes.append(f"Aliases: {', '.join(f'{flag(alias)} for {flag(name)}' for alias, name in aliases.items())}")
    docstring = (sys.modules[args_type.__module__].__doc__ or "").strip()
    description = "\n\n".join([docstring, *(textwrap.fill(note, 100, break_on_hyphens=False) for note in notes)])
    tyro.cli(args_type, args=["--help"], default=args_type(**chosen), description=description)


def _saved_for_playing(path: str | Path, model_settings: ModelSettings, env_given: bool) -> dict[str, Any]:
    run_args = (folder.config_beside(path) or {}).get("args", {})
    once_only = folder.STEERING_FLAGS - {"eval_episodes", "total_timesteps", "hf_entity"} | {"init_from"}
    saved = {name: value for name, value in run_args.items() if name not in once_only} | model_settings(path)
    if "env_id" not in saved and not env_given:
        raise UserError(f"{path} does not say which env it plays; give --env-id (from Python, env_id=...)")
    return saved


def _for_env(saved: dict[str, Any], env_id: str | None) -> dict[str, Any]:
    """Saved env arguments belong to the saved env, so another env does not get them."""
    return saved if env_id in (None, saved.get("env_id")) else saved | {"env_kwargs": ()}


def _with_values(args_type: Any, values: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(args_type)}
    return args_type(**{name: folder.frozen(value) for name, value in values.items() if name in names})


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
    if "env_kwargs" in saved:  # typed pairs override saved ones key by key
        args = dataclasses.replace(args, env_kwargs=tuple({pair.partition("=")[0]: pair for pair in pairs}.values()))
    parse_pairs(args.env_kwargs)
    check_ranges(args)
    return args

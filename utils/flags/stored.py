"""Brings back the flags of a run or a model. What the user gave wins over them."""

import shlex
from pathlib import Path
from typing import Any, TypeVar

from utils import folder, migrate
from utils.env_arguments import parse_pairs, parse_wrapper
from utils.errors import UserError, warn
from utils.flags.run_args import OUTWARD_FLAGS, RunArgs, as_json, defaults_of, flags_of
from utils.flags.spelling import spell
from utils.imports import vet_import, vet_wrappers
from utils.ranges import Role, annotations_of, flag, with_role

ArgsT = TypeVar("ArgsT", bound=RunArgs)

# A flag, and one without which it would do nothing.
NEEDS = {"resume": "run_dir", "export": "evaluate", "export_without_wrappers": "export"}
NEEDS |= {"record_dataset": "evaluate", "record_noise": "record_dataset", "hf_public": "upload_model"}
OF_TRAINING = ("run_dir", "track", "eval_frequency", "checkpoint_frequency", "num_envs", "workers")


def refuse_idle_flags(args: RunArgs) -> None:
    if args.evaluate and (args.resume or args.init_from):
        raise UserError("--evaluate does not train, so it cannot go with --resume or --init-from")
    for name, needed in NEEDS.items():
        if getattr(args, name) and not getattr(args, needed):
            raise UserError(f"{flag(name)} needs {flag(needed)}; add that flag")
    if args.upload_model and not args.save_model:
        raise UserError("--upload-model needs the model; leave out --no-save-model")
    for name in ("eval_frequency", "capture_video", "upload_model", "evaluate"):
        if args.given.get(name) and not args.eval_episodes and not (name == "evaluate" and args.export):
            raise UserError(f"{flag(name)} needs episodes to play, and --eval-episodes is 0")
    if args.evaluate and (idle := [flag(name) for name in OF_TRAINING if args.given.get(name)]):
        warn(f"--evaluate plays one env and writes no run, so it ignores {', '.join(idle)}")


def of_resumed_run(args: ArgsT, config: dict[str, Any]) -> ArgsT:
    stored = {name: value for name, value in config["args"].items() if name not in OUTWARD_FLAGS}
    for name in ("track", "upload_model"):
        if config["args"].get(name) and name not in args.given:
            print(f"this run had {flag(name)}, which is on only where it is typed")
    given = migrate.as_the_run_read_them(args.given, stored)
    return _merged(type(args), stored, given, Path(args.run_dir or ""))


def of_played_model(args: ArgsT, path: str | Path, stored: dict[str, Any]) -> ArgsT:
    if "env_id" not in stored | args.given:
        raise UserError(
            f"{path} does not say which env it plays; give --env-id and any --env-kwargs (from Python, env_id=...)"
        )
    config = folder.config_beside(path)
    episodes = {"eval_episodes": count} if config and (count := config["args"].get("eval_episodes")) else {}
    return _with_model(args, path, stored, episodes)


def of_first_model(args: ArgsT, path: str, stored: dict[str, Any]) -> ArgsT:
    """For --init-from. The new run has its own seed and name, and a preset wins wherever the weights allow."""
    for name in args.given.keys() & with_role(type(args), Role.INITIALIZES):
        raise UserError(f"{flag(name)} is for new weights, and --init-from takes the model's; leave one of them out")
    stored = {name: value for name, value in stored.items() if name not in ("seed", "exp_name")}
    preset, fixed = args.presets.get(args.given.get("preset", ""), {}), with_role(type(args), Role.SHAPES)
    free = {name: value for name, value in preset.items() if name not in fixed or name not in stored}
    merged = _with_model(args, path, stored, free)
    if kept := [spell(name, getattr(merged, name)) for name in preset if getattr(merged, name) != getattr(args, name)]:
        warn(f"the model overrules the preset with {' '.join(kept)}")
    return merged


def _with_model(args: ArgsT, path: str | Path, stored: dict[str, Any], further: dict[str, Any]) -> ArgsT:
    given = as_json(args.given)
    for name in with_role(type(args), Role.SHAPES):
        if name in stored and given.get(name) not in (None, stored[name]):
            raise UserError(f"the weights of {path} are for {spell(name, stored[name])}; leave {flag(name)} out")
    steering = {*with_role(type(args), Role.STEERS), "init_from"}  # someone else's file must not start an upload
    stored = {name: value for name, value in stored.items() if name not in steering}
    return _merged(type(args), stored | further, args.given, folder.folder_of(path))


def _merged(args_type: type[ArgsT], stored: dict[str, Any], given: dict[str, Any], source: Path) -> ArgsT:
    """A flag that is newer than what was stored has its default, whatever a preset now says."""
    known = {name: value for name, value in stored.items() if name in annotations_of(args_type)}
    unset = [name for name in with_role(args_type, Role.SHAPES) if name in known and given.get(name) is None]
    values = defaults_of(args_type) | known | given | {name: known[name] for name in unset}
    pairs = list(given.get("env_kwargs", ()))
    if "env_id" in stored and len({each["env_id"].removeprefix("onefile_envs:") for each in (values, stored)}) == 1:
        if values["env_id"] != stored["env_id"]:  # only its spelling differs
            values["env_id"] = stored["env_id"]
        pairs = [*stored.get("env_kwargs", ()), *pairs]
    else:  # what describes the stored env does not hold for another
        values = {
            name: values[name] for name in values if name in given or name not in with_role(args_type, Role.OF_ENV)
        }
    values["env_kwargs"] = list({pair.partition("=")[0]: pair for pair in pairs}.values())
    args = args_type(**values)
    vars(args)["given"] = given

    module = "" if "env_id" in given else args.env_id.rpartition(":")[0]
    if module:
        vet_import(module, source, shlex.join(["--env-id", args.env_id]))
    if "wrappers" not in given:
        vet_wrappers(args.wrappers, source, vetted=module)
    return args


def check_same_run(args: RunArgs, config: dict[str, Any]) -> None:
    had = as_json(defaults_of(type(args)) | config["args"])
    meanings: dict[str, Any] = {"env_kwargs": parse_pairs, "wrappers": lambda specs: list(map(parse_wrapper, specs))}
    free = with_role(type(args), Role.STEERS) + with_role(type(args), Role.MOVES)
    for name, value in as_json(flags_of(args)).items():
        if name in free or had.get(name, value) == value:
            continue
        if name not in meanings or repr(meanings[name](had[name])) != repr(meanings[name](getattr(args, name))):
            raise UserError(
                f"{flag(name)} cannot change on resume: the run has {had[name]}, not {value}. "
                f"For a new run from its weights, use --init-from {args.run_dir}"
            )

"""The flags that every script has."""

import copy
import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

from utils.errors import UserError
from utils.flags.python_values import as_flag
from utils.ranges import Count, NonNegative, PositiveInt, Role, Seed, Steers, annotations_of, flag, with_role

# These act in the user's name, so they are never read from a file.
OUTWARD_FLAGS = ("track", "upload_model", "hf_public", "hf_entity")


@dataclass(frozen=True, kw_only=True)
class RunArgs:
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # for a script with the flag `preset`

    env_id: str = ""  # a Gymnasium id, or my_module:Name-v0 for an env in the current folder
    env_kwargs: tuple[str, ...] = ()  # KEY=VALUE pairs for gym.make
    wrappers: tuple[str, ...] = ()  # around the env, as "FrameStackObservation(3)" or my_module:Name
    total_timesteps: Steers[PositiveInt] = 1_000_000  # env steps to train for
    num_envs: PositiveInt = 1  # envs that step side by side; every count of env steps is over all of them
    batched: bool = False  # step them as one Gymnasium VectorEnv, the id's own; always so if it has no single env
    workers: Steers[PositiveInt] = 1  # processes to step single envs in; this never changes the result
    seed: Seed = 1  # seeds the networks, the noise and the env
    exp_name: str = "run"  # names the run's folder and its model file
    run_dir: Steers[str | None] = None  # the run's folder; by default a new one under runs/
    resume: Steers[bool] = False  # continue the run in --run-dir, or start it if there is none
    checkpoint_frequency: Steers[Count] = 100_000  # steps between checkpoints; 0 saves only on a signal and at the end
    init_from: str | None = None  # start from the networks and the flags of this run or model file
    evaluate: Steers[str | None] = None  # do not train: play this run or model file, and print the returns as JSON
    export: Steers[str | None] = None  # with --evaluate: write the policy to this .onnx file
    export_without_wrappers: Steers[bool] = False  # let that file need your --wrappers around it
    record_dataset: Steers[str | None] = None  # with --evaluate: save the episodes under this Minari id, as lab/a-v0
    record_noise: Steers[NonNegative] = 0.0  # standard deviation of noise on the recorded actions, which span [-1, 1]
    eval_frequency: Steers[Count] = 0  # steps between greedy evaluations; 0 evaluates only at the end
    eval_episodes: Steers[Count] = 10  # episodes per evaluation; 0 turns evaluation off
    capture_video: Steers[bool] = False  # film the first episode of each evaluation
    save_model: Steers[bool] = True  # write the final model into the run's folder
    track: Steers[bool] = False  # log to Weights & Biases too
    wandb_project_name: Steers[str] = "cleanRL"  # the wandb project
    wandb_entity: Steers[str | None] = None  # the wandb user or team; by default your own
    upload_model: Steers[bool] = False  # push the model, a card and a video to a private Hugging Face repository
    hf_public: Steers[bool] = False  # make that repository public
    hf_entity: Steers[str | None] = ""  # the Hugging Face user or organisation; by default your own

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["_named"] = frozenset(given)
        return args

    def __post_init__(self) -> None:
        values = vars(self)
        if (preset := values.get("preset")) is not None:
            if preset not in self.presets:
                raise UserError(f"there is no preset {preset!r}; choose from {', '.join(self.presets)}")
            values |= {name: value for name, value in self.presets[preset].items() if name not in values["_named"]}
        for name, told in annotations_of(type(self)).items():
            values[name] = as_flag(name, values[name], told)

    @cached_property
    def given(self) -> dict[str, Any]:
        """The flags that the user set. `dataclasses.replace` names them all, so there, those off their default."""
        flags, named = flags_of(self), vars(self)["_named"]
        if named != flags.keys():
            return {name: value for name, value in flags.items() if name in named}
        usual = defaults_of(type(self)) | dict(self.presets.get(flags.get("preset", ""), {}))
        return {name: value for name, value in flags.items() if value != usual.get(name, MISSING)}

    @property
    def from_preset(self) -> set[str]:
        """The flags that have the preset's value, and that the user has not set."""
        preset = self.presets.get(vars(self).get("preset", ""), {})
        return {name for name, value in preset.items() if getattr(self, name) == value and name not in self.given}

    @cached_property
    def of_any_run(self) -> Self:
        """With None for all that tells one run of the same learner from another."""
        names = {"seed", "exp_name", "init_from", *with_role(RunArgs, Role.STEERS)} - {"total_timesteps"}
        args = copy.copy(self)
        vars(args).update(dict.fromkeys(names))
        return args


def flags_of(args: RunArgs) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(args)}


def defaults_of(args_type: type[RunArgs]) -> dict[str, Any]:
    return {field.name: field.default for field in fields(args_type) if field.default is not MISSING}


def as_json(flags: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(flags, default=str))


def model_flags(args: RunArgs) -> dict[str, Any]:
    """All flags but those that only steer a run, and the place that it started from."""
    left_out = {*with_role(type(args), Role.STEERS), "init_from"}
    return as_json({name: value for name, value in flags_of(args).items() if name not in left_out})


def outward_flags(args: RunArgs) -> list[str]:
    """Those that are on, as a command must repeat them."""
    words = [flag(name) for name in OUTWARD_FLAGS if getattr(args, name) is True]
    return [*words, "--hf-entity", args.hf_entity] if args.hf_entity and args.upload_model else words

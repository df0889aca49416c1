"""What the helpers know of flags: the defaults of those that they read, and which ones a model does not depend on."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

# For an `Args` that lacks one: an older script's, or a copy's from which it was deleted.
DEFAULTS: dict[str, Any] = {
    "env_kwargs": (),
    "wrappers": (),
    "num_envs": 1,
    "workers": 1,
    "backend": None,
    "threads": None,
    "controller": "central",
    "mirror": False,
    "policy_segments": (),
    "seed": 1,
    "exp_name": "run",
    "run_dir": None,
    "resume": False,
    "checkpoint_frequency": 100_000,
    "init_from": None,
    "evaluate": None,
    "export": None,
    "export_without_wrappers": False,
    "record_dataset": None,
    "record_noise": 0.0,
    "record_gait": None,
    "damage_table": False,
    "eval_frequency": 0,
    "eval_episodes": 10,
    "capture_video": False,
    "save_model": True,
    "track": False,
    "wandb_project_name": "cleanRL",
    "wandb_entity": None,
    "upload_model": False,
    "hf_public": False,
    "hf_entity": "",
    "cuda": True,
    "torch_deterministic": True,
    "compile": False,
    "download_dataset": False,
    "reference_scores": (),
}

# These steer a run without changing what it learns, so a resume may change them.
STEERING_FLAGS = frozenset(
    {"total_timesteps", "eval_frequency", "eval_episodes", "checkpoint_frequency", "run_dir", "resume", "evaluate"}
    | {"track", "wandb_project_name", "wandb_entity", "capture_video", "save_model", "upload_model", "hf_entity"}
    | {"cuda", "compile", "threads", "workers", "backend", "download_dataset", "record_dataset", "record_noise"}
    | {"export", "export_without_wrappers", "record_gait", "damage_table", "hf_public"}
)
# These act in the user's name, so they are never read from a file.
OUTWARD_FLAGS = ("track", "upload_model", "hf_public", "hf_entity")

# These shape what a run learns, but not what its weights mean. Any other flag, such as a copy's own, may.
TRAINING_FLAGS = frozenset(
    {"seed", "exp_name", "init_from", "preset", "num_envs", "batch_size", "buffer_size", "learning_starts", "gamma"}
    | {"tau", "learning_rate", "anneal_lr", "policy_frequency", "updates_per_step"}
)
# So do these, in a script that has most of their group. In another, `alpha` may be the slope of an activation.
TRAINING_GROUPS = [
    {"policy_noise", "noise_clip", "exploration_noise", "n_step", "normalize_reward", "action_penalty"}
    | {"noise_decay"},
    {"noise_decay", "clip_target", "average_critics"},  # apart, so that the first release has most of the group above
    {"target_network_frequency", "policy_lr", "q_lr", "alpha_lr", "alpha", "autotune", "ent_c", "ent_d"}
    | {"weights_init", "bias_init", "torch_deterministic", "equal_weights", "max_alpha", "alpha_d", "policy_steps"},
    {"num_steps", "update_epochs", "num_minibatches", "max_grad_norm", "gae_lambda", "norm_adv", "clip_coef"}
    | {"clip_vloss", "target_kl", "ent_coef", "vf_coef", "initial_std"},
    {"dataset", "reference_scores", "offline_steps", "reward_scale", "actor_lr", "critic_lr", "value_lr", "vanilla"}
    | {"expectile", "loss_temp", "max_clip", "double_q", "dropout_rate", "opt_decay_schedule", "critic_warmup"}
    | {"symmetric", "preload", "noise_scale", "max_noise", "double_q_online", "update_freq", "lmbda", "tau_actor"}
    | {"temp_online", "decay_speed", "min_temp_online", "entropy_backup", "holdout"},
]
# A model keeps these only if they are set, so that it has the bytes, and TD3's the layout, that it would without them.
OPTIONAL_FLAGS = ("wrappers", "action_range", "policy_segments")


def run_flags(args: Any) -> Any:
    """`args`, as helpers read it."""
    flags = DEFAULTS | vars(args)
    if not isinstance(flags["wrappers"], tuple | list):  # an older copy's own flag of that name
        flags["wrappers"] = ()
    return SimpleNamespace(**flags)


def outward_flags(args: Any) -> list[str]:
    """Those that are on, as a command must repeat them."""
    flags = run_flags(args)
    switches = [f"--{name.replace('_', '-')}" for name in OUTWARD_FLAGS if getattr(flags, name) is True]
    return switches + ["--hf-entity", flags.hf_entity] * bool(flags.hf_entity and flags.upload_model)


def model_flags(names: Collection[str]) -> list[str]:
    """Those of a script's flags on which the meaning of its weights may depend."""
    groups = [group for group in TRAINING_GROUPS if 2 * len(group.intersection(names)) > len(group)]
    return [name for name in names if name not in STEERING_FLAGS.union(TRAINING_FLAGS, *groups)]


def settings_of(args: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    """The flags that a model file keeps: `names`, and every flag that is not known to leave its meaning alone."""
    flags = dataclasses.asdict(args)
    kept = {name: flags[name] for name in (*names, *model_flags(flags)) if name in flags}
    kept = {name: value for name, value in kept.items() if value or name not in OPTIONAL_FLAGS}
    return {name: frozen(value) for name, value in json.loads(json.dumps(kept, default=str)).items()}


def frozen(value: Any) -> Any:
    """JSON's lists as tuples, since `Args` must be hashable."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value

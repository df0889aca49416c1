"""Flags parse as people and wandb agents spell them."""

import dataclasses
import importlib

import pytest
from driving import SAC, SHORT, TD3, call, refusal, words

from utils.flags import parse_args


def parse(script, *flags):
    module = importlib.import_module(script)
    return parse_args(module.Args, module.model_settings, words(*flags))


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--track", "track", True),
        ("--track=True", "track", True),
        ("--track true", "track", True),
        ("--no-save-model", "save_model", False),
        ("--no_save_model", "save_model", False),
        ("--save_model=False", "save_model", False),
        ("--save-model False", "save_model", False),
        ("--total_timesteps=1e6", "total_timesteps", 10**6),
        ("--total-timesteps 1000000.0", "total_timesteps", 10**6),
        ("--q_lr=1e-05", "q_lr", 1e-5),
        ("--ent-c -2e-1", "ent_c", -0.2),
        ("--reward_scale=None", "reward_scale", None),
        ("--wandb_entity=None", "wandb_entity", None),
        ("--exp_name=True", "exp_name", "True"),
        ("--exp-name 1e6", "exp_name", "1e6"),
        (["--hidden_sizes=[64, 64]"], "hidden_sizes", (64, 64)),
        ("--hidden-sizes 64 32", "hidden_sizes", (64, 32)),
        ("--hidden_sizes=64", "hidden_sizes", (64,)),
        (["--env_kwargs={'g': 9.5, 'name': '7'}"], "env_kwargs", ("g=9.5", "name='7'")),
        ("--env-kwargs a=1 --env-kwargs b=[1,2]", "env_kwargs", ("a=1", "b=[1,2]")),
    ],
)
def test_spelling(flags, name, value):
    parsed = getattr(parse(SAC, flags), name)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize("script", SHORT)
def test_every_default_survives_an_agents_spelling(script):
    defaults = importlib.import_module(script).Args()
    values = {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(defaults).items()}
    assert parse(script, [f"--{name}={value}" for name, value in values.items()]) == defaults


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--batch-sise 3", "did you mean --batch-size"),
        ("--batch-size 1.5", "whole number"),
        ("--batch-size", "takes one value"),
        ("--gamma high", "gamma"),
        ("--track=maybe", "true, false or nothing"),
        ("Hopper-v4", "expected a flag"),
    ],
)
def test_misspelling(flags, said):
    assert said in refusal(TD3, flags)


@pytest.mark.parametrize("script", SHORT)
def test_help_lists_every_flag(script, capsys):
    with pytest.raises(SystemExit) as stopped:
        call(script, "--help")
    shown, fields = capsys.readouterr().out, dataclasses.fields(importlib.import_module(script).Args)
    assert stopped.value.code == 0
    assert [field.name for field in fields if "--" + field.name.replace("_", "-") not in shown] == []

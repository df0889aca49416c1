"""Flags parse as people and wandb agents spell them."""

import dataclasses
import importlib
import math

import pytest
from driving import PPO, SAC, SHORT, TD3, call, refusal, words

from utils.flags.command_line import parse_args
from utils.migrate import as_format_1_read_it
from wrappers.make import make_env


def parse(script, *flags):
    module = importlib.import_module(script)
    return parse_args(module.Args, words(*flags), module.AGENT.aliases)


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
        (["--_wandb={'cli_version': '1'}", "--seed=3"], "seed", 3),
        (["--wrappers=['ClipReward(0, 1)', 'mine:Mine']"], "wrappers", ("ClipReward(0, 1)", "mine:Mine")),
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
        ("--record-noise 0.1", "needs --record-dataset"),
        ("--eval-episodes 0 --eval-frequency 10", "needs episodes"),
        ("--workers 2", "--num-envs 2"),
        ("--num-envs 8 --total-timesteps 7", "at least 8"),
        ("--env-kwargs a=1,b=2", "a=1 b=2"),
        ("--env-kwargs a=1, b=2", "a=1 b=2"),
        ("--env-kwargs a=[1, 2]", "a=1 b=2"),
        ("--env-kwargs a=[x,y]", "cannot read this list"),
        ("--env-kwargs terminate_when_unhealthy=flase", "true or false"),
        ("--env-kwargs healthy_reward=1,5", "decimal point"),
        ("--env-kwargs max_episode_steps=2.5", "whole number"),
        ("--env-kwargs max_episode_steps=0", "above 0"),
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


@pytest.mark.parametrize(
    ("pair", "value"),
    [
        *((f"strict={word}", False) for word in ("no", "off", "FALSE", "False", "false")),
        ("strict=Yes", True),
        ("mode=off", "off"),
        ("mode=none", "none"),
        ("mode='a=1,b=2'", "a=1,b=2"),
        ("count=1e2", 100),
        ("limit=1e2", 100.0),
        ("limit=inf", math.inf),
        ("limit=-Inf", -math.inf),
        ("target=none", None),
        ("target=[0.5,inf]", [0.5, math.inf]),
        ("unlisted=off", False),
        ("unlisted='off'", "off"),
        ("unlisted=models/arm.xml", "models/arm.xml"),
    ],
)
def test_an_env_argument_arrives_as_the_kind_that_the_env_takes(pair, value):
    arrived = make_env("user_envs:Switches-v0", 0, [pair]).unwrapped.given[pair.partition("=")[0]]
    assert (arrived, type(arrived)) == (value, type(value))


def test_a_time_limit_in_any_spelling():
    limits = [
        make_env("Pendulum-v1", 0, [f"max_episode_steps={text}"]).spec.max_episode_steps for text in ("1e2", "inf")
    ]
    assert limits == [100, None]


@pytest.mark.parametrize(("pair", "value"), [("strict=no", "no"), ("limit=inf", "inf"), ("mode=a,b=2", "a,b=2")])
def test_a_format_1_run_keeps_the_env_that_it_had(pair, value):
    given = make_env("user_envs:Switches-v0", 0, [as_format_1_read_it(pair)]).unwrapped.given
    assert given[pair.partition("=")[0]] == value and as_format_1_read_it("g=9.5") == "g=9.5"


@pytest.mark.parametrize(("script", "flags"), [(PPO, "--initial-std 0.3"), (SAC, "--weights-init xavier")])
def test_a_flag_for_new_weights_is_refused_with_a_models(script, flags, finished):
    assert "is for new weights" in refusal(script, flags, "--init-from", finished(script))

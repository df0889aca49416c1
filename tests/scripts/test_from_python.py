"""`Args`, `train` and `load_policy` take Python's own values, and do what the command line does."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
import user_envs
from driving import DRIFT, TD3, call, last_json, outcome, results

import td3_continuous_action_jax as td3
from utils import Batch, UserError, join

BRIEF = {"total_timesteps": 6e1, "learning_starts": 30, "batch_size": 16, "hidden_sizes": [8], "eval_episodes": 2}


def flags_of(run_dir):
    return json.loads(Path(run_dir, "config.json").read_text())["args"]


def test_arrays_lists_floats_and_classes_are_stored_and_come_back(capsys):
    given = {"target": np.float32([[1, np.inf]]), "mode": "no", "table": {"k": (1, [Path("a b")])}, "count": np.int8(2)}
    wrappers = [user_envs.Bonus, gym.wrappers.RecordEpisodeStatistics]
    found = td3.train(td3.Args(env_id=user_envs.Switches, env_kwargs=given, wrappers=wrappers, run_dir="run", **BRIEF))
    assert found["global_step"] == 60 and "warning" not in capsys.readouterr().err

    call(TD3, "--evaluate run")
    assert last_json(capsys.readouterr().out)["returns"] == found["eval_returns"]
    arrived = td3.build_env(td3.AGENT.parse(["--evaluate", "run"])).unwrapped.given
    assert repr({key: arrived[key] for key in given}) == repr(given | {"count": 2})


@pytest.mark.parametrize(
    "given",
    [
        {"env_id": lambda: user_envs.Drift(length=3)},
        {"env_id": "user_envs:Switches-v0", "env_kwargs": {"solver": object()}},
        {"env_id": "user_envs:Drift-v0", "wrappers": [lambda env: user_envs.Bonus(env, 5)]},
    ],
)
def test_what_cannot_be_stored_is_said_at_the_start_and_asked_for_again(given, capsys):
    td3.train(td3.Args(run_dir="run", **BRIEF, **given))
    assert "cannot be stored" in capsys.readouterr().err
    with pytest.raises(UserError, match="give it again from Python"):
        td3.load_policy("run")
    assert abs(td3.load_policy("run", **given)(np.zeros(2))) <= 1
    assert td3.train(td3.Args(run_dir="run", resume=True, total_timesteps=70, **given))["global_step"] == 70


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"total_timesteps": 1.5}, "whole number"),
        ({"gamma": "high"}, "from 0 to 1"),
        ({"critic_activation": "tanh"}, "one of relu, silu"),
        ({"env_id": user_envs.Drift()}, "a class or a function"),
    ],
)
def test_a_value_that_will_not_do_is_refused(given, said):
    with pytest.raises(UserError, match=said):
        td3.Args(**given)


def test_init_from_brings_back_the_same_as_on_the_command_line_with_the_targets_limit():
    call(TD3, DRIFT, "--hidden-sizes 8 --clip-target --tau 0.2 --wrappers user_envs:Bonus(7) --run-dir parent")
    call(TD3, "--init-from parent --total-timesteps 20 --gamma 0.5 --run-dir typed")
    td3.train(replace(td3.Args(init_from="parent", total_timesteps=20, gamma=0.5), run_dir="given"))
    assert flags_of("typed") == flags_of("given") and outcome("typed") == outcome("given")
    assert flags_of("given").items() >= {"wrappers": ["user_envs:Bonus(7)"], "tau": 0.2, "gamma": 0.5}.items()
    parent, child = (np.load(f"{name}/checkpoint.npz")["state/value_limit"] for name in ("parent", "given"))
    assert child == parent > 600


def test_another_seed_compiles_nothing_again():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append("backend_compile" in event)
    )
    td3.train(td3.Args(env_id="user_envs:Drift-v0", tau=0.123, run_dir="first", **BRIEF))
    assert any(compiled)
    compiled.clear()
    td3.train(td3.Args(env_id="user_envs:Drift-v0", tau=0.123, run_dir="second", seed=2, **BRIEF))
    assert not any(compiled) and results("first")["eval_returns"] != results("second")["eval_returns"]


def test_join_keeps_the_extra_columns():
    plain = Batch(*[np.zeros(1)] * 5)
    joined = join(plain._replace(extra={"cost": np.ones((1, 2))}), plain)
    np.testing.assert_array_equal(joined.extra["cost"], [[1, 1], [np.nan, np.nan]])

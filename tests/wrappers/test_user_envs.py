"""Users' own envs train, and what cannot is refused in one line."""

import re
from pathlib import Path

import numpy as np
import pytest
from driving import PPO, SAC, SHORT, TD3, call, outcome, refusal, results, run, scalars
from gymnasium import spaces

from wrappers.spaces import unit_scaling

DRIFT = "--env-id user_envs:Drift-v0 --total-timesteps 60 --learning-starts 30 --batch-size 16 --eval-episodes 2"


@pytest.mark.parametrize("habit", ["same_array", "numpy_scalar", "one_element"])
def test_an_untidy_env_trains_as_a_tidy_one_does(habit):
    call(TD3, DRIFT, "--run-dir tidy")
    call(TD3, DRIFT, f"--run-dir untidy --env-kwargs untidy={habit}")
    assert outcome("tidy") == outcome("untidy")


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", ["obs=grid action=matrix", "obs=discrete action=scalar", "obs=nested action=whole"])
@pytest.mark.parametrize("script", [TD3, PPO])
def test_any_spaces_train(script, kwargs):
    flags = DRIFT if script == TD3 else "--num-envs 2 --num-steps 8 --total-timesteps 32 --hidden-sizes 8"
    call(script, flags, "--env-id user_envs:Spaces-v0 --run-dir run --env-kwargs", kwargs)
    assert set(results("run")["eval_returns"]) == {0}


def test_scaled_actions_stay_in_the_box_and_reach_its_bounds():
    rng = np.random.default_rng(0)
    for dtype in (np.float16, np.float32, np.float64) * 30:
        low = (rng.normal(size=(2, 2)) * 10 ** rng.uniform(-3, 3)).astype(dtype)
        box = spaces.Box(low, (low + rng.exponential(size=(2, 2)) * [0, 1]).astype(dtype), dtype=dtype)
        assert box.contains(unit_scaling(box)(rng.uniform(-1, 1, 4)))
        np.testing.assert_array_equal(unit_scaling(box)([-1] * 4), box.low)
        np.testing.assert_array_equal(unit_scaling(box)([1] * 4), box.high)


def test_episodes_of_one_step():
    call(TD3, DRIFT, "--run-dir run --env-kwargs length=1")
    assert scalars("run")["charts/episodic_length"] == [(step, 1) for step in range(1, 61)]


def test_an_endless_episode_is_cut_in_evaluation(capsys):
    call(TD3, DRIFT, "--run-dir run --eval-episodes 1 --env-kwargs length=0")
    assert "cuts episodes at 10000 steps" in capsys.readouterr().err
    assert len(results("run")["eval_returns"]) == 1


def test_numbers_in_the_last_info_are_logged_and_averaged():
    call(TD3, DRIFT, "--run-dir run --eval-episodes 10 --env-kwargs length=2")
    assert [tag for tag in scalars("run") if tag.startswith("info/")] == ["info/is_success"]
    assert 0 < results("run")["is_success"] < 1


def test_runs_of_one_second_get_separate_folders_with_plain_names(monkeypatch):
    monkeypatch.setattr("utils.run.start.time.time", lambda: 1000)
    for _ in range(2):
        call(TD3, DRIFT, "--env-id user_envs:lab/Drift-v0 --exp-name", ["a:b *?"])
    names = sorted(path.name for path in Path("runs").iterdir())
    assert names == [f"user_envs-lab-Drift-v0__a-b__1__{second}" for second in (1000, 1001)]


@pytest.mark.slow
def test_a_module_in_the_current_folder_is_found():
    Path("mine.py").write_text("import gymnasium, user_envs\ngymnasium.register('Mine-v0', user_envs.Drift)\n")
    assert "greedy return" in run(TD3, DRIFT, "--env-id mine:Mine-v0")


@pytest.mark.parametrize(
    ("script", "flags", "said"),
    [
        (TD3, "--env-id Hoper-v4", "did you mean Hopper-v4"),
        (TD3, "--env-id Hopper-v2", "retired.*Hopper-v5"),
        (TD3, "--env-id Pendulum-v0", "retired.*Pendulum-v1"),
        (TD3, "--env-id nowhere:Env-v0", "no module 'nowhere'"),
        (TD3, "--env-id CartPole-v1", "continuous actions.*Discrete"),
        (TD3, "--env-id Goal-v0", "hybrid_sac_goal.py"),
        (TD3, "--env-id user_envs:Spaces-v0 --env-kwargs action=unbounded", "unbounded"),
        (TD3, "--env-id user_envs:Spaces-v0 --env-kwargs action=largest", "unbounded"),
        (TD3, "--env-kwargs gravity=3", "--env-kwargs.*gravity"),
        (TD3, "--env-kwargs 3", "KEY=VALUE"),
        (TD3, "--gamma 1.5", "--gamma must be from 0 to 1"),
        (TD3, "--learning-rate nan", "--learning-rate must be"),
        (TD3, "--batch-size 0", "--batch-size must be 1 or more"),
        (TD3, "--seed -1", "--seed must be"),
        (TD3, "--buffer-size 1e13", "GB.*--buffer-size"),
        (TD3, "--run-dir /dev/null/run", "cannot write /dev/null/run"),
        (TD3, "--resume", "--resume needs --run-dir"),
        (TD3, "--init-from nowhere", "cannot read nowhere"),
        (SAC, "--log-std-min 1", "--log-std-min"),
        (SAC, "--weights-init zeros", "weights-init"),
        (PPO, "--total-timesteps 63", "at least one rollout"),
        (PPO, "--num-minibatches 7", "--num-minibatches, 7, must divide"),
        (PPO, "--segments-per-arm 0", "impossible body.*at least one segment"),
        (PPO, "--segments-per-arm 4 4 4 4 4 4", "impossible body.*one per arm"),
        (PPO, "--segments-per-arm 4 -1 4 4 4", "impossible body.*from 0"),
        (PPO, "--env-kwargs control=magic", "control must be position or torque"),
        (PPO, "--env-kwargs target_distance=far", "target_distance must be"),
        (PPO, "--env-kwargs colour=red", "--env-kwargs.*colour"),
        (PPO, "--env-id Hopper-v5 --segments-per-arm 1", "--segments-per-arm is for the brittle star"),
    ],
)
def test_refused_before_training_and_without_a_folder(script, flags, said):
    assert re.search(said, refusal(script, "" if script == PPO else SHORT[script], flags))
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("nan_reward", "reward is nan at step 20"),
        ("infinite_obs", "observation is inf in entry 0 at step 20"),
        ("huge_reward", r"losses/qf._loss is inf.* at step 3\d"),
    ],
)
def test_a_number_that_is_not_finite_stops_the_run(fault, said):
    assert re.search(said, refusal(TD3, DRIFT, f"--env-kwargs fault={fault} fault_at=20"))


def test_a_bug_in_the_env_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError, match="a bug in the env"):
        call(TD3, DRIFT, "--env-kwargs fault=crash fault_at=20")


def test_a_run_without_an_update_goes_ahead_and_says_so(capsys):
    call(TD3, DRIFT, "--learning-starts 100 --run-dir run")
    assert "makes no update" in capsys.readouterr().err
    assert results("run")["global_step"] == 60

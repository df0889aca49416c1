"""The user's wrappers hold everywhere, and what they remember is resumed or owned up to."""

import gc
import re
import shutil
import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import user_envs
from driving import (
    DRIFT,
    O2O,
    SAC,
    SHORT,
    TD3,
    call,
    contents,
    last_json,
    model_path,
    outcome,
    refusal,
    results,
    scalars,
)
from gymnasium.wrappers import TransformAction

import td3_continuous_action_jax as td3
from utils.run import checkpoint
from wrappers.make import make_env
from wrappers.unwrap import unwrap_policy

STACK = "FrameStackObservation(stack_size=3)"
FIRST_EVALUATION = int(np.random.SeedSequence(1, spawn_key=(0,)).generate_state(1)[0] >> 1)


def play(policy, env, seed):
    obs, _ = env.reset(seed=seed)
    total, ended = 0.0, False
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, ended = total + reward, terminated or truncated
    return total


def test_wrappers_hold_in_training_evaluation_a_moved_model_and_load_policy(capsys):
    call(TD3, DRIFT, "--run-dir run --wrappers", STACK, "user_envs:Repeat")
    assert {length for _, length in scalars("run")["charts/episodic_length"]} == {4}
    call(TD3, "--eval-episodes 2 --evaluate", shutil.copy(model_path("run"), "moved"))
    assert last_json(capsys.readouterr().out)["returns"] == results("run")["eval_returns"]

    policy = td3.load_policy("moved")
    for _ in range(2):
        policy.reset()
        assert play(policy, gym.make("Drift-v0"), FIRST_EVALUATION) == pytest.approx(results("run")["eval_returns"][0])
    assert "--wrappers cannot change" in refusal(TD3, "--resume --run-dir run --wrappers", STACK)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env"), [(SAC, "--env-id Platform-v0"), (O2O, "")])
def test_the_other_scripts_take_wrappers_and_many_envs(script, env):
    flags = SHORT[script], env, "--wrappers user_envs:Bonus(1000) --num-envs 4 --env-kwargs max_episode_steps=10"
    call(script, *flags, "--run-dir run")
    logged = scalars("run")
    assert min(value for tag in ("charts/episodic_return", "eval/mean_return") for _, value in logged[tag]) > 900
    with np.load("run/checkpoint.npz") as saved:
        updates = saved["state/critic_optimizer/" + ("state/0/step" if script == SAC else "0/count")]
    assert updates == {SAC: (300 - 100) // 4, O2O: 150 + 300 - 4}[script]  # none before the first step


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"wrappers": [lambda env: TransformAction(env, lambda watts: watts.clip(1200), None)]}, False),
        ({"wrap": user_envs.Bonus}, True),
        ({"wrap": lambda env: TransformAction(env, lambda unit: 1000 + 1000 * unit, None)}, True),
    ],
)
def test_actions_are_scaled_once_under_any_wrapper(options, warns, capsys):
    env = make_env("user_envs:Tank-v0", 0, **options)
    before = env.current_obs[0]
    assert env.step([0.5])[0][0] - before == pytest.approx(1500 / 200 - 5, abs=1e-3)
    assert ("`wrap`" in capsys.readouterr().err) == warns


def test_a_stack_of_an_array_that_the_env_reuses_has_distinct_frames():
    env = make_env("user_envs:Drift-v0", 0, ["untidy=same_array"], wrappers=[STACK])
    env.step([0])
    assert env.step([0])[0][1::2] == pytest.approx([0, 0.1, 0.2])


def test_a_relayed_policy_passes_errors_on_and_leaves_no_thread():
    threads = set(threading.enumerate())
    policy = unwrap_policy(lambda obs: [1 // int(obs[-1])], make_env("user_envs:Drift-v0", 0, wrappers=[STACK]))
    with pytest.raises(ZeroDivisionError):
        policy(np.zeros(2))
    assert policy(np.ones(2)) == 1
    del policy
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()


def test_a_dict_observations_parts_are_where_they_are_said_to_be():
    env = make_env("user_envs:Spaces-v0", 0, ["obs=nested"])
    obs, _ = env.given.reset(seed=0)
    assert env.parts == {"a": slice(0, 4), "b": slice(4, 6)}
    np.testing.assert_array_equal(env.current_obs[env.parts["b"]], obs["b"])


@pytest.mark.parametrize(
    ("wrapper", "said"),
    [
        ("FrameStack(3)", "did you mean FrameStackObservation"),
        ("FrameStackObservation", "missing.*stack_size"),
        ("FrameStackObservation(size=3)", "size"),
        ("FrameStackObservation(-1)", "does not fit"),
        ("ClipReward(open('ran','w'))", "literal arguments"),
        ("nowhere:Mine", "no module 'nowhere'"),
        ("user_envs:Drift", "no subclass of gymnasium.Wrapper"),
        ("NormalizeObservation", "gathers statistics.*--normalize-obs"),
        ("NormalizeReward", "gathers statistics.*--normalize-reward"),
        ("user_envs:Centre", "Centre gathers statistics"),
    ],
)
def test_a_wrapper_that_cannot_work_is_refused(wrapper, said):
    assert re.search(said, refusal(TD3, DRIFT, "--wrappers", wrapper)) and not contents(".")


def test_noise_and_memory_within_an_episode_are_not_taken_for_statistics():
    call(TD3, DRIFT, "--total-timesteps 5 --run-dir run --wrappers user_envs:Jitter DelayObservation(2)")
    assert results("run")["global_step"] == 5


def walk(env, steps):
    rows = []
    for _ in range(steps):
        obs, reward, terminated, truncated, _ = env.step(np.sin(env.current_obs[:1] * 99))
        rows.append([*obs, reward, truncated])
        if terminated or truncated:
            env.reset()
    return rows


def restarted(env, build):
    checkpoint.save(Path("saved.npz"), {"env": env}, {}, b"")
    return checkpoint.load(Path("saved.npz"), {"env": build()})[0]["env"]


@pytest.mark.parametrize("env_id", ["Drift-v0", "SavesItself-v0"])
@pytest.mark.parametrize(
    "wrappers",
    [
        [STACK],
        ["user_envs:Repeat"],
        ["user_envs:SavedCurriculum", STACK],
        ["StickyAction(0.5)", "TimeLimit(3)"],
    ],
)
def test_a_restart_at_any_step_and_then_another_is_exact(env_id, wrappers, capsys):
    def build():
        return make_env(f"user_envs:{env_id}", 0, wrappers=wrappers)

    expected = walk(build(), 30)
    for stop in range(12):
        rows = walk(env := build(), stop)
        rows += walk(env := restarted(env, build), 1)
        assert rows + walk(restarted(env, build), 29 - stop) == expected, stop
    assert "warning" not in capsys.readouterr().err


def test_an_env_that_saves_itself_is_not_replayed_for_a_wrapper_without_memory(capsys):
    def build():
        return make_env("user_envs:SavesItself-v0", 0, ["randomness=clock"], wrappers=["user_envs:Bonus"])

    walk(env := build(), 8)
    assert restarted(env, build).episode_length == 3 and "warning" not in capsys.readouterr().err


def test_memory_in_a_wrappers_function_is_rebuilt_too():
    def smoothed(env):
        last = np.zeros(1)
        return TransformAction(env, lambda action: np.divide(last + action, 2, out=last), None)

    def build():
        return make_env("user_envs:SavesItself-v0", 0, wrappers=[smoothed])

    walk(env := build(), 2)
    assert walk(restarted(env, build), 9) == walk(env, 9)


def test_a_wrapper_that_remembers_earlier_episodes_is_named(capsys):
    call(TD3, DRIFT, "--wrappers user_envs:Curriculum --total-timesteps 53 --run-dir run")
    call(TD3, "--resume --run-dir run --total-timesteps 60")
    assert "did not rebuild Curriculum.age, so this resume is not exact" in capsys.readouterr().err


def test_an_episode_past_the_limit_is_not_replayed(monkeypatch, capsys):
    monkeypatch.setattr("wrappers.episodes.REPLAY_LIMIT", 50)
    call(TD3, DRIFT, "--env-kwargs length=0 --eval-episodes 0 --total-timesteps 51 --run-dir run")
    call(TD3, "--resume --run-dir run --total-timesteps 60")
    assert "past 50 steps" in capsys.readouterr().err
    with np.load("run/checkpoint.npz") as saved:
        assert saved["objects/buffer/columns/obs"][51, 1] == 0  # a new episode, which no n-step sum runs into
        assert saved["objects/buffer/successor"][49:52].tolist() == [50, -1, 52]


def test_a_signal_ends_a_replay_at_once(monkeypatch):
    call(TD3, DRIFT, "--env-kwargs length=0 --eval-episodes 0 --total-timesteps 20 --run-dir run")
    before, steps, real_step = outcome("run"), [], user_envs.Drift.step

    def signalling(env, action):
        steps.append(action)
        signal.raise_signal(signal.SIGTERM)
        return real_step(env, action)

    monkeypatch.setattr(user_envs.Drift, "step", signalling)
    with pytest.raises(SystemExit, match="143"):
        call(TD3, "--resume --run-dir run --total-timesteps 60")
    assert len(steps) == 1 and outcome("run") == before

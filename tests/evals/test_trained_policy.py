"""Evaluating, fine-tuning, loading and filming what a run leaves."""

import importlib
import os
import shutil
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from driving import (
    HAS_STAR,
    O2O,
    PPO,
    SAC,
    SHORT,
    TD3,
    call,
    contents,
    edited_copy,
    imported,
    last_json,
    model_path,
    refusal,
    results,
    run,
    scalars,
)
from flax import serialization

from utils.models import read_model

PLAIN_ENVS = {
    O2O: lambda: gym.make("Pendulum-v1"),
    TD3: lambda: gym.make("Pendulum-v1"),
    SAC: lambda: gym.make("onefile_envs:Goal-v0"),
    PPO: lambda: (
        gym.make("onefile_envs:BrittleStarDirected-v0", segments_per_arm=1, max_episode_steps=25)
        if HAS_STAR
        else gym.make("Pendulum-v1", max_episode_steps=25)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("script", SHORT)
def test_a_new_process_reproduces_the_final_returns(script, finished, capsys):
    shutil.copytree(finished(script), "run")
    returns, before = results("run")["eval_returns"], contents("run")
    report = last_json(run(script, "--evaluate run"))
    assert report["returns"] == returns and report["mean_return"] == pytest.approx(np.mean(returns))
    assert ("p_goal" in report) == (script == SAC)
    assert contents("run") == before

    # A model file alone, and a run that is unfinished.
    shutil.move(model_path("run"), "alone")
    Path("run/results.json").unlink()
    for flags in ("run", "alone --eval-episodes 2"):
        call(script, "--evaluate", flags)
        assert last_json(capsys.readouterr().out)["returns"] == returns


@pytest.mark.parametrize("script", SHORT)
def test_load_policy_plays_the_plain_env(script, finished):
    shutil.copytree(finished(script), "run")
    policy, env = importlib.import_module(script).load_policy("run"), PLAIN_ENVS[script]()
    obs, _ = env.reset(seed=int(np.random.SeedSequence(1, spawn_key=(0,)).generate_state(1)[0] >> 1))
    total, ended = 0.0, False
    while not ended:
        action = policy(obs)
        assert env.action_space.contains(action)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    assert total == pytest.approx(results("run")["eval_returns"][0])


def test_plays_a_model_in_cleanrls_layout(capsys):
    def network(inputs, last_bias):
        shapes = (inputs, 256), (256, 256), (256, 1)
        layers = [{"kernel": np.zeros(shape, "f"), "bias": np.full(shape[1], last_bias, "f")} for shape in shapes]
        return {"params": {f"Dense_{depth}": layer for depth, layer in enumerate(layers)}}

    Path("old.cleanrl_model").write_bytes(serialization.to_bytes([network(3, 0.5), network(4, 0), network(4, 0)]))
    policy = importlib.import_module(TD3).load_policy("old.cleanrl_model", env_id="Pendulum-v1")
    assert policy(np.zeros(3)) == pytest.approx(2 * np.tanh(0.5))
    call(TD3, "--evaluate old.cleanrl_model --env-id Pendulum-v1")
    assert len(last_json(capsys.readouterr().out)["returns"]) == 10

    assert "give --env-id" in refusal(TD3, "--evaluate old.cleanrl_model")
    assert "(3, 256) in the model, but (11, 256)" in refusal(TD3, "--evaluate old.cleanrl_model --env-id Hopper-v5")


@pytest.mark.parametrize("script", SHORT)
@pytest.mark.slow
def test_what_is_not_its_model_is_refused(script, finished):
    Path("junk").write_text("not a model")
    assert "not a model" in refusal(script, "--evaluate junk --env-id Pendulum-v1")
    assert "neither a checkpoint nor one model" in refusal(script, "--evaluate .")
    for other in SHORT.keys() - {script}:
        assert other in refusal(script, "--evaluate", finished(other))


def test_cleanrls_evaluation_reads_the_default_model_and_no_other(finished):
    ours = read_model(finished(TD3)).weights
    like = [jax.tree.map(np.zeros_like, network) for network in (ours["actor"], *ours["critics"].values())]
    actor, *_ = serialization.from_bytes(like, model_path(finished(TD3)).read_bytes())  # as CleanRL does
    jax.tree.map(np.testing.assert_array_equal, actor, ours["actor"])
    call(TD3, SHORT[TD3], "--normalize-obs --total-timesteps 5 --run-dir run")
    with pytest.raises(ValueError, match="list"):
        serialization.from_bytes(like, model_path("run").read_bytes())


def test_a_policy_is_reset_before_each_episode_and_its_scores_are_printed(capsys):
    counting = """class Counting:
    def __call__(self, obs):
        self.steps += 1
        return np.float32([self.steps / 10] * 2)

    def reset(self):
        self.steps = 0


AGENT = Agent("""
    mine = edited_copy(TD3, "mine.py", ("AGENT = Agent(", counting), ("    greedy,", "    lambda *_: Counting(),"))
    flags = "--env-id ProbeBounds-v0 --total-timesteps 4 --eval-frequency 2 --run-dir run"
    call(mine := imported(mine), SHORT[TD3], flags)
    assert "step 2: greedy return" in capsys.readouterr().out
    policy, obs = importlib.import_module(mine).load_policy("run"), np.zeros(1)
    first, second, again = policy(obs), policy(obs), policy.reset() or policy(obs)
    assert first[0] == again[0] != second[0] and len(set(results("run")["eval_returns"])) == 1


def test_typed_env_kwargs_override_the_saved_ones(capsys):
    call(TD3, SHORT[TD3], "--env-kwargs g=5 max_episode_steps=10 --run-dir run")
    call(TD3, "--evaluate run --env-kwargs g=20")
    returns = last_json(capsys.readouterr().out)["returns"]
    assert returns != results("run")["eval_returns"]
    assert min(returns) > -17 * 10  # so the saved limit of ten steps still holds


@pytest.mark.parametrize("script", [TD3, SAC, PPO])
def test_init_from_starts_with_the_saved_weights(script, finished):
    shutil.copytree(finished(script), "parent")
    frozen = {TD3: "--learning-starts 1000", SAC: "--learning-starts 1000", PPO: "--learning-rate 1e-30"}[script]
    call(script, SHORT[script], frozen, "--init-from parent --run-dir child")
    # PPO's observation statistics move on.
    assert results("child")["eval_returns"] == pytest.approx(
        results("parent")["eval_returns"], abs=0.02 * (script == PPO)
    )


def test_warm_up_acts_with_the_policy_that_the_run_starts_from():
    call(TD3, SHORT[TD3], "--env-id ProbeBounds-v0 --run-dir parent")
    call(TD3, "--init-from parent --total-timesteps 20 --exploration-noise 0 --run-dir child")
    returns = [value for _, value in scalars("child")["charts/episodic_return"]]
    assert returns == pytest.approx([results("parent")["mean_return"]] * 20)


def assert_plays(path):
    from moviepy import VideoFileClip

    with VideoFileClip(path) as clip:
        first, *_, last = clip.iter_frames()
    assert first.std() > 5 and np.abs(first.astype(int) - last).max() > 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"), [(TD3, "--env-id Hopper-v5"), (SAC, "--env-id Platform-v0"), (PPO, ""), (O2O, "")]
)
def test_videos_without_a_display(script, flags):
    brief = f"--env-kwargs max_episode_steps={ {TD3: 25, SAC: 2}.get(script, 10) }"
    run(script, SHORT[script], flags, brief, "--capture-video --eval-frequency 200 --run-dir run", cold=script == TD3)
    run(script, "--evaluate run --capture-video")
    videos = [*Path("run/videos").iterdir(), *Path("videos").iterdir()]
    steps = {SAC: [200, 300], TD3: [200, 300], PPO: [200, 320], O2O: [150, 200, 400, 450]}[script]  # 150: the hand-over
    assert sorted(video.name for video in videos[:-1]) == [f"step-{step}.mp4" for step in steps]
    for video in videos:
        assert_plays(video)


@pytest.mark.slow
def test_a_machine_that_cannot_render_says_so_before_training():
    no_egl = os.environ | {"__EGL_VENDOR_LIBRARY_FILENAMES": "none.json"}
    output = run(TD3, "--env-id Hopper-v5 --capture-video", env=no_egl, code=1, cold=True)
    assert output.count("\n") == 1 and "MUJOCO_GL=egl" in output and "apt install" in output
    assert not Path("runs").exists()

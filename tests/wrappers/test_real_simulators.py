"""Other people's simulators train and resume, and what is wrong with one is said before training."""

import re
from pathlib import Path

import numpy as np
import pytest
from driving import DRIFT, O2O, PPO, SAC, SHORT, TD3, call, last_json, needs_star, outcome, refusal, results, scalars

from utils.errors import UserError
from wrappers import make_env

FAULTY = DRIFT, "--env-id user_envs:Faulty-v0"
ROBOT = "--wrappers user_envs:Robot"


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("shimmy:dm_control/cartpole-swingup-v0", marks=needs_star),  # that extra brings dm-control
        "gymnasium_robotics:PointMaze_UMaze-v3",
        "gymnasium_robotics:FetchReach-v4",
        "highway_env:parking-v0",
    ],
)
def test_a_well_known_simulator_trains_and_resumes_exactly(env_id, capsys):
    import mujoco

    if "Fetch" in env_id and mujoco.mj_version() >= 4_000_000:
        with pytest.raises(UserError, match=r"docs/install\.md"):
            make_env(env_id, 0)
        return
    flags = DRIFT, f"--env-id {env_id} --env-kwargs max_episode_steps=12 --num-envs 2 --hidden-sizes 8"
    call(TD3, *flags, "--total-timesteps 60 --run-dir unbroken")
    call(TD3, *flags, "--total-timesteps 40 --run-dir run")
    call(TD3, "--resume --run-dir run --total-timesteps 60")
    assert outcome("run")[:2] == outcome("unbroken")[:2] and "exact" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("script", [TD3, SAC, PPO, O2O])
def test_a_robot_with_one_connection_finishes_and_is_evaluated(script, capsys):
    flags = SHORT[script], ROBOT, "--num-envs 1 --eval-frequency 0"
    assert "--eval-frequency needs a second env" in refusal(script, *flags, "--eval-frequency 50")
    assert "lower --num-envs" in refusal(script, *flags, "--num-envs 2") and not list(Path().glob("runs/*"))
    call(script, *flags, "--run-dir run")
    call(script, "--evaluate run")
    assert last_json(capsys.readouterr().out)["returns"] == results("run")["eval_returns"]


def test_evaluation_can_be_turned_off(capsys):
    call(TD3, DRIFT, "--eval-episodes 0 --run-dir run")
    assert results("run")["eval_returns"] == [] and not any(tag.startswith("eval/") for tag in scalars("run"))
    call(TD3, "--evaluate run")
    assert len(last_json(capsys.readouterr().out)["returns"]) == 10


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("form=seedless", r"def reset\(self, \*, seed=None, options=None\)"),
        ("form=bare", "return obs, info"),
        ("form=four", "return obs, reward, terminated, truncated, info"),
        ("form=choices", "cannot hold"),
        ("form=keys", "does not fit its space"),
        ("form=blind --capture-video", "render gives None"),
        ("form=planes --capture-video", r"the shape \(3, 9, 9\)"),
    ],
)
def test_a_fault_of_the_interface_is_named_and_leaves_no_folder(flags, said):
    assert re.search(said, refusal(TD3, *FAULTY, "--run-dir run --env-kwargs", flags)) and not Path("run").exists()


def test_the_offline_script_tries_a_step_before_it_trains():
    np.savez("data.npz", observations=np.zeros((9, 2)), actions=np.zeros(9), rewards=np.ones(9), terminals=np.ones(9))
    flags = "--dataset data.npz --env-id user_envs:Faulty-v0 --env-kwargs form=four --offline-steps 1e9"
    assert "four values" in refusal(O2O, SHORT[O2O], flags, "--eval-frequency 0") and not list(Path().glob("runs/*"))


def test_fractions_in_a_box_of_bytes_are_named_and_not_cast_away(capsys):
    call(TD3, *FAULTY, "--run-dir sound")
    call(TD3, *FAULTY, "--run-dir bytes --env-kwargs form=bytes")
    assert outcome("bytes") == outcome("sound") and capsys.readouterr().err.count("cannot hold") == 1


def test_an_array_that_info_reuses_is_read_when_it_is_given():
    call(TD3, *FAULTY, "--run-dir run")
    assert results("run")["score"] == pytest.approx(results("run")["mean_return"])


@pytest.mark.parametrize("form", ["grey", "unit"])
def test_grey_frames_and_colours_from_0_to_1_give_a_right_film(form):
    from moviepy import VideoFileClip

    call(TD3, *FAULTY, f"--total-timesteps 5 --capture-video --run-dir run --env-kwargs form={form}")
    with VideoFileClip("run/videos/step-5.mp4") as clip:
        np.testing.assert_allclose(clip.get_frame(0), np.full((32, 32, 3), 204), atol=3)

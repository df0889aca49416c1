"""Simulators and wrappers with the habits of real plants, under default flags."""

import importlib
import json
import shlex
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
from driving import (
    O2O,
    PPO,
    SAC,
    SHORT,
    TD3,
    call,
    last_json,
    model_path,
    refusal,
    results,
    run,
    saved_step,
    scalars,
    start,
    wait_until,
)

from utils.errors import UserError

DIAL = "--env-id plants:Dial-v0 --hidden-sizes 16 16 --gamma 0.5"
LEARNS = {
    TD3: f"{DIAL} --learning-starts 200 --total-timesteps 1500 --learning-rate 3e-3 --batch-size 64",
    SAC: f"{DIAL} --learning-starts 200 --total-timesteps 800 --policy-lr 3e-3 --q-lr 3e-3 --batch-size 64",
    PPO: f"{DIAL} --num-envs 8 --num-steps 16 --total-timesteps 8192 --learning-rate 1e-2",
}
BRIEF = "--hidden-sizes 8 --learning-starts 40 --batch-size 8 --total-timesteps 50 --run-dir run"


def flags_of(run_dir):
    return json.loads(Path(run_dir, "config.json").read_text())["args"]


def load_policy(script, path="run"):
    return importlib.import_module(script).load_policy(path)


@pytest.mark.slow
@pytest.mark.parametrize("script", LEARNS)
def test_physical_units_and_wild_readings_do_not_blind_the_policy(script):
    call(script, LEARNS[script], "--run-dir run --env-kwargs zero=50 wild={3:1e20,700:-1e20}", "--eval-episodes 30")
    assert np.median(results("run")["eval_returns"]) > -2.5  # a blind policy gets -5


@pytest.mark.parametrize(
    ("script", "flags", "standardizes"),
    [
        (TD3, "--env-id Pendulum-v1", False),
        (TD3, "--env-id Pendulum-v1 --wrappers plants:Hiss", True),
        (TD3, "--env-id plants:Dial-v0 --no-normalize-obs", False),
        (SAC, "--env-id Platform-v0", False),
        (SAC, "--env-id plants:Dial-v0", True),
    ],
)
def test_only_benchmarks_keep_their_own_units(script, flags, standardizes):
    call(script, BRIEF, flags, "--eval-episodes 0")
    call(script, "--resume --run-dir run --total-timesteps 52")
    assert flags_of("run")["normalize_obs"] is standardizes


def test_a_long_runs_mean_does_not_stall():
    from utils.normalize import Moments, observe

    moments = Moments(np.array(5e6), np.array([330.0]), np.array([4.0]))
    for _ in range(1000):
        moments = observe(moments, np.float32([[334]]))
    assert moments.mean == pytest.approx(330 + 4 * 1000 / 5_001_000, abs=1e-9)  # float32 stays at 330


def test_a_success_rate_is_the_share_of_episodes_that_succeeded():
    call(TD3, BRIEF, "--env-id plants:Lottery-v0 --eval-episodes 50")
    found, logged = results("run"), scalars("run")
    assert 0 < found["mean_return"] < 1
    for key in ("success", "is_success", "won"):
        assert found[key] == pytest.approx(found["mean_return"])
        assert logged[f"info/{key}"] == logged["charts/episodic_return"]


@pytest.mark.parametrize(("steps", "expected"), [(10_100, {"mean_return": 10_050}), (50, {"mean_return": 10_000})])
def test_evaluation_cuts_only_what_training_never_saw_end_and_says_so(steps, expected, capsys):
    shift = f"--env-id plants:Shift-v0 --env-kwargs length=10050 --total-timesteps {steps} --learning-starts {steps}"
    call(TD3, shift, "--hidden-sizes 8 --eval-episodes 1 --run-dir run")
    call(TD3, "--evaluate run")
    for found in (results("run"), last_json(capsys.readouterr().out)):
        assert found.items() >= expected.items() and found.get("cut_episodes") == (1 if steps == 50 else None)


def test_a_seed_fixes_the_run_of_an_env_that_reseeds():
    for run_dir, steps in (("a", 80), ("b", 55)):
        call(TD3, BRIEF, f"--env-id plants:OwnGenerator-v0 --run-dir {run_dir} --total-timesteps {steps}")
    call(TD3, "--resume --run-dir b --total-timesteps 80")
    assert model_path("a").read_bytes() == model_path("b").read_bytes()
    assert len({value for _, value in scalars("a")["charts/episodic_return"]}) == 8


@pytest.mark.parametrize("wrappers", ["", "--wrappers RecordEpisodeStatistics"])
def test_a_mask_method_is_obeyed(wrappers):
    call(SAC, BRIEF, "--env-id plants:Lanes-v0 --eval-episodes 30", wrappers)
    assert results("run")["trespass"] == 0 and not any(value for _, value in scalars("run")["info/trespass"])
    policy, obs = load_policy(SAC), np.ones(1, np.float32)
    for lane in range(4):
        policy.reset()
        assert policy(obs, info={"action_mask": np.arange(4) == lane}) == lane
    policy.reset()
    with pytest.raises(UserError, match="action_masks"):
        policy(obs, info={})


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (TD3, f"{BRIEF} --env-id plants:Dial-v0 --wrappers plants:Probing plants:Tare"),
        (SAC, f"{BRIEF} --env-id plants:Dial-v0 --wrappers plants:Ramp plants:Hiss"),
        (O2O, f"{SHORT[O2O]} --run-dir run --wrappers plants:Ramp"),
    ],
)
def test_a_wrapper_that_learns_is_refused_and_leaves_no_folder(script, flags):
    assert "gathers statistics" in refusal(script, flags) and not Path("run").exists()


def test_wrappers_that_only_add_noise_or_read_constants_train_and_load():
    call(
        TD3, BRIEF, "--env-id plants:Dial-v0 --env-kwargs zero=5 --wrappers plants:Calibrated plants:Hiss plants:Shaped"
    )
    assert abs(load_policy(TD3)(np.float32([5.2]))) <= 1


def test_a_wrapper_that_remembers_nothing_sees_only_the_runs_own_steps():
    call(TD3, BRIEF, "--env-id plants:Dial-v0 --wrappers plants:Journal --eval-episodes 0")
    assert len(Path("journal").read_text().splitlines()) == 50


def test_a_policy_that_would_play_blind_is_not_loaded():
    call(TD3, BRIEF, "--env-id plants:Dial-v0 --wrappers plants:Peek")
    with pytest.raises(UserError, match="Peek reads the simulator"):
        load_policy(TD3)


@pytest.mark.parametrize("script", [TD3, SAC])
def test_a_loaded_policy_raises_at_a_nan(script):
    call(script, BRIEF, "--env-id Pendulum-v1 --eval-episodes 0")
    for obs in ([0, np.nan, 0], [[0, 0, 0], [np.inf, 0, 0]]):
        with pytest.raises(UserError, match="the observation is"):
            load_policy(script)(np.float32(obs))


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "is_needed"), [("Reverse", True), ("Calibrated", True), ("Shaped", False)])
def test_a_file_that_needs_wrappers_is_written_only_if_asked_for(wrapper, is_needed):
    call(TD3, BRIEF, f"--env-id plants:Dial-v0 --wrappers plants:{wrapper}")
    export = "--evaluate run --export policy.onnx"
    if is_needed:
        assert wrapper in refusal(TD3, export) and not Path("policy.onnx").exists()
    call(TD3, export, "--export-without-wrappers" * is_needed)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("policy.onnx").metadata_props}
    assert metadata["wrappers_outside"] == [wrapper] * is_needed
    if not is_needed:
        obs = gym.make("plants:Dial-v0").reset(seed=0)[0]
        (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observations": obs[None]})
        np.testing.assert_allclose(action[0], load_policy(TD3)(obs), atol=1e-5)


def test_the_critics_value_is_logged_in_the_envs_unit():
    shift = "--env-id plants:Shift-v0 --gamma 0.5 --total-timesteps 500 --q-lr 1e-2 --alpha 1e-6 --no-autotune"
    call(SAC, BRIEF, shift, "--reward-scale 3 --updates-per-step 1 --tau 0.5 --eval-episodes 0")
    assert scalars("run")["charts/mean_value"][-1][1] == pytest.approx(2, abs=0.2)  # 1 / (1 - gamma)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--num-envs 2 --workers 2"])
def test_an_exception_saves_the_last_whole_step_and_shows_its_traceback(flags):
    Path("jam").write_text("raise 50")  # each episode has 11 readings
    output = run(TD3, BRIEF, "--env-id plants:Dial-v0 --total-timesteps 120", flags, code=1, cold=bool(flags))
    assert "Traceback" in output and "the integrator gave up" in output and saved_step("run") == (90 if flags else 45)
    Path("jam").unlink()
    _, _, *resume = shlex.split(next(line for line in output.splitlines() if "--resume" in line))
    call(TD3, resume, "--workers 1")
    with np.load("run/checkpoint.npz") as saved:
        assert len(saved["objects/buffer/columns/reward"]) == results("run")["global_step"] == 120


@pytest.mark.parametrize("script", [TD3, PPO])
def test_resuming_gets_past_a_simulator_that_fails_by_chance(script):
    flags = BRIEF if script == TD3 else "--num-envs 2 --num-steps 16 --hidden-sizes 8 --run-dir run"
    reached = []
    while not Path("run/results.json").exists():
        try:
            call(script, flags, "--env-id plants:Dial-v0 --env-kwargs failure_rate=0.03 --total-timesteps 160 --resume")
        except ArithmeticError:
            reached.append(saved_step("run"))
        assert len(reached) < 20
    assert len(reached) > 1 and reached == sorted(reached)
    assert len(results("run")["eval_returns"]) == 10 and results("run")["failed_episodes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "step"), [("", 45), ("--num-envs 2 --workers 2", 90), ("--eval-frequency 30", 30)])
def test_sigterm_saves_while_the_simulator_hangs(flags, step):
    Path("jam").write_text("hang 50")
    process = start(TD3, BRIEF, "--env-id plants:Dial-v0 --total-timesteps 120", flags, cold="workers" in flags)
    wait_until(Path("hanging").exists, process)
    process.send_signal(signal.SIGTERM)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 143 and saved_step("run") == step, output
    Path("jam").unlink()
    call(TD3, "--resume --run-dir run --workers 1")
    assert results("run")["global_step"] == 120


def test_extending_a_run_keeps_its_model_and_results(capsys):
    call(TD3, BRIEF, "--env-id plants:Dial-v0 --exp-name mine")
    model, first = model_path("run").read_bytes(), results("run")
    call(TD3, "--resume --run-dir run --total-timesteps 70")
    assert Path("run/mine.step-50.cleanrl_model").read_bytes() == model != model_path("run").read_bytes()
    assert json.loads(Path("run/results.step-50.json").read_text()) == first
    call(TD3, "--evaluate run/mine.step-50.cleanrl_model")
    assert last_json(capsys.readouterr().out)["returns"] == first["eval_returns"]

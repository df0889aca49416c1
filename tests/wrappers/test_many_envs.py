"""Many envs, in this process and in workers. The processes and the signals are real."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from driving import DRIFT, TD3, call, outcome, results, run, saved_step, scalars, start, wait_until
from gymnasium.spaces import Box

import td3_continuous_action_jax as td3
from utils.buffer import ReplayBuffer
from wrappers import Steps
from wrappers.vector import make_envs

MANY = DRIFT, "--num-envs 3 --env-kwargs randomness=global --wrappers user_envs:Obeys --total-timesteps 600"


def test_steps_count_over_all_envs_and_episodes_that_end_together_are_all_logged():
    call(TD3, DRIFT, "--num-envs 4 --learning-starts 42 --total-timesteps 103 --run-dir run")
    returns = scalars("run")["charts/episodic_return"]
    assert [step for step, _ in returns] == [28 * episode - late for episode in (1, 2, 3) for late in (3, 2, 1, 0)]
    assert len({value for _, value in returns}) == 12 and results("run")["global_step"] == 100
    assert np.load("run/checkpoint.npz")["state/critic_optimizer/0/count"] == 100 - 42


@pytest.mark.parametrize("seed", range(30))
def test_n_step_sums_follow_each_envs_own_episode_though_all_observations_are_alike(seed):
    rng = np.random.default_rng(seed)
    count, args = int(rng.integers(1, 5)), td3.Args(gamma=0.5, n_step=int(rng.integers(1, 5)))
    spaces = int(rng.integers(count, 40)), Box(0, 1, (1,)), Box(-1, 1, (1,))
    buffer, blank = ReplayBuffer(*spaces), np.zeros((count, 1), np.float32)
    rewards, (falls, cuts) = rng.normal(size=(20, count)), rng.random((2, 20, count)) < 0.15
    for t in range(20):
        buffer.add_steps(blank, blank, Steps(blank, rewards[t], falls[t], cuts[t], {}))
        if t == seed % 20:
            saved, buffer = buffer.state_dict(), ReplayBuffer(*spaces)
            buffer.load_state_dict(saved)

    kept = np.arange(20 * count)[-buffer.capacity :]
    batch = td3.look_ahead(buffer, buffer.take(kept % buffer.capacity), args, args.n_step)
    for row, target in zip(kept, batch.reward + args.gamma * (1 - batch.terminated) * 10, strict=True):  # Q' is 10
        (first, env), total = divmod(row, count), 0.0
        for k, t in enumerate(range(first, min(first + args.n_step, 20))):
            total += 0.5**k * rewards[t, env]
            if falls[t, env] or cuts[t, env]:
                break
        assert target == pytest.approx(total + 0.5 ** (k + 1) * 10 * (not falls[t, env]), abs=1e-5)


def test_the_envs_leave_the_scripts_own_global_draws_alone():
    envs = make_envs(td3.Args(env_id="user_envs:Drift-v0", env_kwargs=["randomness=global"], num_envs=3), td3.build_env)
    drawn = [(np.random.randn(), envs.step(np.zeros((3, 1))), envs.state_dict())[0] for _ in range(4)]
    assert drawn == np.random.RandomState(1).randn(4).tolist()


@pytest.mark.slow
def test_a_resume_with_workers_names_its_module_once_and_leaks_nothing():
    call(TD3, *MANY, "--total-timesteps 12 --run-dir run")
    output = run(TD3, "--resume --run-dir run --total-timesteps 24 --workers 2", cold=True)
    assert output.count("importing user_envs") == 1 and "leaked" not in output, output


def in_workers(*flags):
    """The run, held at a step with a checkpoint behind it, and all of its processes."""
    process = start(TD3, *MANY, "--workers 2 --checkpoint-frequency 30 --resume --run-dir run", *flags, process_group=0)
    reached = saved_step("run") if Path("run/checkpoint.npz").exists() else 0
    wait_until(lambda: Path("run/checkpoint.npz").exists() and saved_step("run") > reached, process)
    process.send_signal(signal.SIGSTOP)
    return process, psutil.Process(process.pid).children(recursive=True)


def ended(process, children):
    process.send_signal(signal.SIGCONT)
    output = process.communicate(timeout=120)[0]  # the workers hold the pipe too
    deadline = time.monotonic() + 30
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(children) >= 2
    return output


@pytest.mark.slow
def test_workers_change_nothing_however_the_run_is_stopped_and_none_is_left():
    call(TD3, *MANY, "--run-dir unbroken")

    process, children = in_workers()
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert "saved at step" in ended(process, children) and process.returncode == 130

    for order, said in (("raise", 'raise ZeroDivisionError("a bug in the simulator")'), ("die", "died (exit code 7")):
        process, children = in_workers()
        shutil.copy("run/checkpoint.npz", "exact")
        Path("order").write_text(order)
        output = ended(process, children)
        assert said in output and "the env failed: saved at step" in output and process.returncode == 1
        Path("order").unlink()
        shutil.copy("exact", "run/checkpoint.npz")  # or new episodes would start

    process, children = in_workers("--workers 3")
    Path("order").write_text("hang")
    process.send_signal(signal.SIGCONT)
    wait_until(Path("hanging").exists, process)
    process.kill()
    assert "warning: replay" not in ended(process, children)
    Path("order").unlink()

    call(TD3, "--resume --run-dir run --workers 1")
    assert outcome("run") == outcome("unbroken")

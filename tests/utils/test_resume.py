"""A stopped run ends as an unbroken one does. The processes and the signals are real."""

import os
import pty
import random
import resource
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest
from driving import (
    AS_SHIPPED,
    DRIFT,
    O2O,
    PPO,
    SAC,
    SHORT,
    TD3,
    call,
    edited_copy,
    imported,
    model_path,
    outcome,
    refusal,
    results,
    run,
    saved_step,
    start,
    wait_until,
)

from utils.events import read_curve

HOPPER = (
    "--env-id user_envs:Tripwire-v0 --env-kwargs inner=Hopper-v5 --total-timesteps 400 --learning-starts 100 "
    "--buffer-size 200 --batch-size 16 --normalize-obs --eval-episodes 2"
)


def tripwire(setting):
    return os.environ | {"TRIPWIRE": setting}


@pytest.mark.slow
def test_each_signal_saves_and_the_printed_command_continues_exactly():
    call(TD3, HOPPER, "--run-dir unbroken")
    first = start(TD3, HOPPER, "--run-dir", ["my run"], env=tripwire("SIGINT 37"))
    output = first.communicate()[0]
    assert (first.returncode, saved_step("my run")) == (128 + signal.SIGINT, 37)  # in warm-up

    # Then after learning has begun, twice after the buffer has wrapped, and in the final evaluation.
    for name in ("SIGTERM 100", "SIGUSR1 120", "SIGUSR2 100", "SIGHUP evaluation"):
        python, script, *flags = shlex.split(output.splitlines()[-1])
        output = run(Path(script), flags, env=tripwire(name), code=128 + getattr(signal, name.split()[0]))
        assert Path(python).samefile(sys.executable) and "warning" not in output
    assert saved_step("my run") == 400 and not Path("my run/results.json").exists()
    call(TD3, "--resume --run-dir", ["my run"])
    assert outcome("my run") == outcome("unbroken")


LONGER = {
    TD3: "--preset fast --total-timesteps 2500 --buffer-size 300 --hidden-sizes 16 --env-kwargs max_episode_steps=30",
    SAC: "--total-timesteps 1000 --buffer-size 300",
    PPO: "--total-timesteps 3200",
    O2O: "--total-timesteps 1100 --buffer-size 300 --env-kwargs max_episode_steps=30",
}


@pytest.mark.slow
@pytest.mark.parametrize("script", SHORT)
def test_stopped_and_killed_at_random_moments(script):
    flags = SHORT[script], LONGER[script], "--checkpoint-frequency 70 --eval-frequency 300 --resume --run-dir"
    call(script, *flags, "unbroken")
    moments, reached = random.Random(0), 0
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGINT):
        process = start(script, *flags, "broken")
        goal = reached + moments.randint(30, 130)
        wait_until(lambda goal=goal: (read_curve(Path("broken"), "charts/episodic_return").steps > goal).any(), process)
        time.sleep(moments.uniform(0, 0.05))
        process.send_signal(number)
        process.communicate()
        assert process.returncode != 0
        reached = read_curve(Path("broken"), "charts/episodic_return").steps.max()
    call(script, "--resume --run-dir broken")
    assert outcome("broken") == outcome("unbroken")
    assert model_path("broken").read_bytes() == model_path("unbroken").read_bytes()


@pytest.mark.slow
def test_a_resume_is_exact_with_xlas_optimisations_on():
    flags = SHORT[TD3], "--preset fast --learning-starts 100 --env-id user_envs:Tripwire-v0"
    flags += ("--env-kwargs inner=Pendulum-v1 --resume --run-dir",)
    run(TD3, *flags, "unbroken", env=os.environ | AS_SHIPPED, cold=True)
    run(TD3, *flags, "broken", env=tripwire("SIGTERM 205") | AS_SHIPPED, cold=True, code=143)
    run(TD3, *flags, "broken", env=os.environ | AS_SHIPPED, cold=True)
    assert outcome("broken") == outcome("unbroken")


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_leaves_the_previous_checkpoint():
    call(TD3, DRIFT, "--total-timesteps 300 --run-dir unbroken")
    process = start(TD3, DRIFT, "--total-timesteps 300 --checkpoint-frequency 1 --run-dir run", cold=True)
    wait_until(Path("run/checkpoint.npz").exists, process)

    def frozen_in_a_save():
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        return Path("run/checkpoint.npz.partial").exists() or process.send_signal(signal.SIGCONT)

    wait_until(frozen_in_a_save, process)
    process.kill()
    process.communicate()
    call(TD3, "--resume --run-dir run --checkpoint-frequency 0")
    assert outcome("run") == outcome("unbroken")


@pytest.mark.slow
def test_a_save_without_room_leaves_the_previous_checkpoint():
    call(TD3, DRIFT, "--run-dir run")
    before = Path("run/checkpoint.npz").read_bytes()

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    output = run(TD3, "--resume --run-dir run --total-timesteps 200", code=1, preexec_fn=little_room)
    assert output.splitlines()[-1].startswith("error: cannot write run/checkpoint.npz")
    assert Path("run/checkpoint.npz").read_bytes() == before


@pytest.mark.slow
def test_a_second_ctrl_c_quits_at_once_and_a_live_run_keeps_its_folder():
    process = start(TD3, HOPPER, "--run-dir run", env=tripwire("hang 5"))
    wait_until(Path("hanging").exists, process)
    assert "another process is training in run" in refusal(TD3, "--resume --run-dir run")
    process.send_signal(signal.SIGINT)
    time.sleep(0.5)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGINT


@pytest.mark.slow
def test_under_nohup_and_with_a_closed_pipe_the_run_goes_on():
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    process = start(TD3, HOPPER, "--run-dir run", env=tripwire("SIGHUP 50"), preexec_fn=nohup)
    process.stdout.close()
    assert process.wait(timeout=120) == 0
    assert results("run")["global_step"] == 400


@pytest.mark.slow
def test_a_terminal_shows_a_bar_and_closing_it_loses_nothing():
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    process = start(TD3, DRIFT, "--total-timesteps 1000000 --run-dir run", stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"step/s, return -" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=60) == 128 + signal.SIGHUP
    assert saved_step("run") > 0


@pytest.mark.parametrize("env", ["Drift-v0", "Drift-v0 --env-kwargs randomness=global", "SavesItself-v0"])
def test_a_larger_budget_extends_a_finished_run(env, capsys):
    call(TD3, DRIFT, f"--env-id user_envs:{env} --run-dir long")
    call(TD3, DRIFT, f"--env-id user_envs:{env} --run-dir run --total-timesteps 53")
    call(TD3, "--resume --run-dir run --total-timesteps 100")
    assert outcome("run")[:2] == outcome("long")[:2]
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(SystemExit) as stopped:
        call(TD3, "--resume --run-dir run")
    assert stopped.value.code == 0


def test_an_env_that_cannot_be_replayed_says_so(capsys):
    call(TD3, DRIFT, "--env-kwargs randomness=clock --run-dir run")
    call(TD3, "--resume --run-dir run --total-timesteps 120")
    assert "this resume is not exact" in capsys.readouterr().err


@pytest.mark.parametrize("script", SHORT)
@pytest.mark.slow
def test_evaluating_along_the_way_does_not_change_training(script, finished):
    call(script, SHORT[script], "--run-dir watched --eval-frequency 70 --checkpoint-frequency 90")
    assert outcome(finished(script))[:2] == outcome("watched")[:2]


@pytest.mark.parametrize(("fault", "step"), [("crash", 54), ("nan_reward", 54), ("huge_reward", 50)])
def test_a_fault_leaves_the_last_sound_step_that_is_known(fault, step):
    with pytest.raises((ZeroDivisionError, SystemExit)):
        call(TD3, DRIFT, f"--checkpoint-frequency 50 --run-dir run --env-kwargs fault={fault} fault_at=55")
    assert saved_step("run") == step


def test_what_cannot_be_resumed_is_refused_and_left_alone():
    call(TD3, DRIFT, "--run-dir run")
    checkpoint, config = Path("run/checkpoint.npz"), Path("run/config.json")
    whole, longer = checkpoint.read_bytes(), "--resume --run-dir run --total-timesteps 200"
    assert "already holds a run; add --resume" in refusal(TD3, DRIFT, "--run-dir run")
    assert "--gamma cannot change" in refusal(TD3, longer, "--gamma 0.5")
    assert "--env-kwargs cannot change" in refusal(TD3, longer, "--env-kwargs length=3")

    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
        checkpoint.write_bytes(damaged)
        assert "checkpoint.npz is damaged" in refusal(TD3, longer)
    checkpoint.write_bytes(whole)
    config.write_text(config.read_text().replace('"format_version": 3', '"format_version": 99'))
    assert "newer format 99" in refusal(TD3, longer)
    assert results("run")["global_step"] == 100


def test_an_edited_script_resumes_only_if_it_plays_the_model_as_before(capsys):
    call(TD3, DRIFT, "--run-dir run")
    longer = "--resume --run-dir run --total-timesteps 200"
    narrow = edited_copy(TD3, "narrow.py", ("nn.Dense(size)", "nn.Dense(size // 4)"))
    assert "its shape is (256,) there and (64,) here" in refusal(imported(narrow), longer)
    smooth = imported(edited_copy(TD3, "smooth.py", (", nn.relu)", ", nn.elu)")))
    for flags in ("--evaluate run", longer):
        assert "does not play run as it was trained" in refusal(smooth, flags)
    call(imported(edited_copy(TD3, "quiet.py", ("every=100", "every=200"))), longer)
    assert "differs from the run's own copy" in capsys.readouterr().out
    assert sorted(path.name for path in Path("run").glob("*.py")) == ["quiet.v2-from-step-100.py", f"{TD3}.py"]


@pytest.mark.slow
def test_a_nan_while_metrics_are_yet_to_be_written_gives_one_line():
    said = refusal(SAC, SHORT[SAC], "--num-envs 8 --policy-lr 1e30")
    assert "is nan" in said

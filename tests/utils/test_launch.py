import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import submitit  # noqa: F401  (its import closes logging's handlers, which under capsys would close pytest's own stream)
from driving import ROOT, SHORT, TD3, call, edited_copy, outcome, refusal, wait_until, words

from onefile_tools.commands import script_at
from onefile_tools.launch.local import Local
from utils.events import read_curve

LAUNCH, LONG = (
    "onefile_tools.launch",
    (SHORT[TD3].replace("--env-id Pendulum-v1", ""), "--total-timesteps 2500 --hidden-sizes 16"),
)

# The least that rl-launch asks of a script. It notes how it was started, and fails for seeds 13 and 14.
TINY = """
import json, os, pathlib, sys
run_dir = pathlib.Path(sys.argv[sys.argv.index("--run-dir") + 1])
if "13" in sys.argv:
    sys.exit("an unlucky seed")
run_dir.mkdir()
(run_dir / "results.json").write_text(json.dumps([sys.argv[1:], sorted(os.sched_getaffinity(0))]))
(run_dir / "variables").write_text(json.dumps(dict(os.environ)))
pathlib.Path("tiny.py").write_text("an edit that reaches no queued job")
sys.exit("14" in sys.argv and "a failed upload")
"""


def launch(*flags):
    Path("tiny.py").write_text(TINY)
    call(LAUNCH, "tiny.py --out out", *flags)


def started():
    return {path.parent: json.loads(path.read_text()) for path in sorted(Path("out").rglob("results.json"))}


def start_launcher(*flags):
    command = [sys.executable, "-m", LAUNCH, ROOT / f"{TD3}.py", *words("--env-ids Pendulum-v1 --out out", *flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0)


def held_in_training(count, launcher):
    """The scripts, each suspended once it trains. On a busy machine, one might otherwise end before the next begins."""
    held = set()

    def hold():
        for process in set(psutil.Process(launcher.pid).children(recursive=True)) - held:
            with suppress(psutil.NoSuchProcess):
                run_dir = dict(pairwise(process.cmdline())).get("--run-dir")
                if run_dir and len(read_curve(Path(run_dir), "charts/SPS").steps) > 1:
                    process.suspend()
                    if all(psutil.Process(thread.id).status() == "stopped" for thread in process.threads()):
                        held.add(process)  # any sooner, and a thread could still take the next signal
        return len(held) == count

    wait_until(hold, launcher)
    return held


def has_pending_signal(process):
    return not re.search(r"ShdPnd:\s*0+\n", Path(f"/proc/{process.pid}/status").read_text())


def test_the_grid_is_crossed_and_flags_arrive_as_they_are():
    awkward = "a b; $(touch pwned) 'c'"
    launch("--env-ids a/B-v0 a:B-v0 --seeds 1 2 2 --grid tau=0.1,0.2 --grid sizes=[4,4],8 -- --note", [awkward])
    runs = started()
    assert len(runs) == 16 and len({path.parent for path in runs}) == 4 and not Path("pwned").exists()
    flags = [dict(zip(argv[::2], argv[1::2], strict=False)) for argv, _ in runs.values()]
    assert {run["--note"] for run in flags} == {awkward} and {run["--sizes"] for run in flags} == {"[4,4]", "8"}
    shares = {tuple(cores) for _, cores in runs.values()}
    assert {core for share in shares for core in share} == os.sched_getaffinity(0)
    assert sum(map(len, shares)) == len(os.sched_getaffinity(0))  # no two runs at once share a core


def test_a_lone_run_gets_one_core_too_and_its_flags_in_their_order():
    launch("--grid discount=0.9 -- --gamma 0.5 --symmetric --no-symmetric")
    ((argv, cores),) = started().values()
    assert " ".join(argv).startswith("--gamma 0.5 --symmetric --no-symmetric --discount 0.9") and len(cores) == 1


def test_again_it_skips_what_is_finished_and_any_change_is_a_new_variant(capsys):
    launch("-- --tau 0.1 --batch-size 8")
    launch("--seeds 1 2 -- --batch_size=8 --tau 0.1")
    launch("--seeds 1 2 --grid tau=0.1 -- --batch-size 8")
    assert "2 runs, of which 1 are finished" in capsys.readouterr().out and len(started()) == 2
    launch("-- --tau 0.2 --batch-size 8")
    Path("tiny.py").write_text(TINY + "# changed")
    call(LAUNCH, "tiny.py --out out -- --tau 0.2 --batch-size 8")
    assert len({path.parent for path in started()}) == 3


@pytest.mark.parametrize("where", ["", pytest.param("--slurm --executor local", marks=pytest.mark.slow)])
def test_one_failed_run_does_not_stop_the_rest(where, capsys):
    with pytest.raises(SystemExit, match="2 of 3 runs failed"):
        launch("--seeds 13 1 14", where)
    assert "seed13.log: an unlucky seed" in capsys.readouterr().out and len(started()) == 2


def test_a_dry_run_prints_the_commands_and_writes_nothing(capsys):
    launch("--seeds 1 2 --dry-run -- --note", ["a b"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert [command[2:6] for command in commands] == [["--note", "a b", "--seed", seed] for seed in "12"]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("absent.py --out out", "no script at absent.py"),
        ("mine.py", "--out"),
        ("mine.py --out out --tau 0.1", "go after --"),
        ("mine.py --out out -- --seed 3", "use --seeds"),
        ("mine.py --out out --grid tau", "FLAG=VALUE"),
        ("mine.py --out out --grid tau=1,0 -- --tau 1", "given twice"),
        ("mine.py --out out --grid cuda=1,0 -- --no-cuda", "given twice"),
        ("mine.py --out out --gpus 1", "needs --slurm"),
        ("mine.py --out out --qos long", "needs --slurm"),
        ("mine.py --out out --slurm --sbatch time=3", "use --time"),
        ("mine.py --out out --slurm --sbatch A=lab", "long options"),
        ("mine.py --out out --trials 3", "needs --sweep"),
        ("mine.py --out /dev/null/out", "cannot write"),
    ],
)
def test_refusals(flags, said):
    edited_copy(TD3, "mine.py")
    assert said in refusal(LAUNCH, flags) and not Path("out").exists()


def test_runs_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    launch("--seeds 1 2 3 4 --jobs 4")
    seen = [json.loads((run / "variables").read_text())["CUDA_VISIBLE_DEVICES"] for run in started()]
    assert sorted(seen) == ["3", "3", "5", "5"]


@pytest.mark.parametrize(("gpus", "jobs", "slots"), [("", None, 16), ("0", None, 2), ("0,1,2", None, 6), ("0", 5, 5)])
def test_the_gpus_bound_the_runs_at_once(gpus, jobs, slots, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr("onefile_tools.launch.local.usable_cores", lambda: list(range(16)))
    assert len(Local(jobs).free) == slots


def test_a_script_takes_no_gpu_memory_in_advance_whoever_starts_it(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    refusal(TD3, "--no-such-flag")
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


# It notes each start, and ends once there is a file "go". On SIGTERM it "saves".
PATIENT = """
import pathlib, signal, sys, time
run_dir = pathlib.Path(sys.argv[sys.argv.index("--run-dir") + 1])
signal.signal(signal.SIGTERM, lambda *_: sys.exit((run_dir / "saved").touch() or 143))
run_dir.mkdir(exist_ok=True)
with open("starts", "a") as starts:
    print(run_dir.name, file=starts)
for _ in range(6000):
    if pathlib.Path("go").exists():
        sys.exit((run_dir / "results.json").touch())
    time.sleep(0.02)
"""


def launcher_of_patient_runs():
    command = [sys.executable, "-m", LAUNCH, *words("patient.py --out out --seeds 1 2 3 --jobs 2")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def starts():
    return sorted(Path("starts").read_text().split()) if Path("starts").exists() else []


@pytest.mark.parametrize("first_is", ["killed", "alive"])
def test_a_second_launcher_waits_for_the_first_ones_runs_and_starts_none_twice(first_is):
    Path("patient.py").write_text(PATIENT)
    first = launcher_of_patient_runs()
    wait_until(lambda: len(starts()) == 2, first)
    if first_is == "killed":
        first.kill()
    second = launcher_of_patient_runs()
    assert sum("another launcher" in second.stdout.readline() for _ in range(3)) == 2
    Path("go").touch()
    assert second.wait(60) == 0 and first.wait(60) == (0 if first_is == "alive" else -signal.SIGKILL)
    assert starts() == [f"run__seed{seed}" for seed in (1, 2, 3)]


@pytest.mark.parametrize("first_is", ["killed", "alive"])
def test_ctrl_c_in_a_second_launcher_stops_only_runs_whose_launcher_is_gone(first_is):
    Path("patient.py").write_text(PATIENT)
    first = launcher_of_patient_runs()
    wait_until(lambda: len(starts()) == 2, first)
    if first_is == "killed":
        first.kill()
        first.wait()
    second = launcher_of_patient_runs()
    assert sum("another launcher" in second.stdout.readline() for _ in range(3)) == 2
    second.send_signal(signal.SIGINT)
    assert second.wait(60) == 130 and len(list(Path("out").rglob("saved"))) == 2 * (first_is == "killed")
    Path("go").touch()
    assert first.wait(60) == (0 if first_is == "alive" else -signal.SIGKILL)


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_the_same_command_continues_exactly():
    launcher = start_launcher("--seeds 1 2 --jobs 2 --", *LONG)
    scripts = held_in_training(2, launcher)
    os.killpg(launcher.pid, signal.SIGINT)
    for script in scripts:
        wait_until(lambda script=script: has_pending_signal(script), launcher)
    for script in scripts:
        script.resume()
    launcher.communicate()
    assert launcher.returncode == 130 and not any(script.is_running() for script in scripts)
    assert len(list(Path("out").rglob("checkpoint.npz"))) == 2 and not started()

    assert start_launcher("--seeds 1 2 --", *LONG).wait() == 0
    assert start_launcher("--seeds 2 --out unbroken --", *LONG).wait() == 0
    assert outcome(next(Path("out").glob("*/*seed2"))) == outcome(next(Path("unbroken").glob("*/*seed2")))


@pytest.mark.slow
@pytest.mark.parametrize("signalled", ["the task, as under proctrack/cgroup", "every process"])
def test_a_preempted_job_saves_requeues_and_continues_exactly(signalled):
    launcher = start_launcher("--slurm --executor local --", *LONG)
    held_in_training(1, launcher)
    _controller, task, script = psutil.Process(launcher.pid).children(recursive=True)
    for process in (script, task) if signalled == "every process" else (task,):
        process.terminate()
    wait_until(lambda: has_pending_signal(script), launcher, seconds=60)
    script.resume()
    script.wait(120)
    task.send_signal(signal.SIGUSR2)
    assert launcher.wait() == 0

    (run_dir,) = Path("out").glob("*/*seed1")
    assert "resuming" in Path(f"{run_dir}.log").read_text()
    call(TD3, *LONG, "--env-id Pendulum-v1 --run-dir unbroken")
    assert outcome(run_dir) == outcome("unbroken")


def test_the_projects_scripts_are_found_by_name_from_any_folder():
    assert script_at(Path(f"{TD3}.py")) == ROOT / f"{TD3}.py"
    Path(f"{TD3}.py").write_text("the user's own comes first")
    assert script_at(Path(f"{TD3}.py")) == Path(f"{TD3}.py")


def test_a_launchs_runs_share_one_cache_of_compiled_code_which_goes_with_it(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    Path("tiny.py").write_text(TINY)
    command = [sys.executable, "-m", LAUNCH, *words("tiny.py --seeds 1 2 --out out")]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    first, second = (json.loads(file.read_text())["JAX_COMPILATION_CACHE_DIR"] for file in Path().rglob("variables"))
    assert first == second and not Path(first).exists()

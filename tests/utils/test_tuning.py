"""rl-launch --sweep, with the real Optuna."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from driving import ROOT, SHORT, TD3, call, refusal, results, wait_until, words

from onefile_tools.launch.sweep_file import read_sweep

LAUNCH = "onefile_tools.launch", "--sweep sweep.yaml --jobs 2"

# Its score is -(x - 0.7)^2. Past x = 1 it fails. With a file "hold", it waits at mid-run; so does any x below 0.
HILL = """
import json, pathlib, sys, time
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.compat.proto.event_pb2 import Event
flags = dict(word[2:].split("=") for word in sys.argv[1:] if "=" in word)
run_dir, x = pathlib.Path(sys.argv[-2]), float(flags.get("x", 0))
if x > 1:
    sys.exit("x is too large")
run_dir.mkdir(exist_ok=True)
(run_dir / "config.partial").write_text(json.dumps({"args": flags | {"total_timesteps": 10}}))
(run_dir / "config.partial").rename(run_dir / "config.json")
with open(run_dir / "events.out.tfevents.1", "wb", buffering=0) as log:
    for step in range(1, 11):
        event = Event(step=step, summary={"value": [{"tag": "eval/height", "simple_value": -((x - 0.7) ** 2)}]})
        RecordWriter(log).write(event.SerializeToString())
        for _ in range(3000 * (step == 5)):
            if x >= 0 and not pathlib.Path("hold").exists():
                break
            time.sleep(0.02)
(run_dir / "results.json").write_text(json.dumps({"global_step": 10}))
"""


def write_sweep(x=None, **changes):
    Path("hill.py").write_text(HILL)
    parameters = {"x": x or {"min": 0.0, "max": 1.0}, "seed": {"values": [1, 2]}, "colour": {"value": "dark red"}}
    sweep = {"program": "hill.py", "method": "bayes", "metric": {"name": "eval/height", "goal": "maximize"}}
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | {"parameters": parameters} | changes))
    return Path("sweep.yaml")


def flags_of(pattern):
    paths = Path("runs/sweep").glob(f"*/{pattern}/config.json")
    return {path.parent.name: json.loads(path.read_text())["args"] for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["", "--slurm --executor local"])
def test_the_best_trial_runs_on_fresh_seeds_beside_the_defaults(where, capsys):
    write_sweep()
    call(*LAUNCH, "--trials 4", where)
    *_, best_line, defaults_line, command = capsys.readouterr().out.splitlines()
    trials = flags_of("trial*")
    best = min((flags["x"] for flags in trials.values()), key=lambda x: abs(float(x) - 0.7))
    assert len({flags["x"] for flags in trials.values()}) == 4
    assert sorted(flags["seed"] for flags in trials.values()) == ["1", "1", "2", "2"]
    fresh = {(flags.get("x"), flags["seed"]) for flags in flags_of("fresh/*").values()}
    assert fresh == {(x, seed) for x in (best, None) for seed in ("1001", "1002", "1003")}
    assert float(best_line.split()[2]) == pytest.approx(-((float(best) - 0.7) ** 2), rel=1e-3)
    assert defaults_line.split()[:2] == ["defaults", "-0.49"]
    assert shlex.split(command) == ["python", "hill.py", f"--x={best}", "--colour=dark red"]


@pytest.mark.slow
def test_hopeless_trials_stop_early_and_failed_ones_do_not_stop_the_sweep(capsys):
    write_sweep({"values": [0.7, 0.6, -5, 2], "probabilities": [0.4, 0.3, 0.2, 0.1]}, method="random")
    Path("hill.py").write_text(HILL.replace("if x >= 0 and", "if (x >= 0 or int(run_dir.name[5:]) < 9) and"))
    call(*LAUNCH, "--trials 20")
    said = capsys.readouterr().out
    late = [name for name, flags in flags_of("trial*").items() if flags["x"] == "-5" and int(name[5:]) >= 9]
    assert late and all(f"trial {name[5:]}: stopped early" in said for name in late)
    assert not any(list(Path("runs/sweep").glob(f"*/{name}/results.json")) for name in late)
    assert "x is too large" in said and said.splitlines()[-1].startswith("python hill.py --x=0.7")


@pytest.mark.slow
def test_after_ctrl_c_it_continues_its_trials_and_a_larger_budget_draws_new_ones(capsys):
    write_sweep()
    Path("hold").touch()
    launcher = subprocess.Popen(
        [sys.executable, "-m", *words(*LAUNCH, "--trials 2")], stdout=subprocess.PIPE, text=True
    )
    wait_until(lambda: len(flags_of("trial*")) == 2, launcher)
    assert "another rl-launch" in refusal(*LAUNCH, "--trials 2")
    launcher.send_signal(signal.SIGINT)
    assert "the same command continues" in launcher.communicate()[0] and launcher.returncode == 130
    begun = flags_of("trial*")
    Path("hold").unlink()
    call(*LAUNCH, "--trials 4")
    assert (
        begun.items() <= flags_of("trial*").items() and len({flags["x"] for flags in flags_of("trial*").values()}) == 4
    )
    assert len(re.findall(r"trial \d: -", capsys.readouterr().out)) == 4


@pytest.mark.slow
def test_a_grid_runs_each_point_on_each_seed_and_may_minimize(capsys):
    write_sweep({"values": [0.1, 0.7]}, method="grid", metric={"name": "eval/height", "goal": "minimize"})
    call(*LAUNCH)
    points = sorted((flags["x"], flags["seed"]) for flags in flags_of("trial*").values())
    assert points == [(x, seed) for x in ("0.1", "0.7") for seed in "12"]
    assert "--x=0.1" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
def test_flags_that_fail_on_a_seed_neither_win_nor_block_the_sweep(capsys):
    write_sweep({"values": [9, 0.7, 0.5]}, method="grid")
    Path("hill.py").write_text(HILL.replace("if x > 1:", "if x > 1 or (x, flags['seed']) == (0.7, '2'):"))
    call(*LAUNCH)
    assert "--x=0.5" in capsys.readouterr().out.splitlines()[-1]


def test_grids_and_seed_ranges_have_wandbs_values():
    rules = {"x": {"distribution": "q_uniform", "min": 0.1, "max": 0.85, "q": 0.25}, "n": {"min": 1, "max": 30}}
    sweep = read_sweep(write_sweep(method="grid", parameters=rules | {"seed": {"min": 1, "max": 50}}), [])
    assert sweep.space == {"--n": list(map(str, range(1, 31))), "--x": ["0.1", "0.35", "0.6"]}
    assert sweep.seeds == read_sweep(write_sweep(parameters=rules | {"seed": {"min": 1, "max": 50}}), []).seeds
    assert sweep.seeds == list(range(1, 51))
    weighted = {"values": [42, 7], "probabilities": [0.9, 0.1]}
    assert read_sweep(write_sweep(parameters=rules | {"seed": weighted}), []).seeds == [42, 7]


@pytest.mark.slow
def test_a_commands_variables_and_first_words_count_and_a_kill_does_not_stop_a_sweep_for_good(monkeypatch):
    monkeypatch.setenv("SHADE", "pale blue")
    monkeypatch.setattr("onefile_tools.launch.tuning.FRESH_SEEDS", 1)
    write_sweep(command=["${env}", "GL=egl", "python", "-O", "${program}", "--shade=${envvar:SHADE}", "${args}"])
    Path("hill.py").write_text(f"import os\nif __debug__ or os.environ['GL'] != 'egl': exit(1)\n{HILL}")
    call(*LAUNCH, "--trials 2")
    (journal,) = Path("runs/sweep").glob("*/journal.log")
    journal.write_bytes(journal.read_bytes()[:-20])
    journal.with_suffix(".log.lock").symlink_to(journal)  # as Optuna makes it, so that it points nowhere
    call(*LAUNCH, "--trials 3")
    assert [flags["shade"] for flags in flags_of("trial*").values()] == ["pale blue"] * 3


def test_a_narrow_range_keeps_its_digits_and_its_ends():
    axis = read_sweep(write_sweep({"min": 0.999, "max": 0.99999}), []).space["--x"]
    values = [float(axis(u)) for u in np.linspace(0, 1, 101)]
    assert len(set(values)) == 101 and (min(values), max(values)) == (0.999, 0.99999)


def test_a_sweep_that_cannot_work_stops_soon_and_spends_no_trial(capsys):
    write_sweep({"min": 2.0, "max": 3.0})
    for _ in range(2):
        assert "none has succeeded: x is too large" in refusal(*LAUNCH, "--trials 100")
        assert "of which 0 are done" in capsys.readouterr().out
    write_sweep(metric={"name": "eval/hieght", "goal": "maximize"})
    assert "ended with no eval/hieght" in refusal(*LAUNCH, "--trials 100")


@pytest.mark.slow
def test_a_shipped_sweep_tunes_its_script_and_the_command_repeats_the_best_run(capsys, monkeypatch):
    monkeypatch.setattr("onefile_tools.launch.tuning.FRESH_SEEDS", 1)
    sweep = ["--sweep", ROOT / "sweeps/td3.yaml"]
    call(LAUNCH[0], ROOT / f"{TD3}.py", sweep, "--trials 1 --jobs 2 --", SHORT[TD3], "--hidden-sizes 16")
    call(TD3, shlex.split(capsys.readouterr().out.splitlines()[-1])[2:], "--seed 1001 --run-dir again")
    (best,) = Path("runs/td3").glob("*/fresh/trial0__seed1001")
    assert results("again")["eval_returns"] == results(best)["eval_returns"]


@pytest.mark.parametrize(
    ("rule", "quartiles"),
    [
        ({"min": 0, "max": 399}, [100, 200, 300]),
        ({"min": "1e-4", "max": 1, "distribution": "log_uniform_values"}, [1e-3, 1e-2, 1e-1]),
        ({"min": 0, "max": 4, "distribution": "log_uniform"}, np.exp([1, 2, 3])),
        ({"min": 0, "max": 4, "distribution": "inv_log_uniform"}, np.exp([-1, -2, -3])),
        ({"min": 10, "max": 1000, "q": 10, "distribution": "q_log_uniform_values"}, [30, 100, 320]),
        ({"mu": 5, "sigma": 2, "distribution": "normal"}, [3.651, 5, 6.349]),
        ({"values": [1, 2], "probabilities": [0.6, 0.4]}, [1, 1, 2]),
    ],
)
def test_distributions_have_wandbs_meanings(rule, quartiles):
    axis = read_sweep(write_sweep(rule), []).space["--x"]
    assert [float(axis(u)) for u in (0.25, 0.5, 0.75)] == pytest.approx(quartiles, rel=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/*.yaml")), ids=lambda path: path.stem)
def test_a_file_saved_on_windows_is_the_same_sweep(path, encoding):
    Path("sweep.yaml").write_text(path.read_text(), encoding, newline="\r\n")
    assert read_sweep(Path("sweep.yaml"), []).identity == read_sweep(path, []).identity


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        ({}, "", "--trials"),
        ({}, "--seeds 1 2", "does not go with --sweep"),
        ({}, "-- --x 3", "nothing to tune"),
        ({}, "-- --seed 3", "sets --seed itself"),
        ({"method": "grid"}, "", "needs a list of values for --x"),
        ({"metric": None}, "", "metric needs a name"),
        ({"metric": {"name": "eval/height"}}, "", "add the line `goal: maximize`"),
        ({"command": ["${program}", "--x=${envvar:NOT_SET}"]}, "", "NOT_SET, which is not set"),
        ({"command": ["python", "-m", "${program}"]}, "", "not after -m"),
        ({"command": ["no-such-runner", "${program}"]}, "", "no-such-runner, which is not installed"),
        ({"method": "grid", "x": {"min": 0, "max": 10**9}}, "", "1,000,000,001 values"),
        ({"paramters": {}}, "", "did you mean parameters?"),
        ({"x": {"min": 1, "max": 0}}, "", "min <= max"),
        ({"x": {"min": 0, "max": 1, "distribution": "log_uniform_values"}}, "", "above 0"),
        ({"x": {"values": "1, 2"}}, "", "must be a list"),
        ({"parameters": {"env_id": {"values": ["A-v0", "B-v0"]}}}, "", "easiest env"),
    ],
)
def test_refusals(changes, flags, said):
    write_sweep(**changes)
    assert said in refusal(*LAUNCH, flags) and not Path("runs").exists()

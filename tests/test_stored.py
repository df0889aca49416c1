"""What each release stored still opens: its runs and models, and of format 2 a sweep and datasets.

`returns.json` has each run's flags, and the returns that the release itself measured. Only commands and files are used.
"""

import importlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from driving import O2O, PPO, ROOT, TD3, call, contents, last_json, model_path, needs_star, results, scalars

RELEASE = ROOT / "tests/data/release-2"
STORED = json.loads((RELEASE / "returns.json").read_text())
RUNS = [pytest.param(name, marks=[needs_star] * (name == "ppo_star")) for name in STORED]
OWN_CODE = ("td3_tank", "sac_masked", "sac_lanes")  # a later release may give such an env other episodes
NAMES = ("observation_names", "action_names")
FIRST = ROOT / "tests/data/release-1"
FIRST_STORED = json.loads((FIRST / "returns.json").read_text())
FIRST_RUNS = [pytest.param(name, marks=[needs_star] * (name == PPO)) for name in FIRST_STORED]


@pytest.fixture(autouse=True)
def stored(in_an_empty_folder, monkeypatch):
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
    monkeypatch.setattr("evals.value.UPDATES", 10)


def evaluated(name, capsys, *flags):
    call(STORED[name]["script"], STORED[name]["playing"], "--evaluate", *flags)
    return last_json(capsys.readouterr().out)["returns"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_a_finished_one_and_its_lone_model_evaluate_as_they_did(name, capsys):
    expected = STORED[name]
    lone = shutil.copy(model_path(f"finished/{name}"), "lone"), "--eval-episodes", len(expected["finished"])
    for flags, kind in (([f"stopped/{name}"], "stopped"), ([f"finished/{name}"], "finished"), (lone, "finished")):
        assert evaluated(name, capsys, *flags) == pytest.approx(expected[kind], rel=1e-4, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_whole_with_the_flags_that_it_had(name, capsys):
    run_dir = Path("stopped", name)
    had, logged = json.loads((run_dir / "config.json").read_text())["args"], scalars(run_dir)
    call(STORED[name]["script"], "--resume --run-dir", run_dir)
    printed = capsys.readouterr()
    assert f"from step {STORED[name]['stopped_at']}" in printed.out and "exact" not in printed.err
    has = json.loads((run_dir / "config.json").read_text())["args"]
    if name == "offline_imported":  # its names were arguments of the env that stood in, and are flags now
        has["env_kwargs"] += [f"{key}={json.dumps(has[key], separators=(',', ':'))}" for key in NAMES]
    assert had.items() <= has.items()
    assert results(run_dir)["global_step"] == STORED[name]["global_step"]
    assert {tag: scalars(run_dir)[tag][: len(rows)] for tag, rows in logged.items()} == logged
    if name not in OWN_CODE:  # another CPU rounds differently
        rel = 0.05 if STORED[name]["script"] == TD3 else 5e-3  # its update now comes before the step, not after
        assert evaluated(name, capsys, run_dir) == pytest.approx(STORED[name]["finished"], rel=rel, abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["td3_fast", "td3_tank", "sac_platform", "ppo_pendulum", "offline_recorded"])
def test_a_finished_run_is_extended_and_starts_another(name):
    script, run_dir = STORED[name]["script"], Path("finished", name)
    small = "--num-envs 2 --num-steps 8" if name == "ppo_pendulum" else "--batch-size 4"
    call(script, "--init-from", run_dir, small, "--total-timesteps 16 --eval-episodes 1 --run-dir child")
    call(script, "--resume --total-timesteps 384 --run-dir", run_dir)
    parent, child = (json.loads(Path(path, "config.json").read_text())["args"] for path in (run_dir, "child"))
    assert results(run_dir)["total_timesteps"] == 384 and results("child")["global_step"] == 16
    assert parent["normalize_obs"] == child["normalize_obs"] == (name != "td3_tank")
    if name == "td3_fast":
        assert np.load("child/checkpoint.npz")["state/value_limit"] > 100


def test_the_best_model_and_the_offline_result_load():
    for script, path in (TD3, "td3_fast/best"), (O2O, "offline_recorded/offline_result"):
        policy = importlib.import_module(script).load_policy(f"finished/{path}.cleanrl_model")
        assert abs(policy(np.float32([1, 0, 0])).item()) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "transitions"), [("offline_recorded", 120), ("offline_imported", 299)])
def test_a_dataset_trains_a_new_run(name, transitions, capsys):
    call(O2O, STORED[name]["flags"], "--run-dir run")
    assert f"{transitions} transitions" in capsys.readouterr().out
    assert results("run")["global_step"] == STORED[name]["global_step"]


def test_a_sweep_keeps_its_trials_and_is_reported(capsys):
    (script,) = Path("sweep").glob(f"*/{TD3}.py")
    trials = contents(script.parent / "trial0")
    call("onefile_tools.launch", shutil.copy(script, "."), "--sweep sweep.yaml --trials 2 --out sweep")
    printed = capsys.readouterr().out
    assert "2 trials, of which 2 are done" in printed and "started" not in printed
    assert "-45.19" in printed and contents(script.parent / "trial0") == trials
    call("onefile_tools.report", "sweep finished --out report --metric eval/mean_return")
    assert len(Path("report/scores.csv").read_text().splitlines()) == 1 + 8 + 8


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_RUNS)
def test_a_run_of_format_1_evaluates_as_it_did_and_resumes_to_the_same_end(name, capsys):
    stored, run_dir = FIRST_STORED[name], shutil.copytree(FIRST / "runs" / name, "run")
    before = scalars(run_dir)["charts/episodic_return"]
    call(stored["script"], "--evaluate run")
    assert last_json(capsys.readouterr().out)["returns"] == pytest.approx(stored["stopped"], rel=1e-4, abs=1e-6)
    call(stored["script"], "--resume --run-dir run", ["--dataset", FIRST / "pendulum.npz"] * (name == O2O))
    assert "warning" not in capsys.readouterr().err.replace("warning: this run began on", "")
    assert results("run")["eval_returns"] == pytest.approx(stored["finished"], rel=5e-3, abs=2e-6)
    assert results("run")["global_step"] == stored["global_step"]
    assert scalars("run")["charts/episodic_return"][: len(before)] == before

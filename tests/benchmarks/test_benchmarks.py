"""`python -m benchmarks`: what it measures, that it resumes, and that the published page is its raw numbers'."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from driving import ROOT

from benchmarks import __main__ as command
from benchmarks import measure, page, store
from benchmarks.peers import td3 as rival
from benchmarks.peers.cleanrl import OldEndings
from benchmarks.plan import JOBS, Job
from utils.events import read_curve
from utils.machine import usable_cores

RAW = store.read(store.RAW)
LOGS = """
import pathlib, time
from utils.events import EventLog
(run_dir := pathlib.Path("runs/x")).mkdir(parents=True)
log = EventLog(run_dir, 0, {})
"""


def test_the_page_is_what_the_raw_numbers_give():
    published = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert published == page.text(RAW) and len(published.splitlines()) <= 200


def test_each_raw_number_is_of_a_command_in_the_plan():
    assert {name: entry["command"] for name, entry in RAW.items()} == {name: JOBS[name].command for name in RAW}


def test_a_cell_has_the_median_and_each_seed_or_else_a_dash():
    raw = page.Raw({f"fast/Hopper-v4/{seed}": {"last": last} for seed, last in ((53, 9), (51, 1), (52, 2))})
    assert raw.each("fast/Hopper-v4/*", "last") == "**2** (1, 2, 9)" and raw.each("fast/Ant-v4/*", "last") == "-"


def test_cleanrls_minutes_leave_out_its_start_and_its_warm_up():
    curve = [[0.1, 20, 0], [0.2, 24_000, 0], [1, 30_000, 0], [2, 49_000, 0], [3, 69_000, 0]]
    assert page.cleanrl_minutes(page.Raw({"race/Hopper-v4/CleanRL": {"curve": curve}}), "Hopper-v4") == 50


def test_names_choose_parts_and_only_a_name_runs_the_gpus():
    assert command.chosen(("sparse/51", "crossq")) == ["sparse/51", "crossq/HalfCheetah-v4", "crossq/Walker2d-v4"]
    assert set(JOBS) - set(command.chosen(())) == set(command.chosen(("gpu",)))
    with pytest.raises(SystemExit, match="no measurement fas; the parts are fast, "):
        command.chosen(("fas",))


@pytest.mark.slow
def test_a_run_is_stopped_at_its_time_and_scored_by_its_last_fifty_episodes():
    code = LOGS + "for step in range(80): log.scalars(step, {'charts/episodic_return': step})\nwhile True: pass"
    numbers = measure.training(["-c", code], usable_cores()[:1], ROOT, minutes=0.1)
    assert (numbers["last"], numbers["steps"]) == (54.5, 79) and numbers["minutes"] >= 0.1


@pytest.mark.slow
def test_a_rate_leaves_out_the_start():
    code = LOGS + "for step, time.time in enumerate(map(lambda t: lambda: t, [1, 30, 32, 34])):\n"
    code += "    log.scalars(100 * step, {'charts/SPS': 0})"
    assert measure.rate(["-c", code], usable_cores()[:1], ROOT, after_step=50) == {"rate": 50}


def test_the_command_keeps_what_succeeds_and_repeats_only_the_rest(monkeypatch, capsys):
    def says(value):
        return Job(f"-m says {value}", measure.printed, peer="d3rlpy")

    Path("peers/d3rlpy").mkdir(parents=True)
    Path("peers/d3rlpy/says.py").write_text("import sys; print('{\"value\": %d}' % (6 / int(sys.argv[1])))")
    jobs = {"good": says(2), "bad": says(0), "absent": says(1)._replace(peer="rejax")}
    monkeypatch.setattr(command, "JOBS", jobs)
    monkeypatch.setattr(command, "output_of", lambda _: "Model name: any")  # the tests also run outside a checkout
    run = partial(command.main, peers=Path("peers"), raw=Path("raw.jsonl"), docs=Path("docs"))
    with pytest.raises(SystemExit, match="True"):
        run()
    complaints, first = capsys.readouterr().err, store.read(Path("raw.jsonl"))
    assert "bad: ZeroDivisionError" in complaints and "rejax is missing; pip install" in complaints
    assert list(first) == ["good"] and first["good"]["value"] == 3

    jobs |= {"bad": says(3), "absent": says(6)._replace(alone=True)}
    with pytest.raises(SystemExit, match="False"):
        run()
    assert sorted(line.split()[0] for line in capsys.readouterr().out.splitlines()) == ["absent", "bad"]
    assert [entry["value"] for entry in store.read(Path("raw.jsonl")).values()] == [1, 2, 3]
    assert Path("docs/results.md").exists() and Path("docs/figures/race.png").exists()


def test_cleanrl_gets_an_episodes_end_in_the_old_form():
    old = OldEndings([lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("ProbeDiscount-v0"))])
    old.reset(seed=0)
    assert "final_info" not in old.step(np.zeros((1, 1)))[-1]
    obs, *_, infos = old.step(np.zeros((1, 1)))
    assert infos["final_info"] == [{"episode": {"r": 0, "l": 2}}]
    assert (obs[0], infos["final_observation"][0]) == (0, 1)


@pytest.mark.slow
def test_sbx_logs_the_envs_own_returns_though_it_normalises():
    rival.main(rival.Args("sbx", "Pendulum-v1", total_timesteps=6400, normalize_obs=True))
    curve = read_curve(Path("runs/sbx"), "charts/episodic_return")
    assert (len(curve.values), curve.steps[-1]) == (32, 6400)
    assert curve.values.max() < -300


@pytest.mark.slow
def test_crossq_is_evaluated_once_its_time_is_up():
    rival.main(rival.Args("crossq", "Pendulum-v1", cpu_minutes=0))
    assert json.loads(Path("runs/crossq/results.json").read_text())["mean_return"] < -300

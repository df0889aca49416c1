"""How the preset's benchmarks turn a kept curve into the published figures."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from driving import ROOT

import onefile_envs  # noqa: F401 (registers the probes)
import td3_continuous_action_jax as td3
from benchmarks import racing, sac_speed, td3_ablation, td3_gpu, td3_race, td3_rival
from benchmarks.cleanrl import OldEndings
from utils.events import read_curve
from utils.folder import write_json


def keep(folder, returns, seconds):
    path = folder / "curve.json"
    steps = [100 * episode for episode in range(len(returns))]
    write_json(path, {"steps": steps, "returns": returns, "seconds": seconds, "all_seconds": seconds[-1]})
    return path


def test_a_return_is_the_mean_of_the_last_fifty_episodes(tmp_path):
    path = keep(tmp_path, returns=list(range(1, 121)), seconds=list(range(6, 721, 6)))  # ten episodes a minute
    curve = racing.read(path)
    assert racing.minutes_to(curve, 35) == 6
    assert racing.minutes_to(curve, 120) == np.inf  # one episode is not enough
    assert racing.final_return(path) == pytest.approx(95.5)
    assert racing.best_return(keep(tmp_path, [2] * 50 + [1] * 50, [1] * 100)) == pytest.approx(2)


def test_the_mean_over_a_run_is_by_steps(tmp_path):
    steps, returns = [*range(100), 1099], [0] * 99 + [500, 0]  # the mean of fifty is 10 through the last 1000 steps
    write_json(tmp_path / "curve.json", {"steps": steps, "returns": returns, "seconds": steps})
    assert racing.return_over_run(tmp_path / "curve.json") == pytest.approx((5 + 10 * 1000) / (1099 - 49))


@pytest.mark.parametrize("score", [racing.final_return, racing.best_return, racing.return_over_run])
def test_a_run_with_too_few_episodes_has_no_score(tmp_path, score):
    assert np.isnan(score(keep(tmp_path, [7] * 49, [1] * 49)))


def test_an_ablation_puts_one_flag_back_to_its_default(tmp_path, monkeypatch, capsys):
    def record(path, command):  # a run that returns 1000 times its tau
        args = td3.AGENT.parse(list(map(str, command[1:])))
        assert (args.total_timesteps, args.n_step, args.env_kwargs) == (80_000, 2, ("g=5",))
        path.parent.mkdir(exist_ok=True)
        keep(tmp_path, [1000 * args.tau] * 60, [90] * 60).rename(path)

    monkeypatch.setattr(racing, "record", record)
    td3_ablation.main(("tau",), tmp_path, ("Pendulum-v1",), (1,), 80_000, ("g=5",))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "| Pendulum-v1 | `--preset fast` | 100 (100) | 100 (100) | 1.5 (1.5) |",
        "| Pendulum-v1 | `--tau 0.005` | 5 (5) | 5 (5) | 1.5 (1.5) |",
    ]


def test_the_steady_rate_leaves_out_the_start(tmp_path):
    path = keep(tmp_path, returns=[0] * 5, seconds=[1, 30, 32, 34, 36])
    assert racing.steady_rate(racing.read(path, episodes=1), after_step=50) == 50


def test_cleanrl_gets_an_episodes_end_in_the_old_form():
    old = OldEndings([lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("ProbeDiscount-v0"))])
    old.reset(seed=0)
    assert "final_info" not in old.step(np.zeros((1, 1)))[-1]
    obs, *_, infos = old.step(np.zeros((1, 1)))
    assert infos["final_info"] == [{"episode": {"r": 0, "l": 2}}]
    assert (obs[0], infos["final_observation"][0]) == (0, 1)


def test_each_seed_is_set_against_its_own_timing_of_cleanrl(tmp_path, capsys):
    for variant, seed, seconds in [(" cleanrl", 1, 10), (" cleanrl", 2, 20), ("", 1, 10), ("", 2, 5), (" SBX 9", 1, 4)]:
        path = racing.curve_path(tmp_path, "Hopper-v4", seed, variant)
        path.parent.mkdir(exist_ok=True)
        episodes = np.arange(1, 61)
        curve = {"steps": 1000 * episodes, "returns": 100 * episodes, "seconds": seconds * episodes}
        totals = {"all_seconds": 60 * seconds, "memory": 1, "greedy": 1}
        write_json(path, {name: values.tolist() for name, values in curve.items()} | totals)
    (cleanrl := tmp_path / "td3.py").touch()  # it is not run, since every curve is kept

    td3_race.main(cleanrl, tmp_path, ("Hopper-v4",), (1, 2))
    assert "(16.2, 65.0)" in capsys.readouterr().out  # 162.5 minutes against 10, and 325 against 5
    td3_race.main(cleanrl, tmp_path, ("Hopper-v4",), (1,), ("SBX",), (9,))
    ours, theirs = (line.split()[-1] for line in capsys.readouterr().out.splitlines() if "minutes to 2940" in line)
    assert (ours, theirs) == ("(9.0)", "(3.6)")  # episodes 5 to 54 are the first fifty with that mean


NEVER_ENDS = """
import pathlib, itertools
from utils.events import EventLog
(run_dir := pathlib.Path("runs/x")).mkdir(parents=True)
log = EventLog(run_dir, 0, {})
for step, value in enumerate([0, 9, 0, 4, 4]):
    log.scalars(step, {"charts/episodic_return": value})
for _ in itertools.count():
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(("enough", "is_reached"), [(4, True), (5, False)])
def test_a_run_is_stopped_at_a_mean_score_or_else_at_its_time(tmp_path, monkeypatch, enough, is_reached):
    monkeypatch.setattr(racing, "POLLS_PER_LOOK", 1)
    # A run that reaches its score has no time limit that could end it, and one that does not has no other end.
    racing.record(
        tmp_path / "run.json", ["-c", NEVER_ENDS], enough=enough, window=2, minutes=1e9 if is_reached else 0.1
    )
    assert racing.read(tmp_path / "run.json", episodes=2).values.tolist() == [4.5, 4.5, 2, 4]
    assert racing.minutes_to(racing.read(tmp_path / "run.json"), 0) == np.inf  # too few episodes


@pytest.mark.slow
def test_sbx_logs_the_envs_own_returns_though_it_normalises():
    td3_rival.main(td3_rival.Args("sbx", "Pendulum-v1", total_timesteps=6400, normalize_obs=True))
    curve = read_curve(Path("runs/sbx"), "charts/episodic_return")
    assert (len(curve.values), curve.steps[-1]) == (32, 6400)
    assert curve.values.max() < -300


SLOW_TO_START = """
import pathlib, time
from utils.events import EventLog
(run_dir := pathlib.Path("runs/x")).mkdir(parents=True)
log = EventLog(run_dir, 0, {})
for step, seconds in [(500, 0), (1100, 3), (1200, 5)]:
    time.time = lambda: seconds
    log.scalars(step, {"charts/SPS": 1})
"""


@pytest.mark.slow
def test_the_gpu_benchmark_names_its_device_and_compares_steady_rates(capsys):
    Path("td3.py").write_text(SLOW_TO_START)
    td3_gpu.main(Path("td3.py"), cores=1, steps=200, rounds=1)
    printed = capsys.readouterr().out
    theirs, defaults, preset = map(float, re.findall(r"(\d+) steps/s", printed))
    ratios = [float(ratio) for ratio in re.findall(r"([\d.]+)x", printed)]
    assert "JAX: cpu" in printed and theirs == 50
    assert ratios == pytest.approx([defaults / theirs, preset / theirs], rel=0.1)


def test_hybrid_sac_races_with_the_flags_that_its_page_gives():
    page = (ROOT / "docs/hybrid-sac.md").read_text(encoding="utf-8").replace("\\\n", "")
    assert ["./run", "hybrid_sac_goal.py", *sac_speed.QUICK.split()] in [line.split() for line in page.splitlines()]

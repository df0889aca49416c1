import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from driving import SHORT, TD3, call, refusal
from scipy import stats

from evals.report import intervals
from utils.run.events import EventLog, read_curve

REPORT, RETURN = "evals.report", "charts/episodic_return"


def fake_run(path, score, seed=1, env="A-v0", finished=True, code="pass", **flags):
    """Its return rises to `score`, and stays there for the last fifth."""
    path = Path("runs", path)
    path.mkdir(parents=True)
    args = {"env_id": env, "seed": seed, "exp_name": "mine", "total_timesteps": 1000, "tau": 0.1} | flags
    (path / "mine.py").write_text(code)
    (path / "config.json").write_text(json.dumps({"format_version": 1, "args": args, "scripts": ["mine.py"]}))
    if finished:
        (path / "results.json").write_text(json.dumps({"mean_return": score + 1}))
    log = EventLog(path, 0, {})
    for step in range(5, 1001 if finished else 300, 5):
        log.scalars(step, {RETURN: score * min(step / 800, 1), "losses/other": -score})
        log.scalars(step, {"eval/mean_return": -9 * (step == 500), "eval/episodic_return": step})
    log.close()


def table(name):
    with open(f"report/{name}.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_runs_are_grouped_and_labelled_by_what_differs(capsys):
    for seed in (1, 2, 3):
        for env, unit in (("A-v0", 1), ("B-v0", 100)):
            for tau, gain in ((0.1, 0), (0.2, 3)):
                fake_run(f"{env}/{tau}/{seed}", unit * (seed + gain), seed, env, tau=tau, track=seed == 1, batch=unit)
    call(REPORT, "runs runs/A-v0 --out report")
    printed = " ".join(capsys.readouterr().out.split())
    # The scores 4, 5 and 6 have a standard error of 0.577, and t is 4.30.
    assert "A-v0 tau=0.2 3 5 2.52 to 7.48 6" in printed and len(table("scores")) == 12
    # Normalised, the variants score 0, 0.2, 0.4 and 0.6, 0.8, 1 in both envs.
    assert [float(row["value"]) for row in table("aggregate")] == pytest.approx([0.2, 0.8, 0])
    names = {f"{name}.{kind}" for name in ("curves", "aggregate") for kind in ("png", "pdf", "csv")}
    assert {path.name for path in Path("report").iterdir()} == names | {"scores.csv", "report.md"}

    call(REPORT, "runs/A-v0/0.1 --out report --metric losses/other --x time")
    assert [float(row["final_score"]) for row in table("scores")] == [-1, -2, -3]
    assert "seconds" in table("curves")[0] and not Path("report/aggregate.png").exists()


def test_unfinished_damaged_copied_and_edited_runs(capsys):
    fake_run("whole", 1)
    fake_run("unfinished", 900, seed=2, finished=False)
    fake_run("edited", 5, code="print()")
    fake_run("damaged", 1, seed=3)
    Path("runs/damaged/config.json").write_text("{")
    shutil.copytree("runs/whole", "runs/whole, copied")
    call(REPORT, "runs --out report")
    printed, warned = capsys.readouterr()
    assert "skipped runs/damaged" in warned and "seed of runs/whole" in warned
    assert "too few seeds" in printed and "1, left out" in printed
    assert len(table("scores")) == 3 and len({row["variant"] for row in table("scores")}) == 2
    assert max(float(row["mean"]) for row in table("curves")) == 5


def test_evaluations_are_not_smoothed_and_a_flag_can_be_ignored():
    for seed in (1, 2):
        fake_run(f"{seed}", 1, seed, init_from=f"pretrained/{seed}")
    call(REPORT, "runs --out report --metric eval/mean_return --ignore init-from")
    assert [float(row["mean"]) for row in table("curves")] == [0] * 99 + [-9] + [0] * 100
    call(REPORT, "runs --out report --metric eval/episodic_return")
    assert [row["final_score"] for row in table("scores")] == ["502.5"] * 2


def test_a_name_stays_text_in_every_output(capsys):
    name = "=cmd|$\\frac{$ <img src=x> *\x1b[31m"
    fake_run("a", 1, exp_name=name)
    fake_run("b", 2, exp_name="_b")
    call(REPORT, "runs --out report")
    assert table("scores")[0]["variant"].startswith("'=cmd") and "\x1b" not in capsys.readouterr().out
    page = Path("report/report.md").read_text()
    assert "<img" not in page and "cmd|" not in page


def test_cleanrls_folders_and_a_resumed_run_of_ours():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("runs/Pendulum-v1__td3__1__0") as writer:
        rows = "|exp_name|td3|\n|seed|1|\n|env_id|Pendulum-v1|\n|total_timesteps|600|\n|batch_size|16.0|"
        writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
        for step in (199, 399, 599):
            writer.add_scalar(RETURN, -step, step)
            writer.add_scalar("charts/SPS", 1, step)
    call(TD3, SHORT[TD3], "--run-dir runs/ours")
    call(TD3, "--resume --run-dir runs/ours --total-timesteps 600")
    call(REPORT, "runs --out report")
    theirs, ours = table("scores")
    assert (theirs["variant"], theirs["finished"], theirs["final_score"]) == ("td3", "True", "-599.0")
    assert (ours["variant"], ours["last_step"]) == (TD3, "600")
    curve, clock = (read_curve(Path("runs/ours"), RETURN, training_time) for training_time in (True, False))
    assert list(curve.steps) == [200, 400, 600] and 0 < np.ptp(curve.times) < np.ptp(clock.times)


def test_refusals():
    assert "no folder" in refusal(REPORT, "runs --out report")
    fake_run("a", 1)
    assert "has logged charts/typo" in refusal(REPORT, "runs --out report --metric charts/typo")
    assert "cannot write" in refusal(REPORT, "runs --out /dev/null/report")


@pytest.mark.parametrize("seed", range(3))
def test_aggregates_against_scipy(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(9, size=(2, 3, 8)).astype(float)  # with ties
    wins = [stats.mannwhitneyu(x, y).statistic / 64 for x, y in zip(first, second, strict=True)]
    assert intervals.probability_of_improvement(first, second) == pytest.approx(np.mean(wins))

    first += rng.normal(size=first.shape) + np.array([[0], [5], [10]])
    estimate = intervals.bootstrap(intervals.interquartile_mean, first)
    oracle = stats.bootstrap(
        tuple(first), lambda *envs: np.sort(np.hstack(envs))[6:18].mean(), method="percentile", rng=0
    )
    assert estimate.value == pytest.approx(np.sort(first.ravel())[6:18].mean())
    assert estimate[1:] == pytest.approx(oracle.confidence_interval, abs=0.1)

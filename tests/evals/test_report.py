import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from driving import SHORT, TD3, call, refusal
from interval_trials import SHAPES, simulate
from scipy import stats

from onefile_tools.report import figures, intervals
from utils.events import EventLog, read_curve

REPORT, RETURN = "onefile_tools.report", "charts/episodic_return"


def fake_run(path, score, seed=1, env="A-v0", finished=True, code="pass", returns=None, every=5, **flags):
    """Its return rises to `score`, and stays there for the last fifth. `returns` maps steps to other values."""
    path = Path("runs", path)
    path.mkdir(parents=True)
    args = {"env_id": env, "seed": seed, "exp_name": "mine", "total_timesteps": 1000, "tau": 0.1} | flags
    (path / "mine.py").write_text(code)
    (path / "config.json").write_text(json.dumps({"format_version": 1, "args": args, "scripts": ["mine.py"]}))
    if finished:
        (path / "results.json").write_text(json.dumps({"mean_return": score + 1}))
    log = EventLog(path, 0, {})
    for step in range(every, 1001 if finished else 300, every):
        if returns is None or step in returns:
            log.scalars(step, {RETURN: returns[step] if returns else score * min(step / 800, 1)})
        log.scalars(step, {"losses/other": -score})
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
    assert "A-v0 tau=0.2 3 5 5 too few seeds: needs 6 6 4 to 6" in printed and len(table("scores")) == 12
    # Normalised, the variants score 0, 0.2, 0.4 and 0.6, 0.8, 1 in both envs.
    assert [float(row["value"]) for row in table("aggregate")] == pytest.approx([0.2, 0.8, 0])
    names = {f"{name}.{kind}" for name in ("curves", "aggregate") for kind in ("png", "pdf", "csv")}
    assert {path.name for path in Path("report").iterdir()} == names | {
        "scores.csv",
        "verdicts.csv",
        "table.tex",
        "report.md",
        ".rl-report.json",
    }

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
    assert "none: 1 missing" in printed and "1, left out" in printed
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
    assert any(row[side].startswith("'=cmd") for row in table("verdicts") for side in ("variant", "against"))

    call(REPORT, "runs --out report --label _b", ["[1] 50% a_b & \\input{x} ~^#$"])
    rows = [line for line in Path("report/table.tex").read_text().splitlines() if line.startswith("A-v0")]
    assert len(rows) == 2 and all(row.count(" & ") == 4 for row in rows)
    assert not re.search(r"(?<!\\)[%_#$^~]|\\input|\\frac", "".join(rows))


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
    assert "such as 'mine'" in refusal(REPORT, "runs --out report --baseline mien")
    assert "two names" in refusal(REPORT, "runs --out report --label mine A --label mine B")
    assert "share of the run" in refusal(REPORT, "runs --out report --smooth 10")
    assert "inches" in refusal(REPORT, "runs --out report --width 800")


@pytest.mark.parametrize("seed", range(3))
def test_aggregates_against_scipy(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(9, size=(2, 3, 8)).astype(float)  # with ties
    wins = [stats.mannwhitneyu(x, y).statistic / 64 for x, y in zip(first, second, strict=True)]
    assert intervals.probability_of_improvement(first, second)[0].value == pytest.approx(np.mean(wins))
    oracle = stats.mannwhitneyu(first[0], second[0], use_continuity=False, method="asymptotic")
    assert intervals.probability_of_improvement(first[:1], second[:1])[1] == pytest.approx(oracle.pvalue)

    scores = first.ravel() + rng.normal(size=24)
    assert intervals.interquartile_mean([scores]).value == pytest.approx(stats.trim_mean(scores, 0.25))
    assert intervals.median(scores)[1:] == tuple(stats.quantile_test(scores).confidence_interval())


def test_holms_correction_by_hand():
    assert intervals.holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("envs", "seeds"), [(1, 3), (1, 6), (1, 10), (4, 3), (4, 10)])
def test_every_interval_that_is_given_covers(shape, envs, seeds):
    shares = simulate(SHAPES[shape], seeds, envs, trials=500)
    assert min(shares.values()) >= 0.93 and ("median" in shares) == (seeds >= 6)


def verdicts():
    return {(row["variant"], row["against"]): (row["verdict"], row["reason"]) for row in table("verdicts")}


def test_a_verdict_needs_enough_seeds_and_allows_for_the_number_of_comparisons():
    def add(taus, seeds):
        for tau in taus:
            for seed in seeds:
                fake_run(f"{tau}/{seed}", 100 * tau + seed, seed, every=100, tau=tau)

    add((1, 2), range(3))
    call(REPORT, "runs --out report")
    assert verdicts() == {("tau=1", "tau=2"): ("not shown", "needs 6 seeds")}
    add((1, 2), (3, 4, 5))
    call(REPORT, "runs --out report")
    assert verdicts() == {("tau=1", "tau=2"): ("worse", "")}
    call(REPORT, "runs --out report --baseline runs/1")
    assert verdicts() == {("tau=2", "tau=1"): ("better", "")}
    add(range(3, 18), range(6))
    call(REPORT, "runs --out report --baseline tau=1")
    assert verdicts() == {(f"tau={tau}", "tau=1"): ("not shown", "needs 7 seeds") for tau in range(2, 18)}


def test_a_score_that_is_not_of_the_runs_end_is_marked_and_blocks_a_verdict():
    steps = range(5, 1001, 5)
    fake_run("stops", 1, 1, returns=dict.fromkeys(range(5, 51, 5), 10))
    fake_run("nan", 1, 2, returns={step: np.nan if step > 950 else 1 for step in steps})
    fake_run("cut", 1, 3)
    (log,) = Path("runs/cut").glob("events.*")
    log.write_bytes(log.read_bytes()[: int(0.95 * log.stat().st_size) | 1])
    fake_run("long episodes", 1, 4, returns={400: 1, 800: 7})
    for seed in range(5, 10):
        fake_run(f"sound/{seed}", 50 + seed, seed)
        fake_run(f"other/{seed}", -seed, seed, tau=0.2)
    call(REPORT, "runs --out report")
    stops, nan, cut, long_episodes = table("scores")[:4]
    assert stops["final_score"] == nan["final_score"] == cut["final_score"] == ""
    assert "step 50 of 1000" in stops["remark"] and "NaN" in nan["remark"] and "cut short" in cut["remark"]
    assert (long_episodes["final_score"], long_episodes["remark"]) == ("7.0", "")
    assert list(verdicts().values()) == [("not shown", "a run is unfinished, or has no final score")]


def test_links_are_followed_modules_tell_envs_apart_and_the_order_of_env_kwargs_does_not():
    fake_run("old/1", 1, 1, "tank_old:Tank-v0", env_kwargs=["a=1", "b={'x': 1, 'y': 2}"])
    fake_run("old/2", 1, 2, "tank_old:Tank-v0", env_kwargs=['b={"y":2,"x":1}', "a=1"])
    fake_run("../elsewhere", 1, 1, "tank_new:Tank-v0")
    Path("runs/link").symlink_to("../elsewhere")
    Path("runs/old/loop").symlink_to("..")
    call(REPORT, "runs --out report")
    found = [(row["env"], row["variant"]) for row in table("scores")]
    assert found == [("tank_new:Tank-v0", "mine"), ("tank_old:Tank-v0", "mine"), ("tank_old:Tank-v0", "mine")]


@pytest.mark.parametrize(("band", "lines", "areas"), [("range", 2, 2), ("seeds", 6, 0)])
def test_the_figure_has_the_users_names_order_band_and_width(band, lines, areas, monkeypatch):
    for seed in (1, 2):
        for tau in (0.1, 0.2):
            fake_run(f"{tau}/{seed}", seed, seed, tau=tau)
    drawn, save = [], figures.save
    monkeypatch.setattr(figures, "save", lambda figure, stem: (drawn.append(figure), save(figure, stem)))
    call(REPORT, "runs --out report --label tau=0.2 Ours --label tau=0.1 Theirs --width column --band", band)
    (axes,), (legend,) = drawn[0].axes, drawn[0].legends
    assert [text.get_text() for text in legend.texts][:2] == ["Ours (mean of 2 seeds)", "Theirs (mean of 2 seeds)"]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Steps", "Return")
    assert (len(axes.lines), len(axes.collections)) == (lines, areas)
    pdf = Path("report/curves.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 234 " in pdf  # 3.25 inches


@pytest.mark.parametrize("width", [3.25, 6.75])
def test_the_aggregates_panels_line_up_and_no_label_is_cut(width, monkeypatch):
    for seed in range(1, 6):
        for env in ("A-v0", "B-v0"):
            for gain, name in enumerate(("short", "a-name-that-is-long-enough-to-wrap")):
                fake_run(f"{env}/{name}/{seed}", seed + gain, seed, env, every=100, exp_name=name)
    drawn, save = [], figures.save
    monkeypatch.setattr(figures, "save", lambda figure, stem: (drawn.append(figure), save(figure, stem)))
    call(REPORT, "runs --out report --width", width)
    figure = drawn[-1]
    figure.draw_without_rendering()
    upper, lower = figure.axes
    assert upper.bbox.intervalx == pytest.approx(lower.bbox.intervalx)
    for axes in figure.axes:
        for label in (axes.xaxis.label, *axes.get_yticklabels()):
            assert all(figure.bbox.contains(*corner) for corner in label.get_window_extent().corners())


@pytest.mark.slow
@pytest.mark.parametrize(("variants", "seeds"), [(2, 500), (1000, 1)])
def test_a_large_report_is_short_and_small(variants, seeds):
    for tau in range(variants):
        for seed in range(seeds):
            fake_run(f"{tau}/{seed}", tau + seed, seed, every=100, tau=tau)
    peak = "import onefile_tools.report as r; r.main()\n"
    peak += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    lines = subprocess.check_output([sys.executable, "-c", peak, "runs", "--out", "report"], text=True).splitlines()
    assert len(lines) < 150 and int(lines[-1]) < 1e6 and len(table("verdicts")) == variants - 1


@pytest.mark.parametrize("broken", [{"finished": False}, {"returns": {}}, {"returns": {50: 1}}])
def test_a_broken_seed_gives_no_verdict_and_does_not_shorten_the_curve(broken):
    for seed in range(6):
        fake_run(f"a{seed}", seed, seed)
        fake_run(f"b{seed}", seed + 10, seed, tau=0.2)
    call(REPORT, "runs --out report")
    assert table("verdicts")[0]["verdict"] == "worse"
    fake_run("diverged", 0, 7, tau=0.2, **broken)
    call(REPORT, "runs --out report")
    assert table("verdicts")[0]["verdict"] == "not shown" and len(table("scores")) == 13
    assert max(float(row["step"]) for row in table("curves") if row["variant"] == "tau=0.2") > 900
    assert "tau=0.2 (1 run missing) & 6 of 7" in Path("report/table.tex").read_text()
    assert [(row["missing_runs"], row["low"]) for row in table("aggregate")] == [("0", ""), ("1", ""), ("1", "")]
    assert not any(row["low"] for row in table("curves") if row["variant"] == "tau=0.2")


def test_a_variant_whose_seeds_all_crashed_stands_in_the_tables():
    fake_run("sound", 1)
    fake_run("crashed", 1, tau=0.2, finished=False, returns={})
    call(REPORT, "runs --out report")
    assert "tau=0.2 (unfinished) & 0 of 1" in Path("report/table.tex").read_text()
    assert [table("aggregate")[1][key] for key in ("variant", "value", "missing_runs")] == ["tau=0.2", "", "1"]


@pytest.mark.parametrize("seed", range(3))
def test_a_flipped_bit_gives_no_score(seed):
    fake_run("a", 1)
    (log,), rng = Path("runs/a").glob("events.*"), np.random.default_rng(seed)
    content = bytearray(log.read_bytes())
    content[rng.integers(500, len(content))] ^= 1 << rng.integers(8)
    log.write_bytes(content)
    call(REPORT, "runs --out report")
    assert [table("scores")[0][key] for key in ("final_score", "remark")] == ["", "its event files are damaged"]


def test_only_its_own_files_are_replaced():
    fake_run("a", 1)
    Path("report").mkdir()
    for name in ("curves.pdf", "aggregate.csv"):
        Path("report", name).write_text("mine")
    assert "curves.pdf" in refusal(REPORT, "runs --out report") and len(list(Path("report").iterdir())) == 2
    Path("report/curves.pdf").unlink()
    for _ in range(2):
        call(REPORT, "runs --out report")
    Path("report/report.md").write_text("mine")
    assert "report.md" in refusal(REPORT, "runs --out report")
    assert Path("report/report.md").read_text() == Path("report/aggregate.csv").read_text() == "mine"


def test_cut_episodes_are_not_pooled_with_whole_ones(capsys):
    cut = {"mean_return": 9, "eval_returns": [9, 9], "cut_episodes": 2, "cut_at": 10_000}
    for seed in (1, 2):
        fake_run(f"{seed}", 1, seed)
    Path("runs/2/results.json").write_text(json.dumps(cut))
    call(REPORT, "runs --out report --metric eval/mean_return")
    assert [(row["final_score"], row["greedy_return"]) for row in table("scores")] == [("0.0", "2"), ("", "")]
    Path("runs/1/results.json").write_text(json.dumps(cut))
    call(REPORT, "runs --out report")
    assert "9, cut at 10000 steps" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "variants"), [("--anneal-lr", 2), ("", 1)])
def test_an_extended_run_is_its_own_variant_if_it_had_a_schedule(flags, variants):
    call(TD3, SHORT[TD3], flags, "--run-dir runs/straight")
    call(TD3, SHORT[TD3], flags, "--run-dir runs/extended --seed 2 --total-timesteps 200")
    call(TD3, "--resume --run-dir runs/extended --total-timesteps 300")
    call(REPORT, "runs --out report")
    assert len({row["variant"] for row in table("scores")}) == variants


def test_a_lower_cost_is_better():
    for seed in range(6):
        fake_run(f"a{seed}", seed, seed)
        fake_run(f"b{seed}", seed + 10, seed, tau=0.2)
    call(REPORT, "runs --out report --lower-is-better")
    assert [table("verdicts")[0][key] for key in ("variant", "verdict")] == ["tau=0.1", "better"]

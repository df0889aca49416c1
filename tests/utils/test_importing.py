"""rl-import: tables as people save them, read back with Minari itself."""

import gzip
import resource
import subprocess
import sys
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import duckdb
import minari
import numpy as np
import openpyxl
import pytest
from driving import ROOT, call, refusal

IMPORT = "onefile_tools.importing"
FLAGS = "--obs water air --action heater --reward reward --time time"
HEADER = ["time", "water", "air", "heater", "reward"]
START = datetime(2026, 1, 12, 23, 50)  # so that it runs into the 13th


@pytest.fixture(autouse=True)
def own_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def rows(count=30, spelling="%Y-%m-%d %H:%M:%S", start=START):
    return [
        [(start + timedelta(minutes=i)).strftime(spelling), i + 0.25, 15.125, 40 + i % 7 / 2, -i / 8]
        for i in range(count)
    ]


def text(table, delimiter=",", header=HEADER):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [header, *table])


def imported(content, flags=FLAGS, name="log.csv"):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    call(IMPORT, [name], "--id plant/log-v0", flags)
    return minari.load_dataset("plant/log-v0")


def steps(dataset):
    """For each episode, the number of the row of each of its observations."""
    return [episode.observations[:, 0].astype(int).tolist() for episode in dataset]


CLEAN = text(rows())
SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": text(rows(), ";").replace(".", ","),
    "tabs, CRLF and a byte-order mark": "\ufeff" + text(rows(), "\t").replace("\n", "\r\n"),
    "a title": "Tank 3, January\n\n" + CLEAN,
    "an instrument's notes": "# Exported: 2026-01-13\n# Source: tank 3\n" + CLEAN,
    "a spreadsheet's title": "Tank 3;;;;\n;;;;\n" + text(rows(), ";").replace(".", ","),
    "empty rows": text([*rows()[:9], [""] * 5, [], *rows()[9:], [""] * 5]),
    "other letter case": text(rows(), header=[f" {name.upper()} " for name in HEADER]),
    "mixed line ends and a line of spaces": CLEAN.replace("\n", "\r\n", 9).replace("\n", "\n   \n", 3),
    "no last line end": CLEAN[:-1],
    "half a last line": CLEAN + "2026-01-13 00:20:00,3",
    "totals": CLEAN + "Total,1,2,3,4\n",
    "a quoted note of two lines": text([[*row, '"a,\nb"'] for row in rows()], header=[*HEADER, "note"]),
    "blank last cells left out": text(rows(), header=[*HEADER, "note"]),
    "a column gained": text(rows()[:15] + [[*row, 70] for row in rows()[15:]]),
    "a second header": text(rows()[:15]) + text([[7, *row[::-1]] for row in rows()[15:]], header=["x", *HEADER[::-1]]),
    "cp1252": text([[*row, "20 °C"] for row in rows()], header=[*HEADER, "°"]).encode("cp1252"),
    "newest first": text(rows()[::-1]),
    **{
        spelling: text(rows(spelling=spelling))
        for spelling in (
            "%d.%m.%Y %H:%M",
            "%m/%d/%Y %I:%M %p",
            "%d/%m/%y %H:%M:%S",
            "%Y-%m-%dT%H:%M:%S+01:00",
            "%d %b %Y %H:%M CET",
        )
    },
}


@pytest.mark.parametrize("form", [*SAVED_AS, "parquet", "excel"])
def test_a_table_gives_the_same_dataset_however_it_was_saved(form):
    Path("year=2024").mkdir()
    name = "log.xlsx" if form == "excel" else "year=2024/it's [a] log"
    if form == "parquet":
        Path("clean.csv").write_text(CLEAN)
        duckdb.read_csv("clean.csv").write_parquet(name)
    elif form == "excel":
        book = openpyxl.Workbook()  # whose first sheet stays empty
        for row in [["Tank 3"], [], HEADER, *([datetime.fromisoformat(time), *rest] for time, *rest in rows())]:
            (book["log"] if "log" in book else book.create_sheet("log")).append(row)
        book.save(name)
    dataset = imported(SAVED_AS.get(form), name=name)
    (episode,), numbers = dataset, np.array([row[1:] for row in rows()])
    np.testing.assert_array_equal(episode.observations, numbers[:, :2])
    np.testing.assert_array_equal(np.c_[episode.actions, episode.rewards], numbers[:-1, 2:])
    assert episode.truncations.tolist() == [False] * 28 + [True] and not episode.terminations.any()
    assert (dataset.total_steps, dataset.env_spec, dataset.action_space.low, dataset.action_space.high) == (
        29,
        None,
        40,
        43,
    )
    assert [name.lower() for name in dataset.storage.metadata["observation_names"]] == ["water", "air"]


def test_gaps_and_missing_values_cut_and_are_counted(capsys):
    table = rows(16)
    table[8][1], table[12][3] = "Bad", ""
    del table[4]
    assert steps(imported(text(table))) == [[0, 1, 2, 3], [5, 6, 7], [9, 10, 11, 12], [13, 14, 15]]
    said = capsys.readouterr().out
    assert "another length: 1" in said and "missing value: 2" in said and "'Bad' on line 9" in said
    assert "16 lines = 10 used as steps + 4 cut, as an episode's last observation + 2 left out" in said


@pytest.mark.parametrize("seed", range(5))
def test_no_transition_crosses_a_cut_and_none_is_lost(seed):
    rng, table, expected = np.random.default_rng(seed), [], set()
    for machine, name in enumerate(("left", "right", "007")):
        logged, broken, ended = rng.random((3, 40)) < [[0.9], [0.1], [0.1]]
        for t in np.flatnonzero(logged):
            table.append([t, 100 * machine + t, "" if broken[t] else 1, 0, 0, name, ended[t]])
            if not broken[t] and (ended[t] or (t < 39 and logged[t + 1] and not broken[t + 1])):
                expected.add((100 * machine + t, 100 * machine + t + (not ended[t]), ended[t]))
    in_turn = text(sorted(table, key=lambda row: row[0]), header=[*HEADER, "machine", "failed"])
    dataset = imported(in_turn, f"{FLAGS} --episode machine --terminal failed --action-low -1 --action-high 1")
    seen = [
        step
        for episode, places in zip(dataset, steps(dataset), strict=True)
        for step in zip(places, places[1:], episode.terminations, strict=False)
    ]
    assert set(seen) == expected and len(seen) == len(expected) == dataset.total_steps


TWO_WAYS = text(rows(spelling="%d/%m/%Y %H:%M", start=datetime(2026, 1, 2, 23, 50)))


@pytest.mark.parametrize(
    ("content", "flags", "said"),
    [
        (CLEAN, "--obs watre", "no column watre; did you mean water?"),
        (CLEAN, "--obs water heater", "in --obs and in --action"),
        (CLEAN, "--action-high 41", "heater runs from 40 to 43"),
        (CLEAN, "--action-low 1 2", "one for each of 1"),
        (CLEAN, "--terminal air", "--terminal takes 0 or 1"),
        (CLEAN, "--reward time", "it must hold numbers"),
        (CLEAN, "--id log", "takes an id such as"),
        (text(sorted(rows() + rows())), "", "add --episode"),
        (text(rows()[::2] + rows()[:1] + rows()[:12:-2] + rows()[1:4]), "", "sort it by time"),
        (CLEAN.replace(",9.25", ",-9999").replace("19.25", "-9999"), "", "-9999.0 in 2 row(s), first on line 11"),
        (CLEAN.replace("12.25", "9.9E37"), "", "first on line 14"),
        (CLEAN.replace("12.25", "OFF"), "", "'OFF' on line 14"),
        (CLEAN.replace("12.25", '"12.25'), "", "a quote on line 14"),
        (CLEAN, "--missing wasser=0", "names none of the columns"),
        (CLEAN, "--switch heater", "more than two values"),
        (text([[*row[:3], 5 * (row[1] > 9), 0] for row in rows()]), "", "only ever 0 or 5"),
        (text([[*row, "FAIL"] for row in rows()], header=[*HEADER, "x"]), "--terminal x", "'FAIL' on line 2"),
        (text(rows()[:15] + [[row[0], 1, *row[1:]] for row in rows()[15:]]), "", "from line 17 on"),
        (text(rows(), ";").replace(".", ",").replace("29,25", "1.029").replace(",25;", ";"), "", "'1.029' on line 31"),
        (text(rows(), header=[*HEADER[:4], "air"]), "--reward water", "2 columns called air"),
        (text(rows(), "\t").replace("15.125", "15,125"), "", "'15,125' on line 2 may have a decimal mark"),
        (text(rows(), ";").replace("12.25", "12,25"), "", "use one decimal mark"),
        (TWO_WAYS, "", "give --time-format"),
        (text(rows(1)), "", "no row is followed"),
        (text([]), "", "no rows below its header"),
        ("", "", "log.csv"),
        (CLEAN.replace("air", "air °C").encode("latin-1"), "", "see --encoding"),
        (CLEAN, "--time-format %d/%m/%Y_%H:%m", "has a part twice"),
        (CLEAN.replace("12.25", "-999"), "", "-999.0 in 1 row(s)"),
        (
            text(
                [[*row, ""] for row in rows()[:15]] + [[1, *row, ""] for row in rows()[15:]], header=[*HEADER, "note"]
            ),
            "",
            "from line 17 on",
        ),
        (CLEAN, "--encoding klingon", "no --encoding klingon"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_what_is_unclear_is_refused_and_leaves_nothing(content, flags, said):
    Path("log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert said in refusal(IMPORT, "log.csv --id plant/log-v0", FLAGS, flags)
    assert not Path("minari/plant/log-v0").exists()


def test_a_time_format_settles_it_and_an_id_is_not_overwritten():
    Path("log.csv").write_text(TWO_WAYS)
    call(IMPORT, "log.csv --id plant/log-v0", FLAGS, "--time-format", ["%d/%m/%Y %H:%M"])
    assert "exists already" in refusal(IMPORT, "log.csv --id plant/log-v0", FLAGS)
    assert steps(minari.load_dataset("plant/log-v0")) == [list(range(30))]


def transitions(dataset):
    return [pair for places in steps(dataset) for pair in pairwise(places)]


@pytest.mark.parametrize("seed", range(40))
def test_one_table_in_random_dialects_with_random_faults_has_no_false_transition(seed):
    """Row i has water = i and heater = i mod 7. A fault may cost the steps into and out of its row, and no more."""
    rng = np.random.default_rng(seed)
    delimiter, spelling = rng.choice(list(",;\t|")), rng.choice(["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%H:%M:%S"])
    decimal, has_time = "." if delimiter == "," else rng.choice(list(".,")), seed % 3 > 0
    order, clock, lines, spoilt = rng.permutation(5), datetime(2026, 1, 13, 3), [], set()

    def write(cells):
        quote = rng.choice(["", '"'])
        note = delimiter + "note" * (cells is HEADER) if seed % 2 else ""  # a last column that stays blank
        lines.append(delimiter.join(quote + cells[at] + quote for at in order) + note + rng.choice(["\n", "\r\n"]))

    write(HEADER)
    faults = ["blank", "header", "short", "long", "text", "mark", "empty"] + ["lost", "back", "twice"] * has_time
    for row in range(200):
        fault = rng.choice(faults) if rng.random() < 0.1 else None
        spoilt |= {row} if fault else set()
        clock += timedelta(minutes=-20 if fault == "back" else 1)
        cells = [clock.strftime(spelling), f"{row}{decimal}25", f"{row % 3}{decimal}5", str(row % 7), "-1"]
        if fault == "blank":
            lines.append(rng.choice(["\n", "  \n", delimiter * 4 + "\n"]))
        elif fault == "header":
            order = rng.permutation(5)
            write(HEADER)
        elif fault in ("text", "mark", "empty"):
            cells[rng.integers(1, 5)] = {"text": "#N/A", "mark": "-9999", "empty": ""}[fault]
        for _ in range({"lost": 0, "twice": 2}.get(fault, 1)):
            write(cells)
        if fault in ("short", "long"):
            lines[-1] = lines[-1].split(delimiter, 1)[1] if fault == "short" else f"1{delimiter}{lines[-1]}"
    content = "".join(lines)[: -int(rng.integers(1, 12))]  # and the last line is being written
    flags = FLAGS if has_time else FLAGS.removesuffix("--time time")
    dataset = imported(content.removesuffix(delimiter + '"'), f"{flags} --missing -9999")
    found, sound = transitions(dataset), {row for row in range(198) if not {row, row + 1} & spoilt}
    assert all(after == before + 1 for before, after in found) and sound <= {before for before, _ in found}
    for episode in dataset:
        row = episode.observations[:, 0] - 0.25
        assert (episode.observations[:, 1] == row % 3 + 0.5).all() and (episode.actions[:, 0] == row[:-1] % 7).all()


def test_only_steps_of_the_usual_length_count_and_nothing_is_sorted_across_a_clock_set_back():
    times = [0, 60, 120, 180, 61, 121, 181, 182, 183, 243, 303, 343, 403, 463]
    dataset = imported(text([[time, *row[1:]] for time, row in zip(times, rows(), strict=False)]))
    assert steps(dataset) == [[0, 1, 2, 3], [4, 5, 6], [8, 9, 10], [11, 12, 13]]


@pytest.mark.parametrize(("labels", "lengths"), [({}, [29]), ({0: "a", 10: "b", 20: "a"}, [9, 9, 9])])
def test_an_episode_column_may_be_blank_or_name_only_the_starts_and_the_time_have_two_columns(labels, lengths):
    table = [[*row[0].split(), *row[1:], labels.get(at, "")] for at, row in enumerate(rows())]
    dataset = imported(
        text(table, header=["date", "clock", *HEADER[1:], "run"]), f"{FLAGS} --time date clock --episode run"
    )
    assert [len(episode) for episode in dataset] == lengths


def test_the_flags_that_settle_a_doubt():
    table = [
        [row[0], f"{990 + at:,}", at % 4 == 0, 5 * (at % 2), -999 if at % 10 == 5 else at / 2]
        for at, row in enumerate(rows())
    ]
    flags = f"{FLAGS} --decimal . --continuous heater --not-missing reward=-999 --missing water=1010"
    dataset = imported(text(table, ";"), flags)
    assert steps(dataset) == [list(range(990, 1010)), list(range(1011, 1020))]
    assert dataset[0].observations[:5, 1].tolist() == [1, 0, 0, 0, 1] and dataset[0].rewards[5] == -999
    assert dataset.storage.metadata["switches"] == []


def test_without_a_time_an_empty_row_cuts_and_a_word_that_is_missing_is_not_its_number():
    content = "0,1,2,3\n0,0,1,False\n1,1,1,False\n,,,\n3,2,0,False\n4,0,1,False\nOFF,1,2,False\n6,0,1,False\n7,1,5,True"
    dataset = imported(
        gzip.compress(content.encode()), "--obs 0 --action 1 --reward 2 --terminal 3 --missing OFF", "a.gz"
    )
    assert steps(dataset) == [[0, 1], [3, 4], [6, 7, 7]] and dataset[2].terminations[-1]


def test_an_elapsed_time_may_pass_a_day():
    assert imported(text([[f"{5 * at}:00:00", *row[1:]] for at, row in enumerate(rows())])).total_steps == 29


PLANT = (
    "Level (m),pump,fan,meter,failed\n49,1,ON,100000001,\n53,2,off,100000002,\n,3,On,100000004,\n50,4,OFF,100000007,1\n"
)


@pytest.mark.parametrize(
    ("formula", "rewards"),
    [
        ("-abs(next(level) - 50) - 0.1 * pump", [-3.1, -0.4]),
        ("-abs(next(level)-50)", [-3, 0]),
        ("(48 < `Level (m)` <= 49) - 2 * fan", [-1, 0]),
        ("next(meter) - meter", [1, 0]),
        ("clip(pump ** 2, 2, 9) if not fan or pump > 9 else -max(sqrt(4), 'PUMP')", [-2, 9]),
    ],
)
def test_a_reward_formula_by_hand(formula, rewards):
    Path("log.csv").write_text(PLANT)
    flags = "log.csv --id plant/log-v0 --action pump --switch fan --terminal failed --obs"
    call(IMPORT, flags, ["level=Level (m)", "--reward-formula", formula])
    dataset = minari.load_dataset("plant/log-v0")
    assert np.concatenate([episode.rewards for episode in dataset]) == pytest.approx(rewards)
    noted = [dataset.storage.metadata[key] for key in ("reward_formula", "observation_names", "switches")]
    assert noted == [formula, ["level"], [1]]


@pytest.mark.parametrize(
    ("formula", "said"),
    [
        ("__import__('os').mkdir('ran')", "cannot have"),
        ("open('log.csv')", "cannot have"),
        ("water.real", "cannot have"),
        ("next(next(water))", "cannot have next(water)"),
        ("water +", "cannot read"),
        ("-" * 1500 + "water", "cannot read"),
        ("1 / (heater - 41)", "gives inf on line 4"),
        ("water * 9 ** 9 ** 9", "gives inf"),
        ("watre", "did you mean water?"),
    ],
    ids=lambda value: value[:20],
)
def test_a_formula_runs_nothing_and_its_faults_are_named(formula, said):
    Path("log.csv").write_text(CLEAN)
    assert said in refusal(IMPORT, "log.csv --id plant/log-v0 --obs water --action heater --reward-formula", [formula])
    assert not Path("ran").exists()


KILLED = """
import os, onefile_rl, onefile_tools.importing as tool
write = tool.write_episodes
tool.write_episodes = lambda *arguments: (write(*arguments), os.kill(os.getpid(), 9))
tool.main()
"""


@pytest.mark.parametrize("fault", ["a kill", "a full disk"])
def test_an_import_that_fails_midway_leaves_no_dataset_and_can_be_repeated(fault, monkeypatch):
    Path("log.csv").write_text(text(rows(3000)))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    start, limit = (["-c", KILLED], -1) if fault == "a kill" else (["-m", IMPORT], 20_000)
    command = [sys.executable, *start, "log.csv", "--id", "plant/log-v0", *FLAGS.split()]
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))}
    failed = subprocess.run(command, capture_output=True, text=True, check=False, **limited)
    assert failed.returncode == -9 if fault == "a kill" else failed.stderr.startswith("error: cannot write")
    assert not minari.list_local_datasets() and failed.stderr.count("\n") <= 1
    assert imported(None).total_steps == 2999 and not list(Path("minari").rglob("*.partial"))

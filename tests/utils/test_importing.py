"""rl-import: tables as people save them, read back with Minari itself."""

from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import minari
import numpy as np
import pytest
from driving import call, refusal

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
    "newest first": text(rows()[::-1]),
    **{
        spelling: text(rows(spelling=spelling))
        for spelling in ("%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d/%m/%y %H:%M:%S", "%Y-%m-%dT%H:%M:%S+01:00")
    },
}


@pytest.mark.parametrize("form", [*SAVED_AS, "parquet"])
def test_a_table_gives_the_same_dataset_however_it_was_saved(form):
    if form == "parquet":
        Path("clean.csv").write_text(CLEAN)
        duckdb.read_csv("clean.csv").write_parquet("it's [a] log")
    dataset = imported(SAVED_AS.get(form), name="it's [a] log")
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
    assert "gap in time: 1" in said and "missing value: 2" in said and "'Bad'" in said


@pytest.mark.parametrize("seed", range(5))
def test_no_transition_crosses_a_cut_and_none_is_lost(seed):
    rng, table, expected = np.random.default_rng(seed), [], set()
    for machine, name in enumerate(("left", "right", "007")):
        logged, broken, ended = rng.random((3, 40)) < [[0.9], [0.1], [0.1]]
        for t in np.flatnonzero(logged):
            table.append([t, 100 * machine + t, "" if broken[t] else 1, 0, 0, name, ended[t]])
            if not broken[t] and (ended[t] or (t < 39 and logged[t + 1] and not broken[t + 1])):
                expected.add((100 * machine + t, 100 * machine + t + (not ended[t]), ended[t]))
    shuffled = text([table[row] for row in rng.permutation(len(table))], header=[*HEADER, "machine", "failed"])
    dataset = imported(shuffled, f"{FLAGS} --episode machine --terminal failed --action-low -1 --action-high 1")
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
        (text(rows() + rows()), "", "add --episode"),
        (text(rows(), header=[*HEADER[:4], "air"]), "--reward water", "2 columns called air"),
        (text(rows(), "\t").replace("15.125", "15,125"), "", "'15,125' may have a decimal comma"),
        (text(rows(), ";").replace("15.125", "1.015,125"), "", "mark between thousands"),
        (TWO_WAYS, "", "give --time-format"),
        (text(rows(1)), "", "no row is followed"),
        (text([]), "", "no rows below its header"),
        ("", "", "log.csv"),
        (CLEAN.replace("air", "air °C").encode("latin-1"), "", "see --encoding"),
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

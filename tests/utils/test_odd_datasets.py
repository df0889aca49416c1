"""Datasets as people save them give the clean file's episodes, or a message that names the cause."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from driving import O2O, refusal
from minari.data_collector import EpisodeBuffer

import td3_offline2online_jax as o2o
from utils.datasets import Dataset, with_dataset_settings
from wrappers.make import make_env

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
EPISODES, LENGTH = 8, 30


@pytest.fixture(autouse=True)
def own_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def clean():
    """Smooth paths, far apart."""
    rng = np.random.default_rng(0)
    paths = np.float32(rng.normal(0, 20, (EPISODES, 1, 3)) + rng.normal(size=(EPISODES, LENGTH + 1, 3)).cumsum(1))
    rows = EPISODES * LENGTH
    columns = dict(observations=paths[:, :-1].reshape(rows, 3), next_observations=paths[:, 1:].reshape(rows, 3))
    columns |= dict(actions=rng.uniform(-2, 2, (rows, 1)), rewards=rng.normal(size=rows), terminals=np.zeros(rows))
    return columns | {"timeouts": np.arange(rows) % LENGTH == LENGTH - 1}


def read(columns):
    np.savez("data.npz", **columns)
    return Dataset("data.npz", make_env("Pendulum-v1", 0))


def without(columns, *keys):
    return {key: column for key, column in columns.items() if key not in keys}


def in_turn(columns, envs):
    return {key: np.stack(np.split(column, envs), 1).reshape(column.shape) for key, column in columns.items()}


SPELT = dict(
    observations="Obs", actions="action", terminals="terminated", timeouts="truncated", next_observations="next_obs"
)
ODD = {
    "other keys": lambda columns: {SPELT.get(key, key): column for key, column in columns.items()},
    "dones beside terminals": lambda columns: without(columns, "timeouts") | {"dones": columns["timeouts"]},
    "two envs": lambda columns: in_turn(columns, 2),
    "four envs": lambda columns: in_turn(columns, 4),
    "unfilled": lambda columns: {key: np.concatenate([column, 0 * column]) for key, column in columns.items()},
}


@pytest.mark.parametrize("lacking", ["", "next_observations"])
@pytest.mark.parametrize("form", ODD)
def test_it_is_read_as_the_clean_file(form, lacking):
    columns = without(clean(), lacking)
    assert read(ODD[form](columns)).fingerprint == read(columns).fingerprint


def test_next_observations_show_the_ends_that_qlearning_dataset_drops():
    columns = clean()
    dataset = read({key: column[~columns["timeouts"]] for key, column in without(columns, "timeouts").items()})
    np.testing.assert_allclose(dataset.returns, columns["rewards"].reshape(EPISODES, -1)[:, :-1].sum(1), atol=1e-5)


def test_what_cannot_be_sorted_out_is_refused(capsys):
    columns = without(clean(), "next_observations", "timeouts")
    read(columns)
    assert not capsys.readouterr().err
    unread = columns | {"was_truncated": columns["terminals"]}
    for doubtful, said in ((in_turn(columns, 4), "steps of 4 envs in turn"), (unread, "was_truncated, which is not")):
        np.savez("doubtful.npz", **doubtful)
        assert said in refusal(O2O, "--dataset doubtful.npz --run-dir run") and not Path("run").exists()


def test_a_run_that_began_on_a_misread_file_resumes_on_the_same_transitions(capsys):
    columns = without(clean(), "next_observations")
    as_then = read(without(columns, "timeouts"))
    dataset = read(without(columns, "timeouts") | {"truncated": columns["timeouts"]})
    assert len(dataset) < len(as_then)
    dataset.load_state_dict(as_then.state_dict())
    assert len(dataset) == len(as_then) and "misread" in capsys.readouterr().err


def test_interleaved_rows_that_nothing_shows_are_read_once_the_user_says_so():
    columns = without(clean(), "next_observations")
    np.savez("turns.npz", **without(in_turn(columns, EPISODES), "timeouts"))
    assert (
        Dataset("turns.npz", make_env("Pendulum-v1", 0), interleaved=EPISODES).fingerprint == read(columns).fingerprint
    )


@pytest.mark.parametrize("lacking", ["", "next_observations"])
def test_a_vector_envs_reset_steps_are_no_transitions(lacking):
    envs = gym.make_vec("Pendulum-v1", 1 if lacking else 4, "sync", max_episode_steps=5)
    envs.action_space.seed(0)
    obs, rows = envs.reset(seed=0)[0], []
    for _ in range(60):
        following, *outcome, _ = envs.step(action := envs.action_space.sample())
        rows.append((obs, action, following, *outcome))
        obs = following
    keys = "observations", "actions", "next_observations", "rewards", "terminals", "timeouts"
    dataset = read(without(dict(zip(keys, map(np.concatenate, zip(*rows, strict=True)), strict=True)), lacking))
    assert len(dataset) == (40 if lacking else 200) and dataset.take(np.arange(len(dataset))).reward.max() < 0


def test_actions_that_fill_the_unit_range_of_a_wider_env_are_refused_until_the_user_says_what_they_are():
    columns = clean()
    np.savez("unit.npz", **columns | {"actions": columns["actions"] / 2})
    assert "--unit-actions" in refusal(O2O, "--dataset unit.npz --env-id Pendulum-v1")
    for unit_actions, scale in ((True, 1), (False, 0.5)):
        dataset = Dataset("unit.npz", make_env("Pendulum-v1", 0), unit_actions=unit_actions)
        assert dataset.state_dict() and dataset.action == pytest.approx(scale * read(columns).action, abs=1e-5)


def test_d3rlpy_2s_layout():
    columns = without(clean(), "next_observations")
    columns["terminals"][LENGTH - 1] = 1
    with h5py.File("theirs.h5", "w") as file:
        file["columns"], file["num_episodes"] = ["observations", "actions", "rewards", "terminated"], EPISODES
        for episode in range(EPISODES):
            file[f"terminated_{episode}"] = episode == 0
            for key in ("observations", "actions", "rewards"):
                file[f"{key}_{episode}"] = np.split(columns[key], EPISODES)[episode].reshape(LENGTH, -1)
    assert Dataset("theirs.h5", make_env("Pendulum-v1", 0)).fingerprint == read(columns).fingerprint


def record(env, **described):
    steps = dict(actions=np.full((2, 1), 0.5), rewards=[0, 0], terminations=[False] * 2, truncations=[False, True])
    minari.create_dataset_from_buffers(
        "lab/a-v0", [EpisodeBuffer(observations=np.zeros((3, 3)), **steps)], env, **described
    )
    return Path("minari/lab/a-v0/data")


def test_a_minari_datasets_action_wrapper_is_rebuilt_and_another_evaluation_env_is_named(capsys):
    recorded = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", g=5), min_action=0, max_action=1)
    record(gym.wrappers.RecordEpisodeStatistics(recorded), eval_env=gym.make("Pendulum-v1", g=9))
    args = with_dataset_settings(o2o.Args(dataset="lab/a-v0"))
    assert Dataset(args.dataset, o2o.build_env(args)).take(np.arange(2)).action.tolist() == [[0], [0]]
    said = capsys.readouterr().err
    assert "g=9" in args.env_kwargs and "with g=9, but the data was recorded with g=5" in said and "lacks" not in said


def test_a_missing_package_and_half_a_download_are_named():
    data = record(gym.make("Pendulum-v1"), requirements=["absent-sim>=2"])
    metadata = json.loads((data / "metadata.json").read_text())
    (data / "metadata.json").write_text(json.dumps(metadata | {"env_module": "absent_sim"}))
    assert "install the package 'absent-sim>=2'" in refusal(O2O, "--dataset lab/a-v0")
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:3000])
    assert "half downloaded" in refusal(O2O, "--dataset lab/a-v0")
    shutil.rmtree(data)
    data.mkdir()
    assert "half downloaded" in refusal(O2O, "--dataset lab/a-v0")

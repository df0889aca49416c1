import json
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from driving import DRIFT, O2O, PENDULUM_DATA, PPO, SHORT, TD3, call, last_json, refusal, run, weights
from minari.data_collector import EpisodeBuffer

import td3_offline2online_jax as o2o
from utils.datasets import Dataset, with_dataset_settings
from wrappers.make import make_env

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
COUNTER = "user_envs:Counter-v0"


@pytest.fixture(autouse=True)
def own_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def save_hdf5(name, **columns):
    with h5py.File(name, "w") as file:
        for key, column in columns.items():
            file[key] = column
    return name


def save_npz(name, **columns):
    with open(name, "wb") as file:
        np.savez_compressed(file, **columns)
    return name


def random_episodes(seed):
    """Observations are (episode, step). Episodes last 1 to 4 steps, and those of 4 meet the time limit."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 5, 12)
    obs = np.array([(episode, step) for episode, length in enumerate(lengths) for step in range(length)])
    ends = np.isin(np.arange(len(obs)), np.cumsum(lengths) - 1)
    terminals = ends & ((obs[:, 1] < 3) | (obs[:, 0] % 2 == 0))
    columns = dict(observations=obs, actions=rng.uniform(-1, 1, (len(obs), 1)), rewards=obs[:, 0] + 0.5)
    return columns | {"terminals": terminals}, ends, lengths


def as_minari(columns, ends, lengths):
    parts = [np.split(column, np.cumsum(lengths)[:-1]) for column in (*columns.values(), ends)]
    buffers = [
        EpisodeBuffer(None, None, None, np.vstack([obs, obs[-1] + [0, 1]]), actions, rewards, terminals, last, {})
        for obs, actions, rewards, terminals, last in zip(*parts, strict=True)
    ]
    return minari.create_dataset_from_buffers("test/counter-v0", buffers, gym.make(COUNTER)).id


FORMATS = {
    "d4rl": lambda columns, ends, _: save_hdf5("a", **columns, timeouts=ends & ~columns["terminals"]),
    "both flags set": lambda columns, ends, _: save_npz("a", **columns, timeouts=ends),
    "truncations": lambda columns, ends, _: save_npz("a", **columns, truncations=ends),
    "no timeouts": lambda columns, *_: save_hdf5("a", **columns),
    "d3rlpy": lambda columns, ends, _: save_hdf5(
        "a", **columns, episode_terminals=ends * 1.0, discrete_action=False, version="1.0"
    ),
    "next observations": lambda columns, ends, _: save_npz(
        "a", **columns, timeouts=ends, next_observations=columns["observations"] + [0, 1]
    ),
    "minari": as_minari,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FORMATS)
def test_no_transition_crosses_an_episodes_end(name, seed):
    columns, ends, lengths = random_episodes(seed)
    dataset = Dataset(FORMATS[name](columns, ends, lengths), make_env(COUNTER, 0, ["max_episode_steps=4"]))
    rows = dataset.take(np.arange(len(dataset)))
    kept = np.ones_like(ends) if name in ("minari", "next observations") else ~ends | columns["terminals"]
    np.testing.assert_array_equal(rows.obs, columns["observations"][kept])
    np.testing.assert_array_equal(rows.terminated, columns["terminals"][kept])
    np.testing.assert_array_equal(rows.next_obs - rows.obs, np.outer(1 - rows.terminated, [0, 1]))
    np.testing.assert_allclose(rows.action, columns["actions"][kept], atol=1e-5)
    np.testing.assert_array_equal(dataset.returns, lengths * (np.arange(12) + 0.5))


@pytest.mark.slow
def test_the_same_data_gives_the_same_model_however_it_was_saved():
    columns = dict(np.load(PENDULUM_DATA))
    wide = {key: column.astype(np.float64).reshape(600, -1) for key, column in columns.items()}
    flat = {key: column.squeeze().astype(int if column.dtype == bool else ">f4") for key, column in columns.items()}
    d3rlpy = columns | {"episode_terminals": np.float32(columns["timeouts"]), "version": "1.0"}
    del d3rlpy["timeouts"]
    extras = {"infos/qpos": np.zeros(7), "metadata/algorithm": "SAC"}
    files = (
        PENDULUM_DATA,
        save_hdf5("wide data.NPZ", **wide, **extras),
        save_npz("flät.h5", **flat),
        save_hdf5("d", **d3rlpy),
    )
    for number, path in enumerate(files):
        call(O2O, SHORT[O2O], "--dataset", [path], "--run-dir", number)
    assert len({weights(str(number)) for number in range(4)}) == 1


def test_actions_are_rescaled_by_the_envs_bounds():
    save_npz("a", observations=np.zeros(2), actions=[[10, 0], [25, -0.015]], rewards=[0, 0], terminals=[1, 1])
    actions = Dataset("a", make_env("ProbeBounds-v0", 0)).take(np.arange(2)).action
    np.testing.assert_allclose(actions, [[-1 + 1e-5, 1 - 1e-5], [0.5, -0.5]], atol=1e-6)


def test_a_feature_that_never_varies_keeps_its_unit():
    obs = np.column_stack([np.zeros(9), np.full(9, 0.1), np.arange(9) * 1e-4])
    save_npz("a", observations=obs, actions=np.zeros(9), rewards=np.zeros(9), terminals=np.ones(9))
    np.testing.assert_allclose(
        Dataset("a", make_env("Pendulum-v1", 0)).obs_moments().variance, [1, 1, obs[:, 2].var()], 1e-4
    )


def with_value(column, row, value):
    column = column.astype(float)
    column[row] = value
    return column


@pytest.mark.parametrize("save", [save_hdf5, save_npz])
@pytest.mark.parametrize(
    ("key", "spoil", "said"),
    [
        ("rewards", None, "lacks rewards; it has"),
        ("rewards", lambda column: column[:-1], "has 599 rows, but observations has 600"),
        ("rewards", lambda column: np.column_stack([column] * 2), "2 numbers a row"),
        ("observations", lambda column: with_value(column, 41, np.nan), "holds NaN in row 41, counting from 0"),
        ("observations", lambda column: with_value(column, 5, 1e300), "holds inf in row 5"),
        ("observations", lambda column: column[:, :2], "2 numbers a row, but the env's have 3"),
        ("actions", lambda column: with_value(column, 7, 9), "action 9 in row 7, counting from 0, far outside"),
        ("terminals", lambda column: with_value(column, 3, 0.99), "a flag is 0 or 1"),
        ("terminals", lambda column: np.full(600, b"no"), "cannot read the dataset"),
    ],
)
def test_faulty_data_is_refused(save, key, spoil, said):
    columns = dict(np.load(PENDULUM_DATA))
    column = columns.pop(key)
    assert said in refusal(O2O, SHORT[O2O], "--dataset", save("a", **columns, **{key: spoil(column)} if spoil else {}))
    assert not list(Path().glob("runs/*"))


def test_what_is_no_dataset_is_refused():
    Path("notes.csv").write_text("a,b\n")
    Path("cut.npz").write_bytes(PENDULUM_DATA.read_bytes()[:999])
    columns = dict(np.load(PENDULUM_DATA))
    save_hdf5("early", **columns, episode_terminals=columns["timeouts"], discrete_action=False)
    with h5py.File("vast", "w") as file:
        for key, column in columns.items():
            file.create_dataset(key, (10**13, *column.shape[1:]), "f4", chunks=True)
    messages = {"notes.csv": "neither an HDF5 nor", "cut.npz": "cannot read", "early": "one row late"}
    messages |= {"vast": "GB of memory", "absent.h5": "no dataset at", "lab/absent-v0": "--download-dataset"}
    for source, said in messages.items():
        assert said in refusal(O2O, SHORT[O2O], "--dataset", source)
    assert "--dataset is needed" in refusal(O2O)
    assert "names no env" in refusal(O2O, "--total-timesteps 5 --dataset", PENDULUM_DATA)


def test_a_million_transitions_load_in_under_twice_their_size():
    rows, env = 10**6, make_env("Pendulum-v1", 0)
    columns = dict(observations=np.ones((rows, 3), "f"), actions=np.ones((rows, 1), "f"), rewards=np.ones(rows, "f"))
    save_hdf5("a", **columns, terminals=np.zeros(rows, bool))
    tracemalloc.start()
    dataset = Dataset("a", env)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset.returns) == 5000 and peak < 2 * Path("a").stat().st_size


@pytest.mark.parametrize(
    ("script", "flags", "steps", "terminates"),
    [
        (TD3, "--env-kwargs g=5 max_episode_steps=9", 9, False),
        (TD3, "--env-id Hopper-v5 --env-kwargs healthy_z_range=[0.5,Infinity] max_episode_steps=3", 3, False),
        (TD3, "--env-id ProbeBounds-v0", 1, True),
        (TD3, "--env-id user_envs:Drift-v0 --env-kwargs untidy=same_array length=-1", 30, False),
        (TD3, "--env-id user_envs:Spaces-v0 --env-kwargs obs=nested", 4, False),
        (TD3, "--env-id user_envs:Spaces-v0 --env-kwargs obs=discrete action=scalar", 4, False),
        pytest.param(PPO, "", 25, False, marks=pytest.mark.slow),
        (O2O, "", 200, False),
    ],
)
@pytest.mark.slow
def test_a_recording_holds_the_episodes_played_and_names_its_env(script, flags, steps, terminates, capsys, monkeypatch):
    monkeypatch.setattr("evals.policy.STEP_CAP", 30)
    call(script, SHORT[script], flags, "--run-dir run")
    call(script, "--evaluate run --record-dataset lab/mine-v0 --record-noise 0.1")
    returns = last_json(capsys.readouterr().out)["returns"]
    for episode, total in zip(minari.load_dataset("lab/mine-v0"), returns, strict=True):
        assert episode.rewards.sum() == pytest.approx(total)
        assert list(episode.terminations) == [False] * (steps - 1) + [terminates]
        assert list(episode.truncations) == [False] * (steps - 1) + [not terminates]

    args = with_dataset_settings(o2o.Args(dataset="lab/mine-v0"))
    assert ("g=5" in args.env_kwargs) == ("g=5" in flags)
    env = o2o.build_env(args)
    dataset = Dataset(args.dataset, env)
    assert len(dataset) == 2 * steps
    # Replayed in the env that the dataset names, its first transition comes about again.
    first = dataset.take(np.array(0))
    obs, _ = env.reset(seed=int(np.random.SeedSequence(1, spawn_key=(0, 1)).generate_state(1)[0] >> 1))
    next_obs, reward, *_ = env.step(first.action)
    np.testing.assert_allclose([*obs, *next_obs, reward], [*first.obs, *first.next_obs, first.reward], atol=0.01)


def test_a_recording_is_of_the_wrapped_env_and_names_its_wrappers(capsys):
    wrappers = "FrameStackObservation(stack_size=3)", "user_envs:Repeat"
    call(TD3, DRIFT, "--run-dir run --wrappers", *wrappers)
    call(TD3, "--evaluate run --record-dataset lab/mine-v0")
    returns = last_json(capsys.readouterr().out)["returns"]
    args = with_dataset_settings(o2o.Args(dataset="lab/mine-v0"))
    dataset = Dataset(args.dataset, o2o.build_env(args))
    assert args.wrappers == wrappers and "warning" not in capsys.readouterr().err
    assert dataset.take(np.arange(len(dataset))).obs.shape == (2 * 4, 3 * 2)
    assert dataset.returns == pytest.approx(returns)


@pytest.mark.parametrize("through", ["entry point", "env_module", "wrappers", "no spaces", "no spaces, a wrapper"])
def test_a_dataset_runs_no_code_that_came_with_it(through, monkeypatch):
    as_minari(*random_episodes(0))
    home = Path("minari/test/counter-v0").rename("theirs")
    monkeypatch.syspath_prepend(Path.cwd())
    (home / "__init__.py").write_text("open('ran', 'w')")
    metadata = json.loads((home / "data/metadata.json").read_text())
    spec = json.loads(metadata["env_spec"])
    if through == "env_module":
        metadata["env_module"] = "theirs"
    elif through == "wrappers":
        metadata["wrappers"] = ["theirs:Wrapper"]
    elif through == "no spaces, a wrapper":
        spec["additional_wrappers"] = [{"name": "Wrapper", "entry_point": "theirs:Wrapper", "kwargs": {}}]
    else:
        spec["entry_point"] = "theirs:Env"
    if "no spaces" in through:
        del metadata["observation_space"]
    (home / "data/metadata.json").write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    said = refusal(O2O, "--dataset theirs")
    assert ("neither a registered env" if "no spaces" in through else "came with it") in said
    assert not Path("ran").exists()


def test_a_taken_or_malformed_id_is_refused_and_noise_is_optional():
    call(TD3, SHORT[TD3], "--env-id ProbeBounds-v0 --run-dir run")
    for name, noise in (("plain-v0", 0), ("noisy-v0", 0.1)):
        call(TD3, "--evaluate run --eval-episodes 100 --record-dataset", name, "--record-noise", noise)
        spread = np.std([episode.actions[0] for episode in minari.load_dataset(name)], axis=0)
        np.testing.assert_allclose(spread / [10, 0.01], noise, atol=0.03)
    assert "exists already" in refusal(TD3, "--evaluate run --record-dataset plain-v0")
    assert len(minari.load_dataset("plain-v0")) == 100
    for name in ("unversioned", "../up-v0"):
        assert "takes an id such as" in refusal(TD3, "--evaluate run --record-dataset", name)
    assert "--evaluate" in refusal(TD3, "--record-dataset new-v0")


class DatasetHub(BaseHTTPRequestHandler):
    """As much of the Hugging Face Hub as Minari's download asks for. It serves one repository, lab/test."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if "/resolve/" in path:
            body = files[path.split("/", 6)[6]]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": str(hash(name))} for name in files
            ]
            body = json.dumps(listing).encode()
        else:
            info = {"id": "lab/test", "sha": "0" * 40, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps([info] if path == "/api/datasets" else info).encode()
        self.send_response(200)
        for header in {"Content-Length": len(body), "ETag": f'"{hash(path)}"', "X-Repo-Commit": "0" * 40}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.mark.slow
def test_a_minari_dataset_is_downloaded_once_for_parallel_runs_over_half_a_download(tmp_path):
    as_minari(*random_episodes(0))
    shutil.copytree("minari", "served")
    os.truncate("minari/test/counter-v0/data/main_data.hdf5", 3000)
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as server:
        root = Path("served/test")
        server.files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        server.files["namespace_metadata.json"] = b'{"datasets": ["test/counter-v0"]}'
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "*"}
        threading.Thread(target=server.serve_forever).start()
        try:
            flags = "--dataset hf://lab/test/counter-v0 --offline-steps 1 --total-timesteps 0 --hidden-dims 4"
            with ThreadPoolExecutor() as pool:
                printed = list(pool.map(lambda _: run(O2O, flags, "--download-dataset", env=env, cold=True), range(2)))
            assert all("12 episodes" in each for each in printed) and "".join(printed).count("Downloading test/") == 1
            assert "12 episodes" in run(O2O, flags, env=env)
        finally:
            server.shutdown()

"""How the preset's benchmarks turn a kept curve into the published figures."""

import gymnasium as gym
import numpy as np
import pytest

import envs  # noqa: F401 (registers the probes)
from benchmarks import racing
from benchmarks.cleanrl import OldEndings
from benchmarks.td3_ablation import cell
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
    assert cell([keep(tmp_path, [7] * 50, [90] * 50)]) == "7 (7) in 1.5 min"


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

"""How the preset's benchmarks turn a kept curve into the published figures."""

import numpy as np
import pytest

from benchmarks import racing
from benchmarks.td3_ablation import score, share_kept
from utils.folder import write_json


def keep(folder, returns, seconds):
    path = folder / "curve.json"
    write_json(path, {"steps": list(range(len(returns))), "returns": returns, "seconds": seconds})
    return path


def test_a_return_is_the_mean_of_the_last_ten_episodes_that_had_ended(tmp_path):
    path = keep(tmp_path, returns=list(range(1, 121)), seconds=list(range(6, 721, 6)))  # ten episodes a minute
    curve = racing.read(path)
    assert np.isnan(racing.return_after(curve, 0.95))
    assert racing.return_after(curve, 2) == racing.return_after(curve, 2.05) == pytest.approx(15.5)
    assert racing.minutes_to(curve, 15) == 2
    assert racing.minutes_to(curve, 120) == np.inf  # one episode is not enough
    assert racing.final_return(path) == pytest.approx(70.5)


def test_many_short_episodes_weigh_only_as_much_as_their_time(tmp_path):
    path = keep(tmp_path, returns=[0] * 30 + [100], seconds=[*range(0, 60, 2), 60])
    assert racing.mean_return_between(racing.read(path, episodes=1), 0, 2) == pytest.approx(50)


def test_each_env_counts_alike_in_the_share_kept():
    whole, without = np.array([[900, 1100], [10, 10]]), np.array([[500, 500], [9, 11]])
    assert share_kept(without, whole) == pytest.approx(0.75)


def test_an_ablation_scores_the_late_part_of_a_run(tmp_path):
    path = keep(tmp_path, returns=[0] * 20 + [10] * 50 + [30] * 50, seconds=list(range(1, 121)))
    assert score(path, minutes=1) == pytest.approx(10)
    assert score(path, minutes=None) == pytest.approx(30)

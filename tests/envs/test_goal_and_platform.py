import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from onefile_envs.published import GoalObservation, ScaledState, published_view
from wrappers.make import make_env
from wrappers.mixed import mixed_wrappers

both = pytest.mark.parametrize("name", ["Goal", "Platform"])


def action_of(env, choice, parameters):
    return choice, tuple(
        np.array(parameters) if k == choice else np.zeros(box.shape) for k, box in enumerate(env.action_space[1])
    )


def replay(name, episode):
    """Hold a recorded episode of the original envs against ours, raw and wrapped."""
    env = gym.make(f"onefile_envs:{name}-v0").unwrapped
    extended = GoalObservation(env) if name == "Goal" else gym.wrappers.TransformObservation(env, np.array, None)
    scaled = ScaledState(extended)

    def check(obs, recorded):
        np.testing.assert_allclose(obs, recorded["obs"], atol=1e-6, rtol=0)
        np.testing.assert_allclose(
            scaled.observation(extended.observation(obs)), recorded["wrapped"], atol=1e-6, rtol=0
        )

    check(env.reset(seed=episode["seed"])[0], episode)
    for step in episode["steps"]:
        obs, reward, terminated, _, _ = env.step(action_of(env, step["action"], step["params"]))
        check(obs, step)
        assert reward == pytest.approx(step["reward"], abs=1e-6)
        assert terminated == step["terminated"]


@both
def test_recorded_episodes_replay(name):
    recorded = json.loads(Path(__file__).parent.with_name("data").joinpath(f"{name.lower()}_episodes.json").read_text())
    assert len(recorded["episodes"]) == 4
    for episode in recorded["episodes"]:
        replay(name, episode)


@pytest.mark.parametrize(("name", "published"), [("Goal", -8.082736), ("Platform", 0.151665)])
def test_a_random_policy_scores_as_in_the_original(name, published):
    env, total = gym.make(f"onefile_envs:{name}-v0"), 0
    for seed in range(5000):
        env.reset(seed=seed)
        rng, ended = np.random.default_rng([seed, 1]), False
        while not ended:
            choice = rng.integers(3)
            box = env.action_space[1][choice]
            low, high = np.round([box.low.astype(float), box.high.astype(float)], 2)
            _, reward, terminated, truncated, _ = env.step(action_of(env, choice, rng.uniform(low, high)))
            total, ended = total + reward, terminated or truncated
    assert total / 5000 == pytest.approx(published, abs=1e-5)


@both
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
def test_gymnasiums_checker_passes(name):
    check_env(gym.make(f"onefile_envs:{name}-v0", render_mode="rgb_array").unwrapped)


@both
def test_a_parameter_beyond_its_bound_acts_as_the_bound(name):
    env = gym.make(f"onefile_envs:{name}-v0").unwrapped
    for choice, box in enumerate(env.action_space[1]):
        seen = []
        for parameters in (np.round(box.high.astype(float), 2), box.high + 100):
            env.reset(seed=choice)
            seen.append(env.step(action_of(env, choice, parameters))[0])
        np.testing.assert_allclose(*seen, atol=1e-5)


@both
def test_frames_follow_the_episode(name):
    env = gym.make(f"onefile_envs:{name}-v0", render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render()
    env.step(action_of(env, 0, env.action_space[1][0].high / 4))
    assert before.dtype == np.uint8 and before.shape[2] == 3
    assert (before != env.render()).any()


def test_each_choice_gets_its_own_slice_of_the_row():
    row, plain = make_env("Goal-v0", 3, wrap=lambda env: mixed_wrappers(published_view(env))), gym.make("Goal-v0")
    for choice, parameters in enumerate([[10.0, 7.5], [0.25 * 7.01], [-0.75 * 7.01]]):
        row.reset(seed=3), plain.reset(seed=3)
        row.step([choice, -0.5, 0.5, 0.25, -0.75])
        expected = plain.step(action_of(plain, choice, parameters))[0]
        np.testing.assert_allclose(row.unwrapped._observe(), expected, atol=1e-4)

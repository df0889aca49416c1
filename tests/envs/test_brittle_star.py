import importlib
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from driving import PPO, SHORT, TD3, call, needs_star, refusal, results, scalars
from gymnasium.utils.env_checker import check_env

import ppo_brittle_star_jax as ppo
from onefile_envs.brittle_star.env import BrittleStarEnv
from onefile_envs.brittle_star.view import OwnView, star_wrappers
from wrappers.batch import EnvBatch, first_seed
from wrappers.vector import EnvList, make_envs

pytestmark = needs_star
DIRECTED = "onefile_envs:BrittleStarDirected-v0"


def rowing(env, step):
    """A scripted gait along arm 0, in the env's own units."""
    phase = 2 * np.pi * 0.7 * 0.04 * step
    action = np.zeros((5, 4, 2))
    action[1:, :, 0] = 0.5 * np.cos(phase) * np.array([1, 1, -1, -1])[:, None]
    action[1:, :, 1] = np.sin(phase)
    return action.ravel() * env.action_space.high


def test_the_rowing_gait_covers_its_known_distance_in_125_steps():
    env = gym.make("onefile_envs:BrittleStarUndirected-v0")
    env.reset(seed=0)
    steps = [env.step(rowing(env, step)) for step in range(125)]
    assert sum(step[1] for step in steps) == pytest.approx(0.94, abs=0.02)
    assert [step[3] for step in steps] == [False] * 124 + [True]


def test_reaching_the_target_terminates():
    env = gym.make(DIRECTED)
    env.reset(seed=0)
    env.unwrapped.batch.targets[0] = 0.6, 0
    for step in range(125):
        obs, _, terminated, _, info = env.step(rowing(env, step))
        assert terminated == info["is_success"] == (obs[-1] < 0.2)
        if terminated:
            break
    assert terminated


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize(
    ("task", "body", "observed", "actions"),
    [
        ("Undirected", 4, 192, 40),
        ("LightEscape", 4, 213, 40),
        ("Directed", 4, 195, 40),
        ("Directed", [4, 0, 4, 4, 4], 159, 32),
    ],
)
def test_sizes_and_gymnasiums_checker(task, body, observed, actions):
    env = gym.make(f"onefile_envs:BrittleStar{task}-v0", segments_per_arm=body).unwrapped
    assert (env.observation_space.shape, env.action_space.shape) == ((observed,), (actions,))
    check_env(env, skip_render_check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("Undirected", "undirected_locomotion"), ("Directed", "directed_locomotion"), ("LightEscape", "light_escape")],
)
def test_observations_and_rewards_match_biorobots_own_env(ours, theirs):
    from biorobot.brittle_star.mjcf.arena.aquarium import AquariumArenaConfiguration, MJCFAquariumArena
    from biorobot.brittle_star.mjcf.morphology.morphology import MJCFBrittleStarMorphology
    from biorobot.brittle_star.mjcf.morphology.specification.default import (
        default_brittle_star_morphology_specification as specification,
    )

    name = f"BrittleStar{theirs.title().replace('_', '')}Environment"
    shared, dual = (
        importlib.import_module(f"biorobot.brittle_star.environment.{theirs}.{part}") for part in ("shared", "dual")
    )
    own = {"Directed": {"target_distance": 3}, "LightEscape": {"light_perlin_noise_scale": 0}}.get(ours, {})
    timing = {"simulation_time": 5, "time_scale": 2, "num_physics_steps_per_control_step": 10}
    oracle = getattr(dual, name).from_morphology_and_arena(
        morphology=MJCFBrittleStarMorphology(specification(5, 4, use_p_control=True)),
        arena=MJCFAquariumArena(AquariumArenaConfiguration(size=(10, 5), sand_ground_color=True, attach_target=True)),
        configuration=getattr(shared, f"{name}Configuration")(
            **timing, **own, solver_iterations=4, solver_ls_iterations=10
        ),
        backend="MJC",
    )

    def potential(seen):  # its own native reward is always 0
        if ours == "LightEscape":
            light = np.append(seen["disk_light_intake"], seen["segment_light_intake"])
            return -np.average(light, weights=env.body.areas)
        return -seen["xy_distance_to_target"].item() if ours == "Directed" else np.hypot(*seen["disk_position"][:2])

    env, state = gym.make(f"onefile_envs:BrittleStar{ours}-v0").unwrapped, oracle.reset(np.random.RandomState(0))
    env.reset(seed=0)
    env.batch.targets[0] = state.mj_model.body("target").pos[:2]
    order = "joint_position joint_velocity joint_actuator_force actuator_force disk_position disk_rotation "
    order += "disk_linear_velocity disk_angular_velocity segment_contact unit_xy_direction_to_target "
    order += "xy_distance_to_target segment_light_intake disk_light_intake"
    for step in range(15):
        before, action = potential(state.observations), rowing(env, step).astype(np.float32)
        state = oracle.step(state, action)
        obs, reward, *_ = env.step(action)
        expected = np.concatenate([np.ravel(state.observations.get(key, [])) for key in order.split()])
        np.testing.assert_allclose(obs, expected, atol=1e-3, rtol=1e-2)
        assert step == 0 or reward == pytest.approx(potential(state.observations) - before, abs=1e-6)


@pytest.mark.slow
def test_mjx_agrees_with_native_from_the_same_state():
    native, mjx = (
        gym.make_vec(DIRECTED, 4, segments_per_arm=1, backend=name, max_episode_steps=6) for name in ("native", "mjx")
    )
    np.testing.assert_allclose(native.reset(seed=0)[0][:, 40:46], mjx.reset(seed=0)[0][:, 40:46], atol=1e-6)
    native.action_space.seed(0)
    for _ in range(9):
        mjx.load_state_dict(native.state_dict())
        action = native.action_space.sample()
        (obs, reward, _, cut, _), (mjx_obs, mjx_reward, _, mjx_cut, _) = native.step(action), mjx.step(action)
        np.testing.assert_allclose(mjx_obs[:, 40:43], obs[:, 40:43], atol=1e-3)  # the disk's position
        np.testing.assert_allclose(mjx_reward, reward, atol=1e-3)
        assert np.median(abs(mjx_obs - obs)) < 1e-3 and (cut == mjx_cut).all()


def test_threads_do_not_change_the_result():
    seen = []
    for threads in (1, 3):
        envs = gym.make_vec(DIRECTED, 4, threads=threads, max_episode_steps=5, reset_noise=0.05, random_yaw=True)
        envs.reset(seed=0), envs.action_space.seed(0)
        seen.append([envs.step(envs.action_space.sample())[0] for _ in range(12)])
    np.testing.assert_array_equal(*seen)


def test_an_unstable_simulation_ends_its_episode_without_reward():
    envs = gym.make_vec(DIRECTED, 2)
    envs.reset(seed=0)
    envs.physics.simulations[1].qvel[7] = np.nan
    obs, rewards, terminated, truncated, info = envs.step(envs.action_space.high)
    assert truncated.tolist() == info["unstable"].tolist() == [False, True] and not terminated.any()
    assert rewards[1] == 0 and np.isfinite(obs).all()


def test_the_animals_own_view_is_the_same_from_each_of_its_five_sides():
    views = []
    for side in range(5):
        env = star_wrappers(gym.make(DIRECTED, solver_iterations=50, solver_ls_iterations=50))
        env.reset(seed=0)
        angle = 0.3 + side * 2 * np.pi / 5
        env.unwrapped.batch.targets[0] = 3 * np.cos(angle), 3 * np.sin(angle)
        env.step(np.zeros(env.action_space.shape))
        env.action_space.seed(0)
        views.append([env.step(0.3 * env.action_space.sample())[0] for _ in range(2)][-1])
    assert np.median(np.ptp(views, axis=0)) < 0.01 * np.median(np.abs(views))


def test_the_view_reaches_every_joints_bounds():
    env = gym.make(DIRECTED, segments_per_arm=[3, 0, 1, 2, 4]).unwrapped
    view = OwnView(env)
    for sign, bound in ((1, env.action_space.high), (-1, env.action_space.low)):
        np.testing.assert_allclose(view.command(np.full((1, view.action_size), 5.0 * sign), np.zeros(1, int))[0], bound)


@pytest.mark.slow
def test_td3_trains_on_it():
    call(TD3, SHORT[TD3], "--env-id BrittleStarDirected-v0 --env-kwargs segments_per_arm=1 --run-dir run")
    assert results("run")["global_step"] == 300


def test_the_threaded_batch_gives_what_single_envs_give():
    kwargs = "max_episode_steps=4", "reset_noise=0.05", "random_yaw=true"
    args = ppo.Args(env_kwargs=kwargs, segments_per_arm=(1,), num_envs=3)
    fast = make_envs(args, ppo.build_env)
    general = EnvList([ppo.build_env(replace(args, seed=first_seed(1, 0) + env)) for env in range(3)])
    assert isinstance(fast._stepped, EnvBatch)
    for actions in np.random.default_rng(0).uniform(-1.2, 1.2, (10, 3, fast.action_size)).astype(np.float32):
        np.testing.assert_array_equal(fast.current_obs, general.current_obs)
        ours, theirs = fast.step(actions), general.step(actions)
        for column, expected in zip(ours[:4], theirs[:4], strict=True):
            np.testing.assert_array_equal(column, expected)
        assert ours.last_infos == theirs.last_infos


@pytest.mark.slow
def test_a_reward_wrapper_holds_in_training_as_in_evaluation():
    call(PPO, SHORT[PPO], "--wrappers user_envs:Bonus --run-dir run")
    returns = [value for _, value in scalars("run")["charts/episodic_return"]] + results("run")["eval_returns"]
    assert returns == pytest.approx([25] * 14, abs=0.5)
    assert "without wrappers" in refusal(PPO, SHORT[PPO], "--wrappers user_envs:Bonus --backend mjx")


def test_a_star_of_ones_own_is_not_taken_for_the_batch():
    kind = type("Heavy", (BrittleStarEnv,), {})
    spec = gym.spec("BrittleStarDirected-v0")
    gym.register("BrittleStarHeavy-v0", kind, vector_entry_point=spec.vector_entry_point, kwargs=spec.kwargs)
    with make_envs(ppo.Args(env_id="BrittleStarHeavy-v0", segments_per_arm=(1,), num_envs=2), ppo.build_env) as envs:
        assert isinstance(envs._stepped, EnvList)

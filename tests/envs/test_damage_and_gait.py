import gymnasium as gym
import numpy as np
import pytest
from driving import PPO, SHORT, call, last_json, model_path, needs_star, outcome, refusal, results, saved_step
from matplotlib.image import imread
from test_brittle_star import rowing

import ppo_brittle_star_jax as ppo
from onefile_envs.brittle_star.body import PHYSICS_STEPS, TIMESTEP
from onefile_envs.brittle_star.units import ARM_DIRECTIONS
from onefile_envs.brittle_star.view import OwnView, star_wrappers

pytestmark = needs_star
STAR = "onefile_envs:BrittleStarUndirected-v0"
SECOND_ARM = slice(8, 16)


def rowed(steps=40, **arguments):
    """The observations, and the last info."""
    env, whole = gym.make(STAR, **arguments), gym.make(STAR)
    env.reset(seed=0)
    kept = np.repeat(np.array(env.unwrapped.body.arms) > 0, 8)
    seen = [env.step(rowing(whole, step)[kept]) for step in range(steps)]
    return np.array([step[0] for step in seen]), seen[-1][4]


@pytest.mark.parametrize("control", ["position", "torque"])
@pytest.mark.parametrize("kind", ["limp", "locked", "amputated"])
def test_damage_begins_at_its_step_and_leaves_the_arm_without_torque(kind, control):
    intact, (hurt, _) = rowed(control=control)[0], rowed(damage=kind, damaged_arm=1, damage_step=10, control=control)
    np.testing.assert_array_equal(hurt[:10], intact[:10])
    angles, torques = hurt[10:, SECOND_ARM], hurt[10:, 80:120]
    assert not torques[:, SECOND_ARM].any() and torques[:, 16:].all()
    assert (np.ptp(angles, axis=0).max() > 0.01) == (kind == "limp")
    assert (abs(angles).max() < 1e-9) == (kind == "amputated")


def test_an_arm_amputated_by_the_argument_is_as_if_it_had_never_grown():
    (ghost, ghosts_info), (real, info) = (
        rowed(damage="amputated", damaged_arm=1),
        rowed(segments_per_arm=[4, 0, 4, 4, 4]),
    )
    np.testing.assert_allclose(ghost[:, 160:163], real[:, 128:131], atol=2e-3)
    assert ghosts_info == pytest.approx(info, rel=0.02) and not ghost[:, 176:180].any()  # nor does it touch


def test_speed_and_cost_of_transport_agree_with_a_sum_over_every_physics_step():
    import mujoco

    env = gym.make(STAR).unwrapped
    model, data, work = env.body.model, mujoco.MjData(env.body.model), 0
    data.qpos[2] = 0.11
    for step in range(125 * PHYSICS_STEPS):
        data.ctrl = rowing(env, step // PHYSICS_STEPS)
        mujoco.mj_step(model, data)
        work += abs(data.actuator_force * data.qvel[6:]).sum() * TIMESTEP
    distance, info = np.hypot(*data.qpos[:2]), rowed(125)[1]
    assert info["speed"] == pytest.approx(distance / 5, rel=0.02)
    assert info["cost_of_transport"] == pytest.approx(work / (9.81 * model.body_subtreemass[2] * distance), rel=0.03)


def test_a_random_arm_is_hurt_with_the_given_chance_and_the_targets_stay():
    arguments = {"segments_per_arm": [1, 0, 1, 1, 1], "damage": "limp,locked", "damage_chance": 0.3}
    hurt, intact = (gym.make_vec("onefile_envs:BrittleStarDirected-v0", 400, **given) for given in (arguments, {}))
    hurt.reset(seed=list(range(400))), intact.reset(seed=list(range(400)))
    wounds = list(filter(None, map(hurt.wound, range(400))))
    assert (
        set(wounds) == {(kind, arm) for kind in ("limp", "locked") for arm in (0, 2, 3, 4)} and 90 < len(wounds) < 150
    )
    np.testing.assert_array_equal(hurt.targets, intact.targets)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--env-kwargs damage=burnt", "damage must be one of limp"),
        ("--env-kwargs damage=limp damaged_arm=5", "damaged_arm must be"),
        ("--segments-per-arm 1 0 1 1 1 --env-kwargs damage=limp damaged_arm=1", "[0, 2, 3, 4]"),
        ("--env-kwargs damage=limp damage_chance=60", "from 0 to 1"),
        ("--env-kwargs damage=limp damage_step=-1", "damage_step must be"),
        ("--env-kwargs damage=amputated --backend mjx", "use segments_per_arm"),
        ("--env-id Pendulum-v1 --controller arm", "for the brittle star"),
        ("--controller arm --wrappers FrameStackObservation(2)", "needs the animal's own"),
        ("--policy-segments 1 1", "--policy-segments"),
        ("--damage-table", "--evaluate"),
        ("--record-gait gait.csv", "--evaluate"),
    ],
)
def test_what_makes_no_sense_is_refused(flags, named):
    assert named in refusal(PPO, flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--controller arm --wrappers user_envs:Bonus(0)"])
def test_a_run_resumes_exactly_before_and_after_the_damage(flags):
    flags = SHORT[PPO], flags, "--env-kwargs max_episode_steps=50 damage=limp,locked,amputated damage_step=20"
    call(PPO, *flags, "--no-anneal-lr --run-dir unbroken")
    call(PPO, *flags, "--no-anneal-lr --run-dir broken --total-timesteps 64")
    for steps in (128, 320):  # each env is 32, and then 14 steps into an episode
        call(PPO, "--resume --run-dir broken --total-timesteps", steps)
    assert saved_step("broken") == 320 and outcome("broken")[:2] == outcome("unbroken")[:2]


def test_each_joint_keeps_its_meaning_on_a_body_with_less():
    whole, part = (gym.make(STAR, segments_per_arm=arms).unwrapped for arms in (2, [2, 0, 1, 2, 2]))
    segments = np.array([1, 1, 0, 0, 1, 0, 1, 1, 1, 1], bool)
    present = np.r_[np.tile(segments.repeat(2), 4), np.ones(12, bool), segments]
    obs, actions = np.random.default_rng(0).normal(size=(9, 102)) * present, np.linspace(-1, 1, 180).reshape(9, 20)
    (expected, lead), view = OwnView(whole).observe(obs), OwnView(part, policy_arms=(2,) * 5)
    np.testing.assert_array_equal(view.observe(obs[:, present])[0], expected)
    np.testing.assert_array_equal(view.command(actions, lead), OwnView(whole).command(actions, lead)[:, present[:20]])


@pytest.mark.parametrize("unit", ["side", "arm"])
def test_in_a_mirrored_world_the_units_swap_places(unit):
    """The physics is the judge of every sign: mirrored targets and swapped actions must give swapped views."""
    swap = {"side": [1, 0], "arm": [4, 3, 2, 1]}[unit]
    skipped, views = int(unit == "arm"), []  # the leading arm has no partner
    for hand in (1, -1):
        env = gym.make("onefile_envs:BrittleStarDirected-v0", solver_iterations=50, solver_ls_iterations=50)
        env, rng = star_wrappers(env, unit=unit), np.random.default_rng(0)
        env.reset(seed=0)
        env.unwrapped.batch.targets[0] = 3, hand
        env.step(np.zeros(env.action_space.shape))
        for _ in range(4):
            actions = rng.uniform(-1, 1, env.action_space.shape).reshape(skipped + len(swap), -1)
            actions[:skipped] = 0
            obs = env.step((actions if hand == 1 else actions[[0] * skipped + swap]).ravel())[0]
        views.append(obs.reshape(skipped + len(swap), -1))
    own = np.r_[:20, -12:0]  # its own or the leading arm, and the disk
    np.testing.assert_allclose(views[0][skipped:, own], views[1][swap][:, own], atol=2e-3)


def test_an_arm_sees_its_neighbours_and_the_target_in_its_own_frame_and_no_further():
    view, obs = OwnView(gym.make("onefile_envs:BrittleStarDirected-v0").unwrapped, unit="arm"), np.zeros((1, 195))
    obs[0, 16:24], obs[0, -3:] = 0.1, (1, 0, 3)  # arm 2 is bent, and the target lies ahead of arm 0
    rows = view.observe(obs)[0].reshape(5, -1)
    assert rows[:, :60].any(1).tolist() == [False, True, True, True, False]
    np.testing.assert_allclose(rows[:, 60] + 1j * rows[:, 64], 1 / ARM_DIRECTIONS[[0, 1, 2, 2, 1]], atol=1e-6)

    args = ppo.Args(controller="arm", hidden_sizes=(4,))
    state = ppo.init_state(args, ppo.build_env(args))
    means = ppo.gaussian(state.actor, np.tile(rows[2], 5), args)[0].reshape(5, 8)
    assert means.any() and np.allclose(means, means[0])


@pytest.mark.slow
@pytest.mark.parametrize("body", ["--segments-per-arm 2 2 0 2 2", "--env-kwargs segments_per_arm=[2,2,0,2,2]"])
def test_a_model_plays_a_body_with_less_and_refuses_any_other(body, capsys):
    call(PPO, SHORT[PPO], "--segments-per-arm 4", body, "--eval-episodes 0 --run-dir run")
    lone = model_path("run").rename("lone")
    call(PPO, "--evaluate", lone, "--segments-per-arm 2 0 0 1 2 --eval-episodes 1")
    assert "overrule" not in capsys.readouterr().err
    assert "cannot drive 2 0 2 2 2: arm 2" in refusal(PPO, "--evaluate", lone, "--segments-per-arm 2 0 2 2 2")
    assert ppo.load_policy(lone, segments_per_arm=(2, 0, 0, 1, 2))(np.ones(60)).shape == (10,)


@pytest.mark.slow
def test_the_table_of_damage_and_the_gait(capsys):
    call(PPO, SHORT[PPO], "--run-dir run")
    call(PPO, "--evaluate run --damage-table")
    rows = last_json(capsys.readouterr().out)["damage_table"]
    assert rows[0]["returns"] == results("run")["eval_returns"] and len({row["mean_return"] for row in rows}) == 16
    call(PPO, "--evaluate run --segments-per-arm 1 1 1 1 0")
    returns = last_json(capsys.readouterr().out)["returns"]
    assert (rows[-1]["damage"], rows[-1]["arm"], rows[-1]["returns"]) == ("amputated", 4, returns)
    assert rows[-1]["median"] == pytest.approx(np.median(returns)) and rows[-1]["interval"] is None  # it needs six

    call(PPO, "--evaluate run --record-gait out/gait.csv --env-kwargs damage=limp damaged_arm=3 damage_step=5")
    table, returns = (
        np.genfromtxt("out/gait.csv", delimiter=",", names=True),
        last_json(capsys.readouterr().out)["returns"],
    )
    distance = np.hypot(table["target_x"] - table["disk_x"], table["target_y"] - table["disk_y"]).reshape(2, 26)
    np.testing.assert_allclose(distance[:, 0] - distance[:, -1], returns, atol=1e-5)
    np.testing.assert_array_equal(table["arm3_segment0_in_plane_torque"][1:26] == 0, table["step"][1:26] > 5)
    assert set(table["damaged_arm"]) == {-1, 3} and imread("out/gait.png").std() > 0.1
    assert "ends in .csv" in refusal(PPO, "--evaluate run --record-gait run/config.json")


@pytest.mark.slow
def test_the_film_shows_the_animal_large_and_a_damaged_arm_red(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    env = gym.make(STAR, render_mode="rgb_array", damage="limp", damage_step=1)
    env.reset(seed=0)
    before = env.render().astype(int)
    env.step(np.zeros(40))
    after = env.render().astype(int)
    env.close()
    reds = [((frame[..., 0] - frame[..., 1]) > 100).sum() for frame in (before, after)]
    rows = np.flatnonzero((before[..., 1] - before[..., 0] > 20).any(1))
    assert reds[0] == 0 and reds[1] > 300 and np.ptp(rows) > len(before) / 2

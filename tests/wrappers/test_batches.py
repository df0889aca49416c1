"""Envs that step in batches give what single envs would, in every script."""

import sys
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
from driving import HAS_STAR, O2O, PPO, ROOT, SAC, SHORT, TD3, call, outcome, refusal, results, saved_modules, scalars
from user_batches import KINDS

import hybrid_sac_goal as sac
import ppo_brittle_star_jax as ppo
import td3_continuous_action_jax as td3
from wrappers import make_envs
from wrappers.batch import first_seed

BATCH, MODES = "user_batches:Batch-v0", ["NextStep", "SameStep", "Disabled"]
SMALL_PPO = "--total-timesteps 320 --num-envs 4 --num-steps 8 --num-minibatches 2 --hidden-sizes 8 --eval-episodes 2"
PUCKS = "--env-id my_batch:Pucks-v0"


@pytest.fixture(autouse=True)
def the_pages_modules(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
    for name, code in saved_modules(ROOT / "docs/batches.md").items():
        Path(name).write_text(code)
    sys.path.insert(0, str(Path.cwd()))


def transitions(envs, rounds):
    """Of each env, under a policy that depends only on the observation."""
    rows, layout = [[] for _ in envs.current_obs], getattr(envs.first.env.env, "layout", None)
    for _ in range(rounds):
        obs = envs.current_obs
        if layout:
            actions = np.vstack([layout.uniform(row[None], np.random.default_rng(int(row[0] * 99))) for row in obs])
        else:
            actions = np.sin(7 * obs[:, : envs.action_size])
        steps = envs.step(actions)
        for env in np.arange(len(obs))[steps.live]:
            info = {key: value for key, value in steps.last_infos.get(env, {}).items() if key != "action_mask"}
            rows[env].append((obs[env], *(column[env] for column in steps[:4]), info))
    return rows


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("script", "kind", "own", "arrays"),
    [
        (td3, "uneven", {}, None),
        (td3, "spaces", {"obs": "nested"}, None),
        (td3, "spaces", {"obs": "discrete", "action": "whole"}, None),
        (td3, "uneven", {}, "jax"),
        (td3, "uneven", {}, "torch"),
        (sac, "mixed", {"mask_in": "info", "steps": 3}, None),
        (sac, "mixed", {"form": "nested", "steps": 2}, None),
    ],
)
def test_every_autoreset_mode_gives_the_transitions_of_single_envs(mode, script, kind, own, arrays):
    kwargs = own | {"kind": kind, "mode": mode, "arrays": arrays}
    with make_envs(script.Args(env_id=BATCH, env_kwargs=kwargs, num_envs=3), script.build_env) as envs:
        batched = transitions(envs, 30)
        assert (envs.skipped > 0) == (mode == "NextStep" and kind == "uneven")
    for env, ours in enumerate(batched):
        args = script.Args(env_id=lambda: gym.wrappers.TimeLimit(KINDS[kind](**own), 9), seed=first_seed(1, 0) + env)
        with make_envs(args, lambda args: without_new_seeds(script.build_env(args))) as single:
            np.testing.assert_equal(ours, transitions(single, len(ours))[0])
        assert len(ours) > 15


def without_new_seeds(env):
    env.seeds_every_reset = False
    return env


@pytest.mark.slow
@pytest.mark.parametrize("script", [TD3, SAC])
def test_a_reset_enters_no_buffer_moment_or_count(script):
    call(script, SHORT[script], f"--env-id {BATCH} --num-envs 4 --normalize-reward --run-dir run")
    saved, steps = np.load("run/checkpoint.npz"), results("run")["global_step"]
    rewards = saved[f"objects/buffer/columns/reward{'s' * (script == SAC)}"]
    assert 296 < steps <= 300 and len(rewards) == steps and (rewards == 1).all()
    lengths = scalars("run")["charts/episodic_length"]
    assert steps - 4 * 5 < sum(length for _, length in lengths) <= steps
    assert [step for step, _ in lengths] == sorted({step for step, _ in lengths})
    if script == TD3:
        assert saved["state/obs_moments/samples"] == saved["state/return_stats/0/samples"] == steps
        linked = np.flatnonzero((successor := saved["objects/buffer/successor"]) >= 0)
        obs, next_obs = (saved[f"objects/buffer/columns/{name}"] for name in ("obs", "next_obs"))
        np.testing.assert_array_equal(obs[successor[linked]], next_obs[linked])


def test_what_a_reset_row_holds_changes_nothing_that_ppo_learns():
    args, rng = ppo.Args(env_id="Pendulum-v1", hidden_sizes=(8,), num_minibatches=2), np.random.default_rng(0)
    ended = np.zeros((8, 2), np.float32)
    ended[[2, 5], [0, 1]] = 1
    live, learnt = 1 - np.roll(ended, 1, 0), []
    sound = [rng.random((8, 2, *shape), np.float32) for shape in ((3,), (1,), (), (3,), ())]
    for junk in (0, 3):
        obs, action, reward, next_obs, returns = ((field.T + junk * (1 - live.T)).T for field in sound)
        rollout = ppo.Rollout(obs, action, reward, next_obs, 0 * ended, ended, returns, live)
        learnt.append(ppo.update(ppo.init_state(args, ppo.build_env(args)), rollout, 0.01, args))
    jax.tree.map(np.testing.assert_array_equal, *learnt)
    assert learnt[0][0].obs_moments.samples == learnt[0][0].return_moments.samples == 14


def test_many_episodes_that_end_at_once_are_logged_as_their_mean():
    with make_envs(td3.Args(env_id=BATCH, num_envs=200), td3.build_env) as envs:
        steps = [envs.step(np.zeros((200, 1))) for _ in range(3)][-1]
    ((step, mean),), each = steps.episodes(77), list(steps.last_infos.values())
    assert step == 77 and mean["episode"]["n"] == len(each) > 16
    assert mean["episode"]["r"] == pytest.approx(np.mean([info["episode"]["r"] for info in each]))
    for key in ("height", "success"):
        assert mean[key] == pytest.approx(np.mean([info[key] for info in each])) != 0


@pytest.mark.slow
@pytest.mark.parametrize("script", [TD3, SAC, PPO])
def test_a_batch_that_saves_itself_resumes_exactly(script, capsys):
    flags = SMALL_PPO if script == PPO else SHORT[script], PUCKS, "--num-envs 4 --no-anneal-lr --total-timesteps"
    call(script, *flags, "320 --run-dir unbroken")
    call(script, *flags, "160 --run-dir run")
    call(script, "--resume --run-dir run --total-timesteps 320")
    assert outcome("run")[:2] == outcome("unbroken")[:2] and "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_any_other_starts_new_episodes_and_says_so_and_is_filmed(capsys):
    call(PPO, SMALL_PPO, f"--env-id {BATCH} --run-dir run")
    call(PPO, "--resume --run-dir run --total-timesteps 640 --capture-video")
    assert "new episodes start" in capsys.readouterr().err and list(Path("run/videos").glob("*.mp4"))


@pytest.mark.slow
def test_gymnasiums_own_batches_train():
    call(O2O, SHORT[O2O], "--env-id phys2d/Pendulum-v0 --batched --num-envs 2 --env-kwargs max_episode_steps=9")
    call(SAC, SHORT[SAC], "--env-id CartPole-v1 --batched --num-envs 4 --run-dir run")
    logged = scalars("run")
    assert logged["charts/episodic_return"] == logged["charts/episodic_length"]


@pytest.mark.slow
def test_ppo_learns_the_pucks_and_the_policy_loads_and_exports():
    call(PPO, PUCKS, "--num-envs 64 --total-timesteps 50000 --hidden-sizes 32 --run-dir run")
    assert results("run")["is_success"] == 1
    call(PPO, "--evaluate run --export policy.onnx --record-dataset pucks/good-v0")
    places = np.float32([[0.9, -0.9]])
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observations": places})
    np.testing.assert_allclose([exported[0], ppo.load_policy("run")(places[0])], [[-0.1, 0.1]] * 2, atol=0.02)


@pytest.mark.slow
def test_vector_wrappers_hold_in_training_in_evaluation_and_in_a_loaded_policy():
    wrappers = ["--wrappers", "user_batches:Shifted", "ClipReward(7, 8)"]
    call(TD3, SHORT[TD3], PUCKS, wrappers, "--num-envs 2 --env-kwargs max_episode_steps=1 --run-dir run")
    assert np.load("run/checkpoint.npz")["objects/buffer/columns/next_obs"].min() > 3
    assert {value for _, value in scalars("run")["charts/episodic_return"]} | set(results("run")["eval_returns"]) == {7}
    obs = np.float32([0.5, 0.5])
    np.testing.assert_allclose(td3.load_policy("run")(obs), td3.load_policy("run", wrappers=[])(obs + 5))
    assert "Shifted" in refusal(TD3, "--evaluate run --export policy.onnx")


@pytest.mark.slow
@pytest.mark.skipif(not HAS_STAR, reason="it needs MJX, which comes with the brittle star")
def test_the_pages_jax_env_trains():
    call(
        PPO,
        SMALL_PPO,
        "--env-id my_playground:Playground-v0 --num-envs 1 --env-kwargs max_episode_steps=9 --run-dir run",
    )
    assert {length for _, length in scalars("run")["charts/episodic_length"]} == {9} and results("run")[
        "mean_return"
    ] > 5


def test_a_wrapper_may_keep_the_array_that_the_batch_reuses():
    args = td3.Args(env_id="my_batch:Pucks-v0", wrappers=["user_batches:Moved"], num_envs=2)
    with make_envs(args, td3.build_env) as envs:
        np.testing.assert_allclose(envs.step(np.ones((2, 2))).next_obs, 0.1, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_vector_wrappers_masks_hold_in_training_and_in_evaluation(count):
    args = sac.Args(env_id="CartPole-v1", batched=True, wrappers=["user_batches:OnlyLeft"], num_envs=count)
    with make_envs(args, sac.build_env) as envs:
        assert [*envs.current_obs[:, -2:].tolist(), envs.first.first_obs[-2:].tolist()] == [[1, 0]] * (count + 1)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--env-id Pendulum-v1 --batched", "vector_entry_point"),
        (f"{PUCKS} --wrappers user_envs:Bonus", "VectorWrapper"),
        (f"{PUCKS} --wrappers FrameStackObservation(2)", "VectorWrapper"),
        (f"{PUCKS} --wrappers NormalizeObservation", "--normalize-obs"),
        (f"{PUCKS} --wrappers gymnasium.wrappers.vector:NormalizeReward", "--normalize-reward"),
        (f"{PUCKS} --wrappers user_batches:Centred", "Centred gathers statistics"),
        (f"{PUCKS} --env-kwargs colour=3", "--env-kwargs"),
    ],
)
def test_what_cannot_be_batched_is_refused(flags, named):
    assert named in refusal(TD3, flags) and not Path("runs").exists()

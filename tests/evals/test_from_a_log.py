"""Training and judging with no env, and what is deployed: the best model, batches, and the ONNX file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import onnx
import onnxruntime
import pytest
from driving import (
    DRIFT,
    O2O,
    PPO,
    SAC,
    SHORT,
    TD3,
    call,
    edited_copy,
    imported,
    last_json,
    needs_star,
    refusal,
    results,
    scalars,
)

import td3_continuous_action_jax as td3
import td3_offline2online_jax as o2o
from evals.value import estimate_values
from onefile_envs.tank import logged_rows
from utils.datasets import Dataset
from utils.errors import UserError
from wrappers.make import make_env

SMALL = "--hidden-dims 16 --batch-size 64 --actor-lr 3e-3 --critic-lr 3e-3 --value-lr 3e-3 --tau 0.05"

# All that a device needs.
PLAYER = """
import sys, gymnasium, onnxruntime
policy, env, total = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("Pendulum-v1"), 0
obs, _ = env.reset(seed=int(sys.argv[1]))
for _ in range(200):
    obs, reward, *_ = env.step(policy.run(None, {"observations": obs[None]})[0][0])
    total += reward
assert not {"jax", "torch", "utils"} & set(sys.modules)
print(total)
"""


@pytest.fixture(autouse=True)
def own_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def tank_log(cut_every=10**9):
    log, rows = np.array(list(logged_rows(3000))), np.arange(3000)
    columns = dict(observations=log[:, :2], actions=log[:, 2], rewards=log[:, 3], terminals=0 * rows)
    np.savez("tank.npz", **columns, timeouts=rows % cut_every == cut_every - 1)
    return log


def metadata(path):
    onnx.checker.check_model(path)
    assert onnx.load(path).ir_version == 8
    stored = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    return {key: json.loads(stored[key]) for key in ("observation_names", "action_names", "wrappers_outside")}


@pytest.mark.slow
def test_from_a_table_to_a_controller_and_on_into_the_env(capsys, monkeypatch):
    monkeypatch.setattr("evals.value.UPDATES", 1000)
    log = tank_log()
    np.savetxt("tank.csv", log, delimiter=",", header="water,air,heater,reward", comments="")
    call("onefile_tools.importing", "tank.csv --id tank/log-v0 --obs water air --action heater --reward reward")
    train = "--dataset tank/log-v0 --offline-steps 1500 --gamma 0.9 --run-dir run --resume", SMALL
    for flags in ("--total-timesteps 100000", "--eval-frequency 10", "--capture-video"):
        assert "needs an env" in refusal(O2O, *train, flags) and not Path("run").exists()
    call(O2O, *train)
    judged, logged = results("run"), scalars("run")
    assert judged["logged_value"] == pytest.approx(log[:, 3].mean() / (1 - 0.9), rel=0.05)
    assert judged["estimated_value"] > judged["logged_value"] + 3
    assert logged["eval/estimated_value"] == [(1500, pytest.approx(judged["estimated_value"]))]
    assert len(logged["holdout/td_error"]) == len(logged["holdout/action_distance"]) == 15

    Path("run/results.json").unlink()  # as if killed while it was being judged
    call(O2O, "--resume --run-dir run")
    assert results("run")["estimated_value"] == judged["estimated_value"]
    assert "needs an env" in refusal(O2O, "--resume --run-dir run --total-timesteps 50")
    assert "without an env" in refusal(O2O, "--evaluate run")

    call(O2O, "--evaluate run --export tank.onnx")
    assert metadata("tank.onnx") == {
        "observation_names": ["water", "air"],
        "action_names": ["heater"],
        "wrappers_outside": [],
    }
    call(O2O, "--evaluate run --env-id HeatedTank-v0 --eval-episodes 1")
    played = last_json(capsys.readouterr().out)["mean_return"]
    assert played > 0.7 * 1000 * log[:, 3].mean()

    # The log's actions span less than the env's, and the file and the env must agree on what the policy means.
    controller, env, total = onnxruntime.InferenceSession("tank.onnx"), gym.make("HeatedTank-v0"), 0
    obs, _ = env.reset(seed=int(np.random.SeedSequence(1, spawn_key=(0,)).generate_state(1)[0] >> 1))
    for _ in range(1000):
        obs, reward, *_ = env.step(controller.run(None, {"observations": obs[None]})[0][0])
        total += reward
    assert total == pytest.approx(played, rel=1e-4)

    call(
        O2O,
        "--init-from run --env-id HeatedTank-v0 --no-track-obs --total-timesteps 20 --eval-episodes 1 --run-dir online",
    )
    assert scalars("online")["eval/mean_return"] == [(0, pytest.approx(played)), (20, pytest.approx(played))]
    assert "does not lie within the env's actions" in refusal(O2O, "--evaluate run --env-id ProbeTerminal-v0")


class Match(gym.Env):
    """The valve should equal `target`, and the fan be on if that is above 0. The keys are in no alphabetical order."""

    observation_space = gym.spaces.Dict(target=gym.spaces.Box(-1, 1, (1,)), noise=gym.spaces.Box(-1, 1, (1,)))
    action_space = gym.spaces.Box(np.float32([-1, 0]), np.float32([1, 100]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = dict(zip(("target", "noise"), np.float32(self.np_random.uniform(-1, 1, (2, 1))), strict=True))
        return self.obs, {}

    def step(self, action):
        return self.obs, -(float(action[0] - self.obs["target"][0]) ** 2), True, False, {"fan": float(action[1])}


gym.register("Match-v0", f"{__name__}:Match")
QUICK = SMALL, "--offline-steps 600 --holdout 0 --run-dir run"


@pytest.mark.slow
@pytest.mark.parametrize("obs", ["Noise Target", "target noise", "a b"])
def test_columns_meet_a_dict_by_name_and_a_switch_has_two_values(obs, capsys):
    target, noise = np.random.default_rng(0).uniform(-1, 1, (2, 300))
    table = np.c_[noise, target, noise, target, target, np.where(target > 0, 0.7, 0.1), 0 * target]
    np.savetxt("log.csv", table, delimiter=",", header="Noise,Target,a,b,valve,fan,r", comments="")
    call("onefile_tools.importing", f"log.csv --id match/log-v0 --obs {obs} --action valve --switch fan --reward r")
    call(O2O, "--dataset match/log-v0", *QUICK)
    online = "--init-from run --env-id Match-v0 --total-timesteps 20 --run-dir online"
    if obs == "a b":
        assert "--observation-names" in refusal(O2O, "--evaluate run --env-id Match-v0")
        online += " --observation-names noise target"
    call(O2O, online)
    assert results("online")["mean_return"] > -0.02
    assert {round(value, 5) for _, value in scalars("online")["info/fan"]} == {0.1, 0.7}

    rows = np.float32(np.c_[target, noise] if obs == "target noise" else np.c_[noise, target])
    for run in ("run", "online"):  # the second file can take the place of the first
        call(O2O, f"--evaluate {run} --export {run}.onnx")
        valve, fan = onnxruntime.InferenceSession(f"{run}.onnx").run(None, {"observations": rows})[0].T
        assert abs(valve - target).mean() < 0.1 and set(fan) == set(np.float32([0.1, 0.7]))
    named = metadata("online.onnx")
    assert named["observation_names"] == (
        ["Target", "Noise"] if "target" in obs else obs.replace("a b", "noise target").split()
    )
    assert named["action_names"] == ["valve", "fan"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_of_dicts_keeps_its_keys_without_the_env(capsys):
    env = minari.DataCollector(gym.make("Match-v0"))
    for seed in range(100):
        env.step(np.float32([env.reset(seed=seed)[0]["target"][0], 0]))
    env.create_dataset("match/expert-v0")
    call(O2O, "--dataset match/expert-v0 --env-id NoEnv-v0", *QUICK)
    call(O2O, "--evaluate run --env-id Match-v0 --eval-episodes 10")
    assert last_json(capsys.readouterr().out)["mean_return"] > -0.02
    call(O2O, "--evaluate run --export match.onnx")
    assert sorted(metadata("match.onnx")["observation_names"]) == ["noise", "target"]


def test_the_reward_scale_does_not_depend_on_the_cuts(capsys):
    scales = []
    for cut_every in (50, 10**9):
        tank_log(cut_every)
        call(O2O, "--dataset tank.npz --offline-steps 1 --holdout 0", SMALL)
        scales.append(float(capsys.readouterr().out.partition("rewards times ")[2].split()[0]))
    assert scales[0] == pytest.approx(scales[1], rel=0.02)


@pytest.mark.parametrize(("sign", "level"), [(-1, -16 / 3), (1, 0)])
def test_values_start_no_higher_than_the_datas_level(sign, level):
    """Rewards of 1 and 3 have the scale 2, and every second step is terminal: 4 / (1 - 0.5 * 0.5)."""
    second = np.arange(100) % 2
    np.savez("a.npz", observations=second, actions=0 * second, rewards=sign * (1 + 2 * second), terminals=second)
    args = o2o.Args(env_id="ProbeDiscount-v0", gamma=0.5, hidden_dims=(4,))
    env = o2o.build_env(args)
    state = o2o.fit_to_rewards(o2o.init_state(args, env), Dataset("a.npz", env), args)
    zero = np.zeros(1, np.float32)
    values = [o2o.q_value(critic, zero, zero, args) for critic in (*state.critics, *state.critic_targets)]
    assert state.reward_scale == 2 and [o2o.state_value(state.value, zero, args), *values] == pytest.approx([level] * 5)


def test_held_out_rows_are_never_sampled():
    np.savez(
        "a.npz", observations=np.arange(5000), actions=np.zeros(5000), rewards=np.zeros(5000), terminals=np.ones(5000)
    )
    dataset = Dataset("a.npz", make_env("ProbeTerminal-v0", 0), holdout=0.2)
    held, sampled = set(dataset.held_out.obs.ravel()), set(dataset.take(np.arange(len(dataset))).obs.ravel())
    assert (len(held), len(sampled), len(held | sampled)) == (1000, 4000, 5000)


@pytest.mark.slow
def test_estimated_values_by_hand(monkeypatch):
    """Two steps, each of which pays its action plus 1. The log's actions are uniform, and the policy's is 0.5."""
    monkeypatch.setattr("evals.value.UPDATES", 1500)
    actions, second = np.random.default_rng(0).uniform(-1, 1, 4000), np.arange(4000) % 2
    np.savez("a.npz", observations=second, actions=actions, rewards=actions + 1, terminals=second)
    dataset = Dataset("a.npz", make_env("ProbeDiscount-v0", 0), holdout=0.1)
    values = estimate_values(dataset, lambda obs: np.full((len(obs), 1), 0.5), gamma=0.5)
    assert values == pytest.approx({"estimated_value": 1.5 + 0.5 * 1.5, "logged_value": 1 + 0.5 * 1}, abs=0.05)


def test_the_best_evaluation_is_kept_across_resumes_and_returned(capsys):
    asked = "            run.evaluate_if_due(step, state)"
    copy = imported(edited_copy(TD3, "mine.py", (asked, "            print(step, run.evaluate_if_due(step, state))")))
    astray = "    run.evaluate_if_due(step, state)", "    run.evaluate_if_due(step, spoil(state))"
    spoil = (
        "def spoil(state):\n    return state._replace(actor=jax.tree.map(jnp.ones_like, state.actor))\n\n\ndef train("
    )
    spoilt = imported(edited_copy(TD3, "spoilt.py", astray, ("def train(", spoil)))
    flags = DRIFT, "--eval-frequency 20 --learning-rate 0.03 --hidden-sizes 8 --run-dir run --resume"
    for script, steps in ((copy, 100), (copy, 160), (spoilt, 200)):
        call(script, *flags, "--total-timesteps", steps)
        assert steps > 100 or "\n21 None\n" in (said := capsys.readouterr().out)
        call(TD3, "--evaluate run/best.cleanrl_model")
        returns = [value for _, value in scalars("run")["eval/mean_return"]]
        assert last_json(capsys.readouterr().out)["mean_return"] == pytest.approx(max(returns))
    assert returns[-1] < max(returns)
    assert f"'mean_return': {returns[0]:.9f}"[:-5] in said.partition("\n20 {")[2].splitlines()[0]


def test_load_policy_takes_batches():
    call(TD3, SHORT[TD3], "--env-id user_envs:Spaces-v0 --env-kwargs obs=nested --hidden-sizes 8 --run-dir run")
    envs, policy = gym.make_vec("user_envs:Spaces-v0", 3, obs="nested"), td3.load_policy("run")
    obs, _ = envs.reset(seed=0)
    singly = [policy(row) for row in gym.vector.utils.iterate(envs.observation_space, obs)]
    np.testing.assert_array_equal(policy(obs), singly)
    assert envs.action_space.contains(policy(obs))

    call(TD3, DRIFT, "--wrappers FrameStackObservation(2) --hidden-sizes 8 --run-dir stacked")
    with pytest.raises(UserError, match="takes no batch"):
        td3.load_policy("stacked")(np.zeros((3, 2)))


@pytest.mark.slow
def test_an_edited_copy_exports_a_file_that_plays_alone_to_the_same_return(capsys):
    edits = (
        (", nn.relu)", ", nn.elu)"),
        ("nn.tanh(output) if", "0.9 * nn.tanh(output) if"),
    )
    copy = imported(edited_copy(TD3, "mine.py", *edits))
    call(copy, SHORT[TD3], "--normalize-obs --hidden-sizes 8 --run-dir run")
    call(copy, "--evaluate run --export policy.onnx")
    seed = np.random.SeedSequence(1, spawn_key=(0,)).generate_state(1)[0] >> 1
    alone = subprocess.check_output([sys.executable, "-c", PLAYER, str(seed)], env=os.environ | {"PYTHONPATH": ""})
    assert float(alone) == pytest.approx(last_json(capsys.readouterr().out)["returns"][0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (SAC, ""),
        pytest.param(PPO, "", marks=needs_star),
        pytest.param(PPO, "--controller arm --segments-per-arm 1 0 1 1 1", marks=needs_star),
        pytest.param(PPO, "--env-id BrittleStarLightEscape-v0 --segments-per-arm 1 0 1 1 1", marks=needs_star),
    ],
)
def test_the_projects_own_views_go_into_the_graph(script, flags):
    call(script, SHORT[script], flags, "--eval-episodes 0 --run-dir run")
    call(script, "--evaluate run --eval-episodes 0 --export policy.onnx")
    agent = sys.modules[script].AGENT
    env = agent.build_env(agent.parse(["--evaluate", "run"])).plain
    obs, _ = env.reset(seed=5)
    given = onnxruntime.InferenceSession("policy.onnx").run(None, {"observations": np.float32([obs])})
    action = sys.modules[script].load_policy("run")(obs)
    expected = [action[0], *np.concatenate(action[1])] if script == SAC else action
    np.testing.assert_allclose(np.concatenate([part.ravel() for part in given]), expected, atol=1e-4)
    assert (
        metadata("policy.onnx")["wrappers_outside"] == [] and b"site-packages" not in Path("policy.onnx").read_bytes()
    )


@pytest.mark.slow
def test_what_cannot_be_exported_is_named():
    call(TD3, DRIFT, "--wrappers FrameStackObservation(3) --hidden-sizes 8 --run-dir run")
    assert "into the graph: FrameStackObservation." in refusal(TD3, "--evaluate run --export out/stack.onnx")
    call(TD3, "--evaluate run --export out/stack.onnx --export-without-wrappers")
    assert len(metadata("out/stack.onnx")["observation_names"]) == 6

    noisy = ("0.0, args))\n\n\ndef updates_by", "0.0, args)) + 1e-3 * np.random.normal()\n\n\ndef updates_by")
    assert "differs from the policy" in refusal(
        imported(edited_copy(TD3, "a.py", noisy)), "--evaluate run --export a.onnx --export-without-wrappers"
    )
    assert "ends in .onnx" in refusal(TD3, "--evaluate run --export run/config.json")
    assert "add that flag" in refusal(TD3, "--export a.onnx") and not Path("a.onnx").exists()

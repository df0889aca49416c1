"""TD3's maths, against Stable-Baselines3 and against probes whose values are known."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from driving import SHORT, TD3, call, model_path, outcome, results, scalars
from flax import serialization

import td3_continuous_action_jax as td3
from onefile_envs.probes import BoundsProbe
from utils.buffer import Batch
from utils.models import read_model


def as_torch_arrays(network):
    layers = [network["params"][f"Dense_{depth}"] for depth in range(3)]
    return [np.array(array) for layer in layers for array in (layer["kernel"].T, layer["bias"])]


@pytest.mark.slow
def test_losses_and_updated_parameters_match_stable_baselines3(monkeypatch):
    import stable_baselines3
    import torch
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    args = td3.Args(env_id="Hopper-v5", gamma=0.9, tau=0.3, policy_noise=0.6, noise_clip=0.7)
    state = td3.init_state(args, td3.build_env(args))
    others = td3.init_state(td3.Args(seed=2), td3.build_env(args))  # so that reading the wrong network shows
    state = state._replace(actor_target=others.actor, critic_targets=others.critics)
    peer = stable_baselines3.TD3(
        "MlpPolicy", gym.make(args.env_id), learning_rate=args.learning_rate, buffer_size=1, tau=args.tau,
        gamma=args.gamma, target_policy_noise=args.policy_noise, target_noise_clip=args.noise_clip,
        policy_kwargs={"net_arch": [256, 256]},
    )  # fmt: skip
    peer.set_logger(Logger(None, []))

    def pairs(state):
        ours = [state.actor, state.actor_target, *state.critics, *state.critic_targets]
        theirs = [peer.actor, peer.actor_target, *peer.critic.q_networks, *peer.critic_target.q_networks]
        for network, module in zip(ours, theirs, strict=True):
            yield from zip(as_torch_arrays(network), module.parameters(), strict=True)

    for array, parameter in pairs(state):
        parameter.data = torch.tensor(array)

    rng = np.random.default_rng(0)
    for _ in range(3):
        shapes = (2, 32, 11), (2, 32, 3), (2, 32), (2, 32, 11)
        batches = Batch(
            *(3 * rng.normal(size=s).astype("f") for s in shapes), rng.integers(2, size=(2, 32)).astype("f")
        )
        noises = np.array(jax.random.normal(jax.random.split(state.key)[1], batches.action.shape))
        state, metrics = td3.update(state, batches, args.learning_rate, args)

        for d in range(2):
            obs, action, reward, next_obs, terminated = (torch.tensor(field[d]) for field in batches[:5])
            rows, noise = ReplayBufferSamples(obs, action, next_obs, terminated[:, None], reward[:, None]), noises[d]
            monkeypatch.setattr(peer.replay_buffer, "sample", lambda *_, rows=rows, **__: rows)
            monkeypatch.setattr(torch.Tensor, "normal_", lambda _, mean, std, noise=noise: torch.tensor(std * noise))
            peer.train(gradient_steps=1)

        logged = peer.logger.name_to_value
        assert metrics["losses/qf1_loss"] + metrics["losses/qf2_loss"] == pytest.approx(
            logged["train/critic_loss"], 1e-4
        )
        assert metrics["losses/actor_loss"] == pytest.approx(logged["train/actor_loss"], abs=1e-4)
        for array, parameter in pairs(state):
            # Adam moves a weight by 3e-4 however small its gradient, so a few differ by rounding alone.
            assert np.quantile(np.abs(array - parameter.detach().numpy()), 0.99) < 2e-6


PROBE = "--total-timesteps 1200 --learning-starts 200 --batch-size 32 --tau 0.1 --learning-rate 1e-3 --run-dir run"


@pytest.mark.slow
@pytest.mark.parametrize(("probe", "value"), [("ProbeDiscount-v0", 0.6 / 2), ("ProbeTimeLimit-v0", 1 / (1 - 0.6))])
def test_values_on_probes(probe, value):
    call(
        TD3, PROBE, "--batch-size 512 --hidden-sizes 32 32 --gamma 0.6 --env-id", probe
    )  # a small batch's mean is noisy
    assert np.mean([seen for _, seen in scalars("run")["charts/mean_value"][-5:]]) == pytest.approx(value, abs=0.05)


@pytest.mark.slow
def test_finds_the_best_action_within_offset_and_unequal_bounds():
    call(TD3, PROBE, "--env-id ProbeBounds-v0 --total-timesteps 3000")  # at first the actor overshoots
    error = (td3.load_policy("run")(np.zeros(1)) - BoundsProbe.BEST) / (BoundsProbe.HIGH - BoundsProbe.LOW)
    assert np.abs(error).max() < 0.04


def stored_rows(*flags, run_dir="run"):
    call(TD3, "--batch-size 16 --eval-episodes 1 --run-dir", run_dir, *flags)
    with np.load(f"{run_dir}/checkpoint.npz") as saved:
        return Batch(*(saved[f"objects/buffer/columns/{name}"] for name in Batch._fields[:5]))


def test_no_stored_row_crosses_an_episodes_end():
    rows = stored_rows("--env-id user_envs:Counter-v0 --total-timesteps 30")
    np.testing.assert_array_equal(rows.next_obs - rows.obs, [[0, 1]] * 30)
    np.testing.assert_array_equal(rows.reward, [1, 2, 3] * 10)
    np.testing.assert_array_equal(rows.terminated, [0, 0, 1, 0, 0, 0] * 5)


def test_exploration_noise_is_per_element_and_in_half_widths():
    rows = stored_rows("--env-id ProbeBounds-v0 --total-timesteps 1000 --learning-starts 0 --policy-frequency 2000")
    np.testing.assert_allclose(np.cov(rows.action.T), 0.1**2 * np.eye(2), atol=1.5e-3)


def test_the_noise_loses_its_share_linearly_over_the_run():
    flags = "--env-id ProbeBounds-v0 --total-timesteps 60 --learning-starts 0 --policy-frequency 2000"
    steady, decaying = stored_rows(flags).action, stored_rows(flags, "--noise-decay 0.75", run_dir="decay").action
    greedy = stored_rows(flags, "--exploration-noise 0", run_dir="greedy").action
    share_left = 1 - 0.75 * np.arange(60)[:, None] / 60
    np.testing.assert_allclose(decaying - greedy, share_left * (steady - greedy), atol=1e-6)


def test_a_seed_fixes_the_run_and_zero_is_a_seed():
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        call(TD3, SHORT[TD3], "--seed", seed, "--run-dir", name)
    assert outcome("first") == outcome("again")
    assert outcome("first")[0] != outcome("other")[0]


def test_logs_cleanrls_tags_and_saves_its_layout(finished):
    shutil.copytree(finished(TD3), "run")
    losses = {f"losses/{name}" for name in ("qf1_loss", "qf2_loss", "qf1_values", "qf2_values", "actor_loss")}
    charts = {f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "mean_value")}
    assert scalars("run").keys() == losses | charts | {"eval/mean_return", "eval/episodic_return"}
    model = serialization.msgpack_restore(model_path("run").read_bytes())
    assert [model[key]["params"]["Dense_0"]["kernel"].shape for key in sorted(model)] == [(3, 256), (4, 256), (4, 256)]


@pytest.mark.slow
def test_importing_a_jax_script_does_nothing_and_leaves_torch_alone():
    code = "import sys, td3_continuous_action_jax, ppo_brittle_star_jax; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_learns_pendulum():
    small = "--hidden-sizes 64 64 --batch-size 64 --learning-rate 1e-3"
    call(TD3, small, "--env-id Pendulum-v1 --learning-starts 1000 --total-timesteps 15000 --num-envs 2 --run-dir run")
    assert results("run")["mean_return"] > -250


@pytest.mark.slow
def test_learns_in_physical_units(capsys):
    flags = "--env-id user_envs:Tank-v0 --learning-starts 400 --batch-size 32 --gamma 0.8 --total-timesteps"
    call(TD3, flags, "2500 --run-dir run")
    assert "warning" not in capsys.readouterr().err
    assert results("run")["mean_return"] > -5  # a random policy scores about -24
    moments = read_model("run").weights["obs_moments"]
    assert moments["mean"][0] == pytest.approx(330, abs=5)

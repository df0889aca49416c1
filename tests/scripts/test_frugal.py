"""`--preset frugal`: its actor and its critics, against PyTorch's, and whole runs."""

import jax
import numpy as np
import pytest
from driving import ROOT, SHORT, TD3, call, last_json, outcome, refusal, results

import td3_continuous_action_jax as td3
from utils.buffer import Batch
from wrappers import Steps

PLAIN = {"normalize_obs": False, "hidden_sizes": (6,), "actor_sizes": (5,), "gamma": 0.9}
ARGS = td3.Args(preset="frugal", env_id="Hopper-v5", **PLAIN)


@pytest.fixture
def state():
    return td3.init_state(ARGS, td3.build_env(ARGS))


def transitions(*shape, seed=0):
    rng = np.random.default_rng(seed)
    rows = (rng.normal(size=(*shape, *size)).astype("f") for size in ((11,), (3,), (), (11,)))
    return Batch(*rows, rng.integers(2, size=shape).astype("f"))


def tensors(tree):
    import torch

    return jax.tree.map(lambda leaf: torch.tensor(np.array(leaf), requires_grad=True), tree)


def through(network, x, norm):
    (layer,) = network["hidden"]
    return (norm(x @ layer["weight"]) * layer["gain"] + layer["bias"]).relu() @ network["weight"] + network["bias"]


def test_an_actions_density_is_a_squashed_gaussians(state):
    import torch
    from torch import distributions

    obs, noise, *_ = transitions(20)
    x = torch.tensor(np.c_[obs, np.ones(20, "f")])
    mean, spread = through(tensors(state.actor), x, torch.nn.LayerNorm(5)).detach().double().chunk(2, -1)
    std = (-5 + 7 * (2 * spread).sigmoid()).exp()
    mean = mean / 4
    noise = noise / np.maximum(std.numpy(), 1).astype("f")  # where tanh is not yet 1
    action, log_pi = td3.sample_action(state.actor, obs, noise)
    squashed = distributions.TransformedDistribution(distributions.Normal(mean, std), distributions.TanhTransform())
    expected = (mean + std * torch.tensor(noise)).tanh()
    np.testing.assert_allclose(action, expected, atol=1e-4)
    np.testing.assert_allclose(log_pi, squashed.log_prob(expected).sum(-1), atol=1e-3)


def test_the_actor_sees_how_large_an_observation_is(state):
    obs = transitions(20).obs
    near, far = (td3.sample_action(state.actor, scale * obs, 0.0)[0] for scale in (0.3, 3))
    assert abs(near - far).max() > 0.01


def test_a_new_actor_is_gentle():
    args = td3.Args(preset="frugal", env_id="Hopper-v5")
    obs, noise, *_ = transitions(1000)
    actions, _ = td3.sample_action(td3.init_state(args, td3.build_env(args)).actor, obs, noise)
    assert 0.15 < np.mean(actions**2) ** 0.5 < 0.3


@pytest.mark.parametrize("length", [5, 50])
def test_the_bins_hold_a_steady_rewards_value_past_a_short_time_limit(state, length):
    for step in range(1, length + 1):
        ends = np.array([step == length])
        state = td3.track_returns(state, Steps(None, np.array([3.0]), np.array([False]), ends, {}), ARGS)
    assert 3 / (1 - 0.9) / td3.reward_unit(state) <= 4.5001


def test_the_critics_loss_its_gradient_and_its_statistics_are_pytorchs(state):
    import torch

    batch, (_, next_action, bonus, *_) = transitions(16), transitions(16, seed=1)
    gradient = jax.value_and_grad(td3.xqc_critic_loss, has_aux=True)
    (loss, (stats, _)), grads = gradient(state.critics, batch, next_action, bonus, ARGS)

    x, bins = torch.tensor(np.block([[batch.obs, batch.action], [batch.next_obs, next_action]])), torch.tensor(td3.BINS)
    critics = tensors(state.critics)
    logits = [through(critic, x, torch.nn.BatchNorm1d(6)) for critic in critics]
    next_value = torch.minimum(*(each[16:].softmax(-1) @ bins for each in logits)).detach().numpy()
    target = torch.tensor(batch.reward + 0.9 * (1 - batch.terminated) * (next_value + bonus))
    chances = torch.distributions.Normal(target[:, None], 0.75 * 10 / 31).log_prob(bins).softmax(-1)
    np.testing.assert_allclose(chances @ bins, target, atol=1e-3)  # the bins lose nothing of the mean
    expected = sum(torch.nn.functional.cross_entropy(each[:16], chances) for each in logits)
    expected.backward()

    assert loss == pytest.approx(expected.item(), rel=1e-4)
    jax.tree.map(lambda ours, leaf: np.testing.assert_allclose(ours, leaf.grad, atol=1e-4), grads, critics)
    for critic, used, each in zip(state.critics, stats, logits, strict=True):
        again, _ = td3.value_logits(critic, batch.obs[:3], batch.action[:3], used)
        np.testing.assert_allclose(again, each[:3].detach(), atol=1e-4)


def test_the_critics_learn_a_loops_value_with_its_entropy_in_the_envs_unit(state):
    """Each step pays 20, and half of them go on: Q = (20 + 0.45 alpha H) / 0.55, where alpha is in tens."""
    args = td3.Args(preset="frugal", env_id="Hopper-v5", target_entropy=0.68, **PLAIN)  # nearly uniform
    state = state._replace(return_stats=(state.return_stats[0], np.array(45.0)), log_alpha=np.log(np.float32(0.5)))
    for seed in range(600):
        batch = transitions(2, 64, seed=seed)
        batch = batch._replace(action=np.tanh(batch.action), reward=np.full((2, 64), 20, "f"))
        batch = batch._replace(terminated=np.full((2, 64), 0.5, "f"))
        state, metrics = td3.xqc_update(state, batch, 0.03 * (1 - seed / 600), args)
        state = state._replace(log_alpha=np.log(np.float32(0.5)))
    assert metrics["charts/mean_value"] == pytest.approx((20 + 0.45 * 5 * 3 * 0.68) / 0.55, rel=0.03)


def test_an_update_leaves_only_normalised_units_weights_at_length_1(state):
    state, _ = td3.xqc_update(state, transitions(2, 16), 0.1, ARGS)
    for network in (state.actor, *state.critics):
        first, last = (np.linalg.norm(layer["weight"], axis=0) for layer in (*network["hidden"], network))
        assert first == pytest.approx(1, abs=1e-5) and last != pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("target", "direction"), [(5, 1), (-50, -1)])
def test_alpha_rises_while_the_entropy_is_below_its_target(state, target, direction):
    args = td3.Args(preset="frugal", env_id="Hopper-v5", target_entropy=target, **PLAIN)
    after, _ = td3.xqc_update(state, transitions(2, 16), 1e-3, args)
    assert after.log_alpha - state.log_alpha == pytest.approx(direction * td3.ALPHA_RATE, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--no-xqc"])
def test_a_run_resumes_exactly_and_its_model_plays_and_exports(flags, capsys):
    flags = SHORT[TD3], "--preset frugal --no-anneal-lr --no-anneal-n --hidden-sizes 8 --actor-sizes 4 4 4", flags
    call(TD3, *flags, "--run-dir unbroken")
    call(TD3, *flags, "--run-dir run --total-timesteps 200")
    call(TD3, "--resume --run-dir run --total-timesteps 300")
    assert outcome("run")[:2] == outcome("unbroken")[:2]
    call(TD3, "--evaluate run --eval-episodes 2 --export policy.onnx")
    call(TD3, "--evaluate run --eval-episodes 2")
    assert last_json(capsys.readouterr().out)["returns"] == results("run")["eval_returns"]


def test_an_actor_that_cannot_fit_is_refused():
    assert "lower --actor-sizes" in refusal(TD3, SHORT[TD3], "--actor-sizes 1000000 1000000")


@pytest.mark.slow
def test_learns_pendulum_in_fifty_episodes():
    flags = "--env-id Pendulum-v1 --total-timesteps 10000 --hidden-sizes 128 128"
    call(TD3, "--preset frugal --run-dir run", flags)
    assert results("run")["mean_return"] > -300


def test_a_released_model_keeps_its_own_networks_under_the_preset():
    model = ROOT / f"tests/data/release-1/runs/{TD3}"
    args = td3.AGENT.parse(["--preset", "frugal", "--init-from", str(model)])
    assert (args.xqc, args.actor_sizes) == (False, None)

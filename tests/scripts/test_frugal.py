"""`--preset frugal`: the stochastic actor and the normalised layers, against PyTorch's, and whole runs."""

import jax
import numpy as np
import pytest
from driving import SHORT, TD3, call, last_json, outcome, refusal, results

import td3_continuous_action_jax as td3
from utils.buffer import Batch

PLAIN = {"normalize_obs": False, "normalize_reward": False, "hidden_sizes": (6,), "actor_sizes": (5,), "gamma": 0.9}
ARGS = td3.Args(preset="frugal", env_id="Hopper-v5", **PLAIN)


@pytest.fixture
def state():
    return td3.init_state(ARGS, td3.build_env(ARGS))


def transitions(*shape, seed=0):
    rng = np.random.default_rng(seed)
    rows = (rng.normal(size=(*shape, *size)).astype("f") for size in ((11,), (3,), (), (11,)))
    return Batch(*rows, rng.integers(2, size=shape).astype("f"))


def test_an_actions_density_is_a_squashed_gaussians(state):
    from torch import distributions, tensor

    obs, noise, *_ = transitions(20)
    mean, spread = np.split(np.array(td3.policy_action(state.actor, obs, ARGS, squash=False), float), 2, axis=-1)
    std = np.exp(-5 + 7 / (1 + np.exp(-2 * spread - 1)))
    noise = noise / np.maximum(std, 1).astype("f")  # where tanh is not yet 1
    action, log_pi = td3.sample_action(state.actor, obs, noise, ARGS)
    normal = distributions.Normal(tensor(mean), tensor(std))
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    np.testing.assert_allclose(action, np.tanh(mean + std * noise), atol=1e-5)
    np.testing.assert_allclose(log_pi, squashed.log_prob(tensor(np.tanh(mean + std * noise))).sum(-1), atol=1e-3)


def test_the_entropy_joins_only_rewards_that_have_a_next_state(state):
    batch, noise = transitions(20), transitions(20, seed=1).action
    soft, next_action = td3.with_entropy(state._replace(log_alpha=np.log(0.5)), batch, noise, ARGS)
    action, log_pi = td3.sample_action(state.actor, batch.next_obs, noise, ARGS)
    np.testing.assert_array_equal(next_action, action)
    np.testing.assert_allclose(soft.reward - batch.reward, np.where(batch.terminated, 0, -0.45 * log_pi), atol=1e-5)


def test_the_joint_loss_its_gradient_and_its_statistics_are_pytorchs(state):
    import torch

    batch, next_action = transitions(16), transitions(16, seed=1).action
    gradient = jax.value_and_grad(td3.joint_critic_loss, has_aux=True)
    (loss, (critics, _)), grads = gradient(state.critics, batch, next_action, 1.5, ARGS)

    x = torch.tensor(np.block([[batch.obs, batch.action], [batch.next_obs, next_action]]))
    kernels, values = [], []
    for critic in state.critics:
        first, last = (torch.tensor(np.array(critic["params"][f"Dense_{i}"]["kernel"])) for i in range(2))
        kernels.append(first.requires_grad_())
        values.append((torch.nn.BatchNorm1d(6)(x @ first).relu() @ last)[:, 0])
    future = 0.9 * torch.tensor(1 - batch.terminated) * torch.minimum(*values)[16:].detach()
    target = (torch.tensor(batch.reward) + future).clamp(-1.5, 1.5)
    expected = sum((value[:16] - target).square().mean() for value in values)
    expected.backward()

    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for critic, grad, kernel, value in zip(critics, grads, kernels, values, strict=True):
        np.testing.assert_allclose(grad["params"]["Dense_0"]["kernel"], kernel.grad, atol=1e-4)
        np.testing.assert_allclose(td3.q_value(critic, batch.obs, batch.action, ARGS), value[:16].detach(), atol=1e-4)


def test_an_update_leaves_only_normalised_units_weights_at_length_1(state):
    state, _ = td3.update(state, transitions(2, 16), 0.1, ARGS)
    for network in (state.actor, *state.critics):
        first, last = (np.linalg.norm(network["params"][f"Dense_{i}"]["kernel"], axis=0) for i in range(2))
        assert first == pytest.approx(1, abs=1e-5) and last != pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("target", "direction"), [(5, 1), (-50, -1)])
def test_alpha_rises_while_the_entropy_is_below_its_target(state, target, direction):
    args = td3.Args(preset="frugal", env_id="Hopper-v5", target_entropy=target, **PLAIN)
    after, _ = td3.update(state, transitions(2, 16), 1e-3, args)
    assert after.log_alpha - state.log_alpha == pytest.approx(direction * td3.ALPHA_RATE, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--no-stochastic", "--no-normalize-layers"])
def test_a_run_resumes_exactly_and_its_model_plays_and_exports(flags, capsys):
    flags = SHORT[TD3], "--preset frugal --no-anneal-lr --hidden-sizes 8 --actor-sizes 4 4 4", flags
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

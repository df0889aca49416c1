import math
from pathlib import Path

import numpy as np
import pytest
import torch
from driving import SAC, SHORT, call, last_json, outcome, refusal, results, scalars
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import hybrid_sac_goal as sac
from utils.buffer import Batch

ARGS = sac.Args(env_id="ProbeChoice-v0", hidden_sizes=(4,), alpha=0.5, ent_c=-1.0, ent_d=0.25)  # slices of 1, 0 and 2
LOG_NORMAL_PEAK = -0.5 * math.log(2 * math.pi)


def constant_state():
    """pi = (1/2, 1/4, 1/4), mu = 0 and log sigma = -2.5 everywhere, with alpha_c = 0.5 and alpha_d = 2."""
    state = sac.init_state(ARGS, sac.build_env(ARGS))
    with torch.no_grad():
        state.actor.heads.weight.zero_()
        state.actor.heads.bias[:] = torch.tensor([math.log(2), 0, 0, 0, 0, 0, 0, 0, 0])
        values = {state.critics: [[1, 2, 8], [3, 0, 4]], state.critic_targets: [[10, 4, 0], [6, 8, 4]]}
        for critics, pair in values.items():
            critics.layers[-1].weight.zero_()
            critics.layers[-1].bias[:] = torch.tensor(pair)[:, None]
        state.temperatures.log_alphas[1] = math.log(2)
    return state


# With no noise, each parameter's log density is 2.5 + LOG_NORMAL_PEAK. A choice has 1, 0 or 2 of them.
H_C = -(1 / 2 * 1 + 1 / 4 * 0 + 1 / 4 * 2) * (2.5 + LOG_NORMAL_PEAK)
H_D = 1.5 * math.log(2)
BONUS = 0.5 * H_C + 2 * H_D


def test_critic_losses_by_hand():
    batch = Batch(
        obs=torch.zeros(2, 1),
        action=torch.tensor([[2.0, 0.1, 0.2, 0.3], [1.0, 0, 0, 0]]),
        reward=torch.tensor([10.0, 30.0]),
        next_obs=torch.ones(2, 1),
        terminated=torch.tensor([0.0, 1.0]),
    )
    going_on = 0.1 * 10 + 0.9 * (6 / 2 + 4 / 4 + 0 / 4 + BONUS)  # the targets' minima are 6, 4 and 0
    ended = 0.1 * 30
    expected = [((8 - going_on) ** 2 + (2 - ended) ** 2) / 2, ((4 - going_on) ** 2 + (0 - ended) ** 2) / 2]
    losses = sac.critic_losses(constant_state(), batch, torch.zeros(2, 3), gamma=0.9, reward_scale=0.1)
    assert losses.tolist() == pytest.approx(expected, rel=1e-5)


def test_actor_and_temperature_losses_by_hand():
    policy_loss, alpha_losses, _ = sac.actor_losses(constant_state(), torch.zeros(2, 1), torch.zeros(2, 3))
    assert policy_loss.item() == pytest.approx(-(1 / 2 + 0 / 4 + 4 / 4 + BONUS), rel=1e-5)  # the minima are 1, 0 and 4
    assert alpha_losses.tolist() == pytest.approx([math.log(0.5) * (H_C + 1), math.log(2) * (H_D - 0.25)], rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_the_entropy_routes_each_slice_and_matches_pytorchs_distributions(seed):
    state = sac.init_state(ARGS, sac.build_env(ARGS))
    torch.manual_seed(seed)
    torch.nn.init.normal_(state.actor.heads.weight, std=0.5)
    obs, noise = torch.rand(5, 1), torch.randn(5, 3)
    log_pi, mean, log_std = (head.double() for head in state.actor(obs))
    squashed = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    density, pi = squashed.log_prob(torch.tanh(mean + log_std.exp() * noise)), log_pi.exp()
    expected = -(pi[:, 0] * density[:, 0] + pi[:, 2] * (density[:, 1] + density[:, 2]))
    entropies = sac.actor_losses(state, obs, noise)[2]["entropies"]
    torch.testing.assert_close(entropies[0], expected.float(), atol=1e-4, rtol=1e-4)


def test_an_update_moves_the_targets_by_tau_and_each_temperature_towards_its_entropy():
    state = constant_state()
    before = state.critic_targets.layers[-1].bias.clone()
    batch = Batch(torch.zeros(2, 1), torch.zeros(2, 4), torch.ones(2), torch.ones(2, 1), torch.zeros(2))
    sac.update(
        state,
        batch._replace(**{name: getattr(batch, name).repeat_interleave(99, 0) for name in Batch._fields[:5]}),
        1,
        1.0,
        ARGS,
    )
    torch.testing.assert_close(
        state.critic_targets.layers[-1].bias, before.lerp(state.critics.layers[-1].bias, ARGS.tau)
    )
    alpha_c, alpha_d = state.temperatures.log_alphas.exp().tolist()
    assert alpha_c > 0.5 and alpha_d < 2  # H_c is about -1.08, below its target, and H_d is 1.04, above


def test_acting_samples_the_policy_and_squashes_once():
    actor, rng = constant_state().actor, np.random.default_rng(0)
    actor.heads.bias.data[3:6] = torch.tensor([3.0, 0, -3])
    rows = np.array([sac.act(actor, np.zeros(1, np.float32), rng) for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(rows[:, 0].astype(int)) / 2000, [0.5, 0.25, 0.25], atol=0.03)
    assert rows[:, 2].std() == pytest.approx(math.exp(-2.5), rel=0.1)
    np.testing.assert_allclose(sac.act(actor, np.zeros(1, np.float32), None), np.tanh([0, 3, 0, -3]), atol=1e-6)


@pytest.mark.slow
def test_default_flags_find_the_choice_that_pays_only_with_the_right_parameters():
    call(SAC, "--env-id ProbeChoice-v0 --total-timesteps 15000 --run-dir run")
    assert results("run")["mean_return"] > 0.95  # the other choices pay at most 0.6


@pytest.mark.parametrize("space", ["flat_hybrid", "bare_choices"])
def test_flat_spaces_and_choices_without_parameters_train(space):
    call(SAC, SHORT[SAC], f"--env-id user_envs:Spaces-v0 --env-kwargs action={space} --run-dir run")
    assert results("run")["global_step"] == 300


@pytest.mark.parametrize(("env_id", "advice"), [("Pendulum-v1", "td3_continuous"), ("CartPole-v1", "no script")])
def test_other_spaces_are_refused(env_id, advice):
    message = refusal(SAC, "--env-id", env_id)
    assert "Discrete(k)" in message and advice in message and not Path("runs").exists()


def test_the_original_flags_tags_and_goal_share(capsys):
    call(SAC, SHORT[SAC], "--gym-id Goal-v0 --prod-mode False --run-dir run")
    losses = "soft_q_value_1_loss soft_q_value_2_loss qf_loss policy_loss alpha alpha_d alpha_loss alpha_d_loss"
    expected = {f"losses/{name}" for name in losses.split()} | {f"actions_c/{i}" for i in range(4)}
    expected |= {f"debug/{name}" for name in ("ent_bonus", "policy_ent_d", "mean_q", "mean_r")}
    expected |= {"charts/episode_reward", "charts/episode_length", "charts/p_goal", "charts/mean_value"}
    assert expected | {"actions/discrete", "debug_q/q_2", "debug_pi/pi_2"} <= scalars("run").keys()
    call(SAC, "--evaluate run --eval-episodes 20")
    report = last_json(capsys.readouterr().out)
    assert report["p_goal"] == np.mean(np.array(report["returns"]) > 0)


def test_the_reward_scale_of_one_fiftieth_is_goals_alone():
    for env_id, scale in (("Goal-v0", 0.02), ("ProbeChoice-v0", 1)):
        call(SAC, SHORT[SAC], f"--env-id {env_id} --run-dir implied{scale}")
        call(SAC, SHORT[SAC], f"--env-id {env_id} --run-dir typed{scale} --reward-scale {scale}")
        assert outcome(f"implied{scale}")[1:] == outcome(f"typed{scale}")[1:]  # the model files keep what was typed


def test_the_originals_model_file_is_refused_with_the_reason():
    layers = {"fc1": (256, 17), "mean": (4, 256), "logstd": (4, 256), "pi_d": (3, 256)}
    torch.save({f"{name}.weight": torch.zeros(shape) for name, shape in layers.items()}, "goal.pth")
    assert "defects" in refusal(SAC, "--evaluate goal.pth")

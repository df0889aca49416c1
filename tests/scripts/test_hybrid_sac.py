import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from driving import SAC, SHORT, call, last_json, outcome, refusal, results, scalars
from gymnasium.spaces import Box, MultiDiscrete, Tuple
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from user_envs import Mixed

import hybrid_sac_goal as sac
from utils.buffer import Batch
from utils.pytorch import Standardize
from wrappers.mixed import ActionRow

# The choices have 1, 0 and 2 parameters.
ARGS = sac.Args(env_id="ProbeChoice-v0", hidden_sizes=(4,), alpha=0.5, ent_c=-1.0, ent_d=0.25, action_mask=False)
LOG_NORMAL_PEAK = -0.5 * math.log(2 * math.pi)


def constant_state(args=ARGS):
    """pi = (1/2, 1/4, 1/4), mu = 0 and log sigma = -2.5 everywhere, with alpha_c = 0.5 and alpha_d = 2."""
    state = sac.init_state(args, sac.build_env(args))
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


def test_a_masked_choice_has_no_weight_in_the_target_the_loss_or_the_entropies_targets():
    state = constant_state(replace(ARGS, action_mask=True, ent_c=None, ent_d=None))
    free, masked = torch.tensor([[0.0, 1, 1, 1]]), torch.tensor([[0.0, 0, 1, 1]])  # pi is then (0, 1/2, 1/2)
    h_c, h_d = -(2.5 + LOG_NORMAL_PEAK), math.log(2)
    batch = Batch(free, torch.zeros(1, 4), torch.zeros(1), masked, torch.zeros(1))
    target = 4 / 2 + 0 / 2 + 0.5 * h_c + 2 * h_d
    losses = sac.critic_losses(state, batch, torch.zeros(1, 3), gamma=1, reward_scale=1)
    assert losses.tolist() == pytest.approx([(1 - target) ** 2, (3 - target) ** 2], rel=1e-5)

    policy_loss, alpha_losses, _ = sac.actor_losses(state, masked, torch.zeros(1, 3))
    assert policy_loss.item() == pytest.approx(-(0 / 2 + 4 / 2 + 0.5 * h_c + 2 * h_d), rel=1e-5)
    excess = [h_c - sac.ENTROPY_PER_PARAMETER * 1, h_d - sac.ENTROPY_SHARE * math.log(2)]  # one parameter is in use
    assert (alpha_losses / state.temperatures.log_alphas).tolist() == pytest.approx(excess, rel=1e-5)
    (gradient,) = torch.autograd.grad(policy_loss, state.actor.heads.bias)
    assert gradient.isfinite().all() and not gradient[[0, 3, 6]].any()  # its logit, its mean and its spread


def test_two_discrete_parts_by_hand():
    env = Mixed()
    env.action_space = Tuple((MultiDiscrete([2, 3]), Box(-1, 1, (1,))))
    state = sac.init_state(
        ARGS, SimpleNamespace(current_obs=np.zeros(1), get_wrapper_attr=ActionRow(env).get_wrapper_attr)
    )
    with torch.no_grad():
        state.actor.heads.weight.zero_()
        state.actor.heads.bias[:] = torch.tensor([math.log(3), 0, math.log(2), 0, 0, 0, 0])
        for critics in (state.critics, state.critic_targets):
            critics.layers[-1].weight.zero_()
            critics.layers[-1].bias[:] = torch.tensor([[4, 8, 2, 0, 4], [0, 4, 10, 8, 0]])[:, None]
    # pi is (3/4, 1/4) and (1/2, 1/4, 1/4), so the critics expect 5 + 2 and 1 + 7. The lesser of each part would give 3.
    h_d = -0.75 * math.log(0.75) - 0.25 * math.log(0.25) + 1.5 * math.log(2)
    value = 7 + 0.5 * (h_d - (2.5 + LOG_NORMAL_PEAK))
    assert sac.actor_losses(state, torch.zeros(1, 1), torch.zeros(1, 1))[0].item() == pytest.approx(-value, rel=1e-5)
    batch = Batch(torch.zeros(1, 1), torch.tensor([[1.0, 2, 0]]), torch.ones(1), torch.zeros(1, 1), torch.zeros(1))
    losses = sac.critic_losses(state, batch, torch.zeros(1, 1), gamma=0.5, reward_scale=1)
    assert losses.tolist() == pytest.approx([(8 + 4 - 1 - value / 2) ** 2, (4 + 0 - 1 - value / 2) ** 2], rel=1e-4)


@pytest.mark.parametrize("multi_pass", [True, False])
def test_a_choices_value_sees_only_its_own_parameters(multi_pass):
    args = replace(ARGS, multi_pass=multi_pass, hidden_sizes=(16,))
    critics, obs = sac.init_state(args, sac.build_env(args)).critics, torch.ones(1, 1)
    slopes = torch.autograd.functional.jacobian(
        lambda u: critics(obs, u[None], torch.arange(3)[None])[0, 0], torch.rand(3)
    )
    assert (slopes != 0).int().tolist() == ([[1, 0, 0], [0, 0, 0], [0, 1, 1]] if multi_pass else [[1] * 3] * 3)


def test_equal_weights_change_only_the_parameters_gradient():
    gradients = []
    for equal_weights in (False, True):
        state = constant_state(replace(ARGS, equal_weights=equal_weights))
        loss = sac.actor_losses(state, torch.zeros(1, 1), torch.ones(1, 3))[0]
        gradients.append(torch.autograd.grad(loss, state.actor.heads.bias)[0])
    by_pi = torch.tensor([1 / 2, 1 / 4, 1 / 4] * 2)
    torch.testing.assert_close(gradients[1], gradients[0] * torch.cat([torch.ones(3), 1 / 3 / by_pi]))


def test_an_unreachable_entropy_stops_at_the_highest_temperature():
    call(SAC, SHORT[SAC], "--ent-d 5 --ent-c 5 --alpha-lr 0.5 --max-alpha 0.7 --run-dir run")
    np.testing.assert_allclose(np.exp(np.load("run/checkpoint.npz")["state/temperatures/log_alphas"]), 0.7, rtol=1e-5)


def test_the_choices_temperature_may_start_apart_and_above_the_cap():
    call(SAC, SHORT[SAC], "--no-autotune --alpha 0.05 --alpha-d 3 --run-dir run")
    log_alphas = np.load("run/checkpoint.npz")["state/temperatures/log_alphas"]
    np.testing.assert_allclose(np.exp(log_alphas), [0.05, 3], rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({}, 3e-4),
        ({"total_timesteps": 8000}, 2e-3),
        ({"total_timesteps": 8000, "anneal_lr": False}, 3e-4),
        ({"total_timesteps": 8000, "alpha_lr": 1e-5}, 1e-5),
    ],
)
def test_a_short_runs_temperatures_move_faster_unless_a_rate_is_given(flags, rate):
    state = constant_state(replace(ARGS, **flags))
    assert state.actor_optimizer.param_groups[1]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize(("policy_steps", "taken"), [(None, 6), (1, 2)])
def test_a_delayed_actor_makes_up_its_steps_unless_told_how_many(policy_steps, taken):
    args = replace(ARGS, policy_frequency=3, policy_steps=policy_steps)
    state, batch = constant_state(args), Batch(*map(torch.zeros, [(1, 1), (1, 4), (1,), (1, 1), (1,)]))
    for step in range(1, 7):
        sac.update(state, batch, step, 1.0, args)
    assert state.actor_optimizer.state[state.actor.heads.bias]["step"] == taken


@pytest.mark.parametrize("rows", [1, 7])
def test_running_moments_are_those_of_all_values(rows):
    values, moments = np.random.default_rng(0).normal([1e5, 0], [3, 1e-4], (70, 2)), Standardize(2)
    for batch in values.reshape(-1, rows, 2):
        moments.take_in(batch)
    np.testing.assert_allclose(moments.moments[1:], [values.mean(0), values.var(0)], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "flags"), [(1, "--total-timesteps 8000"), (1e4, "--total-timesteps 15000")])
def test_default_flags_leave_the_lure_in_any_unit(unit, flags):
    call(SAC, f"--env-id user_envs:SlowToPay-v0 --env-kwargs unit={unit} --run-dir run", flags)
    assert results("run")["mean_return"] > 0.9 * unit


@pytest.mark.slow
def test_default_flags_find_the_choice_that_pays_only_with_the_right_parameters():
    call(SAC, "--env-id ProbeChoice-v0 --total-timesteps 8000 --run-dir run")
    assert results("run")["mean_return"] > 0.9  # the other choices pay at most 0.6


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
        replace(ARGS, max_alpha=None),
    )
    torch.testing.assert_close(
        state.critic_targets.layers[-1].bias, before.lerp(state.critics.layers[-1].bias, ARGS.tau)
    )
    alpha_c, alpha_d = state.temperatures.log_alphas.exp().tolist()
    assert alpha_c > 0.5 and alpha_d < 2  # H_c is about -1.08, below its target, and H_d is 1.04, above


@pytest.mark.parametrize(("rewards", "unit"), [([0, 0], 1), ([-3, -30], 30), ([-30, 50], 50), ([-7, 1], 2.5)])
def test_the_rewards_unit(rewards, unit):
    state = constant_state()
    state.critics.rewards.take_in(np.array(rewards))
    assert sac.scale_of_rewards(state, ARGS) == pytest.approx(1 / unit)
    assert sac.scale_of_rewards(state, replace(ARGS, reward_scale=3)) == 3


def test_acting_samples_the_policy_and_squashes_once():
    actor, rng = constant_state().actor, np.random.default_rng(0)
    actor.heads.bias.data[3:6] = torch.tensor([3.0, 0, -3])
    rows = np.array([sac.act(actor, np.zeros(1, np.float32), rng) for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(rows[:, 0].astype(int)) / 2000, [0.5, 0.25, 0.25], atol=0.03)
    assert rows[:, 2].std() == pytest.approx(math.exp(-2.5), rel=0.1)
    np.testing.assert_allclose(sac.act(actor, np.zeros(1, np.float32), None), np.tanh([0, 3, 0, -3]), atol=1e-6)


@pytest.mark.parametrize("space", ["flat_hybrid", "bare_choices"])
def test_flat_spaces_and_choices_without_parameters_train(space):
    call(SAC, SHORT[SAC], f"--env-id user_envs:Spaces-v0 --env-kwargs action={space} --run-dir run")
    assert results("run")["global_step"] == 300


def test_golakiyas_flags_tags_and_goal_share(capsys):
    call(SAC, SHORT[SAC], "--gym-id Goal-v0 --prod-mode False --updates-per-step 1 --run-dir run")
    losses = "soft_q_value_1_loss soft_q_value_2_loss qf_loss policy_loss alpha alpha_d alpha_loss alpha_d_loss"
    expected = {f"losses/{name}" for name in losses.split()} | {f"actions_c/{i}" for i in range(4)}
    expected |= {f"debug/{name}" for name in ("ent_bonus", "policy_ent_d", "mean_q", "mean_r")}
    expected |= {"charts/episode_reward", "charts/episode_length", "charts/p_goal", "charts/mean_value"}
    assert expected | {"actions/discrete", "debug_q/q_2", "debug_pi/pi_2"} <= scalars("run").keys()
    call(SAC, "--evaluate run --eval-episodes 20")
    report = last_json(capsys.readouterr().out)
    assert report["p_goal"] == np.mean(np.array(report["returns"]) > 0)


def test_without_normalising_the_reward_scale_of_one_fiftieth_is_goals_alone():
    for env_id, scale in (("Goal-v0", 0.02), ("ProbeChoice-v0", 1)):
        call(SAC, SHORT[SAC], f"--env-id {env_id} --no-normalize-reward --run-dir implied{scale}")
        call(SAC, SHORT[SAC], f"--env-id {env_id} --no-normalize-reward --run-dir typed{scale} --reward-scale {scale}")
        assert outcome(f"implied{scale}")[1:] == outcome(f"typed{scale}")[1:]  # the model files keep what was typed


def test_golakiyas_model_file_is_refused_with_the_reason():
    layers = {"fc1": (256, 17), "mean": (4, 256), "logstd": (4, 256), "pi_d": (3, 256)}
    torch.save({f"{name}.weight": torch.zeros(shape) for name, shape in layers.items()}, "goal.pth")
    assert "defects" in refusal(SAC, "--evaluate goal.pth")

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from driving import PPO, SHORT, call, last_json, model_path, needs_star, refusal, results, scalars

import ppo_brittle_star_jax as ppo
from wrappers.vector import make_envs

ARGS = ppo.Args(env_id="ProbeBounds-v0", hidden_sizes=(8,), gamma=0.5, gae_lambda=0.5, num_minibatches=2)


def test_gae_by_hand_with_a_truncation_and_a_termination_in_mid_rollout():
    def column(*values):
        return jnp.array(values, jnp.float32)[:, None]

    endings = {"truncated": column(0, 1, 0, 0, 0), "terminated": column(0, 0, 0, 1, 0)}
    rollout = ppo.Rollout(*[None] * 7)._replace(reward=column(1, 2, 3, 4, 5), **endings)
    advantage = ppo.gae(rollout, column(2, 4, 1, 6, 3), next_value=column(4, 20, 6, 100, 8), args=ARGS)
    # The one-step errors are 1, 8 (it bootstraps from 20), 5, -2 (it ignores the 100) and 6. gamma lambda is 1/4.
    np.testing.assert_allclose(advantage[:, 0], [1 + 8 / 4, 8, 5 - 2 / 4, -2, 6])


@pytest.mark.parametrize(("clip_vloss", "norm_adv"), [(False, True), (True, False)])
def test_the_loss_matches_one_written_case_by_case_with_pytorchs_gaussian(clip_vloss, norm_adv):
    args = replace(ARGS, clip_vloss=clip_vloss, norm_adv=norm_adv, ent_coef=0.03, clip_coef=0.2, vf_coef=0.7)
    state, rng = ppo.init_state(args, ppo.build_env(args)), np.random.default_rng(0)
    obs, action = rng.normal(size=(64, 1)), rng.normal(size=(64, 2))
    mean, log_std = (torch.tensor(np.array(part)) for part in ppo.gaussian(state.actor, obs, args))
    policy = torch.distributions.Normal(mean, log_std.exp())
    log_prob, value = (
        policy.log_prob(torch.tensor(action)).sum(-1).numpy(),
        np.array(ppo.state_value(state.critic, obs, args)),
    )
    batch = ppo.Samples(
        obs, action, log_prob + rng.normal(0, 0.4, 64), value + rng.normal(0, 0.4, 64), rng.normal(1, 2, 64)
    )

    gains, errors = [], []
    weights = (batch.advantage - batch.advantage.mean()) / batch.advantage.std() if norm_adv else batch.advantage
    for i, ratio in enumerate(np.exp(log_prob - batch.log_prob)):
        gains.append(weights[i] * (min(ratio, 1.2) if weights[i] > 0 else max(ratio, 0.8)))
        nearest = sorted([batch.value[i] - 0.2, value[i], batch.value[i] + 0.2])[1]
        guesses = [value[i], nearest] if clip_vloss else [value[i]]
        errors.append(max((guess - batch.value[i] - batch.advantage[i]) ** 2 for guess in guesses))
    expected = -np.mean(gains) + 0.7 * np.mean(errors) / 2 - 0.03 * policy.entropy().sum(-1).mean().item()
    assert ppo.ppo_loss((state.actor, state.critic), batch, args)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_target_kl_ends_the_passes_early():
    rng = np.random.default_rng(0)
    shapes = (1,), (2,), (), (1,), (), (), ()
    rollout = ppo.Rollout(*(rng.random((8, 2, *shape), np.float32) for shape in shapes))
    for target_kl, passes in ((None, ARGS.update_epochs), (1e-7, 1)):
        args = replace(ARGS, target_kl=target_kl)
        _, metrics = ppo.update(ppo.init_state(args, ppo.build_env(args)), rollout, 0.01, args)
        assert jax.device_get(metrics["charts/epochs"]) == passes


def test_an_ended_env_gives_its_last_observation_and_then_starts_again():
    envs = make_envs(replace(ARGS, env_id="user_envs:Counter-v0", num_envs=2), ppo.build_env)
    for _ in range(3):
        steps = envs.step(np.zeros((2, 1)))
    assert steps.next_obs.tolist() == [[1, 3]] * 2 and envs.current_obs.tolist() == [[2, 0]] * 2
    assert steps.terminated.all() and steps.last_infos[1]["episode"] == {"r": 6, "l": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("probe", "tag", "expected"),
    [("Discount", "mean_value", 0.25), ("TimeLimit", "mean_value", 2), ("Bounds", "episodic_return", 1)],
)
def test_probes_reach_their_known_values(probe, tag, expected):
    flags = "--gamma 0.5 --num-envs 4 --num-steps 32 --total-timesteps 8192 --no-normalize-reward --learning-rate 3e-3"
    call(PPO, flags, f"--env-id Probe{probe}-v0 --hidden-sizes 32 --run-dir run")
    seen = scalars("run")[f"charts/{tag}"][-1][1] if tag == "mean_value" else results("run")["mean_return"]
    assert seen == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
@needs_star
def test_the_animal_learns_to_approach_its_target():
    call(PPO, "--total-timesteps 50000 --num-envs 8 --run-dir run")
    assert results("run")["mean_return"] > 0.3  # a random policy gains 0.00 m


@pytest.mark.slow
@needs_star
def test_a_lone_model_rebuilds_its_body_and_the_run_logs_the_usual_tags(capsys):
    call(PPO, SHORT[PPO], "--segments-per-arm 2 0 1 1 1 --run-dir run")
    charts = {
        f"charts/{name}" for name in ("avg_episodic_return", "avg_episodic_length", "learning_rate", "SPS_update")
    }
    losses = {f"losses/{name}" for name in ("value_loss", "policy_loss", "entropy", "approx_kl", "loss")}
    assert charts | losses <= scalars("run").keys()
    assert {length for _, length in scalars("run")["charts/avg_episodic_length"]} == {25}
    call(PPO, "--eval-episodes 2 --evaluate", model_path("run").rename("lone"))
    assert last_json(capsys.readouterr().out)["returns"] == results("run")["eval_returns"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--total-timesteps 10", "one rollout"),
        ("--num-minibatches 7", "must divide"),
        ("--num-minibatches 512", "a lone advantage"),
        ("--segments-per-arm 0", "impossible body"),
        ("--segments-per-arm 4 4", "impossible body"),
        ("--segments-per-arm 1000", "impossible body"),
        ("--env-kwargs control=wings", "position or torque"),
        ("--env-id Pendulum-v1 --segments-per-arm 2", "--segments-per-arm"),
    ],
)
def test_impossible_settings_are_refused(flags, named):
    assert named in refusal(PPO, flags) and not Path("runs").exists()

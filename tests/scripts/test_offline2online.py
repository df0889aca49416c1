import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driving import O2O, PENDULUM_DATA, SHORT, call, outcome, refusal, results, run, scalars
from gymnasium.spaces import Box

import td3_offline2online_jax as o2o
from utils.buffer import Batch, ReplayBuffer
from utils.datasets import Dataset
from wrappers import Steps

# Without hidden layers every network is linear, so the arithmetic can be followed.
ARGS = o2o.Args(preset="paper", env_id="Pendulum-v1", hidden_dims=(), gamma=0.5)


def linear(*weights):
    return {"params": {"Dense_0": {"kernel": jnp.array(weights, float)[:, None], "bias": jnp.zeros(1)}}}


def actor(mean_at_one, log_std=0.0):
    """Its action is `mean_at_one` where the observation is 1, and 0 where that is 0."""
    return {"params": linear(math.atanh(mean_at_one))["params"] | {"log_std": jnp.array([log_std])}}


def column(*values):
    return jnp.array(values, float)[:, None]


def state_with(**fields):
    return o2o.State(*[None] * len(o2o.State._fields))._replace(**fields)


def test_the_expectile_loss_by_hand():
    # V = 1 and 2, so delta = 2 and -1.
    loss = o2o.value_loss(linear(1), column(1, 2), jnp.array([3.0, 1.0]), replace(ARGS, vanilla=True, expectile=0.8))
    assert loss == pytest.approx((0.8 * 4 + 0.2 * 1) / 2)


def test_the_gumbel_loss_by_hand_and_a_clipped_sample_gives_no_gradient():
    args = replace(ARGS, vanilla=False, loss_temp=2, max_clip=3)
    loss, grads = jax.value_and_grad(o2o.value_loss)(linear(1), column(1, 2), jnp.array([21.0, 0.0]), args)
    # z = min(10, 3) and -1, so c = 3.
    assert loss == pytest.approx((1 - 4 * math.exp(-3) + math.exp(-4) - 0) / 2)
    assert grads["params"]["Dense_0"]["bias"][0] == pytest.approx((math.exp(-3) - math.exp(-4)) / 2 / 2)
    # With every z below -1, c = -1.
    assert o2o.value_loss(linear(1), column(6), jnp.zeros(1), args) == pytest.approx(math.exp(-2) + 2 * math.e)


def test_the_offline_actor_loss_by_hand():
    batch = Batch(column(1, 0), column(0.0, 0.5), None, None, None)
    args, advantage = replace(ARGS, loss_temp=2), jnp.array([2.0, 1000.0])
    loss = o2o.offline_actor_loss(actor(0.5, math.log(0.5)), batch, advantage, jax.random.PRNGKey(0), args)
    # Both actions lie one standard deviation from the mean. The weights are e^(2/2) and the limit of 100.
    assert loss == pytest.approx((math.e + 100) / 2 * (0.5 + math.log(0.5) + math.log(2 * math.pi) / 2))


def test_the_critic_loss_by_hand():
    batch = Batch(column(1, 2), column(1, 0), jnp.array([1.0, 3.0]), None, jnp.array([0.0, 1.0]))
    loss, _ = o2o.critic_loss((linear(1, 1), linear(2, 3)), batch, jnp.array([4.0, 100.0]), ARGS)
    # Both targets are 3. Q1 = 2, 2 and Q2 = 5, 4.
    assert loss == pytest.approx((1 + 1 + 4 + 1) / 4)


@pytest.mark.parametrize(
    ("double", "pick", "backup", "expected"),
    [
        # The noise is 0.2 * (10, -1), clipped to (0.5, -0.2). Q1 = 2 s + a and Q2 = 5 a.
        (True, 0, False, [min(2 + 0.7, 5 * 0.7), min(-0.2, -1)]),  # at the anchor's 0.2 and 0
        (True, 0, True, [2.7 - 10 * 0.6**2, -1]),  # only the first row's actor has left its anchor
        (False, 0, False, [2 + 1, -0.2]),  # at the actor's 0.8 and 0; 1.3 is clipped to 1
        (False, 1, False, [5, -1]),
    ],
)
def test_the_online_target_by_hand(double, pick, backup, expected):
    state = state_with(actor=actor(0.8), actor_target=actor(0.2), critic_targets=(linear(2, 1), linear(0, 5)))
    args = replace(ARGS, double_q_online=double, entropy_backup=backup, noise_scale=0.2, max_noise=0.5)
    value = o2o.online_next_value(state, column(1, 0), column(10, -1), pick, 10.0, args)
    np.testing.assert_allclose(value, expected, atol=1e-5)


def test_the_online_actor_loss_by_hand():
    state = state_with(actor_target=actor(0.2), critics=(linear(1, 2), linear(-50, -50)))
    args, now = replace(ARGS, lmbda=2.5), o2o.schedule(1, ARGS)._replace(alpha=4)
    batch = Batch(column(1, 0), column(0.1, 0.9), None, None, None, extra={"is_logged": np.array([True, False])})
    (loss, _), grads = jax.value_and_grad(o2o.online_actor_loss, has_aux=True)(actor(0.5), state, batch, now, args)
    # Q1 = 2 and 0, so lambda = 2.5 / 1. The distances are 0.3^2 and 0.
    assert loss == pytest.approx(-2.5 + 4 * 0.09 / 2, rel=1e-5)
    # Lambda is a constant, or Q would give no gradient. The slope of tanh is 0.75 and 1.
    assert grads["params"]["Dense_0"]["bias"][0] == pytest.approx(-2.5 * 1.75 + 4 * 0.3 * 0.75, rel=1e-5)
    # The pull is on the logged row alone, 0.4 away. The mean of Q1 = 2, 0 and Q2 = 2, -2 is 2, -1.
    state = state._replace(critics=(linear(1, 2), jax.tree.map(lambda x: x - 2, linear(7, 0))))
    loss, _ = o2o.online_actor_loss(
        actor(0.5), state, batch, now._replace(alpha=0, pull=3), replace(args, average_critics=True)
    )
    assert loss == pytest.approx(-2.5 / 1.5 * 0.5 + 3 * 0.4**2, rel=1e-5)


def test_the_schedule_by_hand():
    flags = dict(
        total_timesteps=400, critic_warmup=101, pull=0.8, pull_half_life=50, share_half_life=100, temp_online=2
    )
    args = o2o.Args(**flags, exploration_noise=0.2, noise_decay=0.5)
    assert o2o.schedule(1, args) == (2, 0.8, 0.5, 1, 0.2)
    assert o2o.schedule(201, args) == pytest.approx((2 * 0.55, 0.2, 0.25, 0.5, 0.15))
    assert o2o.schedule(400, args).share == 0.1
    assert o2o.schedule(500_001, ARGS) == pytest.approx((2 * 0.55, 0, 0, 1, 0.2))  # the paper's: only alpha moves


@pytest.mark.parametrize("kind", ["dataset", "buffer"])
def test_n_steps_stop_at_an_episodes_end_and_each_is_shifted(kind):
    obs, rewards = np.arange(7.0)[:, None] * np.ones(3), np.array([1.0, 2, 4, 8, 16, 32, 64])
    terminated, truncated = np.arange(7) == 3, np.arange(7) == 5
    if kind == "dataset":
        columns = dict(observations=obs, next_observations=obs + 1, actions=np.zeros(7), rewards=rewards)
        np.savez("a.npz", **columns, terminals=terminated, timeouts=truncated)
        source = Dataset("a.npz", o2o.build_env(ARGS))
    else:
        source = ReplayBuffer(9, Box(0, 9, (3,)), Box(0, 1, (1,)))
        for row in np.arange(7)[:, None]:
            source.add_steps(obs[row], 0 * row, Steps(obs[row] + 1, rewards[row], terminated[row], truncated[row], {}))
    args = replace(ARGS, n_step=3, reward_shift=-1)
    batch = o2o.prepare(state_with(reward_scale=2), o2o.look_ahead(source, np.array([0, 2, 4, 6]), args), args)
    assert batch.reward.tolist() == [2 * 3 - 1.75, 2 * 8 - 1.5, 2 * 32 - 1.5, 2 * 64 - 1]
    assert (args.gamma * (1 - batch.terminated)).tolist() == [1 / 8, 0, 1 / 4, 1 / 2]
    assert batch.next_obs[np.array([0, 2, 3]), 0].tolist() == [3, 6, 7]


@pytest.mark.parametrize(("symmetric", "preload", "share"), [(True, 0, 0.5), (True, 30, 0.875), (False, 30, 0.75)])
def test_both_ways_of_mixing(symmetric, preload, share):
    dataset = Dataset(str(PENDULUM_DATA), o2o.build_env(ARGS))
    buffer = ReplayBuffer(99, Box(0, 1, (3,)), Box(0, 1, (1,)))
    obs, ends = np.zeros((10, 3)), np.ones(10, bool)
    buffer.add_steps(obs, obs[:, :1], Steps(obs, np.ones(10), ends, ends, {}))  # Pendulum's own rewards are negative
    args = replace(ARGS, symmetric=symmetric, batch_size=20_000)
    rng = np.random.default_rng(0)
    batch = o2o.mixed_batch(dataset, np.arange(preload), buffer, o2o.schedule(1, args).share, rng, args)
    assert (batch.extra["is_logged"] == (batch.reward < 0)).all()
    assert len(batch.reward) == 20_000 and np.mean(batch.reward < 0) == pytest.approx(share, abs=0.01)
    assert len(set(batch.reward)) == 1 + (len(dataset) if symmetric else preload)


@pytest.mark.slow
def test_both_phases_see_the_same_reward_scale():
    ones = np.ones(50)
    np.savez("ones.npz", observations=0 * ones, actions=np.linspace(-1, 1, 50), rewards=ones, terminals=ones)
    flags = "--dataset ones.npz --env-id ProbeTerminal-v0 --offline-steps 400 --total-timesteps 300 --no-symmetric"
    call(O2O, SHORT[O2O], flags, "--reward-scale 3 --reward-shift -1 --critic-lr 1e-2 --run-dir run")
    logged = scalars("run")
    values = dict(logged["charts/mean_value"])
    assert [values[400], values[700]] == pytest.approx([2 / 3, 2 / 3], abs=0.02)  # (3 - 1) / 3, in the env's unit
    assert {value for _, value in logged["charts/episodic_return"]} == {1}


@pytest.mark.slow
def test_steps_tags_and_the_annealed_weight(capsys, monkeypatch):
    monkeypatch.setattr("utils.run.console.SECONDS_BETWEEN_LINES", 0)
    call(O2O, SHORT[O2O], "--temp-online 2 --discount 0.9 --reference-scores -2000 0 --run-dir run")
    printed, logged, final = capsys.readouterr().out, scalars("run"), results("run")
    assert "3 episodes, 600 transitions (597 usable)" in printed
    assert f"step 100/450, offline 67%, critic_loss {logged['losses/critic_loss'][0][1]:.3g}, " in printed
    assert [step for step, _ in logged["eval/mean_return"]] == [150, 450] and final["global_step"] == 450
    assert [step for step, _ in logged["losses/value_loss"]] == [100, 150]
    for step, weight in logged["losses/regularizer_weight"]:
        assert weight == pytest.approx(2 * (1 - 0.9 * (step - 151) / 300))
    assert logged["losses/actor_loss"][0][0] == 150 + 52  # the first even step after the warm-up
    assert final["normalized_score"] == pytest.approx(100 + final["mean_return"] / 20)
    assert logged["eval/normalized_score"][-1][1] == pytest.approx(final["normalized_score"])


def test_init_from_takes_the_offline_result_with_its_dataset_and_skips_pre_training():
    call(O2O, SHORT[O2O], "--run-dir parent")
    call(
        O2O, "--init-from parent --no-track-obs --total-timesteps 20 --batch-size 16 --eval-episodes 2 --run-dir child"
    )
    (_, at_hand_over), (_, at_the_end) = scalars("parent")["eval/mean_return"]
    assert scalars("child")["eval/mean_return"] == [(0, at_hand_over), (20, at_hand_over)]
    assert at_hand_over != at_the_end


def test_an_offline_run_extends_into_the_run_that_did_both():
    call(O2O, SHORT[O2O], "--run-dir both")
    call(O2O, SHORT[O2O], "--total-timesteps 0 --run-dir extended")
    call(O2O, "--resume --run-dir extended --total-timesteps 300")
    assert outcome("extended") == outcome("both")


@pytest.mark.slow
def test_stopped_offline_in_the_hand_overs_evaluation_and_online():
    flags = SHORT[O2O], "--env-id user_envs:Tripwire-v0 --env-kwargs inner=Pendulum-v1 --eval-frequency 100 --resume"
    call(O2O, *flags, "--run-dir unbroken")
    # An evaluation is 400 env steps. A resumed run first makes up for the one that was cut short.
    # Before the offline phase, a run tries one step of the env.
    for env_step, saved_at in ((2, 100), (402, 150), (401, 151)):
        output = run(O2O, *flags, "--run-dir broken", code=143, env=os.environ | {"TRIPWIRE": f"SIGTERM {env_step}"})
        assert f"saved at step {saved_at}." in output
    call(O2O, "--resume --run-dir broken")
    assert outcome("broken") == outcome("unbroken")


def test_a_checkpoint_refers_to_its_dataset_which_may_move_but_not_change():
    shutil.copy(PENDULUM_DATA, "data.npz")
    call(O2O, SHORT[O2O], "--dataset data.npz --total-timesteps 0 --preload 500 --run-dir run")
    assert not any(len(array) > 400 for array in np.load("run/checkpoint.npz").values() if array.ndim > 1)
    Path("data.npz").rename("moved")
    assert "no dataset at" in refusal(O2O, "--resume --run-dir run --total-timesteps 5")
    call(O2O, "--resume --run-dir run --total-timesteps 5 --dataset moved")

    columns = dict(np.load("moved"))
    columns["actions"][17] += 0.01
    with open("moved", "wb") as file:
        np.savez(file, **columns)
    assert "has changed" in refusal(O2O, "--resume --run-dir run --total-timesteps 10")
    assert results("run")["global_step"] == 155


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--vanilla", "--no-vanilla --no-double-q --no-double-q-online --dropout-rate 0.1", "--preset log"]
)
def test_it_finds_the_best_action_in_uniform_data_and_improves_on_it(flags):
    unit = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    rewards, ones = 1 - ((unit - [0.5, -0.5]) ** 2).sum(1), np.ones(2000)
    np.savez(
        "uniform.npz", observations=0 * ones, actions=[20, -0.01] + unit * [10, 0.01], rewards=rewards, terminals=ones
    )
    sizes = "--hidden-dims 32 32 --batch-size 64 --actor-lr 3e-3 --critic-lr 3e-3 --value-lr 3e-3 --tau 0.05"
    task = "--dataset uniform.npz --env-id ProbeBounds-v0 --reward-scale 3 --offline-steps 1000 --total-timesteps 600"
    call(O2O, SHORT[O2O], task, sizes, flags, "--run-dir run")
    (_, offline), (_, online) = scalars("run")["eval/mean_return"]
    assert offline > 0.85 and online > 0.95  # the data's mean is -0.17, and its mean action scores 0.5

"""`--preset fast`: that it is only values for flags, and the maths of those flags."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from driving import AS_SHIPPED, SHORT, TD3, call, last_json, model_path, outcome, refusal, results, run, start, words
from gymnasium.spaces import Box
from scipy.signal import lfilter

import ppo_brittle_star_jax as ppo
import td3_continuous_action_jax as td3
from utils.buffer import Batch, ReplayBuffer
from utils.errors import UserError
from utils.flags.command_line import parse_args
from utils.normalize import Moments
from wrappers import Steps

FAST = td3.PRESETS["fast"]


def parse(*flags):
    return td3.AGENT.parse(words(*flags))


def saved_flags(run_dir):
    return json.loads(Path(run_dir, "config.json").read_text())["args"]


def test_the_flags_that_help_shows_are_the_preset(capsys):
    with pytest.raises(SystemExit):
        call(TD3, "--help")
    shown = capsys.readouterr().out.split("fast stands for:")[1].split("\n\n")[0]
    assert dataclasses.replace(parse(shown), preset="fast") == parse("--preset fast") == td3.Args(preset="fast")
    assert parse(shown) == td3.Args(**FAST) != td3.Args()


@pytest.mark.parametrize("script", SHORT)
def test_help_has_the_scripts_own_flags_first_and_the_runs_in_a_box_of_their_own(script, capsys):
    with pytest.raises(SystemExit):
        call(script, "--help")
    own, of_run = capsys.readouterr().out.split("╭─ this script")[1].split("╭─ the run")
    assert "│ --gamma" in own and "│ --resume" in of_run and "│ --resume" not in own


@pytest.mark.slow
def test_help_into_a_closed_pipe_is_silent():
    process = start(TD3, "--help", stderr=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 0


@pytest.mark.parametrize("flags", ["--preset fast", "--preset=fast", "--exp-name fast"])
def test_help_shows_the_presets_values_as_defaults_once_it_is_chosen(flags, capsys):
    with pytest.raises(SystemExit):
        call(TD3, flags, "--help")
    assert ("silu)" in capsys.readouterr().out) == ("preset" in flags)


@pytest.mark.parametrize("flags", ["--preset fast {}", "{} --preset=fast"])
def test_a_typed_flag_wins_even_if_it_is_the_plain_default(flags):
    given = {"batch_size": 256, "normalize_obs": False}
    args = parse(flags.format("--batch-size 256 --no-normalize-obs"))
    assert args == td3.Args(preset="fast", **given)
    assert dataclasses.asdict(args).items() >= (FAST | given).items()


def test_a_sweep_keeps_the_preset(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "run")
    assert dataclasses.asdict(parse("--preset=fast --tau=0.5")).items() >= (FAST | {"tau": 0.5}).items()


def test_an_unknown_preset_is_refused():
    assert "fast" in refusal(TD3, "--preset quick")
    with pytest.raises(UserError, match="choose from fast"):
        td3.Args(preset="quick")


@pytest.mark.slow
def test_a_run_stores_the_values_and_its_model_stands_alone(capsys):
    call(TD3, SHORT[TD3], "--preset fast --run-dir run")
    assert saved_flags("run").items() >= {"preset": "fast", "n_step": FAST["n_step"], "batch_size": 16}.items()
    assert parse("--preset fast --resume --run-dir run --total-timesteps 400").batch_size == 16

    alone = model_path("run").rename("alone.cleanrl_model")
    call(TD3, "--eval-episodes 2 --evaluate", alone)
    assert last_json(capsys.readouterr().out)["returns"] == results("run")["eval_returns"]
    tuned = parse("--init-from", alone)
    assert (tuned.hidden_sizes, tuned.critic_activation, tuned.n_step) == (FAST["hidden_sizes"], "silu", FAST["n_step"])
    assert "overrule" not in capsys.readouterr().err
    # The weights would fit and act alike, so nothing else notices.
    assert "are for --critic-activation silu" in refusal(TD3, "--critic-activation relu --init-from", alone)


@pytest.mark.slow
def test_a_run_whose_config_lacks_the_presets_flags_resumes_without_them(capsys):
    call(TD3, SHORT[TD3], "--run-dir unbroken")
    call(TD3, SHORT[TD3], "--run-dir run --total-timesteps 200")
    config = json.loads(Path("run/config.json").read_text())
    for name in ("preset", "anneal_lr", "hidden_sizes", "critic_activation", "n_step", "updates_per_step"):
        del config["args"][name]
    Path("run/config.json").write_text(json.dumps(config))

    resume = "--resume --run-dir run --total-timesteps 300"
    assert "--preset cannot change" in refusal(TD3, resume, "--preset fast")
    assert "--n-step cannot change" in refusal(TD3, resume, "--n-step 3")
    call(TD3, resume)
    assert outcome("run")[:2] == outcome("unbroken")[:2]
    tuned = parse("--preset fast --init-from run")  # the model fixes the networks, and the preset the rest
    assert (tuned.hidden_sizes, tuned.normalize_obs, tuned.tau) == ((256, 256), False, FAST["tau"])
    assert "overrules the preset with --no-normalize-obs --hidden-sizes 256 256" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_of_an_earlier_preset_keeps_its_values_and_gains_no_new_flag():
    earlier = "--preset fast --tau 0.05 --updates-per-step 0.25 --noise-decay 0 --no-clip-target --no-anneal-lr"
    earlier += " --no-average-critics"
    call(TD3, SHORT[TD3], earlier, "--run-dir unbroken")
    call(TD3, SHORT[TD3], earlier, "--run-dir run --total-timesteps 200")
    config = json.loads(Path("run/config.json").read_text())
    del config["args"]["noise_decay"], config["args"]["clip_target"], config["args"]["average_critics"]
    Path("run/config.json").write_text(json.dumps(config))

    call(TD3, "--preset fast --resume --run-dir run --total-timesteps 300")
    assert outcome("run")[:2] == outcome("unbroken")[:2]


@pytest.mark.parametrize("seed", range(20))
def test_n_step_targets_stop_at_an_episodes_end_and_at_the_newest_row(seed):
    rng = np.random.default_rng(seed)
    args = td3.Args(gamma=0.8, n_step=int(rng.integers(1, 6)))
    buffer = ReplayBuffer(int(rng.integers(1, 40)), Box(0, 99, (2,)), Box(-1, 1, (1,)))
    history = []
    for episode in range(6):
        length, falls = rng.integers(1, 8), rng.random() < 0.5
        for t in range(length):
            history.append((episode, rng.normal(), t + 1, falls and t == length - 1))
            _, reward, _, fell = history[-1]
            steps = Steps(*map(np.array, ([[episode, t + 1]], [reward], [fell], [t == length - 1])), {})
            buffer.add_steps(np.array([[episode, t]]), np.zeros((1, 1)), steps)

    kept = np.arange(len(history))[-buffer.capacity :]
    batch = td3.look_ahead(buffer, buffer.take(kept % buffer.capacity), args, args.n_step)
    seen = batch.reward + args.gamma * (1 - batch.terminated) * batch.next_obs[:, 1]  # taking Q'(s) to be its time
    for first, target in zip(kept, seen, strict=True):
        rows = [row for row in history[first : first + args.n_step] if row[0] == history[first][0]]
        _, _, time, fell = rows[-1]
        expected = sum(0.8**k * row[1] for k, row in enumerate(rows)) + 0.8 ** len(rows) * time * (not fell)
        assert target == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("rate", "critic_steps"), [(0.25, 50), (1, 200), (3, 600)])
def test_updates_per_step_counts_critic_steps_after_the_warm_up(rate, critic_steps):
    call(TD3, SHORT[TD3], "--hidden-sizes 8 --run-dir run --updates-per-step", rate)
    with np.load("run/checkpoint.npz") as saved:
        counts = [saved[f"state/{network}_optimizer/0/count"] for network in ("critic", "actor")]
    assert counts == [critic_steps, critic_steps // 2]


def test_the_rewards_unit_follows_each_envs_discounted_return():
    args = td3.Args(env_id="Pendulum-v1", num_envs=2, gamma=0.5, normalize_reward=True, hidden_sizes=(4,))
    state = td3.init_state(args, td3.build_env(args))
    assert td3.reward_unit(state) == 1

    def after(state, rewards, ended):
        return td3.track_returns(state, Steps(None, np.float32(rewards), ended, ended, {}), args)

    state = after(after(state, [2, -4], np.array([False, True])), [2, -4], np.array([False, False]))
    assert td3.reward_unit(state) == pytest.approx(np.std([2, -4, 3, -4]), rel=1e-3)
    steady = after(td3.init_state(args, td3.build_env(args)), [9, 9], np.array([False, False]))
    assert td3.reward_unit(steady) == pytest.approx(9 / 4.5)


def test_a_warm_up_with_memory_keeps_its_spread_and_its_direction():
    args, rng, actions = td3.Args(env_id="Pendulum-v1", warm_up_memory=0.9, num_envs=5000), np.random.default_rng(0), []
    state = td3.State(*[None] * 7, drift=np.zeros((5000, 1)))
    for _ in range(40):
        state, action = td3.warm_up(state, np.append(1, -np.ones(200)), rng, (5000, 1), args)
        actions.append(state.drift[:, 0])
    np.testing.assert_allclose(np.cov(actions[-2:]), [[1, 0.9], [0.9, 1]], atol=0.06)
    assert abs(action).max() == 1
    _, uniform = td3.warm_up(state, np.append(1, -np.ones(50)), rng, (5000, 1), args)  # gains are not rare here
    assert uniform.var() == pytest.approx(1 / 3, abs=0.02)


def test_a_lag_gives_the_warm_up_its_memory_even_if_gains_are_common():
    args, rng = td3.Args(env_id="Pendulum-v1", warm_up_memory=0.999), np.random.default_rng(0)
    state = td3.State(*[None] * 7, drift=np.full((50, 1), 0.5), lag=np.array(2))
    assert td3.warm_up(state, np.ones(9), rng, (50, 1), args)[1] == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize("drift", [None, np.zeros((5000, 1))])
def test_the_warm_up_fills_its_reach(drift):
    args, rng = td3.Args(env_id="Pendulum-v1", warm_up_reach=0.3), np.random.default_rng(0)
    _, actions = td3.warm_up(td3.State(*[None] * 7, drift=drift), -np.ones(9), rng, (5000, 1), args)
    assert (actions.min(), actions.max()) == pytest.approx((-0.3, 0.3), abs=1e-3)


@pytest.mark.parametrize(("env_id", "topples"), [("Hopper-v5", True), ("Ant-v5", False), ("Pendulum-v1", False)])
def test_the_warm_up_finds_which_body_topples_and_that_none_lags(env_id, topples):
    call(TD3, "--preset fast --total-timesteps 5016 --eval-episodes 0 --run-dir run --env-id", env_id)
    with np.load("run/checkpoint.npz") as saved:
        assert (saved["state/topples"], saved["state/lag"]) == (topples, 0)


def buffer_of(*episodes, timed_out=False):
    """Each episode is its rewards. All end in a terminal state, unless the last timed out."""
    buffer, nothing = ReplayBuffer(5000, Box(0, 1, (1,)), Box(-1, 1, (1,))), np.zeros((1, 1))
    for rewards in episodes:
        for step, reward in enumerate(rewards, 1):
            ends, cut = np.array([step == len(rewards)]), timed_out and rewards is episodes[-1]
            buffer.add_steps(nothing, nothing, Steps(nothing, np.array([reward]), ends & (not cut), ends & cut, {}))
    return buffer


@pytest.mark.parametrize(
    ("episodes", "topples"),
    [
        pytest.param([[1, 1, 0], [1, 0]], True, id="falls"),
        pytest.param([[1, 1, 10], [1, 10]], False, id="a prize at the goal"),
        pytest.param([[1, -1, 1, 1], [1, 1]], False, id="progress towards a goal"),
        pytest.param([[-1, -1, -1], [-1, -1]], False, id="a cost until the goal"),
        pytest.param([[1, 1, 0], [1, 1, 0]], False, id="a fixed length"),
        pytest.param([[1] * 60 + [0], [1] * 50 + [0]], False, id="rare falls"),
    ],
)
def test_episodes_that_end_by_their_nature_are_no_falls(episodes, topples):
    assert td3.body_topples(buffer_of(*episodes)) == topples


@pytest.mark.parametrize(
    ("episodes", "charges"),
    [
        pytest.param([[2, 2, 1], [2, 3, 3]], [0, 10, 20, 0, 0, 0], id="a fall, and a time limit"),
        pytest.param([[2, 2, 5], [2, 3, 3]], [0] * 6, id="an end that pays more than going on"),
        pytest.param([[-2, -2, -9], [-2, -3, -3]], [0] * 6, id="a fall is never paid for"),
    ],
)
def test_only_a_fall_forfeits(episodes, charges):
    buffer, args = buffer_of(*episodes, timed_out=True), td3.Args(gamma=0.5, n_step=2)
    plain, charged = (td3.look_ahead(buffer, buffer.take(np.arange(6)), args, 2, steps).reward for steps in (0, 10))
    np.testing.assert_allclose(plain - charged, charges)  # the mean reward is 2, without the terminal one


@pytest.mark.parametrize(("seed", "memory"), [(0, 0), (1, 0), (2, 0.95), (3, 0.95)])
@pytest.mark.parametrize(("delay", "found"), [(0, 0), (1, 1), (4, 4), (10, 10), (30, 0)])
def test_the_lag_is_the_delay_of_a_noisy_sensor(delay, found, seed, memory):
    rng, buffer = np.random.default_rng(seed), ReplayBuffer(4000, Box(-9, 9, (2,)), Box(-1, 1, (2,)))
    for _ in range(5):
        drift = lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=(100, 8, 2)), axis=0)
        actions = drift.clip(-1, 1)  # (steps, envs, size)
        level = np.concatenate([np.zeros((delay + 1, 8)), actions[..., 1].cumsum(0)])[:101]
        obs = np.stack([np.ones((101, 8)), level + 0.3 * rng.normal(size=level.shape)], axis=-1)
        for t in range(100):
            buffer.add_steps(
                obs[t], actions[t], Steps(obs[t + 1], np.zeros(8), np.zeros(8, bool), np.full(8, t == 99), {})
            )
    assert td3.sensor_lag(buffer) == found


@pytest.mark.slow
def test_a_run_that_stops_after_finding_a_lag_resumes_exactly(capsys):
    flags = "--env-id Pendulum-v1 --wrappers DelayObservation(2) --add-lag --warm-up-memory 0.9 --learning-starts 4000"
    flags += " --hidden-sizes 8 --batch-size 8 --eval-episodes 1"
    call(TD3, flags, "--run-dir unbroken --total-timesteps 4100")
    call(TD3, flags, "--run-dir run --total-timesteps 2100")
    assert capsys.readouterr().out.count("lag the actions by 2") == 2
    call(TD3, "--resume --run-dir run --total-timesteps 4100")
    assert outcome("run")[:2] == outcome("unbroken")[:2]


def test_a_lag_found_halfway_stands_at_the_warm_ups_end():
    state, args = td3.State(*[None] * 7, lag=np.array(3)), td3.Args(add_lag=True, learning_starts=100)
    assert td3.with_findings(state, buffer_of([1] * 100), range(100, 101), args).lag == 3


@pytest.mark.parametrize(
    ("anneal", "lag", "sums"), [(False, None, [3] * 6), (True, None, [3, 3, 2, 2, 1, 1]), (True, 2, [9, 9, 6, 6, 3, 3])]
)
def test_n_falls_in_equal_parts_of_the_run_and_grows_with_a_lag(anneal, lag, sums):
    state, args = td3.State(*[None] * 7, lag=lag), td3.Args(n_step=3, anneal_n=anneal)
    assert [td3.rewards_to_sum(state, progress, args) for progress in (0, 0.33, 0.34, 0.66, 0.67, 0.999)] == sums


def test_the_preset_goes_on_with_one_env_where_a_second_cannot_be_built(capsys):
    flags = SHORT[TD3], "--preset fast --wrappers user_envs:Robot --hidden-sizes 8 --run-dir"
    call(TD3, *flags, "run --total-timesteps 120")
    call(TD3, *flags, "run --resume")
    assert "so the run has one" in capsys.readouterr().out and saved_flags("run")["num_envs"] == 1
    assert "lower --num-envs" in refusal(TD3, *flags, "typed --num-envs 8")


def test_the_penalty_pulls_back_an_actor_whose_tanh_is_flat():
    args = td3.Args(env_id="Pendulum-v1", action_penalty=0.01, hidden_sizes=(4,))
    state = td3.init_state(args, td3.build_env(args))
    state.actor["params"]["Dense_1"] = {"kernel": np.zeros((4, 1), np.float32), "bias": np.float32([30])}
    batch = Batch(np.ones((5, 3), np.float32), *[None] * 4)
    grads = jax.grad(td3.actor_loss)(state.actor, state.critics[0], batch, args)
    assert grads["params"]["Dense_1"]["bias"] == pytest.approx(2 * 0.01 * 30)


@pytest.mark.parametrize(("average", "value", "direction"), [(False, 10, 1), (True, 15, -1)])
def test_the_actor_climbs_the_first_critic_or_the_mean_of_both(average, value, direction):
    args = td3.Args(env_id="Pendulum-v1", average_critics=average, hidden_sizes=(1,))
    state = td3.init_state(args, td3.build_env(args))
    state.actor["params"]["Dense_1"] = {"kernel": np.zeros((1, 1), np.float32), "bias": np.float32([0])}
    for critic, slope, height in zip(state.critics, [1, -3], [10, 20], strict=True):  # Q = slope * action + height
        critic["params"]["Dense_0"] = {"kernel": np.float32([[0], [0], [0], [slope]]), "bias": np.float32([height])}
        critic["params"]["Dense_1"] = {"kernel": np.float32([[1]]), "bias": np.float32([0])}
    obs, ones = np.ones((1, 5, 3), np.float32), np.ones((1, 5), np.float32)
    state, metrics = td3.update(state, Batch(obs, ones[..., None], ones, obs, ones), 1e-5, args)
    assert metrics["losses/actor_loss"] == pytest.approx(-value, abs=0.01)
    assert np.sign(state.actor["params"]["Dense_1"]["bias"]) == direction


def target_of(reward, next_value, args, terminated=0, **fields):
    """The target that `update` fits, read from the loss of critics that answer -1000, and the state that follows."""
    state = td3.init_state(args, td3.build_env(args))._replace(**fields)
    for critic, value in zip([*state.critics, *state.critic_targets], [-1000] * 2 + [next_value] * 2, strict=True):
        critic["params"]["Dense_1"] = {"kernel": np.zeros((4, 1), np.float32), "bias": np.float32([value])}
    obs, ones = np.ones((1, 5, 3), np.float32), np.ones((1, 5), np.float32)
    state, metrics = td3.update(state, Batch(obs, ones[..., None], reward * ones, obs, terminated * ones), 1e-3, args)
    return round(float(metrics["losses/qf1_loss"]) ** 0.5 - 1000, 2), state


@pytest.mark.parametrize(
    ("clip", "next_value", "target"), [(False, 100, 53), (True, 100, 6), (True, -100, -6), (True, 4, 5), (True, -8, -1)]
)
def test_the_critics_target_stays_within_what_a_reward_of_3_allows(clip, next_value, target):
    args = td3.Args(env_id="Pendulum-v1", gamma=0.5, clip_target=clip, hidden_sizes=(4,))
    assert target_of(3, next_value, args)[0] == target


def test_the_limit_remembers_a_rare_reward_while_the_unit_changes():
    args = td3.Args(env_id="Pendulum-v1", gamma=1.0, clip_target=True, normalize_reward=True, hidden_sizes=(4,))
    target, state = target_of(100, 900, args, terminated=1, return_stats=(Moments(1.0, 0.0, 2.0**2), 1.0))
    assert target == 100 / 2
    later = {"value_limit": state.value_limit, "return_stats": (Moments(1.0, 0.0, 10.0**2), 1.0)}
    assert target_of(0, 900, args, **later)[0] == 100 / 10


@pytest.mark.parametrize("gamma", [0, 0.5, 0.99, 1])
@pytest.mark.parametrize("seed", range(5))
def test_no_true_value_is_past_the_limit(seed, gamma):
    rng = np.random.default_rng(seed)
    reward, following = rng.normal(rng.normal(), rng.random(), 8) * (rng.random(8) < 0.9), rng.integers(8, size=8)
    terminated = rng.choice([0, 0.01, 1] if gamma < 1 else [0.01, 1], 8)  # 0.01 is the discount of a second step
    values = np.linalg.solve(np.eye(8) - gamma * (1 - terminated[:, None]) * np.eye(8)[following], reward)
    limit = td3.widen_limit(0, Batch(None, None, reward, None, terminated), td3.Args(gamma=gamma))
    assert abs(values).max() <= 1.0001 * limit < np.inf


def test_ppos_preset_gives_way_to_a_typed_flag():
    args = parse_args(ppo.Args, words("--env-id Hopper-v4 --preset mujoco --num-envs 4"), {})
    assert dataclasses.asdict(args).items() >= (ppo.PRESETS["mujoco"] | {"num_envs": 4}).items()


@pytest.mark.slow
def test_annealing_scales_adams_first_step():
    """Adam's first step moves a bias from 0 by the step size, which has fallen by 3/4 at step 4 of 4."""
    flags = "--total-timesteps 4 --learning-starts 3 --policy-frequency 1 --learning-rate 0.01 --hidden-sizes 8"
    call(TD3, SHORT[TD3], flags, "--anneal-lr --run-dir run")
    with np.load("run/checkpoint.npz") as saved:
        biases = [saved[f"state/{network}/params/Dense_1/bias"] for network in ("actor", "critics/0")]
    np.testing.assert_allclose(np.abs(biases), 0.01 / 4, rtol=1e-3)


@pytest.mark.slow
def test_learns_pendulum():
    flags = "--preset fast --env-id Pendulum-v1 --total-timesteps 40000 --run-dir run"
    run(TD3, flags, cold=True, env=os.environ | AS_SHIPPED)
    assert results("run")["mean_return"] > -250

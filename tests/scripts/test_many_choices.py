"""Hybrid SAC where the critics judge only some choices, and the two envs that it is measured on."""

import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from driving import SAC, SHORT, call, outcome, refusal, results

import hybrid_sac_goal as sac
from onefile_envs.particle import HardMoveEnv

ARGS = sac.Args(env_id="HardMove-v0", hidden_sizes=(8,), normalize_obs=False)


def uneven_state(args, spread=0.5):
    """Far from uniform, in the policy and in the values."""
    state = sac.init_state(args, sac.build_env(args))
    torch.nn.init.normal_(state.actor.heads.bias, std=spread)
    if state.critics.codes is not None:
        torch.nn.init.normal_(state.critics.codes)
    return state


@pytest.mark.parametrize("embedding_size", [0, 4])
@pytest.mark.parametrize("allowed", [range(16), [1, 2, 3, 7, 8, 15], [4, 9], [5]])
def test_the_drawn_estimate_expects_the_exact_sums_value_and_gradient(embedding_size, allowed, monkeypatch):
    """The draws depend on one uniform number, so a fine grid of them gives the expectation."""
    state, rows = uneven_state(replace(ARGS, embedding_size=embedding_size)), 4000
    obs, noise = torch.cat([torch.randn(4), torch.zeros(16)]), torch.randn(16).expand(rows, -1)
    obs[[4 + choice for choice in allowed]] = 1
    monkeypatch.setattr(torch, "rand_like", lambda like: (torch.arange(rows)[:, None] + 0.5) / rows)
    found = []
    for state.critics.draws in (None, 3):
        loss, _, terms = sac.actor_losses(state, obs.expand(rows, -1), noise)
        found.append((loss, *torch.autograd.grad(loss, list(state.actor.parameters()))))
    assert terms["q"].shape == (rows, 3) and set(terms["choices"].unique().tolist()) == set(allowed)
    torch.testing.assert_close(*found, atol=1e-3, rtol=2e-3)
    assert found[0][-1].abs().max() > 0.02


@pytest.mark.parametrize("seed", range(5))
def test_a_forbidden_choice_is_never_drawn(seed):
    torch.manual_seed(seed)
    allowed = (torch.rand(500, 1024) < torch.rand(500, 1) ** 8).scatter(-1, torch.randint(1024, (500, 1)), True)
    log_pi = (
        (100 * torch.rand(500, 1) ** 4 * torch.randn(500, 1024)).masked_fill(~allowed, sac.FORBIDDEN).log_softmax(-1)
    )
    choices, counts = sac.draw_choices(log_pi, 4)
    assert allowed.gather(-1, choices).all() and (log_pi.exp().gather(-1, choices) / counts <= 1).all()


def test_a_coded_choices_value_sees_only_its_own_parameter():
    critics, choices = uneven_state(ARGS).critics, torch.arange(16)[None]
    slopes = torch.autograd.functional.jacobian(
        lambda u: critics(torch.ones(1, 12), u[None], choices)[0, 0], torch.rand(16)
    )
    assert torch.equal(slopes != 0, torch.eye(16, dtype=torch.bool))


def test_memory_grows_no_faster_than_the_choices():
    def numbers(actuators):
        state = uneven_state(replace(ARGS, env_kwargs=[f"actuators={actuators}"]))
        return sum(array.numel() for part in state[:2] for array in (*part.parameters(), *part.buffers()))

    assert numbers(10) <= 4 * numbers(8)


class Shelves(gym.Env):
    """A thousand choices. Raises at a forbidden one."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, form):
        one, choice = gym.spaces.Box(2, 4, (1,)), gym.spaces.Discrete(1000)
        forms = {
            "own": (choice, *[one] * 1000),
            "shared": (choice, one),
            "several": (choice, gym.spaces.Discrete(24), one),
        }
        self.action_space, self.size = gym.spaces.Tuple(forms[form]), 1024 if form == "several" else 1000

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.random(self.size) < 0.5
        return self.np_random.random(1, np.float32), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action[0]] and 2 <= action[-1][0] <= 4
        obs, info = self.reset()
        return obs, action[0] / 1000, False, False, info


class Push(HardMoveEnv):
    """One step, which pays the force's part towards the target."""

    def step(self, action):
        way, force = self.target - self.position, action[1][action[0]][0] * self.moves[action[0]]
        return np.zeros(4), (force / way).real * abs(way), True, False, {}


gym.register("Push-v0", Push, kwargs={"actuators": 6})
gym.register("Shelves-v0", Shelves, max_episode_steps=5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["own", "shared", "several"])
def test_a_thousand_masked_choices_train_resume_and_export(form):
    flags = SHORT[SAC], f"--env-id Shelves-v0 --env-kwargs form={form} --no-anneal-lr --total-timesteps"
    call(SAC, *flags, "160 --run-dir unbroken")
    call(SAC, *flags, "132 --run-dir run")
    call(SAC, "--resume --run-dir run --total-timesteps 160")
    assert outcome("run")[:2] == outcome("unbroken")[:2]
    call(SAC, "--evaluate run --export policy.onnx --eval-episodes 0")
    given = np.zeros((1, 1 + Shelves(form).size), np.float32)
    given[0, [1 + 777, -1 if form == "several" else 0]] = 1
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"observations": given})[0].flat[0] == 777


@pytest.mark.slow
def test_learns_which_of_64_choices_push_hardest_the_right_way():
    flags = "--env-id Push-v0 --total-timesteps 5000 --hidden-sizes 32 32 --batch-size 64 --eval-episodes 100"
    call(SAC, flags, "--run-dir run")
    assert results("run")["mean_return"] > 0.5  # a random choice has 0.34, even with its best parameter


def test_what_is_past_a_limit_is_refused():
    assert "from 1 to 13" in refusal(SAC, "--env-id HardMove-v0 --env-kwargs actuators=30")
    assert "2 or more" in refusal(SAC, "--drawn-choices 1")


def placed(env_id, target, **arguments):
    env = gym.make(env_id, **arguments)
    env.reset(seed=0)
    env.unwrapped.position, env.unwrapped.target = 0j, target
    return env


def test_hard_move_by_hand():
    env, strengths = placed("HardMove-v0", 0.25 + 0j), np.full((16, 1), 0.5)
    obs, reward, ended, _, _ = env.step((0b1000, strengths))  # actuator 0 alone, along x; two at once have the norm √2
    speed = 0.1 * 2 * 0.5 / math.sqrt(2)
    assert [*obs, reward, ended] == pytest.approx([speed, 0, 0.25 - speed / 10, 0, -((0.25 - speed / 10) ** 2), False])
    assert env.step((0b0110, -2 * strengths))[0][:2] == pytest.approx([0.75 * speed + 0.1 * 2**0.5, -0.1 * 2**0.5])
    env.step((0b1100, strengths))
    obs, reward, ended, _, info = env.step((0b1000, strengths))
    assert ended and info["is_success"] and reward == pytest.approx(20 - obs[2] ** 2 - obs[3] ** 2)


def test_catch_point_by_hand():
    env, nothing = placed("CatchPoint-v0", 0.21 + 0j), np.zeros(0)
    obs, reward, ended, _, _ = env.step((0, [0.5], nothing))
    assert [*obs, reward, ended] == pytest.approx([0.2, 0, 0.19, 0, -(0.19**2), False])  # near, but not caught
    assert env.step((1, [0.5], nothing))[1:3] == (pytest.approx(20 - 0.175**2), True)
    env = placed("CatchPoint-v0", 1j)
    assert [env.step((1, [0], nothing))[1:3] for _ in range(11)] == [(-1, False)] * 10 + [(0, True)]


@pytest.mark.parametrize(("env_id", "limit"), [("HardMove-v0", 30), ("CatchPoint-v0", 25)])
def test_a_random_policy_succeeds_once_in_twenty(env_id, limit):
    rng, infos = np.random.default_rng(0), []
    with sac.build_env(replace(ARGS, env_id=env_id)) as env:
        rows = iter(env.get_wrapper_attr("layout").uniform(np.tile(env.current_obs, (30_000, 1)), rng))
        while len(infos) < 1000:
            if any((step := env.step(next(rows)))[2:4]):
                infos.append(step[-1])
                env.reset()
    assert np.mean([info["is_success"] for info in infos]) == pytest.approx(0.05, abs=0.025)
    assert max(info["episode"]["l"] for info in infos) == limit

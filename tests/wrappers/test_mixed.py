"""Any mix of choices and numbers, and masks: from the space to the env, a loaded policy and an exported one."""

from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from driving import SAC, SHORT, call, outcome, refusal, results
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from user_envs import Mixed

import hybrid_sac_goal as sac
from utils.errors import UserError
from wrappers.mixed import ActionMask, ActionRow, Layout

MIXED = SHORT[SAC], "--env-id user_envs:Mixed-v0 --env-kwargs"
ONE, TWO = Box(0, 4, (1,)), Box(0, 4, (2,))


def row_for(space):
    env = Mixed()
    env.action_space = space
    return ActionRow(env)


@pytest.mark.parametrize(
    ("space", "owners", "said"),
    [
        (Tuple((Discrete(2), ONE, TWO)), [0, 1, 1], "a choice of 2; parameters for each value (1, 2)"),
        (Dict(a=Tuple((TWO, ONE)), b=Discrete(2)), [0, 0, 1], "each value (2, 1)"),
        (Tuple((Discrete(3), TWO)), [3, 3], "a choice of 3; 2 number(s) that all choices share"),
        (Dict(gear=Discrete(2), steer=ONE, throttle=ONE), [2, 2], "2 number(s) that all choices share"),
        (Tuple((MultiBinary(1), Tuple((Discrete(2), ONE, ONE)))), [2, 3], "2 choices, of 2, 2"),
        (TWO, [1, 1], "actions: 2 number(s)"),
        (Discrete(3), [], "actions: a choice of 3"),
    ],
)
def test_how_a_space_is_read(space, owners, said):
    env = row_for(space)
    assert env.layout.owners.tolist() == owners and said in env.reading()


def test_a_row_reaches_the_env_in_its_own_form():
    env = row_for(Dict(a=ONE, b=Tuple((MultiDiscrete([3, 2], start=[5, 0]), MultiBinary(1))), c=Discrete(4, start=-2)))
    action = env.action(np.float32([2, 0, 1, 3, 0.5]))
    assert jax.tree.map(lambda part: np.asarray(part).tolist(), action) == {"a": [3], "b": ([7, 0], [1]), "c": 1}


def random_space(rng, depth):
    size = int(rng.integers(1, 4))
    if depth:
        parts = [random_space(rng, rng.integers(depth)) for _ in range(size)]
        return Tuple(parts) if rng.random() < 0.5 else Dict(dict(zip("zay", parts, strict=False)))
    kinds = Discrete(size, start=-1), MultiDiscrete([[size, 2]]), MultiBinary([size, 2]), Box(2, 5, (2,) * (size - 1))
    return kinds[rng.integers(4)]


@pytest.mark.parametrize("seed", range(40))
def test_every_uniform_row_lies_in_a_random_space(seed):
    rng = np.random.default_rng(seed)
    env = row_for(random_space(rng, seed % 4))
    for row in np.float32(env.layout.uniform(np.zeros((10, 1)), rng)):
        assert env.action_space.contains(row) and env.env.action_space.contains(env.action(row))


def test_the_warm_up_is_uniform_over_what_is_allowed():
    obs = np.tile([0.5, 1, 0, 1, 0, 1], (4000, 1))
    rows = Layout((3, 2), np.zeros(0, int), masked=True).uniform(obs, np.random.default_rng(0)).astype(int)
    assert np.bincount(rows[:, 0]).tolist() == pytest.approx([2000, 0, 2000], rel=0.05) and (rows[:, 1] == 1).all()


def test_a_mask_may_be_flat_or_nested_as_for_gymnasiums_sample():
    env = Mixed("several")
    masked, flat = ActionMask(env, ActionRow(env).layout), [1, 0, 1, 0, 1, 1, 1, 1, 0]
    for mask in (np.array(flat, bool), ((np.int8(flat[:3]), np.int8(flat[3:5])), flat[5:], None)):
        assert masked.observation_with(0, {"action_mask": mask})["action_mask"].tolist() == flat


@pytest.mark.parametrize(
    ("kwargs", "named"),
    [
        ("form=text", "but the env's have Text"),
        ("form=many", "101 discrete parts"),
        ("form=vast", "the limits are"),
        ("mask_in=info mask=[1,1]", "3 in all"),
        ("mask_in=info mask=[1,2,1]", "a 0 or a 1"),
        ("mask_in=info mask=[0,0,0]", "allows no choice"),
    ],
)
def test_what_cannot_be_played_is_refused(kwargs, named):
    assert named in refusal(SAC, *MIXED, kwargs) and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dict", "nested", "choice", "numbers"])
def test_each_form_trains_and_a_loaded_policy_gives_it(form, capsys):
    call(SAC, *MIXED, f"form={form} --run-dir run")
    assert capsys.readouterr().out.startswith("actions: ")
    assert Mixed(form).action_space.contains(sac.load_policy("run")(np.float32([0.5])))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["info", "obs"])
def test_a_masked_choice_is_never_sent_and_the_run_resumes_exactly(place):
    flags = (
        *MIXED,
        f"mask_in={place} steps=3 --normalize-obs --num-envs 2 --no-anneal-lr --eval-episodes 30",
    )
    call(SAC, *flags, "--run-dir run")
    call(SAC, *flags, "--run-dir broken --total-timesteps 202")
    call(SAC, "--resume --run-dir broken --total-timesteps 300")
    assert outcome("broken")[:2] == outcome("run")[:2]

    policy, spots, masks = sac.load_policy("run"), np.ones((3, 1), np.float32), np.eye(3, dtype=np.int8)
    if place == "obs":
        assert policy({"spot": spots, "action_mask": masks})[0].tolist() == [0, 1, 2]
    else:
        assert policy(spots, info={"action_mask": masks})[0].tolist() == [0, 1, 2]
        with pytest.raises(UserError, match="info=info"):
            policy(spots[0])


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", ["form=nested", "mask_in=obs", "mask_in=info"])
def test_the_exported_file_has_the_choices_and_obeys_the_mask(kwargs):
    call(SAC, *MIXED, kwargs, "--normalize-obs --run-dir run")
    call(SAC, "--evaluate run --export policy.onnx")
    given = np.c_[np.ones(3), np.eye(3)] if "mask" in kwargs else np.ones((3, 1))
    choice, parameters = onnxruntime.InferenceSession("policy.onnx").run(None, {"observations": np.float32(given)})
    if kwargs == "form=nested":
        action = sac.load_policy("run")(np.float32([1]))
        assert choice[0].tolist() == [action["arm"]["what"], *action["lamps"][0]]
        np.testing.assert_allclose(parameters[0], np.hstack(action["arm"]["how"]), atol=1e-5)
    else:
        assert choice.tolist() == [0, 1, 2]


@pytest.mark.slow
def test_several_discrete_parts_are_learnt():
    call(SAC, "--env-id user_envs:Mixed-v0 --env-kwargs form=several --total-timesteps 3000 --run-dir run")
    assert results("run")["mean_return"] > -0.2  # one wrong choice costs 0.5

"""What docs/changing-a-copy.md promises. Its worked examples are applied as they are written there."""

import ast
import os
import re
import signal
import subprocess
from collections import deque
from graphlib import TopologicalSorter
from pathlib import Path
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driving import (
    DRIFT,
    ROOT,
    SHORT,
    TD3,
    call,
    edited_copy,
    imported,
    outcome,
    refusal,
    scalars,
    start,
)
from gymnasium.spaces import Box

import td3_continuous_action_jax as td3
from utils.buffer import Batch, ReplayBuffer
from utils.errors import UserError
from utils.run import checkpoint
from utils.run.signals import NAMES
from wrappers import Steps


def worked_example(heading):
    section = (ROOT / "docs/changing-a-copy.md").read_text().split(f"## Example: {heading}")[1].split("\n## ")[0]

    def side(block, dropped):
        return "".join(line[1:] for line in block.splitlines(keepends=True) if not line.startswith(dropped))

    edits = [(side(block, "+"), side(block, "-")) for block in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)]
    return edited_copy(TD3, "mine.py", *edits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "flags"),
    [
        ("a flag", "--loss-smoothing 0.1"),
        ("prioritised replay", "--num-envs 2"),
        ("hindsight replay", "--env-id gymnasium_robotics:PointMaze_UMaze-v3 --num-envs 2"),
    ],
)
def test_a_worked_example_runs_and_resumes_exactly(heading, flags):
    script = imported(worked_example(heading))
    flags = SHORT[TD3], flags, "--buffer-size 150 --hidden-sizes 16"
    call(script, *flags, "--run-dir unbroken")
    call(script, *flags, "--run-dir broken --total-timesteps 194")
    call(script, "--resume --run-dir broken --total-timesteps 300")
    assert outcome("broken")[:2] == outcome("unbroken")[:2]
    if heading == "a flag":
        assert scalars("broken")["losses/smooth_qf1_loss"][-1][1] > 0
    elif heading == "prioritised replay":
        assert len(set(np.load("broken/checkpoint.npz")["objects/buffer/columns/priority"])) > 50
    else:  # the true goal is hardly ever reached this early, and a relabelled one often
        assert scalars("broken")["losses/qf1_loss"][0][1] > 0.2


EVALUATE, SAVE = "            run.evaluate_if_due(step, state)\n", "            run.checkpoint_if_due(step, state)\n"


@pytest.mark.slow
def test_a_loop_may_save_before_it_evaluates_and_keep_a_growing_list():
    script = edited_copy(
        TD3,
        "mine.py",
        ("rng=rng)", "rng=rng, seen=(seen := []))"),
        (EVALUATE + SAVE, f"            seen.append(step)\n            if step == 40:\n"
         f"                __import__('signal').raise_signal(15)\n{SAVE}{EVALUATE}"),
        ("        return run.finish", "        assert seen == list(range(1, 101))\n        return run.finish"),
    )  # fmt: skip
    with pytest.raises(SystemExit, match="143"):
        call(mine := imported(script), DRIFT, "--eval-frequency 20 --run-dir run")
    call(mine, "--resume --run-dir run")
    assert [step for step, _ in scalars("run")["eval/mean_return"]] == [20, 40, 60, 80, 100]


def test_a_wrapper_around_what_make_env_returned_is_refused_with_the_fix():
    around = (
        ("    return make_env(", "    return __import__('user_envs').Bonus(make_env("),
        ("=args.wrappers)", "=()))"),
    )
    assert "wrappers=[*args.wrappers, mine]" in refusal(imported(edited_copy(TD3, "mine.py", *around)), DRIFT)


def test_containers_come_back_in_place_at_their_saved_length():
    def tree(*containers):
        return {"objects": dict(zip("abc", map(checkpoint.as_leaf, containers), strict=True))}

    saved = [1.5, (2, "x"), Batch(*range(5))], {"sum": np.ones(2), 3: [4]}, deque([7, 8], maxlen=2)
    checkpoint.save(Path("saved.npz"), tree(*saved), {}, b"")
    total = np.zeros(2)
    restored = [], {"sum": total, "stale": 0}, deque(maxlen=2)
    checkpoint.load(Path("saved.npz"), tree(*restored))
    assert type(restored[0][2]) is Batch and repr(restored) == repr(saved) and restored[1]["sum"] is total

    # Format 1 spread a container over its leaves.
    spread = {"a": list(range(12)), "b": {3: np.ones(2), 4: [0.5]}, "c": [Batch(*range(5))]}
    with patch.object(checkpoint, "FORMAT_VERSION", 1):
        checkpoint.save(Path("old.npz"), {"objects": spread}, {}, b"")
    restored = [], {3: total, 4: []}, [Batch(*[0] * 5)]
    checkpoint.load(Path("old.npz"), tree(*restored))
    assert repr(restored) == repr(tuple(spread.values()))


@pytest.mark.slow
def test_a_breakpoint_in_a_loss_shows_numbers():
    script = edited_copy(TD3, "mine.py", ("    loss1, loss2 =", "    breakpoint()\n    loss1, loss2 ="))
    flags = SHORT[TD3], "--total-timesteps 2 --learning-starts 0 --batch-size 2 --hidden-sizes 4 --eval-episodes 0"
    process = start(script, *flags, stdin=subprocess.PIPE, env=os.environ | {"JAX_DISABLE_JIT": "1"})
    output = process.communicate("p target\np jax.lax.stop_gradient(q1)\nc\nc\n")[0]
    assert process.returncode == 0 and len(re.findall(r"\(Pdb\) Array\(\[ *-?\d", output)) == 2, output


def test_train_can_be_called_twice_and_leaves_the_signal_handlers():
    handlers = [signal.getsignal(getattr(signal, name)) for name in NAMES]
    args = td3.Args(env_id="Pendulum-v1", total_timesteps=120, learning_starts=100, batch_size=16, eval_episodes=1)
    assert td3.train(args)["eval_returns"] == td3.train(args)["eval_returns"]
    assert [signal.getsignal(getattr(signal, name)) for name in NAMES] == handlers


@pytest.mark.parametrize("added", [3, 5, 13])
def test_the_buffer_keeps_the_newest_rows_with_their_extra_columns(added):
    buffer = ReplayBuffer(5, Box(0, 99, (1,)), Box(-1, 1, (1,)), extra={"cost": (2,)})
    for row in range(added):
        steps = Steps(*map(np.array, ([[row + 1]], [row], [False], [False])), {})
        assert buffer.add_steps(np.array([[row]]), np.zeros((1, 1)), steps, cost=[[row, -row]]) == row % 5
    batch = buffer.sample(np.random.default_rng(0), 200)
    assert set(batch.reward) == set(range(max(added - 5, 0), added))
    np.testing.assert_array_equal(batch.extra["cost"][:, 0], batch.reward)
    np.testing.assert_array_equal(buffer["reward"][batch.indices], batch.reward)


class Mine:
    def __init__(self, **fields):
        self.fields = fields

    def state_dict(self):
        return self.fields

    def load_state_dict(self, saved):
        self.fields = saved


def test_an_object_of_the_users_joins_the_checkpoint():
    fields = dict(recent=deque([1.5], maxlen=3), table={(1, 2): np.arange(3), 7: None}, name="x", best=-np.inf)
    fields |= dict(half=jnp.ones(2, jnp.bfloat16), key=jax.random.key(3), count=np.int16(4))
    checkpoint.save(Path("saved.npz"), {"mine": Mine(**fields)}, {}, b"")
    checkpoint.load(Path("saved.npz"), {"mine": (restored := Mine())})
    assert repr(restored.fields) == repr(fields)
    with pytest.raises(UserError, match=r"cannot checkpoint mine/seen, a set"):
        checkpoint.snapshot({"mine": Mine(seen={1})})


def project_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, name.name) for name in node.names)
        elif isinstance(node, ast.Import):
            yield from ((name.name, "") for name in node.names)


def test_imports_run_one_way_and_no_file_is_in_a_cycle():
    layers = {"utils": 0, "wrappers": 1, "evals": 2, "onefile_envs": 3, "onefile_rl": 4}
    layers |= dict.fromkeys([*SHORT, "onefile_tools"], 5)
    paths = [path for name in layers for path in (*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py"))]
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {}
    for importer, path in files.items():
        named = {
            f"{module}.{name}" if f"{module}.{name}" in files else module for module, name in project_imports(path)
        }
        graph[importer], own = named & files.keys(), importer.partition(".")[0]
        for top in (module.partition(".")[0] for module in graph[importer]):
            assert top == own or layers[top] < layers[own], (importer, top)
        # Importing a module first runs its package, unless the importer lies in that package itself.
        packages = {module.rpartition(".")[0] for module in graph[importer]} - {""}
        graph[importer] |= {package for package in packages if not importer.startswith(package)}
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)


@pytest.mark.parametrize("script", SHORT)
def test_a_script_has_the_usual_order_and_imports_few_names_all_of_which_are_listed(script):
    path, common = (
        ROOT / f"{script}.py",
        ["Args", "build_env", "Actor", "State", "init_state", "act", "greedy", "train"],
    )
    assert [name for name in re.findall(r"^(?:def|class) (\w+)", path.read_text(), re.M) if name in common] == common
    ours = [pair for pair in project_imports(path) if pair[0].startswith(("utils", "wrappers", "evals", "onefile_"))]
    table = (ROOT / "docs/architecture.md").read_text().split("## Public helpers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\S+)` \|([^|]*)\|", table, re.MULTILINE)
    listed = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert len(ours) <= 20 and set(ours) - listed == {("onefile_rl", "")}
    for module, name in listed:
        assert hasattr(__import__(module, fromlist=[name]), name), (module, name)

"""What docs/changing-a-copy.md promises. Its worked examples are applied as they are written there."""

import ast
import os
import re
import signal
import subprocess
from collections import deque
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driving import ROOT, SHORT, TD3, edited_copy, outcome, run, scalars, start
from gymnasium.spaces import Box

import td3_continuous_action_jax as td3
from utils.buffer import ReplayBuffer
from utils.errors import UserError
from utils.run import checkpoint
from utils.run.signals import NAMES


def worked_example(heading):
    section = (ROOT / "docs/changing-a-copy.md").read_text().split(f"## Example: {heading}")[1].split("\n## ")[0]

    def side(block, dropped):
        return "".join(line[1:] for line in block.splitlines(keepends=True) if not line.startswith(dropped))

    edits = [(side(block, "+"), side(block, "-")) for block in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)]
    return edited_copy(TD3, "mine.py", *edits)


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["a flag", "prioritised replay"])
def test_a_worked_example_runs_and_resumes_exactly(heading):
    script = worked_example(heading)
    flags = SHORT[TD3], "--env-id user_envs:Tripwire-v0 --env-kwargs inner=Pendulum-v1 --buffer-size 150"
    flags += ("--loss-smoothing 0.1",) * (heading == "a flag")
    run(script, *flags, "--run-dir unbroken")
    run(script, *flags, "--run-dir broken", code=143, env=os.environ | {"TRIPWIRE": "SIGTERM 195"})
    run(script, "--resume --run-dir broken")
    assert outcome("broken") == outcome("unbroken")
    if heading == "a flag":
        assert scalars("broken")["losses/smooth_qf1_loss"][-1][1] > 0
    else:
        assert len(set(np.load("broken/checkpoint.npz")["objects/buffer/columns/priority"])) > 50


@pytest.mark.slow
def test_a_breakpoint_in_a_loss_shows_numbers():
    script = edited_copy(TD3, "mine.py", ("    loss1, loss2 =", "    breakpoint()\n    loss1, loss2 ="))
    flags = SHORT[TD3], "--total-timesteps 102 --batch-size 2"
    process = start(script, *flags, stdin=subprocess.PIPE, env=os.environ | {"JAX_DISABLE_JIT": "1"})
    output = process.communicate("p target\np jax.lax.stop_gradient(q1)\nc\nc\n")[0]
    assert process.returncode == 0 and len(re.findall(r"\(Pdb\) Array\(\[ *-?\d", output)) == 2, output


@pytest.mark.slow
def test_dash_p_gets_round_a_utils_of_the_users_own():
    Path("utils.py").touch()
    script = edited_copy(TD3, "mine.py")
    assert "utils" in run(script, "--help", code=1)
    assert "--policy-noise" in run(Path("-P"), script, "--help")


def test_train_can_be_called_twice_and_leaves_the_signal_handlers():
    handlers = [signal.getsignal(getattr(signal, name)) for name in NAMES]
    args = td3.Args(env_id="Pendulum-v1", total_timesteps=120, learning_starts=100, batch_size=16, eval_episodes=1)
    assert td3.train(args)["eval_returns"] == td3.train(args)["eval_returns"]
    assert [signal.getsignal(getattr(signal, name)) for name in NAMES] == handlers


@pytest.mark.parametrize("added", [3, 5, 13])
def test_the_buffer_keeps_the_newest_rows_with_their_extra_columns(added):
    buffer = ReplayBuffer(5, Box(0, 99, (1,)), Box(-1, 1, (1,)), extra={"cost": (2,)})
    for row in range(added):
        assert buffer.add([row], [0], row, [row + 1], False, cost=[row, -row]) == row % 5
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


def test_imports_run_one_way():
    layers = {"envs": 0, "utils": 1, "wrappers": 1, "evals": 2} | dict.fromkeys(SHORT, 3)
    for name, layer in layers.items():
        for path in [ROOT / f"{name}.py"] if layer == 3 else (ROOT / name).rglob("*.py"):
            for module, _ in project_imports(path):
                assert layers.get(module.partition(".")[0], 0) <= min(layer, 2), (path, module)
                assert module not in ("utils.launch", "evals.report", "evals.check"), path


def test_the_scripts_share_their_run_flags_and_their_order():
    texts = {script: (ROOT / f"{script}.py").read_text() for script in SHORT}
    common = ["Args", "build_env", "Actor", "State", "init_state", "act", "greedy", "train"]
    common += ["model_of", "save_model", "load_model", "model_settings", "load_policy", "main"]
    run_flags = {}
    for script, text in texts.items():
        assert [name for name in re.findall(r"^(?:def|class) (\w+)", text, re.MULTILINE) if name in common] == common
        run_flags[script] = re.findall(
            r"^    (\w+): ", text[text.index("    seed: ") : text.index("def build_env")], re.M
        )
    for flags in run_flags.values():
        assert flags == [name for name in run_flags[TD3] if name in flags]

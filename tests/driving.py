"""Runs the scripts as a user would, and reads what they leave."""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import jax
import numpy as np
import pytest
from forked import Forked
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from utils.models import read_model

ROOT = Path(__file__).parent.parent
TD3, SAC, PPO = "td3_continuous_action_jax", "hybrid_sac_goal", "ppo_brittle_star_jax"
O2O = "td3_offline2online_jax"
AS_SHIPPED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}  # for a cold start
HAS_STAR = sys.version_info < (3, 13)
needs_star = pytest.mark.skipif(not HAS_STAR, reason="the brittle star needs Python 3.11 or 3.12")


def record_random_pendulum(path):
    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for episode in range(3):
        obs, _ = env.reset(seed=episode)
        for _ in range(200):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), terminated, truncated))
            obs = next_obs
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    np.savez(path, **dict(zip(keys, zip(*rows, strict=True), strict=True)))
    return path


SCRATCH = tempfile.TemporaryDirectory(prefix="onefile-rl-data-")
PENDULUM_DATA = record_random_pendulum(Path(SCRATCH.name, "pendulum.npz"))

# A run of a second or two for each script.
SHORT = {
    TD3: "--env-id Pendulum-v1 --total-timesteps 300 --learning-starts 100 --batch-size 16 --eval-episodes 2",
    SAC: "--total-timesteps 300 --learning-starts 100 --batch-size 16 --hidden-sizes 16 --eval-episodes 2",
    PPO: "--total-timesteps 320 --num-envs 2 --num-steps 32 --hidden-sizes 16 --eval-episodes 2 "
    f"{'--segments-per-arm 1' if HAS_STAR else '--env-id Pendulum-v1'} --env-kwargs max_episode_steps=25",
    O2O: f"--dataset {PENDULUM_DATA} --env-id Pendulum-v1 --offline-steps 150 --total-timesteps 300 --critic-warmup 50 "
    "--batch-size 16 --hidden-dims 16 --eval-episodes 2",
}
DRIFT = "--env-id user_envs:Drift-v0 --learning-starts 30 --batch-size 16 --eval-episodes 2 --total-timesteps 100"


def words(*flags):
    """Text is split at spaces. A path or a list is kept as it is."""
    parts = [part.split() if isinstance(part, str) else part if isinstance(part, list) else [part] for part in flags]
    return [str(word) for part in parts for word in part]


def call(script, *flags):
    """The script's `main`, in this process."""
    with patch.object(sys, "argv", [script, *words(*flags)]):
        importlib.import_module(script).main()


def refusal(script, *flags):
    """The one line with which the script exits."""
    with pytest.raises(SystemExit) as stopped:
        call(script, *flags)
    message = stopped.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message
    return message


def start(script, *flags, cold=False, **options):
    """With `cold`, or an option that only `subprocess` has, Python itself starts afresh."""
    path = script if isinstance(script, Path) else ROOT / f"{script}.py"
    if not cold and options.keys() <= {"env", "cwd"}:
        return Forked([path, *words(*flags)], **options)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([sys.executable, path, *words(*flags)], **options)


def run(script, *flags, code=0, **options):
    """The script in a process of its own. Returns all that it printed."""
    process = start(script, *flags, **options)
    output = process.communicate(timeout=1800)[0]
    assert process.returncode == code, output
    return output


def wait_until(condition, process, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def scalars(run_dir):
    """Every logged scalar as (step, value) pairs, read by TensorBoard's own code."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [(row.step, row.value) for row in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def results(run_dir):
    return json.loads(Path(run_dir, "results.json").read_text())


def model_path(run_dir):
    return Path(run_dir, json.loads(Path(run_dir, "config.json").read_text())["model"])


def weights(run_dir):
    """The bytes of its model's arrays, without the flags that the file holds too."""
    arrays = jax.tree.leaves(read_model(run_dir).weights)
    return b"".join(array.tobytes() for array in arrays)


def outcome(run_dir):
    """All that two equal runs must share."""
    logged = {tag: rows for tag, rows in scalars(run_dir).items() if "SPS" not in tag}
    return weights(run_dir), results(run_dir)["eval_returns"], logged


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved_step(run_dir):
    with np.load(Path(run_dir, "checkpoint.npz")) as saved:
        return json.loads(saved["index.json"].tobytes())["progress"]["step"]


def imported(path):
    """The name of the module that the script at `path` now is, for `call`."""
    spec = importlib.util.spec_from_file_location(f"script_{len(sys.modules)}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return spec.name


def saved_modules(page):
    """The code that a page of the docs asks to save, by its file's name."""
    return dict(re.findall(r"Save this as `(\w+\.py)`.*?```python\n(.*?)```", page.read_text(), re.DOTALL))


def last_json(output):
    return json.loads(output.splitlines()[-1])


def edited_copy(script, name, *replacements):
    text = (ROOT / f"{script}.py").read_text()
    for old, new in replacements:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).write_text(text)
    return Path(name).absolute()

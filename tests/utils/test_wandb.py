"""Tracking and sweeps, with the real wandb in offline mode."""

import json
import os
import signal
import struct
from pathlib import Path

import psutil
import pytest
import yaml
from driving import HAS_STAR, PPO, ROOT, SHORT, TD3, edited_copy, outcome, results, run, scalars, start, wait_until
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from utils.events import read_curve

pytestmark = pytest.mark.slow

TRIPWIRE = "--env-id user_envs:Tripwire-v0 --env-kwargs inner=Pendulum-v1"
BLOCK, HEADER = 32768, 7


def records(log):
    """A .wandb file is a LevelDB log: blocks of fragments, of which kinds 1 and 4 end a record."""
    content, at, pending = log.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + HEADER : at + HEADER + length], at + HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def logs():
    return sorted(Path("wandb").glob("offline-run-*/*.wandb"))


def of_kind(log, kind):
    return [getattr(record, kind) for record in records(log) if record.HasField(kind)]


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def agent(run_id, parameters):
    """The variables that an agent exports, and the arguments that its own code spells."""
    config = {name: {"value": value} for name, value in parameters.items()}
    Path("parameters.yaml").write_text(yaml.safe_dump({"wandb_version": 1} | config))
    variables = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": run_id, "WANDB_SWEEP_PARAM_PATH": "parameters.yaml"}
    return os.environ | variables, create_sweep_command_args({"args": config})["args"]


def test_tracks_scalars_config_script_and_video_across_a_resume():
    flags = SHORT[TD3], TRIPWIRE, "--track --run-dir run"
    run(TD3, *flags, env=os.environ | {"TRIPWIRE": "SIGTERM 250"}, code=128 + signal.SIGTERM)
    run(TD3, "--resume --run-dir run --track")
    first, second = logs()
    assert of_kind(first, "run")[0].run_id == of_kind(second, "run")[0].run_id

    rows = [as_dict(history.item) for log in (first, second) for history in of_kind(log, "history")]
    for tag, logged in scalars("run").items():
        assert [row[tag] for row in rows if tag in row] == pytest.approx([value for _, value in logged])
        if tag != "eval/episodic_return":
            assert [row["global_step"] for row in rows if tag in row] == [step for step, _ in logged]
    assert any(metric.step_metric == "global_step" for metric in of_kind(first, "metric"))
    assert any(as_dict(config.update).get("batch_size") == 16 for config in of_kind(first, "config"))
    assert (first.parent / "files" / f"{TD3}.py").exists()

    run(TD3, SHORT[TD3], "--track --capture-video --env-kwargs max_episode_steps=5")
    assert list(logs()[-1].parent.glob("files/media/videos/*.mp4"))


def test_a_preempted_sweep_run_marks_itself_and_finds_its_checkpoint():
    variables, arguments = agent("abc123", {"tau": 0.02})
    flags = arguments, SHORT[TD3], TRIPWIRE
    run(TD3, *flags, env=variables | {"TRIPWIRE": "SIGTERM 150"}, code=128 + signal.SIGTERM)
    assert of_kind(logs()[0], "preempting")
    assert "from step 150" in run(TD3, *flags, env=variables)
    (run_dir,) = Path("runs").iterdir()
    run(TD3, *flags, "--run-dir unbroken")
    assert outcome(run_dir) == outcome("unbroken")


def test_a_run_that_wandb_stops_saves_and_is_neither_preempted_nor_a_failure():
    # An offline run never hears from a server, so the copy makes the call that wandb's own checker would.
    stop = "            step == 150 and run._tracker.run._settings.stop_fn()\n"
    script = edited_copy(
        TD3, "mine.py", ("            run.evaluate_if_due(", stop + "            run.evaluate_if_due(")
    )
    variables, arguments = agent("abc123", {"tau": 0.02, "_wandb": {"m": []}})
    assert "saved at step 150" in run(script, arguments, SHORT[TD3], env=variables, code=0)
    assert of_kind(logs()[0], "exit")[0].exit_code == 0 and not of_kind(logs()[0], "preempting")


def test_a_sweeps_run_that_is_resumed_by_hand_keeps_its_place():
    variables, arguments = agent("abc123", {"tau": 0.02})
    variables |= {"WANDB_PROJECT": "pumps", "WANDB_ENTITY": "lab", "TRIPWIRE": "SIGTERM 50"}
    run(TD3, arguments, SHORT[TD3], TRIPWIRE, "--run-dir run", env=variables, code=128 + signal.SIGTERM)
    run(TD3, "--resume --run-dir run --track --total-timesteps 60")
    resumed = of_kind(logs()[1], "run")[0]
    assert (resumed.entity, resumed.project, resumed.run_id) == ("lab", "pumps", "abc123")


def test_training_goes_on_when_wandb_dies():
    process = start(TD3, SHORT[TD3], "--total-timesteps 2000 --track --run-dir run")
    wait_until(lambda: read_curve(Path("run"), "charts/episodic_return").steps.size, process)
    (service,) = (child for child in psutil.Process(process.pid).children() if "wandb" in child.name())
    service.kill()
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0 and "wandb failed" in output, output
    assert results("run")["global_step"] == 2000


@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/*.yaml")), ids=lambda path: path.stem)
def test_every_sweep_runs_its_script(path):
    sweep = yaml.safe_load(path.read_text())
    script = Path(sweep["program"]).stem
    if script == PPO and not HAS_STAR:
        pytest.skip("this sweep is the brittle star's")
    shorter = SHORT[script].replace("--env-id Pendulum-v1", "")
    if "holdout" in sweep["parameters"]:
        shorter = SHORT[script]
    if "init_from" in sweep["parameters"]:
        run(script, SHORT[script], "--run-dir", sweep["parameters"]["init_from"]["value"])
        shorter = ""
    Path("brief.py").write_text(f"import evals.value, {script}\nevals.value.UPDATES = 10\n{script}.main()")
    fewer = "--offline-steps 100" * ("offline_steps" in sweep["parameters"])
    for end, bound in ((0, "min"), (-1, "max")):
        choices = {
            name: rule.get("values", [rule.get("value", rule.get(bound))]) for name, rule in sweep["parameters"].items()
        }
        parameters = {name: values[end] for name, values in choices.items()}
        variables, arguments = agent(bound, parameters)
        run(
            Path("brief.py"),
            shorter,
            arguments,
            "--eval-episodes 1 --total-timesteps 128",
            fewer,
            "--run-dir",
            bound,
            env=variables,
        )

        used = json.loads(Path(bound, "config.json").read_text())["args"]
        swept = parameters.keys() - {"eval_episodes", "total_timesteps", "offline_steps"}
        assert {name: used[name] for name in swept} == {name: parameters[name] for name in swept}
        assert any(sweep["metric"]["name"] in as_dict(history.item) for history in of_kind(logs()[-1], "history"))

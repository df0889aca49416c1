"""A run destroys nothing, and a stored model means what it meant."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from driving import (
    DRIFT,
    O2O,
    PPO,
    ROOT,
    SAC,
    SHORT,
    TD3,
    call,
    contents,
    edited_copy,
    imported,
    last_json,
    model_path,
    refusal,
    results,
    words,
)  # fmt: skip
from flax import serialization

import td3_continuous_action_jax as td3
from utils import UserError
from utils.archive import model_in
from utils.models import read_model

RELEASED = ROOT / "tests/data/release-1/runs"
EXTEND = "--resume --run-dir run --total-timesteps 400"


def evaluated(capsys, script, *flags):
    call(script, "--eval-episodes 2 --evaluate", *flags)
    printed = capsys.readouterr()
    return last_json(printed.out)["returns"], printed.err


def as_format_1(run_dir):
    config = json.loads(Path(run_dir, "config.json").read_text())
    del config["checksums"], config["checkpointed"]
    Path(run_dir, "config.json").write_text(json.dumps(config | {"format_version": 1}))


@pytest.mark.parametrize(
    ("deleted", "old", "named"),
    [
        ([], False, "results.json"),
        (["results.json"], True, f"{TD3}.cleanrl_model"),
        (["results.json", f"{TD3}.cleanrl_model"], False, "the logs"),
        (["results.json", f"{TD3}.cleanrl_model"], True, "the logs"),
    ],
)
def test_a_run_that_lost_its_checkpoint_is_not_started_again(deleted, old, named):
    call(TD3, DRIFT, "--checkpoint-frequency 30 --run-dir run")
    if old:
        as_format_1("run")
    for name in ("checkpoint.npz", *deleted):
        Path("run", name).unlink()
    before, said = contents("run"), refusal(TD3, EXTEND)
    assert "checkpoint.npz is missing" in said and named in said and contents("run") == before


def test_a_run_that_died_before_its_first_checkpoint_starts_again():
    Path("order").write_text("raise")
    with pytest.raises(ZeroDivisionError):
        call(TD3, DRIFT, "--wrappers user_envs:Obeys --run-dir run")
    Path("order").unlink()
    call(TD3, "--resume --run-dir run")
    assert results("run")["global_step"] == 100


@pytest.mark.parametrize("resume", ["", "--resume"])
@pytest.mark.parametrize(
    "name",
    [
        f"{TD3}.cleanrl_model",
        "other.cleanrl_model",
        "results.json",
        "config.json",
        f"{TD3}.py",
        "events.out.tfevents.1",
    ],
)
def test_a_file_in_the_way_is_named_and_left_alone(name, resume):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")
    assert name in refusal(TD3, DRIFT, "--run-dir mine", resume)
    assert contents("mine") == {Path("mine", name): b"{}"}


def test_other_files_are_no_obstacle():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    call(TD3, DRIFT, "--run-dir mine")
    assert Path("mine/notes.txt").read_text() == "mine"


def test_a_flag_that_a_copy_adds_comes_back_with_the_model(capsys):
    script = edited_copy(
        TD3,
        "mine.py",
        ("from pathlib", "from enum import Enum\nfrom pathlib"),
        ("PRESETS = {", 'Activation = Enum("Activation", "relu tanh")\nPRESETS = {'),
        ("    n_step: ", "    actor_activation: Activation = Activation.relu\n    alpha: float = 0\n    n_step: "),
        (", nn.relu)", ", getattr(nn, self.args.actor_activation.name))"),
    )
    call(mine := imported(script), DRIFT, "--actor-activation tanh --alpha 3 --run-dir run")
    shutil.copy(model_path("run"), "moved")
    assert evaluated(capsys, mine, "moved")[0] == results("run")["eval_returns"]
    for source in ("run", "moved"):
        args = sys.modules[mine].AGENT.parse(["--init-from", source])
        assert (args.actor_activation.name, args.alpha) == ("tanh", 3)

    for flags in ("--evaluate moved", "--init-from run --run-dir child"):
        assert "as it was trained" in refusal(TD3, flags) and not Path("child").exists()
    with pytest.raises(UserError, match="as it was trained"):
        td3.load_policy("run")
    call(TD3, DRIFT, "--run-dir plain")
    assert evaluated(capsys, mine, "plain")[0] == results("plain")["eval_returns"]


def with_a_bias(*edits):
    """A copy whose policy has a second, frozen network."""
    field = "    key: jax.Array\n", "    key: jax.Array\n    bias: jax.Array\n"
    start = (
        "        key=key,\n        obs_m",
        "        key=key,\n        bias=jax.random.normal(key, (1,)) / 4,\n        obs_m",
    )
    use = "jax.device_get(act(", "jax.device_get(state.bias + act("
    return imported(edited_copy(TD3, "mine.py", field, start, use, *edits))


def test_a_network_that_a_copy_adds_is_in_its_model(capsys):
    call(mine := with_a_bias(), DRIFT, "--run-dir run")
    obs = np.zeros(2)
    assert sys.modules[mine].load_policy("run", seed=5)(obs) == sys.modules[mine].load_policy("run")(obs)
    assert "as it was trained" in refusal(TD3, "--evaluate run")


def test_a_copy_whose_model_could_not_be_loaded_does_not_train():
    forgetful = with_a_bias(('training_only=("', 'training_only=("bias", "'))
    assert "training_only" in refusal(forgetful, DRIFT, "--run-dir run") and not Path("run").exists()
    assert "no field offset" in refusal(with_a_bias(('training_only=("', 'training_only=("offset", "')), DRIFT)


def test_stored_arguments_and_scores_go_with_their_env_however_it_is_spelt():
    call(TD3, DRIFT, "--env-id onefile_envs:HeatedTank-v0 --env-kwargs max_episode_steps=3 --run-dir run")
    for flags in ("--evaluate", "--resume --run-dir"):
        assert td3.AGENT.parse(words(flags, "run --env-id HeatedTank-v0")).env_kwargs == ("max_episode_steps=3",)
    call(O2O, SHORT[O2O], "--reference-scores 1 2 --offline-steps 100 --total-timesteps 0 --run-dir scored")
    for env_id, scores in (("Pendulum-v1", (1, 2)), ("HeatedTank-v0", ())):
        assert sys.modules[O2O].AGENT.parse(["--init-from", "scored", "--env-id", env_id]).reference_scores == scores


@pytest.mark.parametrize("script", SHORT)
def test_a_model_holds_every_flag_but_those_that_steer(script, finished):
    config = json.loads((finished(script) / "config.json").read_text())
    kept = {name: value for name, value in config["args"].items() if name not in (*config["steering"], "init_from")}
    assert read_model(finished(script)).settings == kept and {"gamma", "env_kwargs"} <= kept.keys()
    assert {"run_dir", "track", "total_timesteps", "checkpoint_frequency"}.isdisjoint(kept)


@pytest.mark.parametrize(("version", "pair"), [({"format_version": 2}, "strict=no"), ({}, "strict='no'")])
def test_a_lone_model_of_either_format_keeps_its_env_and_steers_nothing(version, pair):
    settings = {"env_id": "envs:Goal-v0", "env_kwargs": ("strict=no",), "upload_model": True} | version
    Path("model").write_bytes(serialization.to_bytes([settings, [{}, {}, {}]]))
    args = td3.AGENT.parse(["--evaluate", "model"])
    assert (args.env_id, args.env_kwargs, args.upload_model) == ("onefile_envs:Goal-v0", (pair,), False)


def test_an_older_copys_model_gives_its_own_network_to_the_field_that_it_added():
    stored = serialization.msgpack_restore(model_in(RELEASED / TD3 / "checkpoint.npz"))
    stored["1"] |= {"3": np.float32([7]), "4": stored["1"]["3"]}
    Path("model").write_bytes(serialization.msgpack_serialize(stored))
    assert sys.modules[with_a_bias()].load_policy("model")(np.zeros(3)) == 2  # the bound


def test_a_format_1_model_that_is_not_its_checkpoints_is_no_damage(capsys):
    for name, seed in (("run", 1), ("best", 2)):
        call(TD3, DRIFT, "--run-dir", name, "--seed", seed)
    as_format_1("run")
    shutil.copy(model_path("best"), model_path("run"))
    assert evaluated(capsys, TD3, "run --seed 2")[0] == results("best")["eval_returns"]


def test_hybrid_sacs_model_has_its_env_arguments_and_its_range_of_spreads():
    call(SAC, SHORT[SAC], "--total-timesteps 5 --env-kwargs max_episode_steps=3 --log-std-max 1.5 --run-dir run")
    args = __import__(SAC).AGENT.parse(["--init-from", str(model_path("run").rename("moved"))])
    assert (args.env_kwargs, args.log_std_max) == (("max_episode_steps=3",), 1.5)


@pytest.mark.slow
def test_ppos_model_has_the_unit_of_its_critic(capsys):
    flags = "--env-id Pendulum-v1 --hidden-sizes 8 --total-timesteps 64 --num-envs 2 --num-steps 32 --eval-episodes 0"
    call(PPO, flags, "--run-dir parent")
    call(PPO, flags, "--run-dir child --init-from", model_path("parent").rename("moved"))
    assert np.load("child/checkpoint.npz")["state/return_moments/samples"] == 128
    assert "warning" not in capsys.readouterr().err
    call(PPO, flags, "--run-dir older --init-from", RELEASED / "ppo_pendulum")
    assert "lacks the unit" in capsys.readouterr().err


def test_evaluation_plays_the_newest_model_when_none_was_saved(capsys):
    call(TD3, DRIFT, "--run-dir run")
    older = results("run")["eval_returns"]
    call(TD3, "--resume --run-dir run --total-timesteps 140 --no-save-model")
    assert evaluated(capsys, TD3, "run")[0] == results("run")["eval_returns"] != older
    returns, said = evaluated(capsys, TD3, model_path("run"))
    assert returns == older and "may be older" in said


@pytest.mark.parametrize("old", [False, True])
def test_a_flipped_bit_in_a_runs_model_is_noticed(old, capsys):
    call(TD3, DRIFT, "--run-dir run")
    if old:
        as_format_1("run")
    else:
        Path("run/checkpoint.npz").rename("aside")
    model = bytearray(model_path("run").read_bytes())
    model[len(model) // 2] ^= 1
    model_path("run").write_bytes(model)
    for flags in ("--evaluate run", f"--evaluate {model_path('run')}", "--init-from run"):
        assert "is damaged" in refusal(TD3, flags)
    if old:
        model_path("run").unlink()
        assert evaluated(capsys, TD3, "run")[0] == results("run")["eval_returns"]


def test_a_flag_that_a_run_lacks_does_not_get_a_newer_presets_value(monkeypatch):
    shutil.copytree(RELEASED / TD3, "run")
    monkeypatch.setitem(td3.PRESETS["fast"], "num_envs", 8)
    assert td3.AGENT.parse(EXTEND.split()).num_envs == 1


def test_the_command_that_began_a_format_1_run_still_resumes_it(capsys):
    shutil.copytree(RELEASED / TD3, "run")
    Path("run/config.json").write_text(Path("run/config.json").read_text().replace("max_episode_steps=30", "strict=no"))
    args = td3.AGENT.parse([*EXTEND.split(), "--env-kwargs", "strict=no"])
    assert args.env_kwargs == ("strict='no'",) and "strict='no'" in capsys.readouterr().err


@pytest.fixture
def download(request):
    """A run whose config names a module in its own folder, which leaves a file if it is ever imported."""
    home = Path(shutil.copytree(RELEASED / TD3, "downloads/theirs"))
    (home / "notes.py").write_text("open('ran', 'w')\nfrom user_envs import Bonus")
    config = json.loads((home / "config.json").read_text())
    config["args"] |= request.param
    (home / "config.json").write_text(json.dumps(config))
    yield home
    for name in ("notes", "downloads", "downloads.theirs", "downloads.theirs.notes"):
        sys.modules.pop(name, None)


NAMES = [{"env_id": "downloads.theirs.notes:Pendulum-v1"}, {"wrappers": ["downloads.theirs.notes:Bonus"]}]


@pytest.mark.parametrize("download", NAMES, indirect=True)
def test_code_that_came_with_a_run_is_imported_only_if_its_name_is_typed(download):
    Path("link").symlink_to(download)
    for flags in ("--evaluate", "--init-from", "--resume --run-dir"):
        for path in (download, "link"):
            said = refusal(TD3, flags, path)
            assert "came with it" in said
    with pytest.raises(Exception, match="came with it"):
        td3.load_policy(download)
    assert not Path("ran").exists()
    call(TD3, "--evaluate", download, said.partition("type ")[2])
    assert Path("ran").exists()


@pytest.mark.parametrize("download", [{"env_id": "notes:Pendulum-v1"}], indirect=True)
def test_a_module_in_the_current_folder_is_ones_own(download, monkeypatch, capsys):
    monkeypatch.chdir(download)
    assert "importing notes" in evaluated(capsys, TD3, ".")[1]


@pytest.mark.parametrize("download", [{"wrappers": ["pathlib:Path('ran')"]}], indirect=True)
def test_a_name_from_a_file_is_called_only_if_it_is_a_wrapper(download):
    assert "no subclass of gymnasium.Wrapper called Path" in refusal(TD3, "--evaluate", download)

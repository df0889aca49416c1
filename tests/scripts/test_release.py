"""The two promises, held against each frozen release in tests/data: programs keep working, and stored runs open."""

import ast
import importlib
import importlib.util
import inspect
import json
import re
import shutil
from functools import cache

import pytest
from driving import O2O, PPO, ROOT, SAC, SHORT, TD3, call, imported, last_json, needs_star, results, scalars

from utils.flags.saved import former_values
from utils.flags.spelling import spell

RELEASE = ROOT / "tests/data/release-1"
RETURNS = json.loads((RELEASE / "returns.json").read_text())  # as the release itself evaluated and finished each run
HELPERS = json.loads((RELEASE / "helpers.json").read_text())  # parameters by name; "=" marks one with a default
RUNS = [pytest.param(name, marks=[needs_star] * (name == PPO)) for name in RETURNS]
# The defaults that have been retuned since, each with its released value.
RETUNED = {SAC: {"total_timesteps": 80_000, "policy_lr": 3e-4, "q_lr": 1e-3, "alpha_lr": 1e-4, "alpha": 0.2}}
RETUNED[SAC] |= {"ent_c": -3.0, "ent_d": 0.2}
RETUNED[TD3] = {"normalize_obs": False}
RETUNED[PPO] = {"num_steps": 64, "num_minibatches": 8}


@cache
def frozen(script):
    return imported(RELEASE / f"{script}.py")


def resume(script, name, run_dir):
    shutil.copytree(RELEASE / "runs" / name, run_dir)
    call(script, "--resume --run-dir", run_dir, ["--dataset", RELEASE / "pendulum.npz"] * (name == O2O))


def parameters(function):
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    listed = inspect.signature(function).parameters.values()
    return [marks.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in listed]


def assert_takes(function, released):
    """The shortest and the longest released call, by position and by name, reach the same parameters."""
    signature, names = inspect.signature(function), [name.rstrip("=") for name in released if name[0] != "*"]
    needed = [name for name in names if name in released]
    positional = names[: released.index("*")] if "*" in released else names
    for given in (needed, positional):
        assert signature.bind(*given).arguments == {name: name for name in given}, function
    signature.bind(**dict.fromkeys(names))
    assert {name for name in released if name[0] == "*"} - {"*"} <= set(parameters(function)), function


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_evaluates_as_it_did(name, capsys):
    call(RETURNS[name]["script"], "--evaluate", RELEASE / "runs" / name)
    assert last_json(capsys.readouterr().out)["returns"] == pytest.approx(RETURNS[name]["stopped"], rel=1e-4, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_with_todays_script_as_with_its_own(name, capsys):
    script = RETURNS[name]["script"]
    resume(script, name, "today")
    resume(frozen(script), name, "own")
    assert "exact" not in capsys.readouterr().err
    assert results("today")["eval_returns"] == pytest.approx(results("own")["eval_returns"], rel=2e-3, abs=2e-6)
    # Another CPU rounds differently.
    assert results("today")["eval_returns"] == pytest.approx(RETURNS[name]["finished"], rel=2e-3, abs=2e-6)
    assert results("today")["global_step"] == RETURNS[name]["global_step"]
    before = scalars(RELEASE / "runs" / name)["charts/episodic_return"]
    assert scalars("today")["charts/episodic_return"][: len(before)] == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (TD3, "--n-step 3 --buffer-size 150"),
        (SAC, ""),
        (PPO, "--num-envs 1 --no-normalize-obs --no-normalize-reward"),
        (O2O, "--reward-scale 0.5"),
    ],
)
def test_a_released_script_trains_on_todays_helpers_and_todays_script_learns_the_same(script, flags, capsys):
    call(frozen(script), SHORT[script], flags, "--run-dir released")
    as_released = RETUNED.get(script, {}) | former_values(importlib.import_module(script).Args)
    call(script, *(spell(*pair) for pair in as_released.items()), SHORT[script], flags, "--run-dir today")
    assert results("today")["eval_returns"] == pytest.approx(results("released")["eval_returns"], rel=2e-3, abs=2e-6)
    for player, run_dir in ((script, "released"), (frozen(script), "today")):
        call(player, "--evaluate", run_dir)
        assert last_json(capsys.readouterr().out)["returns"] == pytest.approx(results(run_dir)["eval_returns"], 1e-4)


@pytest.mark.parametrize("script", SHORT)
def test_every_function_and_class_of_a_released_script_takes_the_calls_that_it_took(script):
    then, now = importlib.import_module(frozen(script)), importlib.import_module(script)
    for node in ast.parse((RELEASE / f"{script}.py").read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            assert_takes(getattr(now, node.name), parameters(getattr(then, node.name)))
            for method in (item.name for item in node.body if isinstance(node, ast.ClassDef) and hasattr(item, "args")):
                old, new = (getattr(getattr(module, node.name), method) for module in (then, now))
                assert_takes(new, parameters(old))
        elif isinstance(node, ast.Assign):
            assert hasattr(now, node.targets[0].id)
    assert vars(then.Args()).items() - {("exp_name", script)} <= vars(now.Args(**RETUNED.get(script, {}))).items()


def test_every_released_helper_takes_the_calls_that_it_took():
    for place, released in HELPERS.items():
        module, _, names = place.partition(":")
        helper = importlib.import_module(module)
        for name in names.split("."):
            helper = getattr(helper, name)
        if released is not None:
            assert_takes(helper, released.split())


def test_the_list_of_public_helpers_only_grows():
    table = (ROOT / "docs/architecture.md").read_text().split("## Public helpers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\S+)` \|([^|]*)\|", table, re.MULTILINE)
    listed = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    released = {tuple(place.split(":")) for place in HELPERS if "." not in place.partition(":")[2]}
    imported = {
        (node.module, alias.name)
        for script in SHORT
        for node in ast.walk(ast.parse((ROOT / f"{script}.py").read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("utils", "wrappers", "evals", "envs"))
        for alias in node.names
    }
    assert released | imported <= listed
    assert [pair for pair in listed if not hasattr(importlib.import_module(pair[0]), pair[1])] == []

"""Every command in the README and the docs, page by page and in order, with small budgets."""

import importlib
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import pytest
from driving import HAS_STAR, O2O, PENDULUM_DATA, PPO, ROOT, SAC, SHORT, TD3, imported, saved_modules, words

from benchmarks.__main__ import chosen

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
TINY = "--learning-starts 24 --total-timesteps 48 --batch-size 8 --hidden-sizes 8"
TRAINING = {
    TD3: TINY,
    SAC: TINY,
    PPO: "--total-timesteps 16 --num-envs 2 --num-steps 8 --num-minibatches 1 --hidden-sizes 8",
    O2O: "--offline-steps 4 --total-timesteps 0 --batch-size 8 --hidden-dims 8",
}
PLAYING = "--eval-episodes 2 --env-kwargs max_episode_steps=5"
# These install, or need a server. tests/test_setup.py and tests/utils/test_wandb.py cover what they can of them.
NOT_RUN = ("./run-tests", "./run -V", "source ", "uv pip", ".venv", "python3 -m venv", "wandb ", "pytest ")
STAND_INS = {
    "pendulum_v1.1.0.h5": str(PENDULUM_DATA),
    "D4RL/door/human-v2": f"{PENDULUM_DATA} --env-id Pendulum-v1",
    "gymnasium_robotics:FetchReach-v4": "gymnasium_robotics:PointMaze_UMaze-v3",  # Fetch needs another MuJoCo
    "my_playground:Playground-v0 --num-envs 256 --env-kwargs name=CartpoleBalance": "my_batch:Pucks-v0",  # it is slow
    "her.py": f"{TD3}.py",  # tests/scripts/test_changing_a_copy.py makes that copy
}
MY_MODULE = """
import gymnasium as gym
from user_envs import Bonus, Tank
gym.register("Tank-v0", lambda litres: Tank(), max_episode_steps=20)
class ActionRepeat(Bonus): ...
"""


def commands(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL).replace("\\\n", "")
    lines = [re.sub(r"^EXTRAS=\S+ | +#.*", "", line.strip()) for line in re.findall(r"^    \S.*", prose, re.MULTILINE)]
    return [re.sub(r"^\./run (?!-V)", "python ", line) for line in lines]


def run_main(main, argv, monkeypatch):
    monkeypatch.setattr(sys, "argv", words(argv[:1], *argv[1:]))
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, (argv, stop.code)


def run_script(script, flags, monkeypatch):
    name = Path(script).stem
    budget = [] if "--resume" in flags else [PLAYING] if "--evaluate" in flags else [TRAINING[name], PLAYING]
    if "--init-from" in flags and name == O2O:
        budget = ["--total-timesteps 4 --batch-size 8", PLAYING]
    if "tank/log-v0" in flags or ("runs/tank" in flags and "--env-id" not in flags):  # no env, so no episodes
        budget = [] if "--evaluate" in flags else [TRAINING[name], "--gamma 0.5"]
    run_main(importlib.import_module(name).main, [script, flags, *budget], monkeypatch)


def run_tool(tool, flags, monkeypatch):
    own, of_script = (flags[: flags.index("--")], flags[flags.index("--") :]) if "--" in flags else (flags, ["--"])
    if "--sweep" in own:  # tests/utils/test_tuning.py runs whole sweeps
        from onefile_tools.launch import parse

        assert parse(flags)[0].sweep.exists()
        return
    elif "--slurm" in own:
        flags = [*own, "--dry-run", *of_script]
    elif tool == "rl-launch":
        flags = words(own, "--seeds 1", of_script, TINY, PLAYING)
    module, _, function = TOOLS[tool].partition(":")
    run_main(getattr(importlib.import_module(module), function), [tool, flags], monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_runs(page, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    monkeypatch.setattr("evals.value.UPDATES", 10)
    # my_module replaces the tests' own tank, so put that back afterwards, and have each page import it anew.
    importlib.import_module("user_envs")
    monkeypatch.setitem(gym.registry, "Tank-v0", gym.spec("Tank-v0"))
    sys.modules.pop("my_module", None)
    Path("my_module.py").write_text(MY_MODULE)
    for name, code in saved_modules(page).items():
        Path(name).write_text(code)
    for name in (*(f"{script}.py" for script in SHORT), "sweeps"):
        Path(name).symlink_to(ROOT / name)
    for line in commands(page):
        for name, stand_in in STAND_INS.items():
            line = line.replace(name, stand_in)
        if line.startswith(NOT_RUN) or (not HAS_STAR and re.search("brittle|runs/(star|robust)", line)):
            continue
        program, *flags = shlex.split(line.removeprefix("JAX_DISABLE_JIT=1 "))
        if program in TOOLS:
            run_tool(program, flags, monkeypatch)
        elif program == "python" and flags[1] == "benchmarks":  # these take hours, so only their names are checked
            assert chosen(tuple(flags[2:]))
        elif program == "python" and flags[0] == "my_td3.py":
            run_main(sys.modules[imported(flags[0])].main, [flags[0], flags[1:], TINY, PLAYING], monkeypatch)
        elif program == "python" and flags[0] != "-m":
            run_script(flags[0], flags[1:], monkeypatch)
        else:
            subprocess.run(re.sub(r"onefile_envs.tank \d+", "onefile_envs.tank 500", line), shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)|src=\"([^\"]+)\"", page.read_text()):
        path, _, anchor = "".join(target).partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


def test_the_architecture_page_shows_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = [
        path.parent
        for top in ("evals", "onefile_*", "utils", "wrappers")
        for path in ROOT.glob(f"{top}/**/__init__.py")
    ]
    assert [path for path in packages if f"{path.name}/" not in page] == []

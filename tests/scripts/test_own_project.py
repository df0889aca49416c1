"""A project with its own utils, wrappers, evals and envs trains as it is."""

import re
import shutil
from pathlib import Path

import pytest
from driving import PPO, ROOT, TD3, call, edited_copy, last_json, refusal, results, run

BRIEF = "--total-timesteps 40 --learning-starts 20 --batch-size 8 --hidden-sizes 8 --eval-episodes 1 --run-dir run"
THEIRS = "--env-id envs:Vat-v0 --wrappers wrappers:Doubled"
FILES = {
    "envs/__init__.py": 'import gymnasium\ngymnasium.register("Vat-v0", "envs.vat:Vat", max_episode_steps=5)',
    "envs/vat.py": """
from user_envs import Drift
from utils.errors import PAY
class Vat(Drift):
    def step(self, action):
        import evals
        obs, _, *rest = super().step(action)
        return obs, PAY * evals.FACTOR, *rest
""",
    "utils/errors.py": "PAY = 3",  # a namespace package, with a module that the helpers have too
    "evals.py": "FACTOR = 10",
    "wrappers.py": "import gymnasium\nclass Doubled(gymnasium.RewardWrapper):\n    def reward(self, r): return 2 * r",
}


@pytest.fixture(autouse=True)
def project(in_an_empty_folder):
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.slow
def test_their_modules_get_theirs_in_workers_too():
    run(TD3, BRIEF, THEIRS, "--num-envs 2 --workers 2", cold=True)
    assert results("run")["mean_return"] == last_json(run(TD3, "--evaluate run"))["mean_return"] == 5 * 60


@pytest.mark.slow
def test_a_copy_beside_them_runs_and_may_import_both():
    both = "from evals import Agent", "from evals import FACTOR, Agent"
    run(edited_copy(TD3, "mine.py", both), BRIEF, THEIRS)
    assert results("run")["mean_return"] == 5 * 60


@pytest.mark.slow
def test_a_program_that_has_imported_its_own_can_train():
    Path("utils/__init__.py").touch()
    Path("study.py").write_text(
        f"import evals, wrappers, envs.vat\nfrom {PPO} import Args, train\nimport evals as again\n"
        "assert again is evals\ntrain(Args(env_id=envs.vat.Vat, wrappers=[wrappers.Doubled], num_envs=2, num_steps=4,"
        "total_timesteps=8, hidden_sizes=4, eval_episodes=1, run_dir='run'))"
    )
    run(Path("study.py"))
    assert results("run")["mean_return"] == 7 * 60


@pytest.mark.slow
def test_what_an_earlier_release_took_names_the_changelog():
    assert "unknown env id" in run(TD3, "--env-id envs:HeatedTank-v9", code=1)
    for name in FILES:
        Path(name).unlink()
    shutil.copy(ROOT / f"tests/data/release-1/runs/{TD3}/{TD3}.py", "old.py")
    for said in (run(Path("old.py"), code=1), refusal(TD3, "--env-id envs:HeatedTank-v0")):
        assert "CHANGELOG.md" in said and len(said.splitlines()) == 1


@pytest.mark.slow
def test_an_edit_to_their_module_makes_another_variant(capsys):
    def launch():
        flags = BRIEF.removesuffix("--run-dir run")
        call("onefile_tools.launch", ROOT / f"{TD3}.py", "--env-ids envs:Vat-v0 --out out --", flags)
        return sorted(results(path.parent)["mean_return"] for path in Path("out").rglob("results.json"))

    assert launch() == [150]
    Path("utils/errors.py").write_text("PAY = 40")
    assert launch() == [150, 2000]
    Path("utils/errors.py").write_text("PAY = 3\r\n")
    assert launch() == [150, 2000]
    edited = next(
        path.parent for path in Path("out").rglob("results.json") if results(path.parent)["mean_return"] > 150
    )
    shutil.copytree(edited, "out/resumed")
    assert "utils.errors changed since" in run(TD3, "--resume --run-dir out/resumed --total-timesteps 45", cold=True)
    call("onefile_tools.report", "out --out report --ignore total_timesteps")
    labels = set(re.findall(r"utils.errors.py=([\w+]+)", Path("report/scores.csv").read_text()))
    assert sorted(map(len, labels)) == [6, 6, 13]

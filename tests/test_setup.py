"""`./run` finds a Python, and mends its `.venv`. The clone here is a stand-in that needs nothing from an index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from driving import HAS_STAR, PPO, ROOT, refusal

# A build back end in a few lines, so that pip has nothing to fetch.
BACK_END = """
import zipfile
def build_editable(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return "tiny-1-py3-none-any.whl"
"""


def run_with(pythons, **variables):
    """`./run -V` with only these Pythons on the path. None stands for one that is too old."""
    shutil.rmtree("bin", ignore_errors=True)
    Path("bin").mkdir()
    for tool in ("bash", "dirname", "sed", "cat", "cksum", "tr", "rm", "touch"):
        Path("bin", tool).symlink_to(shutil.which(tool))
    for name, target in pythons.items():
        Path("bin", name).symlink_to(target or shutil.which("false"))
    env = {name: value for name, value in os.environ.items() if name not in ("EXTRAS", "PYTHON", "PYTHONPATH")}
    env |= {"PATH": str(Path("bin").absolute()), "PIP_NO_INDEX": "1", **variables}
    return subprocess.run([shutil.copy(ROOT / "run", "./run"), "-V"], env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_it_says_what_it_needs_and_later_replaces_a_broken_venv():
    Path("pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "tiny"\nbackend-path = ["."]\n')
    Path("tiny.py").write_text(BACK_END)
    Path("constraints.txt").touch()
    refused = run_with({"python3": None})
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "Python 3.11 or newer" in refused.stderr
    assert not Path(".venv").exists()

    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").symlink_to("gone")
    mended = run_with(fitting := {"python3": None, "python3.12": Path(sys.executable).resolve()})
    assert mended.stdout.startswith("Python 3.") and "replacing" in mended.stderr, mended.stderr
    assert run_with(fitting).stderr == ""
    assert "unset PYTHON" in run_with(fitting, PYTHON="python3").stderr


def test_native_windows_is_sent_to_wsl():
    as_windows = "import runpy, sys, onefile_rl; sys.platform = 'win32'; runpy.run_path('onefile_rl.py')"
    tool = subprocess.run([sys.executable, "-c", as_windows], cwd=ROOT, capture_output=True, text=True)
    for refused in (tool, run_with({}, OSTYPE="msys")):
        assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "WSL" in refused.stderr


@pytest.mark.skipif(HAS_STAR, reason="this Python has the brittle star")
def test_the_star_says_which_python_it_needs():
    assert "Python 3.11 or 3.12" in refusal(PPO)

import functools
import gc
import importlib
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import submitit  # noqa: F401 (importing it closes the log handlers, and within a test also what pytest captures)

TESTS = Path(__file__).parent

# Set before JAX is imported, and inherited by every script that a test starts.
CACHE = tempfile.TemporaryDirectory(prefix="onefile-rl-tests-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", CACHE.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), str(TESTS)])
os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
# Compiling takes far longer than these short runs, and a third as long like this. `driving.AS_SHIPPED` undoes it.
os.environ |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
# Each core has a test of its own, so further threads would only spin.
os.environ |= dict.fromkeys(("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"), "1")
for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "WANDB_SWEEP_ID", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)

gc.set_threshold(100_000)  # JAX makes many small objects, and each collection walks all the libraries' too

# Scripts would inherit an ignored signal from nohup or a background job. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The folder of a script's short run, which is made once. Tests that would change it take a copy."""
    driving = importlib.import_module("driving")

    @functools.cache
    def run_of(script):
        run_dir = tmp_path_factory.mktemp("finished") / script
        driving.call(script, driving.SHORT[script], "--run-dir", run_dir)
        return run_dir

    return run_of


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a run adds its folder
    importlib.import_module("utils.errors").warn_once.cache_clear()

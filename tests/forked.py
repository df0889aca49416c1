"""A script in a real process of its own, forked from one that has imported the libraries. That saves seconds each."""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

# Nothing of ours, and nothing that reads its settings from the environment as it is imported.
LIBRARIES = ["flax.linen", "optax", "gymnasium", "tyro", "mujoco", "torch._dynamo", "stable_baselines3", "wandb"]
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(LIBRARIES)


def become(argv, env, cwd, log):
    gc.freeze()  # or each collection would copy the libraries' pages
    gc.set_threshold(100_000)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).absolute().parent))
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave without them


class Forked:
    """As much of `subprocess.Popen` as the tests use. Both output streams go to one file."""

    def __init__(self, argv, env=None, cwd="."):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = list(map(str, argv)), dict(env or os.environ), Path(cwd).absolute(), self.log.name
        self.process = SERVER.Process(target=become, args=arguments, daemon=True)
        self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self.process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.pid, timeout)
        return Path(self.log.name).read_text(), None

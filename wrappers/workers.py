"""Shares of a run's envs in worker processes, on Gymnasium's `AsyncVectorEnv`."""

import atexit
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from utils.errors import UserError
from utils.run.console import Unbreakable
from utils.run.signals import NAMES
from wrappers.episodes import Steps

SECONDS_TO_CLOSE = 30  # for a worker that is idle
SECONDS_WHEN_BUSY = 2  # for one in the middle of a step, or whose run was killed


class WorkerError(Exception):
    """An exception in a worker. Its message is the traceback."""


class Share(gym.Env):
    """Lives in a worker. Gymnasium builds one more in the run's own process, so the envs wait for `start`."""

    observation_space = action_space = gym.spaces.Discrete(1)  # all that matters travels through `serve`

    def __init__(self, build: Callable[[], Any], rows: slice) -> None:
        self.build, self.rows = build, rows
        self.envs: Any = None

    def serve(self, command: str, argument: Any) -> Any:
        """The answer and the current observations, or an exception."""
        try:
            return getattr(self, f"do_{command}")(argument), self.envs.current_obs
        except UserError as error:
            return error
        except Exception:
            return WorkerError(f"in a worker:\n{traceback.format_exc()}")

    def do_start(self, _: None) -> None:
        # Ctrl-C and Slurm signal every process, and the run needs its workers to save.
        for name in (name for name in NAMES if hasattr(signal, name)):
            signal.signal(getattr(signal, name), lambda *_: None)
        sys.stdout, sys.stderr = Unbreakable(sys.stdout), Unbreakable(sys.stderr)
        tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a worker's exit would leak
        threading.Thread(target=_die_with_parent, daemon=True).start()
        self.envs = self.build()

    def do_step(self, actions: np.ndarray) -> Steps:
        steps = self.envs.step(actions[self.rows])
        infos = {self.rows.start + index: _plain_data(info) for index, info in steps.last_infos.items()}
        return steps._replace(last_infos=infos)

    def do_save(self, _: None) -> list:
        return self.envs.state_dict()["envs"]

    def do_load(self, states: list) -> None:
        self.envs.load_state_dict({"envs": states[self.rows]})

    def close(self) -> None:
        """A worker gets here when its pipe closes, whether the run ended or was killed."""
        if multiprocessing.current_process().name.startswith("Worker<AsyncVectorEnv>"):
            try:
                if self.envs:
                    self.envs.close()
            except Exception:
                traceback.print_exc()
            os._exit(0)  # or Gymnasium would report the closed pipe


def _die_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    time.sleep(SECONDS_WHEN_BUSY)
    os._exit(1)


def _plain_data(info: Mapping) -> dict:
    """Without what may not survive a pickle, such as a handle on the simulator."""
    kinds = Mapping | int | float | str | np.generic | np.ndarray
    kept = {key: value for key, value in info.items() if isinstance(value, kinds)}
    return {key: _plain_data(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


class Workers:
    """`build(seeds)` gives a worker's envs, as something with the methods of this class."""

    def __init__(self, build: Callable[[Sequence[int]], Any], seeds: Sequence[int], count: int) -> None:
        bounds = [len(seeds) * worker // count for worker in range(count + 1)]
        shares = [partial(Share, partial(build, seeds[rows]), rows) for rows in map(slice, bounds, bounds[1:])]
        try:
            # JAX's threads do not survive a fork. A daemon could not start a simulator's own processes.
            self.pool = gym.vector.AsyncVectorEnv(shares, shared_memory=False, context="spawn", daemon=False)  # type: ignore[arg-type]
        except (EOFError, ConnectionError) as error:
            raise UserError(
                'a worker could not start. Each imports the main program, which needs `if __name__ == "__main__":`'
            ) from error
        atexit.register(self.close)
        try:
            self._ask("start")
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> Steps:
        *columns, infos = zip(*self._ask("step", actions), strict=True)
        next_obs, reward, terminated, truncated = map(np.concatenate, columns)
        return Steps(next_obs, reward, terminated, truncated, {i: info for part in infos for i, info in part.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [state for share in self._ask("save") for state in share]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._ask("load", saved["envs"])

    def close(self) -> None:
        atexit.unregister(self.close)
        self.pool.closed = True  # its own `close` would wait for ever on a worker that hangs
        for pipe in filter(None, self.pool.parent_pipes):
            pipe.close()
        deadline = time.monotonic() + (SECONDS_WHEN_BUSY if self.is_busy else SECONDS_TO_CLOSE)
        with suppress(KeyboardInterrupt):
            for process in self.pool.processes:
                process.join(max(deadline - time.monotonic(), 0))
        for process in self.pool.processes:
            process.kill()  # does nothing to one that has ended
            process.join()

    def _ask(self, command: str, argument: Any = None) -> list:
        self.is_busy = True
        try:
            replies = self.pool.call("serve", command, argument)
        except (EOFError, ConnectionError) as error:
            multiprocessing.connection.wait([process.sentinel for process in self.pool.processes], SECONDS_WHEN_BUSY)
            time.sleep(0.1)  # its pipes close just before its exit code is there
            codes = ", ".join(str(process.exitcode) for process in self.pool.processes if not process.is_alive())
            raise UserError(f"a worker died (exit code {codes})") from error
        self.is_busy = False
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        self.current_obs = np.concatenate([obs for _, obs in replies])
        return [answer for answer, _ in replies]

"""Shares of a run's envs in worker processes."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import numpy as np
from tqdm import tqdm

from utils.errors import UserError
from utils.run.console import Unbreakable
from utils.run.signals import NAMES
from wrappers.steps import ALL, Steps

SECONDS_TO_CLOSE = 30  # for a worker that is idle
SECONDS_WHEN_BUSY = 2  # for one in the middle of a step, or whose run was killed


class WorkerError(Exception):
    """An exception in a worker. Its message is the traceback."""


def serve(pipe: Connection, pickled_build: bytes) -> None:
    """In a worker: call its envs' methods, until the pipe closes."""
    for name in NAMES:  # Ctrl-C and Slurm signal every process, and the run needs its workers to save
        signal.signal(getattr(signal, name), lambda *_: None)
    sys.stdout, sys.stderr = Unbreakable(sys.stdout), Unbreakable(sys.stderr)
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a worker's exit would leak
    threading.Thread(target=_die_with_parent, daemon=True).start()
    envs = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                envs = envs or pickle.loads(pickled_build)()
                answer = getattr(envs, method)(*arguments) if method else None
                if isinstance(answer, Steps):
                    answer = answer._replace(last_infos=_plain_data(answer.last_infos))
                reply: Any = answer, envs.current_obs
            except UserError as error:
                reply = error
            except Exception:
                reply = WorkerError(f"in a worker:\n{traceback.format_exc()}")
            pipe.send(reply)
    if envs:
        envs.close()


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

    live = ALL

    def __init__(self, build: Callable[[Sequence[int]], Any], seeds: Sequence[int], count: int) -> None:
        bounds = [len(seeds) * worker // count for worker in range(count + 1)]
        self.shares, self.is_busy = list(map(slice, bounds, bounds[1:])), True
        self.pipes: list[Connection] = []
        self.processes: list[Any] = []
        atexit.register(self.close)
        try:
            for rows in self.shares:
                spawning = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
                ours, theirs = spawning.Pipe()
                process = spawning.Process(target=serve, args=(theirs, cloudpickle.dumps(partial(build, seeds[rows]))))
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)
            self._ask("")
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> Steps:
        *columns, infos, _ = zip(*self._ask("step", lambda rows: [actions[rows]]), strict=True)
        next_obs, reward, terminated, truncated = map(np.concatenate, columns)
        ended = {rows.start + i: info for rows, own in zip(self.shares, infos, strict=True) for i, info in own.items()}
        return Steps(next_obs, reward, terminated, truncated, ended)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [state for share in self._ask("state_dict") for state in share["envs"]]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._ask("load_state_dict", lambda rows: [{"envs": saved["envs"][rows]}])

    def close(self) -> None:
        atexit.unregister(self.close)
        for pipe in self.pipes:
            pipe.close()
        deadline = time.monotonic() + (SECONDS_WHEN_BUSY if self.is_busy else SECONDS_TO_CLOSE)
        with suppress(KeyboardInterrupt):
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
        for process in self.processes:
            process.kill()  # does nothing to one that has ended
            process.join()

    def _ask(self, method: str, arguments_for: Callable[[slice], list] = lambda rows: []) -> list:
        self.is_busy = True
        try:
            for pipe, rows in zip(self.pipes, self.shares, strict=True):
                pipe.send((method, arguments_for(rows)))
            replies = [pipe.recv() for pipe in self.pipes]
        except (EOFError, ConnectionError) as error:
            wait([process.sentinel for process in self.processes], SECONDS_WHEN_BUSY)
            time.sleep(0.1)  # its pipes close just before its exit code is there
            codes = ", ".join(str(process.exitcode) for process in self.processes if not process.is_alive())
            hint = "" if method else '. Each imports the main program, which needs `if __name__ == "__main__":`'
            raise UserError(f"a worker died (exit code {codes}){hint}") from error
        self.is_busy = False
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        self.current_obs = np.concatenate([obs for _, obs in replies])
        return [answer for answer, _ in replies]

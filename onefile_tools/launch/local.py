"""Runs jobs on this machine, each with its share of the cores and one of the GPUs."""

import fcntl
import os
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from onefile_tools.commands import shared_compilations
from onefile_tools.launch.jobs import Job, say
from utils.errors import writing
from utils.machine import usable_cores, visible_gpus

RUNS_PER_GPU = 2  # each takes memory for a CUDA context, and they take turns on the device


@dataclass
class Seat:
    cores: list[int]
    gpu: str | None
    process: subprocess.Popen[Any] | None = None  # None while another launcher's process has the run
    cancelled: bool = False


class Local:
    """A run holds a lock on its log, which it inherits as its output. So any launcher can tell that it is going on."""

    def __init__(self, at_once: int | None) -> None:
        cores = usable_cores()
        self.gpus = visible_gpus()
        self.slots = at_once or min(len(cores), RUNS_PER_GPU * len(self.gpus) or len(cores))
        if not at_once and self.slots < len(cores):
            say(f"{self.slots} runs at once, {RUNS_PER_GPU} for each GPU; see --jobs, or empty CUDA_VISIBLE_DEVICES")
        # XLA's rounding depends on the number of cores, so every run gets the same number, however few runs are left.
        share = max(len(cores) // self.slots, 1)
        self.free = [cores[slot % len(cores) :: self.slots][:share] for slot in range(self.slots)]
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Seat] = {}

    def submit(self, jobs: list[Job]) -> None:
        self.waiting.extend(jobs)

    def poll(self) -> dict[Job, bool]:
        """After a short wait, the jobs that have ended, and whether each succeeded."""
        while self.waiting and self.free:
            busy = [seat.gpu for seat in self.running.values()]
            job, seat = self.waiting.popleft(), Seat(self.free.pop(), min(self.gpus, key=busy.count, default=None))
            if not self._claim(job, seat):
                say(f"waiting for {job.run_dir}, which another launcher started")
            self.running[job] = seat
        time.sleep(0.2)
        ended = {}
        for job, seat in list(self.running.items()):
            if not seat.process and not self._claim(job, seat):
                continue
            code = seat.process.poll() if seat.process else 0
            if code is not None:
                ended[job] = not code and job.finished
                self.free.append(self.running.pop(job).cores)
        return ended

    def cancel(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
            return
        seat = self.running[job]
        seat.cancelled = True
        if seat.process:
            seat.process.terminate()
            return
        with suppress(OSError, ValueError, psutil.Error):  # it has ended, or is on another machine
            pid, launcher = map(int, job.receipt("pid").read_text().split())
            process = psutil.Process(pid)
            if process.ppid() != launcher and str(job.log.resolve()) in (file.path for file in process.open_files()):
                process.terminate()
                return
        self.free.append(self.running.pop(job).cores)  # it stays its own launcher's

    def stop(self, cause: signal.Signals | None) -> str:
        """Make the runs save and end. A second Ctrl-C kills them. Returns what became of them."""
        self.waiting.clear()
        try:
            for job in list(self.running):
                self.cancel(job)
            while self.running:
                self.poll()
        finally:
            for process in filter(None, (seat.process for seat in self.running.values())):
                process.kill()
                process.wait()
        return "this launcher's runs are saved; the same command continues them"

    def _claim(self, job: Job, seat: Seat) -> bool:
        """Start the job if it needs that. False if another process has it."""
        with writing(job.log, "choose another --out"), job.log.open("ab") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if not (job.finished or seat.cancelled):
                variables = shared_compilations() | ({"CUDA_VISIBLE_DEVICES": seat.gpu} if seat.gpu else {})
                # In a session of its own, it gets our one SIGTERM, and not the terminal's Ctrl-C as well.
                seat.process = job.start(log, seat.cores, variables=variables, start_new_session=True)
                with suppress(OSError):  # it only lets a later launcher stop the run
                    job.receipt("pid").write_text(f"{seat.process.pid} {os.getpid()}")
                say(f"started {job.run_dir}")
        return True

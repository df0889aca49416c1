"""Runs jobs on Slurm, through submitit."""

import getpass
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import submitit
from filelock import FileLock

from onefile_tools.commands import last_line
from onefile_tools.launch.jobs import Job, say
from utils.errors import UserError, warn_once

STOPPED = {code for stop in (signal.SIGTERM, signal.SIGUSR2) for code in (128 + stop, -stop)}
GRACE_SECONDS = 120
POLL_SECONDS = 10  # sites ask that squeue be called seldom
PATIENCE_SECONDS = 30  # a job that is being requeued looks ended for a while, and a shared disk may lag
SWEEP_SLOTS = 8
FINAL_STATES = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
ENDED = {*FINAL_STATES.split(), None}  # None for a job that Slurm has forgotten
OWN_OPTIONS = {"time": "--time", "cpus-per-task": "--cpus", "mem": "--memory", "array": "--jobs"}
OWN_OPTIONS |= dict.fromkeys(("output", "error", "open-mode", "signal", "wrap", "wait", "no-requeue", "chdir"), "")
USERS_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")  # these describe no allocation


class Requeueable:
    """One run. Before a time-out and on preemption, submitit calls `checkpoint` from its signal handler."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pid: int | None = None
        self.is_doomed = False

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, self._forward)  # under proctrack/cgroup it reaches only us; submitit ignores it
        with self.job.log.open("ab") as log:
            process = self.job.start(log)
        self.pid = process.pid
        try:
            if self.is_doomed:
                self._forward()
            # Not `process.wait`, whose lock the handler would wait on for ever.
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.pid = None
        finally:
            self._stop_script()
        if code in STOPPED:
            # Ending now would count as the job's own end, which Slurm does not requeue.
            time.sleep(GRACE_SECONDS)
            while self.is_doomed:  # a site's grace time may be longer
                signal.pause()
        if code:
            raise RuntimeError(f"the script ended with {code}; see {self.job.log}")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        self._stop_script()
        return submitit.helpers.DelayedSubmission(Requeueable(self.job))

    def _forward(self, *_: object) -> None:
        self.is_doomed = True
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def _stop_script(self) -> None:
        if self.pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGTERM)
                os.waitpid(self.pid, 0)
            self.pid = None


def sbatch_options(texts: list[str]) -> dict[str, str | bool]:
    chosen: dict[str, str | bool] = {"requeue": True, "ntasks": "1"}
    for text in texts:
        if not (match := re.fullmatch(r"-*([a-z][a-z_-]+)(?:=(.+))?", text)):  # on one line, as it goes into a script
            raise UserError(f"--sbatch takes sbatch's long options, as mail-type=END or exclusive, not {text!r}")
        name = match[1].replace("_", "-")
        if name in OWN_OPTIONS:
            instead = f"use {OWN_OPTIONS[name]}" if OWN_OPTIONS[name] else "leave it out"
            raise UserError(f"rl-launch decides sbatch's {name} itself; {instead}")
        chosen[name.replace("-", "_")] = match[2] or True
    return chosen


@contextmanager
def outside_any_allocation(decided: list[str]) -> Iterator[None]:
    """srun would take an outer job's variables for its own request, and SBATCH_* beat the options that we `decided`."""
    overruled = tuple(f"SBATCH_{name.upper().replace('-', '_')}" for name in decided)  # TIME has TIMELIMIT too
    kept = {name: value for name, value in os.environ.items() if name in USERS_VARIABLES or name.startswith("SBATCH_")}
    with submitit.helpers.clean_env():
        os.environ.update({name: value for name, value in kept.items() if not name.startswith(overruled)})
        yield


def ask(*command: str) -> str | None:
    """What one of Slurm's commands prints, or None if it fails."""
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    asked = subprocess.run(["env", *command], capture_output=True, text=True, env=unfiltered, start_new_session=True)
    if asked.returncode:
        warn_once(f"{command[0]} failed ({last_line(asked.stderr)})")
    return None if asked.returncode else asked.stdout


class Slurm:
    """A job's id is kept beside its run, so that a later launcher waits for it in place of submitting it again."""

    def __init__(self, options: Any, named: list[str]) -> None:
        cluster, minutes, cpus = options.executor or "slurm", options.time or 240, options.cpus or 1
        extra = sbatch_options(options.sbatch + named)
        self.is_real, self.slots = cluster == "slurm", options.jobs or SWEEP_SLOTS
        if self.is_real and not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise UserError("--slurm needs the commands sbatch, squeue and srun; run this on the cluster's login node")
        typed = {"time": options.time, "mem": options.memory, "gpus": options.gpus, "partition": options.partition}
        self.decided = [*extra, *filter(typed.get, typed), *(name for name in OWN_OPTIONS if name not in typed)]
        site = extra.get("clusters") or os.environ.get("SBATCH_CLUSTERS")
        if "," in str(site) or site == "all":
            raise UserError(f"name one cluster, not {site}, since jobs on several may have the same id")
        self.site, self.at_once, self.extra = [f"--clusters={site}"] * bool(site), options.jobs, extra
        self.executor = submitit.AutoExecutor(options.out / "slurm", cluster, **{f"{cluster}_max_num_timeout": 1000})
        self.executor.update_parameters(
            name=options.script.stem,
            timeout_min=minutes,
            gpus_per_node=options.gpus or None,
            cpus_per_task=cpus,
            mem_gb=options.memory,
            slurm_partition=options.partition,
            slurm_array_parallelism=options.jobs or sys.maxsize,  # or submitit allows 256
            slurm_signal_delay_s=min(GRACE_SECONDS, 20 * minutes),
            slurm_srun_args=["--ntasks=1", "--nodes=1", f"--cpus-per-task={cpus}"],  # whatever the job was allotted
        )
        self.running: dict[Job, submitit.Job[None]] = {}
        self.seen_alive: dict[Job, float] = {}
        self.asked = 0.0

    def submit(self, jobs: list[Job]) -> None:
        self.executor.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.executor.folder / ".lock"):
            self._adopt([job for job in jobs if self.is_real and job.receipt("slurm").exists()])
            self._submit_arrays([job for job in jobs if job not in self.running])
        self.seen_alive |= dict.fromkeys(jobs, time.monotonic())

    def poll(self) -> dict[Job, bool]:
        """After a short wait, the jobs that have ended, and whether each succeeded."""
        time.sleep(1)
        ended = {}
        for job, handle in self.running.items():
            if handle.paths.result_pickle.exists():
                ended[job] = job.finished and not handle.exception()
            elif not self.is_real and handle.done():
                ended[job] = False
        if self.is_real and (now := time.monotonic()) - self.asked >= POLL_SECONDS:
            self.asked, states = now, self._states()
            for job in self.running.keys() - ended.keys():
                if states is None or (state := states.get(self.running[job].job_id)) not in ENDED:
                    self.seen_alive[job] = now
                elif now - self.seen_alive[job] >= PATIENCE_SECONDS:
                    ended[job] = job.finished
                    say(f"Slurm's job {self.running[job].job_id} is {state or 'gone'}; see {self.executor.folder}")
        for job in ended:
            del self.running[job]
        return ended

    def cancel(self, job: Job) -> None:
        ask("scancel", *self.site, self.running[job].job_id) if self.is_real else self.running[job].cancel(check=False)

    def stop(self, cause: signal.Signals | None) -> str:
        """A lost connection or a refused submission must not cost the jobs their places, so only Ctrl-C cancels."""
        if cause != signal.SIGINT:
            return "the jobs go on; the same command waits for them again"
        for job in self.running:
            self.cancel(job)
        return "the jobs are cancelled, and save as they stop; the same command continues them"

    def _submit_arrays(self, jobs: list[Job]) -> None:
        """Each as large as the site allows. Under --jobs, one waits for the one before."""
        config = ask("scontrol", *self.site, "show", "config") if self.is_real and jobs[1:] else None
        limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", config or "MaxArraySize=1001")
        size, extra = max(min(map(int, limits), default=1001), 1), self.extra
        for part in (jobs[start : start + size] for start in range(0, len(jobs), size)):
            self.executor.update_parameters(slurm_additional_parameters=extra)
            try:
                with outside_any_allocation(self.decided):
                    handles = self.executor.submit_array([Requeueable(job) for job in part])
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"Slurm refused the jobs: {error}") from error
            for job, handle in zip(part, handles, strict=True):
                self.running[job] = handle
                job.receipt("slurm").write_text(handle.job_id)
                say(f"submitted {job.run_dir} as job {handle.job_id}")
            extra = extra | {"dependency": f"afterany:{handles[0].job_id.partition('_')[0]}"} if self.at_once else extra

    def _states(self) -> dict[str, str] | None:
        """Each of the user's jobs' states, or None if Slurm does not answer. Unlike sacct, squeue is at every site."""
        which = "--array", "--all", "--states=all", "--user", getpass.getuser()
        listed = ask("squeue", *self.site, *which, "--noheader", "--format=%i %T")
        return None if listed is None else dict(re.findall(r"^(\S+) (\S+)$", listed, re.MULTILINE))

    def _adopt(self, jobs: list[Job]) -> None:
        while jobs:
            if (states := self._states()) is None:
                raise UserError("squeue does not say whether the earlier jobs have ended; try again when it answers")
            ids = {job: job.receipt("slurm").read_text() for job in jobs}
            for job in (job for job in jobs if states.get(ids[job]) not in {*ENDED, "COMPLETING"}):
                self.running[job] = submitit.SlurmJob(self.executor.folder, ids[job])
                say(f"waiting for {job.run_dir}, which is job {ids[job]}")
            if jobs := [job for job in jobs if states.get(ids[job]) == "COMPLETING"]:  # cancelled, and still saving
                say(f"waiting for {len(jobs)} stopped jobs to end")
                time.sleep(POLL_SECONDS)

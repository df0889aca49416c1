"""Runs a launch's jobs as a Slurm array, through submitit."""

import os
import shutil
import signal
import time
from contextlib import suppress
from typing import Any

import submitit

from utils.errors import UserError
from utils.launch.jobs import Job

STOPPED = {code for stop in (signal.SIGTERM, signal.SIGUSR2) for code in (128 + stop, -stop)}
GRACE_SECONDS = 120


class Requeueable:
    """One run. Before a time-out and on preemption, submitit calls `checkpoint` from its signal handler."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pid: int | None = None

    def __call__(self) -> None:
        process = self.job.start()
        self.pid = process.pid
        try:
            # Not `process.wait`, whose lock the handler would wait on for ever.
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.pid = None
        finally:
            self._stop_script()
        if code in STOPPED:
            # Slurm's signal reached the script first. Ending now would count as complete, and so not requeue.
            time.sleep(GRACE_SECONDS)
        if code:
            raise RuntimeError(f"the script ended with {code}; see {self.job.log}")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        self._stop_script()
        return submitit.helpers.DelayedSubmission(Requeueable(self.job))

    def _stop_script(self) -> None:
        if self.pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGTERM)
                os.waitpid(self.pid, 0)
            self.pid = None


def run_on_slurm(jobs: list[Job], options: Any) -> list[Job]:
    """Submit, wait, and return those that failed. Ctrl-C cancels the jobs; a lost connection leaves them running."""
    cluster = options.executor or "slurm"
    if cluster == "slurm" and not shutil.which("sbatch"):
        raise UserError("--slurm needs the command sbatch; run this on the cluster's login node")
    minutes = options.time or 240
    executor = submitit.AutoExecutor(options.out / "slurm", cluster, **{f"{cluster}_max_num_timeout": 1000})
    executor.update_parameters(
        name=options.script.stem,
        timeout_min=minutes,
        gpus_per_node=options.gpus or None,
        cpus_per_task=options.cpus or 1,
        mem_gb=options.memory,
        slurm_partition=options.partition,
        slurm_array_parallelism=options.jobs,
        slurm_signal_delay_s=min(GRACE_SECONDS, 20 * minutes),
        slurm_additional_parameters={"requeue": True},
    )
    try:
        submitted = executor.submit_array([Requeueable(job) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {error}") from error
    pending, failed = dict(zip(jobs, submitted, strict=True)), []
    print(f"submitted {', '.join(handle.job_id for handle in submitted)}; Slurm's own logs are in {executor.folder}")
    try:
        while pending:
            time.sleep(1)
            for job in [job for job, handle in pending.items() if handle.done()]:
                handle = pending.pop(job)
                if not job.finished or handle.exception():
                    failed.append(job)
                print(f"{'failed' if job in failed else 'finished'} {job.run_dir}; {len(pending)} to go")
    except KeyboardInterrupt:
        for handle in pending.values():
            handle.cancel(check=False)
        print("cancelled: the runs save as they stop, and the same command continues them")
        raise
    return failed

"""Run a script on a grid of envs, seeds and flags, on this machine or on Slurm.

    rl-launch my_td3.py --env-ids Hopper-v4 --seeds 1 2 3 --grid tau=0.005,0.02 --out runs/tau -- --gamma 0.98

What follows -- goes to the script. The same command again skips finished runs and resumes the others.
"""

import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from envs.machine import usable_cores
from utils import folder
from utils.commands import Parser, positive
from utils.errors import UserError, plain_errors, require_extra
from utils.launch.jobs import Job, plan
from utils.run.console import unbreakable_output
from utils.run.signals import StopSignals


def parse(argv: Sequence[str]) -> tuple[Any, list[str]]:
    """The launcher's own options, and the script's flags."""
    parser = Parser("rl-launch", __doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("--env-ids", nargs="+", default=[], metavar="ID", help="by default the script's own env")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], metavar="SEED")
    parser.add_argument("--grid", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help="cross a flag too")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="holds the runs and their logs")
    parser.add_argument(
        "--jobs", type=positive, metavar="N", help="runs at once; by default one a core, or all on Slurm"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and change nothing")
    cluster = parser.add_argument_group("Slurm")
    cluster.add_argument("--slurm", action="store_true", help="submit a job array, and wait for it")
    cluster.add_argument("--partition", metavar="NAME")
    cluster.add_argument("--time", type=positive, metavar="MINUTES", help="before a job saves and requeues (240)")
    cluster.add_argument("--gpus", type=int, metavar="N", help="for each run (0)")
    cluster.add_argument("--cpus", type=positive, metavar="N", help="for each run (1)")
    cluster.add_argument("--memory", "--mem", type=positive, metavar="GB", help="for each run (the cluster's default)")
    cluster.add_argument("--executor", choices=["slurm", "local"], help="local tries submitit without a cluster")
    split = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_args(argv[:split])
    if unknown:
        parser.error(f"unknown option {unknown[0]}; the script's own flags go after --")
    for name in ("partition", "time", "gpus", "cpus", "memory", "executor"):
        if getattr(options, name) is not None and not options.slurm:
            parser.error(f"--{name} needs --slurm")
    return options, list(argv[split + 1 :])


def run_locally(jobs: list[Job], at_once: int | None) -> list[Job]:
    """Returns those that failed. A stop signal makes the runs save, and a second Ctrl-C kills them."""
    cores = usable_cores()
    slots = at_once or len(cores)
    # XLA's rounding depends on the number of cores, so every run gets the same number, however few runs are left.
    free = [cores[slot % len(cores) :: slots][: max(len(cores) // slots, 1)] for slot in range(slots)]
    waiting, failed = deque(jobs), []
    running: dict[Job, tuple[subprocess.Popen[Any], list[int]]] = {}
    with StopSignals() as signals, tqdm(total=len(jobs), unit="run", disable=None, dynamic_ncols=True) as bar:
        try:
            while (waiting or running) and not signals.received:
                while waiting and free:
                    job, share = waiting.popleft(), free.pop()
                    # In a session of its own, it gets our one SIGTERM, and not the terminal's Ctrl-C as well.
                    running[job] = job.start(share, start_new_session=True), share
                    bar.write(f"started {job.run_dir}")
                time.sleep(0.2)
                for job in [job for job, (process, _) in running.items() if process.poll() is not None]:
                    process, share = running.pop(job)
                    free.append(share)
                    if process.returncode or not job.finished:
                        failed.append(job)
                    bar.write(f"{'failed' if job in failed else 'finished'} {job.run_dir}")
                    bar.update()
                if not bar.disable:
                    news = (job.latest_news() for job in running)
                    bar.set_postfix_str("; ".join(line.partition(",")[0] for line in news if line.startswith("step ")))
            for process, _ in running.values():
                process.terminate()
            for process, _ in running.values():
                process.wait()
        finally:
            for process, _ in running.values():
                process.kill()  # does nothing to one that has ended
                process.wait()
    if signals.received:
        print(f"{signal.Signals(signals.received).name}: the runs are saved; the same command continues them")
        raise SystemExit(128 + signals.received)
    return failed


@plain_errors()
def main() -> None:
    options, flags = parse(sys.argv[1:])
    try:
        source = options.script.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the script {options.script}: {error.strerror}") from error
    jobs = plan(options.script, source, options.out, options.env_ids, options.seeds, options.grid, flags)
    unfinished = [job for job in jobs if not job.finished]
    if options.dry_run:
        for job in unfinished:
            print(shlex.join([sys.executable, *job.command]))
        return
    if options.slurm:
        require_extra("experiments", "submitit")

    for snapshot in {job.snapshot for job in unfinished}:
        with folder.writing(snapshot, "choose another --out"):
            snapshot.parent.mkdir(parents=True, exist_ok=True)
        folder.write_bytes(snapshot, source)
    with unbreakable_output():
        print(f"{len(jobs)} runs, of which {len(jobs) - len(unfinished)} are finished")
        failed = []
        if unfinished and options.slurm:
            from utils.launch.slurm import run_on_slurm

            failed = run_on_slurm(unfinished, options)
        elif unfinished:
            failed = run_locally(unfinished, options.jobs)

        for job in failed:
            print(f"{job.log}: {job.latest_news()}")
        if failed:
            raise UserError(f"{len(failed)} of {len(jobs)} runs failed; their logs are listed above")
        print(
            f"all finished; next: {shlex.join(['rl-report', str(options.out), '--out', str(options.out / 'report')])}"
        )

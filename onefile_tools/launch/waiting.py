"""Waits for jobs, wherever they run, and stops them when the launcher is told to stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from tqdm import tqdm

from onefile_tools.launch.jobs import Job, say
from onefile_tools.launch.local import Local
from utils.errors import UserError
from utils.run.signals import StopSignals

if TYPE_CHECKING:  # submitit is an extra
    from onefile_tools.launch.slurm import Slurm
Pool: TypeAlias = "Local | Slurm"


@contextmanager
def watching(pool: Pool) -> Iterator[Iterator[dict[Job, bool]]]:
    """Gives the pool's polls, without end. A signal or an error stops the pool."""

    def polls() -> Iterator[dict[Job, bool]]:
        while not signals.received:
            yield pool.poll()
        raise SystemExit(128 + signals.received)

    with StopSignals() as signals:
        try:
            yield polls()
        except BaseException:
            was_busy, fate = bool(pool.running), pool.stop(signals.received)
            if was_busy:
                say(f"{signals.received.name if signals.received else 'stopping'}: {fate}")
            raise


def run_all(pool: Pool, jobs: list[Job]) -> None:
    """Run those that are not finished. If any fails, the rest go on, and then this raises."""
    left, failed = dict.fromkeys(job for job in jobs if not job.finished), []
    say(f"{len(jobs)} runs, of which {len(jobs) - len(left)} are finished")
    with watching(pool) as polls, tqdm(total=len(left), unit="run", disable=None, dynamic_ncols=True) as bar:
        pool.submit(list(left))
        while left:
            for job, succeeded in next(polls).items():
                if job not in left:  # a trial that was stopped early
                    continue
                del left[job]
                failed += [job] * (not succeeded)
                say(f"{'finished' if succeeded else 'failed'} {job.run_dir}")
                bar.update()
            if not bar.disable:
                news = (job.latest_news() for job in list(left)[: pool.slots])
                bar.set_postfix_str("; ".join(line.partition(",")[0] for line in news if line.startswith("step ")))
    for job in failed:
        say(f"{job.log}: {job.latest_news()}")
    if failed:
        raise UserError(f"{len(failed)} of {len(jobs)} runs failed; their logs are listed above")

"""Measures what docs/results.md publishes, and writes that page and its figure. Run it on a quiet Linux machine.

What is measured already is skipped, so the same command goes on after a stop. With no names, it runs all.
"""

import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from queue import SimpleQueue

import psutil
import tyro

from benchmarks import page, store
from benchmarks.measure import ROOT
from benchmarks.plan import JOBS, PEERS
from utils.errors import UserError
from utils.machine import usable_cores


def chosen(names: tuple[str, ...]) -> list[str]:
    def matches(job: str, name: str) -> bool:
        return fnmatch(job, name) or fnmatch(job, f"{name}/*")

    for name in names:
        if not any(matches(job, name) for job in JOBS):
            parts = ", ".join(dict.fromkeys(job.partition("/")[0] for job in JOBS))
            raise SystemExit(f"error: there is no measurement {name}; the parts are {parts}")
    if not names:
        return [job for job in JOBS if not JOBS[job].needs_gpu]
    return [job for job in JOBS if any(matches(job, name) for name in names)]


def output_of(command: str) -> str:
    return subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()


def machine(with_gpu: bool) -> str:
    facts = dict(re.findall(r"^\s*([^:\n]+): +(.*)", output_of("lscpu"), re.MULTILINE))
    cpu = f"{facts['Model name']}, family {facts.get('CPU family')}"
    return f"{output_of('nvidia-smi --query-gpu=name --format=csv,noheader')}, {cpu}" if with_gpu else cpu


def measure(name: str, cores: list[int], peers: Path, raw: Path) -> bool:
    job, edits = JOBS[name], output_of("git status --porcelain -uno -- *.py")
    commit = output_of("git rev-parse --short HEAD") + (", edited" if edits else "")
    peer = peers.absolute() / job.peer
    command: list = [word.replace("{peer}", str(peer)) for word in shlex.split(job.command)]
    is_imported = job.command.startswith("{peer}/") or "{peer}" not in job.command
    home = peer if job.peer and is_imported else ROOT
    if command[0] != "-m":
        command[0] = ROOT / command[0]
    try:
        if job.peer and not peer.is_dir():
            raise UserError(f"{peer} is missing; {PEERS[job.peer]}")
        if len(cores) < job.cores:
            raise UserError(f"it needs {job.cores} cores")
        about = {"name": name, "command": job.command, "commit": commit, "cpu": machine(job.needs_gpu)}
        numbers = job.measure(command, cores[: job.cores], home)
    except (UserError, OSError) as error:
        print(f"error: {name}: {error}", file=sys.stderr)
        return False
    summary = {key: value for key, value in numbers.items() if key != "curve"}
    store.add(raw, about | (numbers if job.keeps_curve else summary))
    print(name, store.rounded(summary), flush=True)
    return True


def measure_all(names: list[str], peers: Path, raw: Path) -> bool:
    """A run on each core, and then the timings, one at a time."""
    free: SimpleQueue[int] = SimpleQueue()
    for core in (cores := list(usable_cores())):
        free.put(core)

    def on_a_free_core(name: str) -> bool:
        core = free.get()
        try:
            return measure(name, [core], peers, raw)
        finally:
            free.put(core)

    pool = ThreadPoolExecutor(len(cores))
    try:
        done = list(pool.map(on_a_free_core, [name for name in names if not JOBS[name].alone]))
    except KeyboardInterrupt:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in psutil.Process().children():
            child.kill()
        raise
    return all(done + [measure(name, cores, peers, raw) for name in names if JOBS[name].alone])


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    again: bool = False,
    page_only: bool = False,
    peers: Path = ROOT / "runs/peers",
    raw: Path = store.RAW,
    docs: Path = ROOT / "docs",
) -> None:
    """
    Args:
        names: such as `fast`, `fast/Hopper-v4` or `'*/51'`; `gpu` runs only if it is named
        again: measure anew what is measured already
        page_only: measure nothing
        peers: has a folder for each peer that is not installed with the project
        raw: the raw numbers
        docs: where the page and its figure go
    """
    known = {} if again else store.read(raw)
    due = [name for name in chosen(names) if known.get(name, {}).get("command") != JOBS[name].command]
    try:
        succeeded = page_only or measure_all(due, peers, raw)
    except KeyboardInterrupt:
        raise SystemExit("stopped; the same command goes on") from None
    page.write(store.read(raw), docs)
    raise SystemExit(not succeeded)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

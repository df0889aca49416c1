"""What this process may use of its machine."""

import math
import os
import platform
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> list[int]:
    """The cores that this process may run on, and no more of them than a container or Slurm grants."""
    cores = _allowed_cores()
    quotas = [*_cgroup_numbers("cpu", "cpu.max"), *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    granted = [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    count = min(len(cores), *granted, _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or len(cores))
    # A quota names no cores. If every job on a node took the first ones, they would all be pinned to the same.
    return sorted(random.Random(f"{platform.node()} {os.getpid()}").sample(cores, count))


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        asked = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True)
        listed = "" if asked.returncode else asked.stdout.decode()
    return (listed or "").replace(",", " ").split()


def limit_threads() -> None:
    """XLA counts the cores that it may run on, and knows no quota. Call this before JAX's first computation."""
    import jax  # the tools use this module too, and start sooner without

    if len(usable_cores()) < len(_allowed_cores()):
        os.environ.setdefault("NPROC", str(len(usable_cores())))
    if len(usable_cores()) == 1:  # nothing could run beside an update, so handing it to a thread only costs
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def reservable_memory() -> int:
    """The largest array that this process may allocate, in bytes: the machine's memory, or less under ulimit."""
    kinds = (psutil.RLIMIT_AS, psutil.RLIMIT_DATA) if hasattr(psutil, "RLIMIT_AS") else ()
    limits = [psutil.virtual_memory().total, *(psutil.Process().rlimit(kind)[0] for kind in kinds)]
    return min(limit for limit in limits if limit > 0)


def usable_memory() -> int:
    """The most bytes that it may also write to, which is what a container and Slurm count."""
    groups = [*_cgroup_numbers("memory", "memory.max"), *_cgroup_numbers("memory", "memory.limit_in_bytes")]
    slurm = 2**20 * (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * (_slurm("CPUS_ON_NODE") or 1))
    return min(reservable_memory(), *(limit for (limit,) in groups), slurm or sys.maxsize)


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def _allowed_cores() -> list[int]:
    process = psutil.Process()
    return process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(psutil.cpu_count() or 1))


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _cgroup_numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and each above it, of either version."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for level in (CGROUPS / controllers / level for level in (group, *group.parents)):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield [int(word) for name in names for word in (level / name).read_text().split()]

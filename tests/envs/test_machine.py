"""A container's and Slurm's limits count, and what cannot fit is refused before it is built."""

import os
import re
import resource
from pathlib import Path

import pytest
from driving import O2O, PPO, SAC, SHORT, TD3, refusal, run

from utils import machine


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 3e9, "job/step/memory.max": "max", "job/cpu.max": "50000 100000"}),
        ("0::/not/mounted", {"memory.max": 3e9, "cpu.max": "100000 100000"}),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job",
            {"memory/job/memory.limit_in_bytes": 3e9, "cpu,cpuacct/cpu.cfs_quota_us": -1}
            | {
                f"cpu,cpuacct/{name}": 1e5
                for name in ("job/cpu.cfs_quota_us", "job/cpu.cfs_period_us", "cpu.cfs_period_us")
            },
        ),
    ],
)
def test_the_limits_of_a_control_group_or_one_above_it(membership, files, monkeypatch):
    for name, value in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(value if isinstance(value, str) else f"{value:.0f}\n")
    monkeypatch.setattr(machine, "CGROUPS", Path())
    monkeypatch.setattr(machine, "MEMBERSHIP", Path("membership"))
    assert (machine.usable_memory(), len(machine.usable_cores())) == (3e9, 1)


@pytest.mark.parametrize("memory", [{"MEM_PER_NODE": "2048"}, {"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "2"}])
def test_the_limits_of_a_slurm_job(memory, monkeypatch):
    for name, value in (memory | {"CPUS_PER_TASK": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (machine.usable_memory(), len(machine.usable_cores())) == (2**31, 1)
    assert set(machine.usable_cores()) <= os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (TD3, "--batch-size 1e9"),
        (TD3, "--hidden-sizes 1e5 1e5"),
        (TD3, "--num-envs 1e7 --total-timesteps 1e8"),
        (TD3, "--workers 10000 --num-envs 10000 --total-timesteps 1e8"),
        (SAC, "--batch-size 1e10"),
        (O2O, "--hidden-dims 1e6 1e6"),
        (PPO, "--num-steps 1e10 --total-timesteps 1e11"),
    ],
)
def test_what_cannot_fit_is_refused_by_its_flag(script, flags):
    assert re.search(f"GB of memory.*lower .*{flags.split()[0]}", refusal(script, SHORT[script], flags))
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_cap_on_the_process_counts():
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)

    assert "may use 3.0 GB" in run(PPO, "--num-envs 1e7 --total-timesteps 1e9", code=1, preexec_fn=cap)

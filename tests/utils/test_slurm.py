"""The real submitit, with shell scripts standing in for Slurm's commands. No job runs."""

import os
from pathlib import Path

import pytest
from driving import call, refusal

from onefile_tools.launch import slurm

COMMANDS = {
    "sbatch": 'cat "$1" >> submitted; env > inherited; echo Submitted batch job 7',
    # Each call takes one line of the file "states", and the last line stays.
    "scontrol": "echo 'MaxArraySize            = 300'",
    "squeue": """
        echo "$@" > asked
        state=$(head -1 states); [ $(wc -l < states) = 1 ] || sed -i 1d states
        [ $state != unreachable ] || exit 1
        run=$(echo out/tiny-*)/run__seed1
        [ $state != COMPLETED ] || { mkdir -p $run; touch $run/results.json; }
        [ $state = forgotten ] || echo 7 $state
    """,
    "srun": "",
    "scancel": "",
}
LAUNCH = "onefile_tools.launch", "tiny.py --out out --slurm"


@pytest.fixture(autouse=True)
def cluster(monkeypatch, in_an_empty_folder):
    Path("bin").mkdir()
    for name, body in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("tiny.py").touch()
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    monkeypatch.setattr(slurm, "PATIENCE_SECONDS", 1.5)


def squeue_says(states):
    Path("states").write_text("\n".join(states.split()) + "\n")


@pytest.mark.parametrize("meanwhile", ["SUSPENDED " * 3, "unreachable " * 3, "RUNNING PREEMPTED PENDING"])
def test_a_job_that_may_still_run_is_waited_for(meanwhile, capsys):
    squeue_says(f"{meanwhile} COMPLETED")
    call(*LAUNCH)
    assert "all finished" in capsys.readouterr().out


@pytest.mark.parametrize("last", ["PREEMPTED", "OUT_OF_MEMORY", "forgotten"])
def test_a_job_that_ended_without_a_word_is_a_failure(last, capsys):
    squeue_says(last)
    assert "1 of 1 runs failed" in refusal(*LAUNCH)
    assert f"job 7 is {last.replace('forgotten', 'gone')}" in capsys.readouterr().out


@pytest.mark.parametrize(("state", "submissions"), [("PENDING", 1), ("CANCELLED", 2), ("COMPLETING CANCELLED", 2)])
def test_a_relaunch_submits_only_what_is_not_queued(state, submissions):
    squeue_says("forgotten")
    refusal(*LAUNCH)
    squeue_says(f"{state} COMPLETED")
    call(*LAUNCH)
    assert Path("submitted").read_text().count("#!/bin/bash") == submissions


def test_options_reach_sbatch_and_an_outer_allocation_does_not(monkeypatch):
    own = {"SLURM_CONF": "/site/slurm.conf", "SBATCH_RESERVATION": "lab", "SBATCH_PARTITION": "untyped"}
    for name in ("ACCOUNT", "TIMELIMIT", "MEM_PER_CPU", "OUTPUT", "NO_REQUEUE"):
        monkeypatch.setenv(f"SBATCH_{name}", "overruled")
    for name, value in (own | dict.fromkeys(("SLURM_JOB_ID", "SLURM_CPU_BIND", "SRUN_CPUS_PER_TASK"), "1")).items():
        monkeypatch.setenv(name, value)
    squeue_says("COMPLETED")
    flags = (
        "--time 9 --memory 2 --cpus 4 --account lab --qos long --constraint a100|h100 --gres gpu:1 --sbatch exclusive"
    )
    call(*LAUNCH, flags, "--sbatch mail-type=END")
    lines = Path("submitted").read_text().splitlines()
    wanted = "cpus-per-task=4 account=lab qos=long constraint='a100|h100' gres=gpu:1 exclusive mail-type=END"
    assert {f"#SBATCH --{option}" for option in wanted.split()} <= set(lines)
    assert "--ntasks=1 --nodes=1 --cpus-per-task=4" in next(line for line in lines if line.startswith("srun"))
    inherited = [
        line for line in Path("inherited").read_text().splitlines() if line.startswith(("SLURM", "SRUN", "SBA"))
    ]
    assert dict(line.split("=") for line in inherited) == own


@pytest.mark.parametrize(("flags", "at_once"), [("", 300), ("--jobs 5", 5)])
def test_more_jobs_than_an_array_may_have_go_in_several(flags, at_once):
    Path("bin/sbatch").write_text('#!/bin/sh\ncat "$1" >> submitted; echo Submitted batch job $(wc -l < submitted)\n')
    squeue_says("forgotten")
    assert "302 of 302" in refusal(*LAUNCH, flags, "--sbatch clusters=far --seeds", *map(str, range(302)))
    first, second = Path("submitted").read_text().split("#!/bin/bash")[1:]
    assert f"--array=0-299%{at_once}\n" in first and "--array=0-1%2\n" in second
    assert ("--dependency=afterany:" in second) == bool(flags) and "--clusters=far" in Path("asked").read_text()


def test_a_line_break_cannot_add_a_command_to_the_job():
    assert "long options" in refusal(*LAUNCH, ["--account", "lab\ntouch x"]) and not Path("submitted").exists()

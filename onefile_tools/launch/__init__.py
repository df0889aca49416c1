"""Run a script on a grid of envs, seeds and flags, or tune its flags, on this machine or on Slurm.

    rl-launch my_td3.py --env-ids Hopper-v4 --seeds 1 2 3 --grid tau=0.005,0.02 --out runs/tau -- --gamma 0.98
    rl-launch --sweep sweeps/td3.yaml --trials 30

What follows -- goes to the script. The same command again skips finished runs and resumes the others.
"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onefile_tools.commands import Parser, positive, script_at
from onefile_tools.launch.jobs import keep_snapshots, plan, say
from onefile_tools.launch.local import Local
from onefile_tools.launch.waiting import Pool, run_all
from utils.errors import UserError, importing_extra, plain_errors
from utils.ranges import flag
from utils.run.console import unbreakable_output

PASSED_ON = ("account", "qos", "constraint", "gres")
ONLY_WITH = {
    "slurm": ("partition", "time", "gpus", "cpus", "memory", "executor", "sbatch", *PASSED_ON),
    "sweep": ("trials", "no_pruning"),
}


def parse(argv: Sequence[str]) -> tuple[Any, list[str]]:
    """The launcher's own options, and the script's flags."""
    parser = Parser("rl-launch", __doc__)
    parser.add_argument("script", type=Path, nargs="?", help="for a sweep, by default its program")
    parser.add_argument("--env-ids", nargs="+", default=[], metavar="ID", help="by default the script's own env")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="SEED", help="by default 1")
    parser.add_argument("--grid", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help="cross a flag too")
    parser.add_argument("--out", type=Path, metavar="DIR", help="holds the runs and their logs")
    parser.add_argument("--jobs", type=positive, metavar="N", help="at once; one a core, or on Slurm all, or 8 trials")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and change nothing")
    tuning = parser.add_argument_group("tuning")
    tuning.add_argument("--sweep", type=Path, metavar="FILE", help="a wandb sweep file; --out is by default runs/FILE")
    tuning.add_argument("--trials", type=positive, metavar="N", help="in all; by default its run_cap, or a whole grid")
    tuning.add_argument("--no-pruning", action="store_true", help="let every trial finish, however badly it starts")
    cluster = parser.add_argument_group("Slurm")
    cluster.add_argument("--slurm", action="store_true", help="submit a job array, and wait for it")
    cluster.add_argument("--partition", metavar="NAME")
    cluster.add_argument("--time", type=positive, metavar="MINUTES", help="before a job saves and requeues (240)")
    cluster.add_argument("--gpus", type=int, metavar="N", help="for each run (0)")
    cluster.add_argument("--cpus", type=positive, metavar="N", help="for each run (1)")
    cluster.add_argument("--memory", "--mem", type=positive, metavar="GB", help="for each run (the cluster's default)")
    for name in PASSED_ON:
        cluster.add_argument(f"--{name}", help="as for sbatch")
    cluster.add_argument("--sbatch", action="append", default=[], metavar="OPTION=VALUE", help="any other of sbatch's")
    cluster.add_argument("--executor", choices=["slurm", "local"], help="local tries submitit without a cluster")
    split = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_args(argv[:split])
    if unknown:
        parser.error(f"unknown option {unknown[0]}; the script's own flags go after --")
    for needed, names in ONLY_WITH.items():
        for name in (name for name in names if getattr(options, name) and not getattr(options, needed)):
            parser.error(f"{flag(name)} needs --{needed}")
    if options.sweep:
        for name in (name for name in ("env_ids", "seeds", "grid", "dry_run") if getattr(options, name)):
            parser.error(f"{flag(name)} does not go with --sweep, whose file names the env, the seeds and the flags")
        options.out = options.out or Path("runs", options.sweep.stem)
    elif not (options.script and options.out):
        parser.error("give a script and --out DIR, or --sweep FILE")
    return options, list(argv[split + 1 :])


def make_pool(options: Any) -> Pool:
    if not options.slurm:
        return Local(options.jobs)
    with importing_extra("experiments"):
        from onefile_tools.launch.slurm import Slurm
    return Slurm(options, [f"{name}={value}" for name in PASSED_ON if (value := getattr(options, name))])


def launch_grid(options: Any, flags: list[str]) -> None:
    options.script = script_at(options.script)
    source = options.script.read_bytes()
    jobs = plan(options.script, source, options.out, options.env_ids, options.seeds or [1], options.grid, flags)
    unfinished = [job for job in jobs if not job.finished]
    if options.dry_run:
        for job in unfinished:
            say(shlex.join([sys.executable, *job.command]))
        return
    pool = make_pool(options)
    keep_snapshots({job.snapshot for job in unfinished}, source)
    run_all(pool, jobs)
    say(f"all finished; next: {shlex.join(['rl-report', str(options.out), '--out', str(options.out / 'report')])}")


def launch_sweep(options: Any, flags: list[str]) -> None:
    with importing_extra("experiments"):
        from onefile_tools.launch.sweep_file import read_sweep
        from onefile_tools.launch.tuning import tune

    sweep = read_sweep(options.sweep, flags)
    if not (options.script or sweep.program):
        raise UserError(f"{options.sweep} names no program; add one, or give the script before --sweep")
    options.script = options.script or Path(str(sweep.program))
    tune(sweep, script_at(options.script), options.out, make_pool(options), options.trials, not options.no_pruning)


@plain_errors()
def main() -> None:
    options, flags = parse(sys.argv[1:])
    with unbreakable_output():
        (launch_sweep if options.sweep else launch_grid)(options, flags)

"""Check that a script still learns correctly, on tiny envs whose true values are known.

    rl-check my_td3.py

The script needs Box actions, --env-id, --total-timesteps and --gamma, and must log to TensorBoard. Flags after --
go to the script. The exit is 0 if all probes pass, 1 if one fails, and 2 if the script could not be run.
"""

import queue
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onefile_tools.check.diagnosis import GAMMA, PROBES, WARM_UP, Observed, Row, diagnose
from onefile_tools.commands import Parser, last_line, positive, script_at, shared_compilations, start_script
from utils.errors import UserError, one_line
from utils.events import read_curve
from utils.machine import usable_cores

NEEDED = ("--env-id", "--total-timesteps", "--gamma")
VALUE_TAGS = ("charts/mean_value", "losses/qf1_values")

# Each is passed if the script's --help has it. They make a run short, and leave values in the env's own units.
SHORT_AND_PLAIN = {
    "--gamma": GAMMA,
    "--learning-starts": WARM_UP,
    "--batch-size": 64,
    "--buffer-size": 10_000,
    "--learning-rate": 1e-3,
    "--tau": 0.05,
    "--action-penalty": 1e-3,  # at this step size, a sound actor's tanh can go flat before its critic has learnt
    "--eval-episodes": 20,
    "--ent-coef": 0,
    "--alpha": 1e-6,
    "--no-autotune": None,
    "--no-normalize-reward": None,
}
ON_POLICY = {"--num-envs": 4, "--num-steps": 32, "--num-minibatches": 4, "--learning-rate": 3e-3, "--batch-size": 128}


class Trainer:
    """Runs the script, each time in a new empty folder and on a core of its own."""

    def __init__(self, script: Path, seconds: int) -> None:
        self.script, self.seconds = script_at(script).absolute(), seconds
        self.variables = shared_compilations()
        self.free_cores: queue.Queue[int] = queue.Queue()
        for core in usable_cores():
            self.free_cores.put(core)

    def run(self, flags: list[Any], scratch: str) -> tuple[int, str]:
        core = self.free_cores.get()
        output: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        process = start_script([self.script, *flags], Path.cwd(), [core], self.variables, cwd=scratch, **output)
        try:
            printed = process.communicate(timeout=self.seconds)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            raise UserError(f"{self.script.name} did not end in {self.seconds} seconds; see --timeout") from None
        finally:
            self.free_cores.put(core)
        return process.returncode, printed

    def known_flags(self) -> set[str]:
        with tempfile.TemporaryDirectory() as scratch:
            code, printed = self.run(["--help"], scratch)
        if code:
            raise self.failure(printed)
        # A flag's entry begins its line; one that only a description mentions does not count.
        entries = re.findall(r"^[\s│]{0,4}-.*", re.sub(r"\x1b\[[\d;]*m", "", printed), re.MULTILINE)
        names = {name for entry in entries for name in re.findall(r"--[\w-]+", re.split(r"(?<=\S)\s{2,}", entry)[0])}
        if missing := [name for name in NEEDED if name not in names]:
            raise UserError(f"{self.script.name} --help does not list {', '.join(missing)}")
        return names

    def observe(self, probe: str, flags: list[Any]) -> Observed:
        with tempfile.TemporaryDirectory() as scratch:
            code, printed = self.run(["--env-id", f"onefile_envs:Probe{probe}-v0", *flags], scratch)
            blew_up = bool(code and re.match(r"error: .*\b(nan|inf)\b", last_line(printed), re.IGNORECASE))
            if code and not blew_up:
                raise self.failure(printed)
            log = next(Path(scratch).rglob("events.out.tfevents.*"), None)
            if log is None:
                raise UserError(f"{self.script.name} wrote no TensorBoard log under its working folder")
            values = max((read_curve(log.parent, tag) for tag in VALUE_TAGS), key=lambda curve: len(curve.steps))
            returns, greedy = (read_curve(log.parent, tag) for tag in ("charts/episodic_return", "eval/mean_return"))
            return Observed(values, returns, greedy, last_line(printed) if blew_up else "")

    def failure(self, printed: str) -> UserError:
        if "Traceback" in printed:
            print(printed[printed.index("Traceback") :], file=sys.stderr)
        return UserError(f"{self.script.name} could not be run: {last_line(printed).removeprefix('error: ')}")


def check(script: Path, seed: int = 1, steps: int = 0, timeout: int = 600, further: tuple[str, ...] = ()) -> list[Row]:
    trainer = Trainer(script, timeout)
    known = trainer.known_flags()
    on_policy = "--num-steps" in known and "--learning-starts" not in known
    wanted = SHORT_AND_PLAIN | (ON_POLICY if on_policy else {})
    wanted |= {"--seed": seed, "--total-timesteps": steps or (12_800 if on_policy else 1800)}
    flags = [word for name, value in wanted.items() if name in known for word in (name, value) if word is not None]
    print("with the flags", *flags, *further, flush=True)
    with ThreadPoolExecutor(len(usable_cores())) as pool:
        seen = pool.map(lambda probe: trainer.observe(probe, [*flags, *further]), PROBES)
        rows = diagnose(dict(zip(PROBES, seen, strict=True)), has_warm_up="--learning-starts" in known)
    if all(row.verdict == "n/a" for row in rows):
        raise UserError(f"{script.name} logs neither charts/episodic_return nor {' nor '.join(VALUE_TAGS)}")
    return rows


def main() -> None:
    parser = Parser("rl-check", __doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=positive, default=0, help="for each probe, if the script learns slowly")
    parser.add_argument("--timeout", type=positive, default=600, metavar="SECONDS", help="for each probe (600)")
    argv = sys.argv[1:]
    split = argv.index("--") if "--" in argv else len(argv)
    try:
        options = parser.parse_args(argv[:split])
        print(f"training {options.script} on {len(PROBES)} probes", flush=True)
        rows = check(**vars(options), further=tuple(argv[split + 1 :]))
    except UserError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    print(f"{'probe':34}{'expected':>15}{'seen':>9}  verdict")
    for row in rows:
        seen = "-" if row.seen is None else f"{row.seen:.2f}"
        expected = f"{row.expected:.2f} ± {row.tolerance:.2f}"
        print(f"{row.name:34}{expected:>15}{seen:>9}  {row.verdict}{': ' * bool(row.cause)}{row.cause}")
    raise SystemExit(int(any(row.verdict == "FAIL" for row in rows)))

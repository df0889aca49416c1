import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from planted_bugs import BUGS, plant

from onefile_tools.check.diagnosis import PROBES, Observed, diagnose, likely_fault
from utils.events import Curve

SMALL = "--", "--hidden-sizes", "64", "64"


def rl_check(script, *flags):
    result = subprocess.run(
        [sys.executable, "-m", "onefile_tools.check", script, *flags], capture_output=True, text=True
    )
    return result.returncode, result.stdout + result.stderr


@pytest.mark.slow
def test_a_broken_copy_fails_with_the_cause():
    code, output = rl_check(plant(BUGS["time limit as terminal"], Path()), *SMALL)
    assert code == 1 and "FAIL: a time limit is treated as terminal" in output, output
    assert not Path("runs").exists() and "--gamma 0.8" in output


@pytest.mark.slow
def test_a_script_that_cannot_be_run_gives_its_error():
    Path("broken.py").write_text("import nothing_of_the_kind")
    Path("other.py").write_text("print('--env-id ID')")
    flags = "print('--env-id', '--total-timesteps', '--gamma', sep='\\n')"
    Path("refuses.py").write_text(f"import sys\n{flags} if '--help' in sys.argv else sys.exit('error: needs a Tuple')")
    errors = {"broken.py": "nothing_of_the_kind", "other.py": "does not list --total", "absent.py": "no script"}
    for script, said in (errors | {"refuses.py": "could not be run: needs a Tuple"}).items():
        code, output = rl_check(script)
        assert code == 2 and said in output.splitlines()[-1], output


def test_every_bug_can_still_be_planted():
    assert len({plant(bug, Path()).read_text() for bug in BUGS.values()}) == len(BUGS)


@pytest.mark.parametrize(
    ("seen", "said"),
    [([1, 10, 0.45, 0.45], "about 0.90"), ([2, 10, 0.8, 0.8], "scaled by about 2"), ([1, 5, 9, -9], "no single known")],
)
def test_the_likely_fault(seen, said):
    assert said in likely_fault(np.array(seen))


def test_only_values_that_are_too_high_may_come_from_a_bonus():
    assert "entropy" in likely_fault(np.array([1, 5.46, 0.45, 0.45]))
    assert "entropy" not in likely_fault(np.array([1, 3.3, 0.35, 0.35]))


def test_a_probe_that_does_not_apply_is_never_passed():
    nothing, ones = Curve(*np.zeros((3, 0))), Curve(*np.ones((3, 5)))
    rows = diagnose(dict.fromkeys(PROBES, Observed(nothing, ones, nothing, "")), has_warm_up=False)
    assert [row.verdict for row in rows] == ["n/a"] * 5 + ["pass"] * 2

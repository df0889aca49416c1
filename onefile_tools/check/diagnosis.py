"""What a sound script shows on the probes of `envs.probes`, and which fault best explains anything else."""

import math
from typing import Any, NamedTuple

import numpy as np

from utils.events import Curve

GAMMA, WARM_UP = 0.8, 500
VALUE_PROBES = {  # each one's name in the table, and its tolerance
    "Terminal": ("value of a last step", 0.1),
    "TimeLimit": ("value across a time limit", 0.3),
    "Discount": ("value of a two-step episode", 0.15),
    "LastObservation": ("value of a cut-off step", 0.15),
}
PROBES = (*VALUE_PROBES, "Bounds", "Reach")


class Observed(NamedTuple):
    values: Curve
    returns: Curve
    greedy: Curve
    blow_up: str  # the script's own words, if it stopped at a NaN


class Row(NamedTuple):
    name: str
    expected: float
    tolerance: float
    seen: float | None
    verdict: str  # pass, FAIL or n/a
    cause: str


def true_values(gamma: float) -> np.ndarray:
    """The mean value over each value probe's states."""
    return np.array([1, 1 / (1 - gamma), gamma / 2, gamma / 2])


def likely_fault(seen: np.ndarray) -> str:
    """Each fault has its own fixed point on the four value probes. The nearest is the likely one."""
    g, endless = GAMMA, 1 / (1 - GAMMA)
    apparent = min(1 - 1 / max(seen[1], 1.2), 0.999)
    or_bonus = ", or an entropy or reward bonus is on: switch it off after --" * bool(apparent > g)
    faults: dict[str, Any] = {
        "the reward has the wrong sign": -true_values(g),
        "a time limit is treated as terminal; only `terminated` should stop the bootstrap": [1, 1, g / 2, 0],
        "a terminal step bootstraps; multiply by 1 - terminated": [endless, endless, g * endless, g * endless],
        "nothing bootstraps: the target networks never move, or the discount is 0": [1, 1, 0, 0],
        "the next observation is stale: it equals the observation": [1, endless, *[(1 - endless) / 2] * 2],
        "the next observation is the one after the reset, not the episode's last": [1, endless, g / 2, 0],
        "the loss broadcasts, as (batch, 1) against (batch,), or the critic sees a stale observation": [
            1,
            endless,
            0,
            0,
        ],
        f"the discount acts as about {apparent:.2f}, not as --gamma {g}{or_bonus}": true_values(apparent),
    }
    if abs(seen[0] - 1) > VALUE_PROBES["Terminal"][1]:
        faults[f"rewards are scaled by about {seen[0]:.2g}"] = seen[0] * true_values(g)
    misfits = {cause: np.abs(np.arcsinh(values) - np.arcsinh(seen)).sum() for cause, values in faults.items()}
    nearest = min(misfits, key=misfits.__getitem__)
    return nearest if misfits[nearest] < 0.6 else "the values fit no single known fault; check the critic's target"


def late_mean(curve: Curve) -> float | None:
    return float(curve.values[curve.steps >= 0.7 * curve.steps.max()].mean()) if len(curve.steps) else None


def judge(name: str, expected: float, tolerance: float, seen: float | None, cause: str, why_not: str) -> Row:
    if seen is None:
        return Row(name, expected, tolerance, None, "n/a", why_not)
    passes = abs(seen - expected) <= tolerance
    return Row(name, expected, tolerance, seen, "pass" if passes else "FAIL", "" if passes else cause)


def diagnose(observed: dict[str, Observed], has_warm_up: bool) -> list[Row]:
    values = [math.nan if observed[probe].blow_up else late_mean(observed[probe].values) for probe in VALUE_PROBES]
    seen = np.array(values, float)
    fault = likely_fault(seen) if np.isfinite(seen).all() else "the values diverge"
    rows = [
        judge(name, expected, tolerance, value, observed[probe].blow_up or fault, "the script logs no value estimate")
        for (probe, (name, tolerance)), expected, value in zip(
            VALUE_PROBES.items(), true_values(GAMMA), values, strict=True
        )
    ]
    critic_fails, no_returns = any(row.verdict == "FAIL" for row in rows), "the script logs no returns"
    scale = "the actions have the wrong scale or offset"

    returns = observed["Bounds"].returns
    early = returns.values[returns.steps < WARM_UP]
    mean = float(early.mean()) if has_warm_up and len(early) else None
    # Uniform actions miss a best of ±0.5 by 1/3 + 1/4 in the square, in each of two dimensions.
    why_not = no_returns if has_warm_up else "the script has no --learning-starts"
    rows.append(judge("return of uniform actions", 1 - 2 * (1 / 3 + 1 / 4), 0.2, mean, scale, why_not))

    for probe, name, worst in (
        ("Bounds", "return within offset bounds", -1.5),
        ("Reach", "return at the bounds", -0.3),
    ):
        run = observed[probe]
        best = float(run.greedy.values[-1]) if len(run.greedy.steps) else late_mean(run.returns)
        if run.blow_up:
            best, cause = math.nan, run.blow_up
        elif critic_fails:
            cause = "probably follows from the wrong values above"
        elif best is not None and best < worst:
            cause = "the actor seeks the lowest value, so check its loss's sign; or " + scale
        else:
            cause = scale + ", or the actor does not learn from the current observation"
        rows.append(judge(name, 1, 0.1, best, cause, no_returns))
    return rows

"""A run's final score, or the reason why it has none."""

import numpy as np

from utils.events import Curve


def final_score(curve: Curve, metric: str, end: float) -> tuple[float, str]:
    """The evaluation at step `end`, or for any other tag the mean over the last tenth of the steps up to it."""
    steps, values, _ = curve
    end = max(end, steps[-1])
    if metric == "eval/episodic_return":  # its steps are the episodes of the last evaluation
        last = values
    elif metric.startswith("eval/"):
        last = values[steps == end]
    else:
        last = values[steps >= 0.9 * end]
        if not len(last) and end - steps[-1] <= np.diff(steps, prepend=0).max():  # the next one was not yet due
            last = values[steps >= 0.9 * steps[-1]]
    if not len(last):
        return np.nan, f"its {metric} stops at step {steps[-1]:.0f} of {end:.0f}"
    if not np.isfinite(last).all():
        return np.nan, f"its {metric} is NaN or infinite at the end"
    return float(last.mean()), ""

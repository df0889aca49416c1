"""Return against minutes, for the fast preset and its peers."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import Numbers
from benchmarks.plan import WALKERS
from onefile_tools.report.figures import STYLE

OURS, RIVALS = "onefile-rl, --preset fast", ("CleanRL", "SBX", "RLtools")


@mpl.rc_context(STYLE)
def draw(raw: dict[str, Numbers], published: dict[str, int], path: Path) -> None:
    envs = [env for env in WALKERS if f"race/{env}/CleanRL" in raw] or WALKERS
    figure, legend = Figure((max(3.2 * len(envs), 7.5), 3), layout="constrained"), {}
    for axes, env in zip(figure.subplots(1, len(envs), squeeze=False)[0], envs, strict=True):
        prefixes = {OURS: f"fast/{env}/"} | {rival: f"race/{env}/{rival}" for rival in RIVALS}
        for index, (label, prefix) in enumerate(prefixes.items()):
            for name in filter(lambda name: name.startswith(prefix), raw):
                minutes, _, returns = np.transpose(raw[name]["curve"])
                (legend[label],) = axes.plot(minutes, returns, color=f"C{index}", linewidth=1.2)
        line = axes.axhline(published[env], color="k", linestyle=":")
        axes.set(title=env, xlabel="Minutes on one core", xlim=(0, None))
    legend["CleanRL's score at a million steps"] = line
    figure.supylabel("Return, last 50 episodes", fontsize="medium")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    figure.savefig(path, dpi=110)

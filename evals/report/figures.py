"""Draws a report's figures."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from evals.report.comparison import Group, mean_curve
from evals.report.intervals import Estimate

# Without `parse_math`, a $ in a run's name would start a formula. Journals ask for fonts of type 42.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "axes.spines.top": False}
STYLE |= {"axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25, "legend.frameon": False}


def save(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix), dpi=130, bbox_inches="tight")


@mpl.rc_context(STYLE)
def draw_curves(groups: list[Group], metric: str, by_time: bool, stem: Path) -> None:
    envs, labels = sorted({group.env for group in groups}), sorted({group.label for group in groups})
    columns = min(len(envs), 3)
    rows = math.ceil(len(envs) / columns)
    figure = Figure((5.2 * columns, 4 * rows), layout="constrained")
    for position, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, position + 1, title=env, ylabel=metric)
        axes.set_xlabel("minutes of training" if by_time else "steps")
        unit, lines, names = 60 if by_time else 1, [], []
        if not by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        members = [group for group in groups if group.env == env]
        for group in members:
            index = labels.index(group.label)
            colour, finished = f"C{index % 10}", group.counted[0].finished
            x, mean, margin = mean_curve(group.counted, metric, by_time)
            style = ["-", "-.", (0, (6, 1))][index // 10 % 3] if finished else "--"
            lines += axes.plot(x / unit, mean, color=colour, linestyle=style, marker="o" if len(x) < 3 else "")
            axes.fill_between(x / unit, mean - margin, mean + margin, color=colour, alpha=0.18, linewidth=0)
            for run in group.unfinished if finished else []:
                x, values, _ = mean_curve([run], metric, by_time)
                axes.plot(x / unit, values, color=colour, linestyle="--", linewidth=0.7)
            seeds = f"{len(group.counted)} seed" + "s" * (len(group.counted) > 1)
            remarks = [seeds] + ["no band"] * bool(np.isnan(margin).all())
            remarks += [f"{len(group.unfinished)} unfinished, dashed"] * bool(group.unfinished)
            names.append(textwrap.fill(f"{group.label} ({'; '.join(remarks)})", 62))
        hand_overs = {int(group.counted[0].flags.get("offline_steps", 0)) for group in members} - {0}
        if hand_overs and not by_time:
            lines.append([axes.axvline(step, color="grey", linestyle=":") for step in hand_overs][-1])
            names.append("hand-over from offline to online")
        axes.legend(lines, names, loc="upper left", bbox_to_anchor=(0, -0.18), fontsize="small")
    save(figure, stem)


@mpl.rc_context(STYLE)
def draw_aggregates(means: dict[str, Estimate], improvements: dict[tuple[str, str], Estimate], stem: Path) -> None:
    pairs = {f"{first} > {second}": estimate for (first, second), estimate in improvements.items()}
    panels = {"interquartile mean of normalised scores": means, "probability of improvement": pairs}
    panels = {title: dict(list(estimates.items())[:30]) for title, estimates in panels.items() if estimates}
    heights = [1 + 0.4 * len(estimates) for estimates in panels.values()]
    figure = Figure((8, sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, estimates) in zip(column, panels.items(), strict=True):
        values, lows, highs = np.array(list(estimates.values())).T
        axes.hlines(range(len(values)), lows, highs, linewidth=6, alpha=0.35)
        axes.plot(values, range(len(values)), "o")
        axes.set_yticks(range(len(values)), [textwrap.fill(name, 44) for name in estimates], fontsize="small")
        axes.set(xlabel=title, xlim=(-0.03, 1.03), ylim=(len(values) - 0.5, -0.5))
    save(figure, stem)

"""Draws a report's figures, at the size at which they will be printed."""

import dataclasses
import math
import re
import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import rcsetup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from onefile_tools.report.comparison import Comparison, Group, aligned_curves, central_curve, marked, missing_runs
from onefile_tools.report.intervals import FEWEST_RUNS, Estimate

# Okabe and Ito's colours, without the yellow. Each also has its own dashes, for a print in grey.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", (0, (5, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2.5, 1.2))]
MOST_CURVES, MOST_ROWS = 14, 30
# Without `parse_math`, a $ in a run's name would start a formula. Journals ask for fonts of type 42.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "axes.spines.top": False}
STYLE |= {"axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25, "legend.frameon": False}
STYLE |= {"axes.prop_cycle": rcsetup.cycler(color=COLOURS), "font.size": 8, "axes.titlesize": 9}
CHARACTERS_PER_INCH = 15

PLAIN_NAMES = {
    "charts/episodic_return": "Return",
    "charts/episodic_length": "Episode length",
    "charts/SPS": "Steps per second",
    "eval/mean_return": "Greedy return",
    "eval/episodic_return": "Greedy return",
    "td3_continuous_action_jax": "TD3",
    "td3_offline2online_jax": "Offline-to-online TD3",
    "hybrid_sac_goal": "Hybrid SAC",
    "ppo_brittle_star_jax": "PPO",
}
BANDS = {"interval": "95% interval of the median", "range": "lowest to highest seed", "seeds": "each seed"}


@dataclasses.dataclass(frozen=True)
class Look:
    smooth: float | None = None  # the share of a run that is averaged for each point
    band: str | None = None
    width: float | None = None  # inches
    xlabel: str | None = None
    ylabel: str | None = None

    def window(self, metric: str) -> float:
        usual = 0 if metric.startswith("eval/") else 0.02  # averaging the evaluations would hide a dip
        return usual if self.smooth is None else self.smooth


def plain(label: str) -> str:
    return re.sub(r"^\w+", lambda script: PLAIN_NAMES.get(script[0], script[0]), label)


def save(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix), dpi=200)


def draw_group(axes: Axes, group: Group, by_time: bool, window: float, band: str, style: dict[str, Any]) -> None:
    unit, colour, finished = 60 if by_time else 1, style["color"], group.counted[0].finished
    x, values = aligned_curves(group.counted, by_time, window)
    median, *bounds = central_curve(group, values)
    style = style if finished else style | {"linestyle": ":"}
    axes.plot(x / unit, median if band == "interval" else values.mean(0), **style, marker="o" if len(x) < 3 else "")
    if band == "seeds":
        for run in group.counted:
            x, (own,) = aligned_curves([run], by_time, window)
            axes.plot(x / unit, own, color=colour, linewidth=0.5, alpha=0.45)
    else:
        ends = bounds if band == "interval" else (values.min(0), values.max(0))
        axes.fill_between(x / unit, *ends, color=colour, alpha=0.18, linewidth=0)
    for run in group.unfinished + [run for run in group.counted if run.fault] if finished else []:
        x, (own,) = aligned_curves([run], by_time, window)
        axes.plot(x / unit, own, color=colour, linestyle=":", linewidth=0.7)


@mpl.rc_context(STYLE)
def draw_curves(groups: list[Group], labels: list[str], metric: str, by_time: bool, look: Look, stem: Path) -> None:
    groups = [group for group in groups if group.label in labels]
    envs, seeds = sorted({group.env for group in groups}), [len(group.counted) for group in groups]
    has_interval = [len(group.counted) >= FEWEST_RUNS and not group.missing for group in groups]
    band = look.band or ("interval" if all(has_interval) else "range")
    styles: dict[str, Any] = {
        label: {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.3}
        for index, label in enumerate(labels)
    }
    keys: list[Any] = []
    for label in labels:
        counts = sorted({len(group.counted) for group in groups if group.label == label})
        count = f"{counts[0]} to {counts[-1]}" if counts[1:] else str(counts[0])
        count = f"{'median' if band == 'interval' else 'mean'} of {count} seeds" if count != "1" else "1 seed"
        keys.append(Line2D([], [], **styles[label], label=f"{plain(label)} ({count})"))
    if band == "seeds":
        keys.append(Line2D([], [], color="grey", linewidth=0.5, label=BANDS[band]))
    elif any(has_interval) if band == "interval" else max(seeds) > 1:
        keys.append(Patch(color="grey", alpha=0.3, linewidth=0, label=BANDS[band]))
    if any(group.missing for group in groups):
        keys.append(Line2D([], [], color="grey", linestyle=":", label="incomplete"))
    hand_overs = {(group.env, int(group.counted[0].flags.get("offline_steps", 0))) for group in groups if not by_time}
    if hand_overs := {(env, step) for env, step in hand_overs if step}:
        keys.append(Line2D([], [], color="grey", marker="|", markersize=8, linestyle="", label="online from here"))

    width = look.width or (4.5 if len(envs) == 1 else 6.75)
    columns = max(min(len(envs), int(width / 2.2)), 1)
    rows = math.ceil(len(envs) / columns)
    names = [textwrap.fill(key.get_label(), int(CHARACTERS_PER_INCH * width) - 8) for key in keys]
    key_columns = max(int(CHARACTERS_PER_INCH * width / (max(map(len, names)) + 8)), 1)
    key_lines = math.ceil(sum(name.count("\n") + 1 for name in names) / key_columns)
    figure = Figure((width, rows * (0.6 + 0.55 * width / columns) + 0.18 * key_lines), layout="constrained")
    xlabel = "Episode" if metric == "eval/episodic_return" else "Minutes of training" if by_time else "Steps"
    ylabel = PLAIN_NAMES.get(metric) or metric.rpartition("/")[2].replace("_", " ").capitalize()
    for position, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, position + 1, xlabel=look.xlabel or xlabel)
        axes.set_title(textwrap.fill(env, int(11 * width / columns)))
        axes.set_ylabel((look.ylabel or ylabel) * (position % columns == 0))
        if not by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for group in (group for group in groups if group.env == env):
            draw_group(axes, group, by_time, look.window(metric), band, styles[group.label])
        for step in (step for own_env, step in hand_overs if own_env == env):
            axes.axvline(step, color="grey", linewidth=0.8)
    figure.legend(keys, names, loc="outside lower center", ncols=key_columns, handlelength=2.6)
    save(figure, stem)


@mpl.rc_context(STYLE)
def draw_aggregates(
    groups: list[Group], means: dict[str, Estimate], comparisons: list[Comparison], look: Look, stem: Path
) -> None:
    width = look.width or 4.5
    panels = {
        "Interquartile mean of normalised scores": [
            (marked(plain(label), missing_runs(groups, label)), estimate) for label, estimate in means.items()
        ],
        "Probability of improvement": [
            (marked(f"{plain(c.variant)} over {plain(c.against)}", c.missing), c.improvement) for c in comparisons
        ],
    }
    panels = {title: rows[:MOST_ROWS] for title, rows in panels.items() if rows}
    names = [
        [textwrap.fill(name, int(0.42 * CHARACTERS_PER_INCH * width)) for name, _ in rows] for rows in panels.values()
    ]
    heights = [len(own) * (0.22 + 0.13 * max(name.count("\n") for name in own)) for own in names]
    figure = Figure((width, sum(heights) + 0.55 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, own, (title, rows) in zip(column, names, panels.items(), strict=True):
        values, lows, highs = np.array([estimate for _, estimate in rows]).T
        if title.startswith("Probability"):
            axes.axvline(0.5, color="grey", linewidth=0.8)
        axes.hlines(range(len(values)), lows, highs, linewidth=5, alpha=0.35)
        axes.plot(values, range(len(values)), "o", markersize=4)
        axes.set_yticks(range(len(values)), own)
        axes.set(xlim=(-0.03, 1.03), ylim=(len(values) - 0.5, -0.5))
        axes.set_xlabel(title + ", 95% interval" * bool(np.isfinite(lows).any()), loc="right")
    save(figure, stem)

"""Turn run folders into learning curves, tables and intervals.

    rl-report runs/tau --out runs/tau/report

Runs are grouped by env, and by whatever differs in their script or flags. CleanRL's run folders work too.
"""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from evals.report.runs import collect, printable
from utils import folder
from utils.commands import Parser
from utils.errors import UserError, importing_extra, plain_errors, warn
from utils.run.events import markdown_text

with importing_extra("experiments"):
    from evals.report import comparison, figures
    from evals.report.intervals import FEWEST_SEEDS, Estimate, mean_and_margin

Table = list[list[Any]]  # its first row is the header
TOO_FEW = "too few seeds"


def number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def interval(estimate: Estimate) -> list[str]:
    ends = TOO_FEW if math.isnan(estimate.low) else f"{number(estimate.low)} to {number(estimate.high)}"
    return [number(estimate.value), ends]


def final_table(groups: list[comparison.Group], metric: str) -> Table:
    table: Table = [["env", "variant", "seeds", "final score", "95% interval", "greedy return", "unfinished"]]
    for group in groups:
        mean, margin = map(float, mean_and_margin(np.array([comparison.final_score(r, metric) for r in group.counted])))
        greedy = [run.greedy for run in group.counted if run.greedy is not None]
        remark = (
            "all" if not group.counted[0].finished else f"{len(group.unfinished)}, left out" * bool(group.unfinished)
        )
        score = interval(Estimate(mean, mean - margin, mean + margin))
        table.append(
            [group.env, group.label, len(group.counted), *score, number(fmean(greedy)) if greedy else "", remark]
        )
    return table


def as_markdown(table: Table) -> str:
    rows = ["| " + " | ".join(markdown_text(printable(cell)) for cell in row) + " |" for row in table]
    return "\n".join([rows[0], "|" + "---|" * len(table[0]), *rows[1:]])


def as_columns(table: Table) -> str:
    cells = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would take these for the start of a formula
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
        return "" if value is None or math.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)


def write_numbers(out: Path, groups: list[comparison.Group], metric: str, by_time: bool) -> None:
    runs: Table = [["env", "variant", "seed", "finished", "last_step", "final_score", "greedy_return", "folder"]]
    curves: Table = [["env", "variant", "seconds" if by_time else "step", "mean", "low", "high"]]
    for group in groups:
        for run in {run.path: run for run in group.counted + group.unfinished}.values():
            scores = int(run.curve.steps[-1]), comparison.final_score(run, metric), run.greedy
            runs.append([group.env, group.label, run.seed, run.finished, *scores, str(run.path)])
        for x, mean, margin in zip(*comparison.mean_curve(group.counted, metric, by_time), strict=True):
            curves.append([group.env, group.label, x, mean, mean - margin, mean + margin])
    write_csv(out / "scores.csv", runs)
    write_csv(out / "curves.csv", curves)


def report(roots: Sequence[Path], out: Path, metric: str, by_time: bool, ignored: Sequence[str] = ()) -> None:
    records, notes = collect(roots, metric, {name.lstrip("-").replace("-", "_") for name in ignored})
    for note in notes:
        warn(printable(note))
    if not records:
        raise UserError(f"no run under {', '.join(map(str, roots))} has logged {metric}")
    groups = comparison.group_runs(records)
    scores = comparison.normalized_scores(groups, metric)
    envs, means = comparison.interquartile_means(scores) if len(groups) > 1 else ([], {})
    if len(scores) > 1 and not means:
        warn("no env has runs of every variant, so there is no interquartile mean; --ignore FLAG merges variants")
    pairs = comparison.improvements(scores)

    final = "the last value" if metric.startswith("eval/") else "the mean over the last tenth of the steps"
    sections = {
        f"A final score is {final} of {metric}. Intervals and bands are Student's, and need {FEWEST_SEEDS} seeds.": (
            final_table(groups, metric)
        )
    }
    if means:
        caption = f"Across {', '.join(envs)}, with each env's lowest final score as 0 and its highest as 1. "
        sections[caption + "Intervals are from a stratified bootstrap."] = [
            ["variant", "interquartile mean", "95% interval"],
            *([label, *interval(estimate)] for label, estimate in means.items()),
        ]
    if pairs:
        sections["The probability that a run of the first scores above a run of the second, on an env they share."] = [
            ["first", "second", "probability", "95% interval"],
            *([*pair, *interval(estimate)] for pair, estimate in pairs.items()),
        ]

    with folder.writing(out, "choose another --out"):
        out.mkdir(parents=True, exist_ok=True)
        write_numbers(out, groups, metric, by_time)
        figures.draw_curves(groups, metric, by_time, out / "curves")
        page = ["# Report", "![Learning curves](curves.png)"]
        page += [part for caption, table in sections.items() for part in (markdown_text(caption), as_markdown(table))]
        if means or pairs:
            figures.draw_aggregates(means, pairs, out / "aggregate")
            aggregates = [["interquartile mean", label, "", *estimate] for label, estimate in means.items()]
            aggregates += [["probability of improvement", *pair, *estimate] for pair, estimate in pairs.items()]
            write_csv(out / "aggregate.csv", [["statistic", "variant", "against", "value", "low", "high"], *aggregates])
            page.append("![Aggregates](aggregate.png)")
        else:  # an earlier report's would pass for this one's
            for suffix in ("png", "pdf", "csv"):
                (out / f"aggregate.{suffix}").unlink(missing_ok=True)
        page += [f"- {markdown_text(printable(note))}" for note in notes]
        (out / "report.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
    for caption, table in sections.items():
        print(f"{printable(caption)}\n{as_columns(table)}\n")
    print(f"figures and tables: {out / 'report.md'}")


@plain_errors()
def main() -> None:
    parser = Parser("rl-report", __doc__)
    parser.add_argument("roots", nargs="+", type=Path, metavar="DIR", help="run folders, or folders that hold them")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the report goes")
    parser.add_argument("--metric", default="charts/episodic_return", metavar="TAG", help="any logged scalar")
    parser.add_argument("--x", choices=["steps", "time"], default="steps", help="time leaves out a run's pauses")
    parser.add_argument("--ignore", nargs="+", default=[], metavar="FLAG", help="no difference, such as init_from")
    options = parser.parse_args()
    report(options.roots, options.out, options.metric, options.x == "time", options.ignore)

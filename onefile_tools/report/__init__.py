"""Turn run folders into learning curves, tables, intervals and verdicts.

    rl-report runs/tau --out runs/tau/report

Runs are grouped by env, and by whatever differs in their script or flags. CleanRL's run folders work too.
A VARIANT is named by its printed label, by one part of that such as tau=0.02, or by a folder of its runs.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from onefile_tools.commands import Parser
from utils.errors import UserError, importing_extra, plain_errors, warn
from utils.events import markdown_text

with importing_extra("experiments"):
    from onefile_tools.report import comparison, figures, intervals
    from onefile_tools.report.comparison import Comparison, Group, marked, missing_runs
    from onefile_tools.report.out_folder import replacing_own
    from onefile_tools.report.runs import NEVER_LOGGED, collect, printable
    from onefile_tools.report.tables import Table, as_columns, as_latex, as_markdown, number, write_csv

MOST_ROWS, MOST_NOTES = 40, 20  # that are printed
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in a paper of two columns


def interval(estimate: intervals.Estimate, needed: int, missing: int) -> list[str]:
    lacking = f"none: {missing} missing" if missing else f"too few seeds: needs {needed}"
    ends = f"{number(estimate.low)} to {number(estimate.high)}"
    return [number(estimate.value), lacking if missing or math.isnan(estimate.low) else ends]


def averages(group: Group) -> list[str]:
    """The mean, the median, and the median's interval."""
    mean = number(fmean(group.scores) if len(group.scores) else math.nan)
    return [mean, *interval(intervals.median(group.scores), intervals.FEWEST_RUNS, group.missing)]


def extremes(group: Group) -> str:
    return f"{number(min(group.scores))} to {number(max(group.scores))}" if len(group.scores) > 1 else ""


def left_out(group: Group) -> str:
    unfinished = f"{len(group.unfinished)}, left out" if group.counted[0].finished else "all"
    return unfinished * bool(group.unfinished)


def greedy_return(group: Group) -> str:
    kept = [run for run in group.counted if run.greedy is not None]
    cut = sum(bool(run.remark) for run in group.counted if run.greedy is None)
    cells = [number(fmean(run.greedy or 0 for run in kept)), kept[0].remark] if kept else []
    return ", ".join(filter(None, [*cells, f"{cut} cut or failed, left out" * bool(cut)]))


def final_table(groups: list[Group]) -> Table:
    table: Table = [["env", "variant", "seeds", "final score", "median", "its 95% interval", "greedy return"]]
    table[0] += ["range", "unfinished"]
    for group in groups:
        unscored = len(group.counted) - len(group.scores)
        seeds = f"{len(group.scores)}" + f", and {unscored} with no final score" * bool(unscored)
        cells = [seeds, *averages(group), greedy_return(group), extremes(group), left_out(group)]
        table.append([group.env, group.label, *cells])
    return table


def paper_table(groups: list[Group]) -> Table:
    has_intervals = all(len(group.scores) >= intervals.FEWEST_RUNS and not group.missing for group in groups)
    table: Table = [
        ["Env", "Variant", "Seeds", "Mean", *(["Median", "Its 95% interval"] if has_intervals else ["Range"])]
    ]
    for group in groups:
        mean, *median = averages(group)
        seeds = f"{len(group.scores)}" + f" of {len(group.runs)}" * (len(group.scores) < len(group.runs))
        name = figures.plain(group.label)
        name = marked(name, group.missing) if group.counted[0].finished else f"{name} (unfinished)"
        table.append([group.env, name, seeds, mean, *(median if has_intervals else [extremes(group)])])
    return table


def run_rows(groups: list[Group]) -> Iterator[list[Any]]:
    yield ["env", "variant", "seed", "finished", "last_step", "final_score", "greedy_return", "folder", "remark"]
    for group in groups:
        for run in group.runs:
            scores = int(run.curve.steps.max(initial=0)), run.score, run.greedy
            yield [group.env, group.label, run.seed, run.finished, *scores, str(run.path), run.fault or run.remark]


def curve_rows(groups: list[Group], by_time: bool, window: float) -> Iterator[list[Any]]:
    columns = ["mean", "low", "high", "lowest_seed", "highest_seed", "median", "missing_runs"]
    yield ["env", "variant", "seconds" if by_time else "step", *columns]
    for group in groups:
        x, values = comparison.aligned_curves(group.counted, by_time, window)
        median, low, high = comparison.central_curve(group, values)
        for row in zip(x, values.mean(0), low, high, values.min(0), values.max(0), median, strict=True):
            yield [group.env, group.label, *row, group.missing]


def aggregate_rows(
    groups: list[Group], means: dict[str, intervals.Estimate], pairs: list[Comparison]
) -> Iterator[list]:
    yield ["statistic", "variant", "against", "value", "low", "high", "missing_runs"]
    for label, estimate in means.items():
        yield ["interquartile mean", label, "", *estimate, missing_runs(groups, label)]
    for each in pairs:
        yield ["probability of improvement", each.variant, each.against, *each.improvement, each.missing]


def verdict_rows(comparisons: list[Comparison]) -> Iterator[list[Any]]:
    yield ["variant", "against", "verdict", "probability", "low", "high", "p_value", "reason"]
    for each in comparisons:
        yield [each.variant, each.against, each.verdict, *each.improvement, each.p_value, each.reason]


def sections_of(
    groups: list[Group], metric: str, envs: list[str], means: dict[str, intervals.Estimate], pairs: list[Comparison]
) -> dict[str, Table]:
    """The tables for people to read, by their captions."""
    final = "the last value" if metric.startswith("eval/") else "the mean over the last tenth of the steps"
    sections = {f"A final score is {final} of {metric}. All runs are in scores.csv.": final_table(groups)}
    if means:
        needed = math.ceil(intervals.FEWEST_TO_POOL / len(envs))
        sections[f"Across {', '.join(envs)}, with each env's worst final score as 0 and its best as 1."] = [
            ["variant", "interquartile mean", "95% interval"],
            *([label, *interval(estimate, needed, missing_runs(groups, label))] for label, estimate in means.items()),
        ]
    if pairs:
        caption = "Does a run of the variant tend to beat one of the other, on the envs that they share?"
        caption += f" The verdicts allow for {len(pairs)} comparisons, and are all in verdicts.csv." * (len(pairs) > 1)
        sections[caption] = [["variant", "against", "probability", "95% interval", "verdict"]]
        for each in sorted(pairs, key=lambda each: each.verdict == "not shown"):
            chance = interval(each.improvement, intervals.FEWEST_TO_COMPARE, each.missing)
            verdict = each.verdict + f" ({each.reason})" * bool(each.reason)
            sections[caption].append([each.variant, each.against, *chance, verdict])
    for table in sections.values():
        if (hidden := len(table) - 1 - MOST_ROWS) > 0:
            table[MOST_ROWS + 1 :] = [[f"and {hidden} more"] + [""] * (len(table[0]) - 1)]
    return sections


def report(
    roots: Sequence[Path],
    out: Path,
    metric: str,
    by_time: bool,
    ignored: Sequence[str] = (),
    names: Sequence[Sequence[str]] = (),
    baseline: str | None = None,
    look: figures.Look = figures.Look(),  # noqa: B008  (it is frozen)
    lower_is_better: bool = False,
) -> None:
    records, notes = collect(roots, metric, {name.lstrip("-").replace("-", "_") for name in ignored})
    for note in notes[:MOST_NOTES]:
        warn(printable(note))
    if notes[MOST_NOTES:]:
        warn(f"and {len(notes) - MOST_NOTES} more such runs, which report.md lists")
    if not any(len(run.curve.steps) or run.fault != NEVER_LOGGED for run in records):
        raise UserError(f"no run under {', '.join(map(str, roots))} has logged {metric}")
    given = {printable(name): variant for variant, name in names}
    of_baseline = comparison.find_variant(records, given.get(baseline, baseline)) if baseline else None
    example = next((run for run in records if run.label == of_baseline), None)
    order = comparison.rename(records, names)
    baseline = example.label if example else None

    groups = comparison.group_runs(records, order)
    scores = comparison.normalized_scores(groups, order, lower_is_better)
    if baseline and baseline not in scores:
        raise UserError(f"the baseline {baseline} has no finished run with a final score")
    if not baseline and len(scores) > comparison.ALL_PAIRS_UP_TO:
        baseline = next(iter(scores))
        warn(f"each variant is compared with the first, {baseline}; --baseline VARIANT names another")
    envs, means = comparison.interquartile_means(groups, scores) if len(groups) > 1 else ([], {})
    if len(scores) > 1 and not means:
        warn("no env has runs of every variant, so there is no interquartile mean; --ignore FLAG merges variants")
    pairs = comparison.compare(groups, scores, baseline)
    sections = sections_of(groups, metric, envs, means, pairs)

    drawn = order[: figures.MOST_CURVES]
    if baseline and baseline not in drawn:
        drawn[-1] = baseline
    if len(drawn) < len(order):
        warn(f"the figure shows {len(drawn)} of {len(order)} variants; those that --label names come first")
    if look.band == "interval" and min(len(group.counted) for group in groups) < intervals.FEWEST_RUNS:
        warn(f"a curve's interval needs {intervals.FEWEST_RUNS} seeds; for fewer, there are --band range and seeds")

    with replacing_own(out) as new:
        write_csv(new / "scores.csv", run_rows(groups))
        write_csv(new / "curves.csv", curve_rows(groups, by_time, look.window(metric)))
        write_csv(new / "verdicts.csv", verdict_rows(pairs))
        (new / "table.tex").write_text(as_latex(paper_table(groups), text_columns=2), encoding="utf-8")
        figures.draw_curves(groups, drawn, metric, by_time, look, new / "curves")
        page = ["# Report", "![Learning curves](curves.png)"]
        page += [part for caption, table in sections.items() for part in (markdown_text(caption), as_markdown(table))]
        if means or pairs:
            figures.draw_aggregates(groups, means, pairs, look, new / "aggregate")
            write_csv(new / "aggregate.csv", aggregate_rows(groups, means, pairs))
            page.append("![Aggregates](aggregate.png)")
        page += [f"- {markdown_text(printable(note))}" for note in notes]
        (new / "report.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
    print(f"figures and tables: {out / 'report.md'}")
    for caption, table in sections.items():
        print(f"\n{printable(caption)}\n{as_columns(table)}")


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a share of the run from 0 to below 1, not {text!r}")
    return float(text)


def inches(text: str) -> float:
    if not 2 <= (width := WIDTHS.get(text) or float(text)) <= 20:
        raise argparse.ArgumentTypeError(f"takes column, page, or 2 to 20 inches, not {text!r}")
    return width


@plain_errors()
def main() -> None:
    parser = Parser("rl-report", __doc__)
    parser.add_argument("roots", nargs="+", type=Path, metavar="DIR", help="run folders, or folders that hold them")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the report goes")
    parser.add_argument("--metric", default="charts/episodic_return", metavar="TAG", help="any logged scalar")
    parser.add_argument("--x", choices=["steps", "time"], default="steps", help="time leaves out a run's pauses")
    parser.add_argument("--ignore", nargs="+", default=[], metavar="FLAG", help="no difference, such as init_from")
    parser.add_argument("--baseline", metavar="VARIANT", help="compare each variant with this one alone")
    direction = "as for a cost; by default so only for tags that end in loss or error"
    parser.add_argument("--lower-is-better", action=argparse.BooleanOptionalAction, help=direction)
    looks = parser.add_argument_group("figures")
    naming = "your name for a variant; repeat it, in the order that you want"
    looks.add_argument("--label", nargs=2, action="append", default=[], metavar=("VARIANT", "NAME"), help=naming)
    looks.add_argument("--smooth", type=share, metavar="SHARE", help="of the run, to average over (0.02; eval/ tags 0)")
    looks.add_argument("--band", choices=figures.BANDS, help="by default the interval, or with few seeds the range")
    looks.add_argument("--width", type=inches, metavar="INCHES", help="or column (3.25), or page (6.75)")
    looks.add_argument("--xlabel", metavar="TEXT")
    looks.add_argument("--ylabel", metavar="TEXT")
    given = parser.parse_args()
    look = figures.Look(given.smooth, given.band, given.width, given.xlabel, given.ylabel)
    lower = given.metric.endswith(("loss", "error")) if given.lower_is_better is None else given.lower_is_better
    by_time = given.x == "time"
    report(given.roots, given.out, given.metric, by_time, given.ignore, given.label, given.baseline, look, lower)

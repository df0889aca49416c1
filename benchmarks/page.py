"""Writes docs/results.md from the raw numbers. A dash stands for what has not been measured."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from math import isnan, nan
from pathlib import Path
from statistics import fmean, median

from benchmarks import figure, plan
from benchmarks.measure import Numbers
from benchmarks.plan import BODIES, JOBS, WALKERS

CLEANRL = dict(zip(WALKERS, (9346, 2940, 3686), strict=True))  # its JAX TD3, at a million steps
WARM_UP = 25_000  # CleanRL's


class Raw:
    def __init__(self, entries: dict[str, Numbers]) -> None:
        self.entries = {name: entries[name] for name in JOBS if name in entries}

    def matching(self, *patterns: str) -> list[Numbers]:
        return [entry for name, entry in self.entries.items() if any(fnmatch(name, each) for each in patterns)]

    def middle(self, pattern: str, key: str) -> float:
        return median([entry[key] for entry in self.matching(pattern) if key in entry] or [nan])

    def each(self, pattern: str, key: str, form: str = ".0f", average: Callable = median) -> str:
        values = [entry[key] for entry in self.matching(pattern)]
        if len(values) < 2:
            return number(self.middle(pattern, key), form)
        return f"**{average(values):{form}}** ({', '.join(format(value, form) for value in values)})"

    def source(self, *parts: str) -> str:
        """The command for these parts, one of the commands that it runs, and where the numbers are from."""
        entries = self.matching(*parts, *(f"{part}/*" for part in parts))
        command = f"    python -m benchmarks {' '.join(parts)}"
        if not entries:
            return command
        commits, cpus = ("; ".join(dict.fromkeys(entry[key] for entry in entries)) for key in ("commit", "cpu"))
        example = next((entry for entry in entries if not JOBS[entry["name"]].peer), entries[0])["command"]
        return f"{command}\n\nMeasured at {commits}, on {cpus}. One of the runs is `python {example}`."


def number(value: float, form: str = ".0f", unit: str = "") -> str:
    return "-" if isnan(value) else format(value, form) + unit


def table(*rows: Iterable[object]) -> str:
    header, *body = ([str(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def span(seeds: Sequence[int]) -> str:
    return f"seeds {seeds[0]} to {seeds[-1]}"


def cleanrl_minutes(raw: Raw, env: str) -> float:
    """For a million steps, at the steady rate of its run in the race. Its start and warm-up count as nothing."""
    for entry in raw.matching(f"race/{env}/CleanRL"):
        (start, first, _), *_, (end, last, _) = (row for row in entry["curve"] if row[1] > WARM_UP + 1000)
        return (1_000_000 - WARM_UP) * (end - start) / (last - first)
    return nan


def fast(raw: Raw) -> str:
    minutes = {env: raw.middle(f"fast/{env}/*", "minutes") for env in WALKERS + BODIES}
    walkers = table(
        [f"A million steps, {span(plan.SEEDS)}", *WALKERS],
        ["Last 50 training episodes", *(raw.each(f"fast/{env}/*", "last") for env in WALKERS)],
        ["CleanRL's published mean", *CLEANRL.values()],
        ["Greedy return", *(raw.each(f"fast/{env}/*", "greedy") for env in WALKERS)],
        ["Minutes", *(number(minutes[env], ".1f") for env in WALKERS)],
        ["CleanRL's minutes", *(number(cleanrl_minutes(raw, env)) for env in WALKERS)],
        ["Sooner by", *(number(cleanrl_minutes(raw, env) / minutes[env], unit="×") for env in WALKERS)],
        *(
            [
                f"{rival} after {plan.RACE_MINUTES} minutes",
                *(raw.each(f"race/{env}/{rival}", "last") for env in WALKERS),
            ]
            for rival in figure.RIVALS
        ),
    )
    others = table(
        ["On other envs", "Return", "Minutes", "To compare"],
        *(
            [
                f"{env}, last 50 episodes",
                raw.each(f"fast/{env}/*", "last"),
                number(minutes[env], ".1f"),
                f"TD3: {score}",
            ]
            for env, score in zip(BODIES, ("about 5400", "about 5250"), strict=True)
        ),
        [
            "MountainCarContinuous-v0, greedy after 100,000 steps",
            raw.each("sparse/*", "greedy"),
            number(raw.middle("sparse/*", "minutes"), ".1f"),
            "Solved at 90",
        ],
    )
    return f"""## The fast preset

{raw.source("fast", "race", "sparse")}

![Return against minutes, for the fast preset, CleanRL, SBX and RLtools](figures/race.png)

{walkers}

Each rival has one seed, and stops at a million steps if it gets there.
CleanRL's own file runs with its defaults, and its minutes are reckoned from its steady rate.
SBX 0.28 and RLtools 2.2.1 have small networks and few updates, like the preset, but had only five trials of tuning
each. The preset's last episodes have an exploration noise near 0.05, where CleanRL's have 0.1, which favours the
preset.

{others}"""


def frugal(raw: Raw) -> str:
    envs = WALKERS + BODIES
    returns = table(
        [f"Greedy return after 100,000 steps, {span(plan.FRUGAL_SEEDS)}", *envs],
        ["`--preset frugal`", *(raw.each(f"frugal/{env}/*", "greedy") for env in envs)],
        ["Its minutes", *(number(raw.middle(f"frugal/{env}/*", "minutes"), ".1f") for env in envs)],
        [f"SBX's CrossQ after {plan.CROSSQ_MINUTES} minutes", *(raw.each(f"crossq/{env}", "greedy") for env in envs)],
        ["Its steps by then", *(raw.each(f"crossq/{env}", "steps", ",.0f") for env in envs)],
        ["SAC, published", 6200, 1100, 700, 700, 600],
        ["CrossQ, published", 8100, 2800, 3900, 2300, 2600],
        ["FlashSAC, published", 9800, 2100, 3300, 3200, 6100],
    )
    undone = table(
        [f"{WALKERS[0]}, after {plan.ABLATION_STEPS:,} steps", "Greedy return"],
        *(
            [f"`{flags or '--preset frugal'}`", raw.each(f"ablation/{part}/*", "greedy")]
            for part, flags in plan.UNDONE.items()
        ),
    )
    return f"""## The frugal preset

{raw.source("frugal", "crossq", "ablation")}

{returns}

SBX's CrossQ has one seed, the preset's actor and batches, two critic layers of 256, and otherwise its own defaults.
The published methods have far larger networks, and step sizes that do not fall towards step 100,000.

{undone}"""


def speed(raw: Raw) -> str:
    def ratio(name: str) -> str:
        ours, peer = (raw.middle(f"{name}/{who}", "rate") for who in ("ours", "peer"))
        return "-" if isnan(ours / peer) else f"{ours:.0f} against {peer:.0f}: **{ours / peer:.2f}×**"

    rates = table(
        ["Steps per second", "Against", "One core", "Two cores"],
        ["The defaults, on Hopper-v4", "CleanRL", ratio("speed/defaults/1"), ratio("speed/defaults/2")],
        *(
            [
                f"`--preset fast`, on {env}",
                "Commit 36c9cf4, with 8 envs",
                ratio(f"speed/{env}/1"),
                ratio(f"speed/{env}/2"),
            ]
            for env in WALKERS
        ),
        ["`--preset fast --workers 8`, if a step sleeps 20 ms", "One worker", "", ratio("speed/workers/2")],
    )
    return f"""## TD3's speed

{raw.source("speed")}

{rates}

These are single timings on the clock, without start-up, warm-up or compilation.

### On a GPU

{raw.source("gpu")}

With four cores, the defaults' steps per second, against CleanRL's, are {ratio("gpu")}. LeanRL publishes 936, on another
H100."""


def hybrid_sac(raw: Raw) -> str:
    def controller(name: str) -> str:
        return number(raw.middle("sac/controller", name), ".3f")

    def update(name: str) -> str:
        return number(raw.middle(f"updates/{name}", "ms"), ".1f", " ms")

    tasks = {"CatchPoint": ("Catch Point", 0.938)}
    tasks |= {
        f"HardMove{n}": (f"Hard Move, {2**n} choices", best)
        for n, best in {4: 0.942, 6: 0.939, 8: 0.906, 10: 0.798}.items()
    }
    scores = table(
        ["1,000 greedy episodes, from seed 41 on", "Ours", "The best published", "A hand-written controller"],
        ["Goal: share of goals, the mean", raw.each("sac/Goal/*", "success", ".3f", fmean), 0.809, ""],
        ["Platform: return, the mean", raw.each("sac/Platform/*", "greedy", ".3f", fmean), 0.997, ""],
        *(
            [f"{label}: share of successes", raw.each(f"sac/{name}/*", "success", ".3f"), best, controller(name)]
            for name, (label, best) in tasks.items()
        ),
    )
    few, many = (number(raw.middle(f"sac/{name}/*", "minutes")) for name in ("Goal", "HardMove10"))
    return f"""## Hybrid SAC

{raw.source("sac", "updates")}

{scores}

The published figures are CHDP's (2026), from a summary of its table, except Platform's. MP-DQN has 0.789 on Goal, and
the paper's Hybrid SAC 0.728. A run takes {few} minutes on Goal, and {many} with 1,024 choices. An update takes
{update("4")} with 4 choices, {update("256")} with 256, and {update("1024")} with 1,024. On Goal it takes
{update("Goal")}, and commit 36c9cf4's {update("release")}."""


def ppo(raw: Raw) -> str:
    names = {"ours": "onefile-rl", "release": "Commit 36c9cf4, on plain envs", "stable_baselines3": "Stable-Baselines3"}
    names["rejax"] = "Rejax 0.1.3, fully compiled, on gymnax's Pendulum"
    race = table(
        ["Pendulum as a NumPy batch, on two cores: seeds 11 to 13", "Seconds, with start-up", "Greedy return"],
        *(
            [label, raw.each(f"batch/{name}/*", "seconds", ".1f"), raw.each(f"batch/{name}/*", "greedy")]
            for name, label in names.items()
        ),
    )
    alone, added = (number(raw.middle("batch/overhead", key), ".3f", " µs") for key in ("alone", "added"))
    return f"""## PPO

{raw.source("star", "batch")}

In 5 s, the brittle star gains a mean of {raw.each("star/*", "greedy", ".2f", fmean)} metres on its target, over
{span(plan.SEEDS)} with 50 greedy episodes each. A run takes {number(raw.middle("star/*", "minutes"), ".1f")} minutes.
Arriving takes 2.8 m.

{race}

A return above -200 counts as solved. Each had a few trials of tuning, and Rejax the fewest. Most of our time is imports
and compilation. At 1,024 envs, an env's step takes {alone}, and our stack adds {added}."""


def offline(raw: Raw) -> str:
    door = table(
        ["D4RL's door, from 25 human demonstrations", "Greedy return", "Env steps"],
        ["onefile-rl, seeds 11 to 13", raw.each("door/ours/*", "greedy"), "100,000"],
        *(
            [
                f"d3rlpy's {method}, in 3.4 minutes",
                raw.each(f"door/{method}", "greedy"),
                raw.each(f"door/{method}", "steps", ",.0f"),
            ]
            for method in ("AWAC", "IQL", "Cal-QL")
        ),
    )
    (results,) = raw.matching("tank") or [{}]
    labels = {"ours": "onefile-rl", "iql": "d3rlpy's IQL", "td3_bc": "d3rlpy's TD3+BC"}
    tank = table(
        ["The tank's log of 50,000 rows, with no env steps: one seed", "Greedy return", "CPU seconds"],
        *([label, *map(number, results.get(name, (nan, nan)))] for name, label in labels.items()),
    )
    return f"""## Offline-to-online TD3

{raw.source("door", "tank")}

{door}

Our runs take {number(raw.middle("door/ours/*", "minutes"), ".1f")} minutes. The door's expert has 2941, and a hand that
does nothing -46. d3rlpy 2.8.1 has one seed, our layers, batches and mixing, and no tuning.

{tank}

Each method makes 15,000 updates, with batches of 128 and two layers of 64."""


def text(entries: dict[str, Numbers]) -> str:
    head = """# Results

    python -m benchmarks

That measures all of this on one machine, in an estimated nine core-hours, and writes this page from
`benchmarks/results.jsonl`, which has each run's command. It goes on where it stopped, and takes names to run a part.
`--again` measures anew, and `--help` says where the peers go.

A training run has one core, and its minutes are CPU time, with start-up. A figure in bold is the median of the seeds in
brackets, unless it is called a mean, and nothing was tuned on them. A score of ours without brackets is one seed's, and
a dash is not measured. The machines are virtual, and their speed drifts by about a quarter.

A seed repeats its run only at the commit named. Figures from commits 9107be1, 6d5e41d and 71e447c were taken with
equivalent commands, outside this one."""
    parts = (fast, frugal, speed, hybrid_sac, ppo, offline)
    return "\n\n".join([head, *(part(Raw(entries)) for part in parts)]) + "\n"


def write(entries: dict[str, Numbers], docs: Path) -> None:
    (docs / "figures").mkdir(parents=True, exist_ok=True)
    (docs / "results.md").write_text(text(entries), encoding="utf-8")
    figure.draw(Raw(entries).entries, CLEANRL, docs / "figures/race.png")

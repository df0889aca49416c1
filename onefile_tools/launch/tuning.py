"""Tunes a script's flags with Optuna, and then tries the best on fresh seeds."""

import itertools
import math
import os
import shlex
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from onefile_tools.final_score import final_score
from onefile_tools.launch.jobs import Job, keep_snapshots, say, variant_folder
from onefile_tools.launch.sweep_file import Sweep
from onefile_tools.launch.waiting import Pool, run_all, watching
from utils import folder
from utils.errors import UserError
from utils.events import read_curve

FRESH_SEEDS = 3
MOST_FAILURES = 3  # sets of flags, before any trial has succeeded
# A trial reports at each tenth of its run. From the third, it stops if its best is under the finished trials' median.
PRUNER = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=3)


def tune(sweep: Sweep, script: Path, out: Path, pool: Pool, trials: int | None, prune: bool) -> None:
    source = script.read_bytes()
    home = variant_folder(out, script, folder.safe_name(script.stem), source + sweep.identity.encode())
    search = Search(sweep, home / script.name, script.parent, prune)
    budget = min(trials or sweep.run_cap or math.inf, search.grid_size)
    if budget == math.inf:
        raise UserError("say how many --trials to run, or give the sweep a run_cap")
    keep_snapshots({search.snapshot}, source)
    try:
        with FileLock(home / "tuning.lock", blocking=False):
            flags, number = search.run(pool, int(budget))
            first = 1000 * (max([*sweep.seeds, search.count]) // 1000 + 1) + 1
            seeds = range(first, first + FRESH_SEEDS)
            sides = {
                "best flags": [search.job(f"fresh/trial{number}__seed{seed}", flags, seed) for seed in seeds],
                "defaults": [search.job(f"fresh/defaults__seed{seed}", [], seed) for seed in seeds],
            }
            (home / "fresh").mkdir(exist_ok=True)
            command = shlex.join(["python", str(script), *flags, *sweep.fixed])
            say(f"the best is trial {number}; running it and the defaults on fresh seeds: {command}")
            run_all(pool, [job for jobs in sides.values() for job in jobs])
    except Timeout:
        raise UserError(f"another rl-launch is running this sweep, in {home}") from None
    say(f"\n{sweep.metric} on the fresh seeds {', '.join(map(str, seeds))}, in {home / 'fresh'}:")
    for name, jobs in sides.items():
        scores = [search.score(job) for job in jobs]
        say(f"  {name:11}{fmean(scores):10.4g}   ({', '.join(f'{score:.4g}' for score in scores)})")
    say(command)


class Search:
    """The trials of one sweep. Optuna's journal, beside them, holds all that a later launch needs to go on."""

    def __init__(self, sweep: Sweep, snapshot: Path, script_home: Path, prune: bool) -> None:
        self.sweep, self.snapshot, self.script_home = sweep, snapshot, script_home
        self.is_grid, self.count = sweep.method == "grid", 0
        self.lists = [[f"{name}={x}" for x in axis] for name, axis in sweep.space.items() if isinstance(axis, list)]
        self.grid_size = math.prod(map(len, self.lists)) * max(len(sweep.seeds), 1) if self.is_grid else math.inf
        self.prune = prune and not self.is_grid

    def job(self, name: str, flags: list[str], seed: int) -> Job:
        words = (*flags, *self.sweep.fixed, f"--seed={seed}")
        return Job(self.snapshot, self.snapshot.parent / name, words, self.script_home, self.sweep.python)

    def score(self, job: Job) -> float:
        """As rl-report's final score, and NaN if there is none."""
        curve = read_curve(job.run_dir, self.sweep.metric)
        end = (folder.read_json(job.run_dir / folder.RESULTS) or {}).get("global_step", 0)
        return final_score(curve, self.sweep.metric, end)[0] if len(curve.steps) else math.nan

    def run(self, pool: Pool, budget: int) -> tuple[list[str], int]:
        """Go on until there are `budget` trials. Returns the best flags, and the number of a trial that had them."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = self.snapshot.with_name("journal.log")
        if journal.exists():  # a kill may have left half a line, and Optuna's lock; we hold the sweep's own
            os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        journal.with_suffix(".log.lock").unlink(missing_ok=True)
        storage = JournalStorage(JournalFileBackend(str(journal)))
        study = optuna.create_study(
            storage=storage, study_name="sweep", pruner=PRUNER, direction=self.sweep.goal, load_if_exists=True
        )
        # In a journal of one study, a trial's id is its number.
        unfinished = [optuna.Trial(study, trial.number) for trial in study.get_trials(states=[TrialState.RUNNING])]
        self.count = len(study.trials)
        sampler = optuna.samplers.TPESampler if self.sweep.method == "bayes" else optuna.samplers.RandomSampler
        study.sampler = sampler(seed=self.count)  # or a later launch would draw the first one's flags again
        say(f"{budget} trials, of which {self.count - len(unfinished)} are done, in {self.snapshot.parent}")

        running: dict[Job, optuna.Trial] = {}
        failed: dict[optuna.Trial, str] = {}  # with the causes
        first_new, next_look = self.count, 0.0

        def may_start() -> bool:
            doubts = {tuple(trial.user_attrs["flags"]) for trial in failed if trial.number >= first_new}
            return bool(unfinished) or (self.count < budget and len(doubts) < MOST_FAILURES)

        with watching(pool) as polls:
            while running or may_start():
                while len(running) < pool.slots and may_start():
                    trial = unfinished.pop(0) if unfinished else study.ask()
                    self.count = max(self.count, trial.number + 1)
                    running[job := self._job_of(trial)] = trial
                    pool.submit([job])
                for job, succeeded in next(polls).items():
                    if not (ended := running.pop(job, None)):  # it was stopped early
                        continue
                    if succeeded and math.isfinite(score := self.score(job)):
                        self._report(ended, job)
                        study.tell(ended, score)
                        say(f"trial {ended.number}: {score:.4g} with {shlex.join(ended.user_attrs['flags'])}")
                    else:
                        failed[ended] = f"it ended with no {self.sweep.metric}" if succeeded else job.latest_news()
                        say(f"trial {ended.number} failed; {job.log}: {failed[ended]}")
                # Until some trial succeeds, a failure may not be its flags' fault. It stays open, for a relaunch.
                while failed and study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
                    (trial := failed.popitem()[0]).set_user_attr("failed", True)
                    study.tell(trial, state=TrialState.PRUNED)  # the sampler shuns these, but would not a FAIL
                if self.prune and (start := time.monotonic()) >= next_look:
                    for job in [job for job, trial in running.items() if self._is_hopeless(trial, job)]:
                        study.tell(stopped := running.pop(job), state=TrialState.PRUNED)
                        pool.cancel(job)
                        say(f"trial {stopped.number}: stopped early, with {shlex.join(stopped.user_attrs['flags'])}")
                    next_look = start + max(20 * (time.monotonic() - start), 0.5)  # long logs take time to read

        if failed:
            raise UserError(f"{len(failed)} trials failed, and none has succeeded: {next(iter(failed.values()))}")
        return self._best(study)

    def _best(self, study: optuna.Study) -> tuple[list[str], int]:
        """Of the flags that failed least often, those with the best mean."""
        alike, sign = defaultdict(list), -1 if self.sweep.goal == "maximize" else 1
        for trial in study.get_trials(states=[TrialState.COMPLETE]):
            alike[tuple(trial.user_attrs["flags"])].append(trial)
        failures = Counter(tuple(trial.user_attrs["flags"]) for trial in study.trials if "failed" in trial.user_attrs)
        best = min(alike, key=lambda flags: (failures[flags], sign * fmean(trial.values[0] for trial in alike[flags])))
        return list(best), alike[best][0].number

    def _job_of(self, trial: optuna.Trial) -> Job:
        """Asked again, a trial suggests what it did before."""
        seeds = self.sweep.seeds or [1 if self.is_grid else trial.number + 1]
        point, turn = divmod(trial.number, len(seeds))
        if self.is_grid:
            flags = list(next(itertools.islice(itertools.product(*self.lists), point, None)))
        else:
            flags = []
            for name, axis in self.sweep.space.items():
                drawn = trial.suggest_float(name, 0, 1) if callable(axis) else trial.suggest_categorical(name, axis)
                flags.append(f"{name}={axis(float(drawn)) if callable(axis) else drawn}")
        trial.set_user_attr("flags", flags)
        return self.job(f"trial{trial.number}", flags, seeds[turn])

    def _is_hopeless(self, trial: optuna.Trial, job: Job) -> bool:
        self._report(trial, job)
        return not job.finished and trial.should_prune()

    def _report(self, trial: optuna.Trial, job: Job) -> None:
        flags = (folder.read_json(job.run_dir / folder.CONFIG) or {}).get("args", {})
        length = flags.get("total_timesteps", 0) + flags.get("offline_steps", 0)
        steps, values, _ = read_curve(job.run_dir, self.sweep.metric)
        reported = trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values
        for tenth in sorted(set(range(1, 9)) - reported.keys()):
            within = values[(steps > (tenth - 1) * length / 10) & (steps <= tenth * length / 10)]
            if len(within) and steps[-1] >= tenth * length / 10:
                trial.report(within.mean(), tenth)

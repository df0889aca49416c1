"""A launch's grid of runs, and where each one lives."""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock
from tqdm import tqdm

from onefile_tools.commands import last_line, start_script
from utils import folder
from utils.errors import UserError, writing
from utils.flags.spelling import group
from utils.own_modules import are_edited
from utils.ranges import flag

OWN_FLAGS = {"--env-id": "--env-ids", "--seed": "--seeds", "--run-dir": "--out", "--resume": "", "--evaluate": ""}


@dataclasses.dataclass(frozen=True)
class Job:
    snapshot: Path  # the script's copy, in the variant's folder
    run_dir: Path
    flags: tuple[str, ...]
    home: Path  # the folder of the script itself
    python: tuple[str, ...] = (sys.executable,)  # the words before the script

    @property
    def command(self) -> list[str]:
        return [str(self.snapshot), *self.flags, "--run-dir", str(self.run_dir), "--resume"]

    @property
    def log(self) -> Path:
        return self.run_dir.with_name(self.run_dir.name + ".log")

    @property
    def finished(self) -> bool:
        return (self.run_dir / folder.RESULTS).exists() and not (self.run_dir / folder.UPLOAD_OWED).exists()

    def receipt(self, kind: str) -> Path:
        """The file with the id of the process or the Slurm job that last had the run."""
        return self.run_dir.with_name(f".{self.run_dir.name}.{kind}")

    def start(self, log: BinaryIO, cores: Sequence[int] = (), **options: Any) -> subprocess.Popen[Any]:
        return start_script(self.command, self.home, cores, python=self.python, stdout=log, stderr=log, **options)

    def latest_news(self) -> str:
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - 2000, 0))
            return last_line(log.read().decode(errors="replace"))
        return "it did not start"


def say(news: str) -> None:
    tqdm.write(news)
    sys.stdout.flush()


def keep_snapshots(snapshots: set[Path], source: bytes) -> None:
    for snapshot in snapshots:
        with writing(snapshot, "choose another --out"):
            snapshot.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(snapshot.with_name(".lock")):  # another launcher may be writing it too
                folder.write_bytes(snapshot, source)


def plan(
    script: Path, source: bytes, out: Path, env_ids: list[str], seeds: list[int], grid: list[str], flags: list[str]
) -> list[Job]:
    """One job for each variant, env and seed. A variant is the script's `source` with one set of flags."""
    fixed = [(flag(spelt.lstrip("-")), values) for spelt, values in group(flags)]
    axes = dict(map(_axis, grid))
    for name in [name for name, _ in fixed] + list(axes):
        if name in OWN_FLAGS:
            raise UserError(
                f"rl-launch sets {name} itself; " + (f"use {OWN_FLAGS[name]}" if OWN_FLAGS[name] else "leave it out")
            )
    if len(axes) < len(grid) or set(map(field_of, axes)) & set(map(field_of, dict(fixed))):
        raise UserError("a flag of --grid is given twice; put all its values in one --grid, and nowhere else")

    variants = []
    for point in itertools.product(*axes.values()):
        crossed = [(name, [value]) for name, value in zip(axes, point, strict=True)]
        settings = sorted(fixed + crossed, key=lambda setting: field_of(setting[0]))  # so order is no difference
        label = folder.safe_name("-".join([script.stem, *(f"{name[2:]}-{value}" for name, (value,) in crossed)]))
        path = variant_folder(out, script, label, source + json.dumps(settings).encode())
        words = [word for name, values in fixed + crossed for word in _spelt(name, values)]
        variants.append((path, words))

    jobs = []
    for seed, env_id, (path, words) in itertools.product(seeds, env_ids or [""], variants):
        name = folder.safe_name(env_id)
        name += (
            f"-{folder.checksum(env_id.encode())[:8]}" if env_id and name != env_id else ""
        )  # two ids may share a safe name
        own = ["--env-id", env_id] * bool(env_id) + ["--seed", str(seed)]
        jobs.append(Job(path / script.name, path / f"{name}__seed{seed}", (*words, *own), script.parent))
    return list(dict.fromkeys(jobs))


def variant_folder(out: Path, script: Path, label: str, identity: bytes) -> Path:
    """The one of this `identity` whose runs imported the user's own modules as they are now, under any label."""
    version = folder.checksum(identity)[:8]
    path = next(out.glob(f"{folder.safe_name(script.stem)}*-{version}"), out / f"{label}-{version}")
    is_outdated = any(are_edited(folder.read_json(config) or {}) for config in path.glob(f"*/{folder.CONFIG}"))
    return variant_folder(out, script, label, identity + b"\n") if is_outdated else path


def _axis(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    values = re.findall(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+", listed)  # a comma within brackets is part of the value
    if not (name.strip("-") and values):
        raise UserError(f"--grid takes FLAG=VALUE,VALUE,..., such as tau=0.005,0.02, not {text!r}")
    return flag(name.lstrip("-")), [value.strip() for value in values]


def field_of(name: str) -> str:
    return name.removeprefix("--").removeprefix("no-")


def _spelt(name: str, values: list[str]) -> list[str]:
    return [f"{name}={values[0]}"] if values and values[0].startswith("--") else [name, *values]

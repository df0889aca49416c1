"""The raw numbers: a line of JSON for each measurement, with its name, command, commit and CPU."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from benchmarks.measure import Numbers

RAW = Path(__file__).with_name("results.jsonl")


def read(path: Path) -> dict[str, Numbers]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["name"]: entry for entry in map(json.loads, lines)}


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    if isinstance(value, np.integer):
        return int(value)
    return float(f"{value:.5g}") if isinstance(value, float | np.floating) else value


def add(path: Path, entry: Numbers) -> None:
    with FileLock(path.with_suffix(".lock")):
        entries = read(path) | {entry["name"]: rounded(entry)}
        draft = path.with_suffix(".new")
        draft.write_text("".join(json.dumps(entries[name], separators=(",", ":")) + "\n" for name in sorted(entries)))
        draft.replace(path)

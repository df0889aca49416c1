"""`--help`: the script's docstring and presets, its own flags, and then the run's."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from typing import Any

import tyro

from utils.flags.spelling import spell
from utils.ranges import flag


def show_help(args_type: Any, argv: Sequence[str], aliases: Mapping[str, str]) -> None:
    notes, chosen = [], {}
    pairs = set(pairwise(part for word in argv for part in word.split("=", 1)))
    for name, values in getattr(args_type, "presets", {}).items():
        notes.append(f"The preset {name} stands for: {' '.join(spell(*pair) for pair in values.items())}")
        if ("--preset", name) in pairs:
            chosen = {"preset": name}
    if aliases:
        notes.append(f"Aliases: {', '.join(f'{flag(alias)} for {flag(name)}' for alias, name in aliases.items())}")
    docstring = (sys.modules[args_type.__module__].__doc__ or "").strip()
    description = "\n\n".join([docstring, *(textwrap.fill(note, 100, break_on_hyphens=False) for note in notes)])

    shown = io.TextIOWrapper(io.BytesIO(), sys.stdout.encoding.lower())  # tyro draws boxes only for "utf-8"
    with redirect_stdout(shown), suppress(SystemExit):
        tyro.cli(args_type, args=["--help"], default=args_type(**chosen), description=description)
    shown.seek(0)
    try:
        print(_in_two_boxes(shown.read()), end="", flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise SystemExit(0)


def _in_two_boxes(text: str) -> str:
    """tyro draws one box for a flat dataclass. In every script's `Args`, the run's flags start at --seed."""
    found = re.search(r"(╭─ options ─+╮\n)(.*?\n)(│ --seed .*?)(╰─+╯\n)", text, re.DOTALL)
    if not found:
        return text
    top, own, of_run, bottom = found.groups()
    first, second = (f"╭─ {title} ".ljust(len(top) - 2, "─") + "╮\n" for title in ("this script", "the run"))
    return text.replace(found[0], first + own + bottom + second + of_run + bottom)

"""From the command line to a script's `Args`, and its `--help`."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import pairwise
from typing import NoReturn, TypeVar

import tyro

from utils import folder
from utils.errors import UserError
from utils.flags.run_args import RunArgs
from utils.flags.spelling import respell, spell
from utils.ranges import annotations_of, flag

ArgsT = TypeVar("ArgsT", bound=RunArgs)


def parse_args(args_type: type[ArgsT], argv: Sequence[str], aliases: Mapping[str, str]) -> ArgsT:
    """What was typed, as if it had been given from Python. `aliases` maps further flag names to fields."""
    if {"-h", "--help"} & set(argv):
        _show_help(args_type, argv, aliases)
    typed, complaint = respell(argv, args_type, aliases), io.StringIO()
    try:
        with redirect_stderr(complaint):
            parsed = tyro.cli(args_type, args=[word for words in typed.values() for word in words])
    except SystemExit:
        boxed = re.findall(r"│(.*)│", re.sub(r"\x1b\[[\d;]*m", "", complaint.getvalue()))
        raise UserError(re.split("──|For full helptext", " ".join(boxed))[0] or complaint.getvalue()) from None

    given = {name: getattr(parsed, name) for name in typed}
    if os.environ.get("WANDB_SWEEP_ID") and not parsed.evaluate:
        # An agent starts a preempted run again with no sign but the same id, so the id names the folder.
        run_dir = parsed.run_dir or folder.default_path(parsed, os.environ["WANDB_RUN_ID"])
        given = {"track": True, "resume": True} | given | {"run_dir": run_dir}
    return args_type(**given)


def _show_help(args_type: type[RunArgs], argv: Sequence[str], aliases: Mapping[str, str]) -> NoReturn:
    notes, chosen = [], {}
    pairs = set(pairwise(part for word in argv for part in word.split("=", 1)))
    for name, values in args_type.presets.items():
        notes.append(f"The preset {name} stands for: {' '.join(spell(*pair) for pair in values.items())}")
        if ("--preset", name) in pairs:
            chosen = {"preset": name}
    if aliases:
        notes.append(f"Aliases: {', '.join(f'{flag(alias)} for {flag(name)}' for alias, name in aliases.items())}")
    docstring = (sys.modules[args_type.__module__].__doc__ or "").strip()
    description = "\n\n".join([docstring, *(textwrap.fill(note, 100, break_on_hyphens=False) for note in notes)])

    shown = io.TextIOWrapper(io.BytesIO(), sys.stdout.encoding.lower())  # tyro draws boxes only for "utf-8"
    with redirect_stdout(shown), suppress(SystemExit):
        tyro.cli(args_type, args=["--help"], default=args_type(**chosen), description=description)  # type: ignore[arg-type]
    shown.seek(0)
    try:
        print(_in_two_boxes(shown.read()), end="", flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise SystemExit(0)


def _in_two_boxes(text: str) -> str:
    """tyro draws one box for a flat dataclass, with the inherited flags first."""
    found = re.search(r"(╭─ options ─+╮\n)(.*?\n)(╰─+╯\n)", text, re.DOTALL)
    if not found:
        return text
    top, rows, bottom = found.groups()
    inherited = {"-h", *map(flag, annotations_of(RunArgs))}
    boxes = {"this script": "", "the run": ""}
    for entry, name in re.findall(r"(│ (-[\w-]+).*\n(?:│  .*\n)*)", rows):
        boxes["the run" if name in inherited else "this script"] += entry
    drawn = (f"╭─ {title} ".ljust(len(top) - 2, "─") + f"╮\n{entries}{bottom}" for title, entries in boxes.items())
    return text.replace(found[0], "".join(drawn))

"""A script imports this first. It registers the project's envs, and keeps the helpers apart from your own modules.

Most projects have a `utils`, `wrappers` or `evals`. Where yours does, your modules get yours. The helpers then load as
`onefile_rl.utils` and so on, and go by their short names only in this project's code and in files that import this one.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onefile_envs  # noqa: F401

HELPERS = ("utils", "wrappers", "evals")
if sys.platform == "win32":
    raise SystemExit("error: onefile-rl needs Linux or macOS; on Windows, run it in WSL")

__path__ = [str(Path(__file__).parent)]
_plain_import = builtins.__import__


def _is_ours(place: str) -> bool:
    return Path(place, "onefile_envs").is_dir()


class UsersFirst:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in HELPERS:
            return None
        homes = os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))
        # Away from where the user works, a folder without __init__.py gives way to ours, if Python would find ours.
        found = PathFinder.find_spec(name, [place for place in (homes[0], *sys.path) if not _is_ours(place)])
        if found and not found.origin and any(map(_is_ours, sys.path)):
            return PathFinder.find_spec(name, [home for home in homes if not _is_ours(home)])
        return found


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    top = name.partition(".")[0]
    if top in HELPERS and fromlist and globals and not level:
        is_ours = str(globals.get("__name__")).startswith(("onefile_rl.", "onefile_envs", "onefile_tools"))
        if is_ours or not UsersFirst.find_spec(top):
            name = f"{__name__}.{name}"
        elif __name__ in globals:  # a copy of a script may want some names of each
            with suppress(ModuleNotFoundError):
                ours = _plain_import(f"{__name__}.{name}", globals, locals, fromlist)
                lacking = [wanted for wanted in fromlist if not hasattr(ours, wanted)]
                theirs = vars(_plain_import(name, globals, locals, lacking)) if lacking else {}
                return SimpleNamespace(**theirs | vars(ours))
    return _plain_import(name, globals, locals, fromlist, level)


if any(map(UsersFirst.find_spec, HELPERS)):
    sys.meta_path.insert(0, UsersFirst)
    builtins.__import__ = _import  # type: ignore[assignment]

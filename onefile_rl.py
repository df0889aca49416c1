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
from typing import Any

import onefile_envs  # noqa: F401

HELPERS = ("utils", "wrappers", "evals")
__path__ = [str(Path(__file__).parent)]
_plain_import = builtins.__import__


class UsersFirst:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in HELPERS:
            return None
        places = [place for place in (os.getcwd(), *sys.path) if not Path(place, "onefile_envs").is_dir()]
        return PathFinder.find_spec(name, places)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    is_helper = fromlist and globals and not level and name.partition(".")[0] in HELPERS
    if is_helper and str(globals.get("__name__")).startswith(("onefile_rl.", "onefile_envs", "onefile_tools")):
        name = f"{__name__}.{name}"
    elif is_helper and __name__ in globals:  # a copy of a script may want some names of each
        with suppress(ModuleNotFoundError):
            ours = _plain_import(f"{__name__}.{name}", globals, locals, fromlist)
            if all(hasattr(ours, wanted) for wanted in fromlist) or not UsersFirst.find_spec(name.partition(".")[0]):
                return ours
    return _plain_import(name, globals, locals, fromlist, level)


if any(map(UsersFirst.find_spec, HELPERS)):
    sys.meta_path.insert(0, UsersFirst)
    builtins.__import__ = _import  # type: ignore[assignment]

"""Digests of the user's own modules. An edit to an env or a wrapper changes a run as much as one to its script."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from utils.archive import checksum

OUR_PARTS = ("utils", "wrappers", "evals", "onefile_envs", "onefile_tools", "onefile_rl.py")
NOT_OWN = [Path(__file__).parent.parent / name for name in OUR_PARTS] + [Path(sysconfig.get_path("stdlib"))]


def digest(path: str | Path) -> str:
    return checksum(b"\n".join(Path(path).read_bytes().splitlines()))[:6]


def loaded_modules(script: Path) -> dict[str, str]:
    """Those that this process has imported, other than the script, the program that calls it, and installed ones."""
    found, others = {}, tuple(os.path.join(place, "") for place in map(os.path.realpath, [*NOT_OWN, script]))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import at a plain getattr
        if not isinstance(file, str) or name.endswith("main__") or "-packages" + os.sep in file:
            continue
        if os.path.isfile(file) and not os.path.join(os.path.realpath(file), "").startswith(others):
            found[name] = digest(file)
    return dict(sorted(found.items()))


def with_edits(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """A module that changed during a run has each of its digests, joined by +."""
    changed = {name: f"{then[name]}+{now[name]}" for name in now if not then.get(name, now[name]).endswith(now[name])}
    if changed:
        print(f"{', '.join(changed)} changed since this run last trained, so it is now a variant of its own")
    return {**now, **then, **changed}


def are_edited(modules: Mapping[str, str], home: Path) -> bool:
    """Whether a script in `home` would now import other text under one of these names. Nothing is imported."""
    for name, then in modules.items():
        *packages, last = name.split(".")
        places: list[str | Path] = [os.getcwd(), home, *sys.path]
        if (top := find_spec(name.partition(".")[0])) and top.origin:  # an editable install need not be on the path
            places.append(Path(top.origin).parents[top.submodule_search_locations is not None])
        spec = PathFinder.find_spec(last, [os.path.join(place, *packages) for place in places])
        if spec and spec.origin and digest(spec.origin) != then:
            return True
    return False

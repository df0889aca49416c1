"""Digests of the user's own modules. An edit to an env or a wrapper changes a run as much as one to its script."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utils.archive import checksum

OUR_PARTS = ("utils", "wrappers", "evals", "onefile_envs", "onefile_tools", "onefile_rl.py")
NOT_OWN = [Path(__file__).parent.parent / name for name in OUR_PARTS] + [Path(sysconfig.get_path("stdlib"))]


def digest(path: str | Path) -> str:
    return checksum(b"\n".join(Path(path).read_bytes().splitlines()))[:6]


def loaded_modules(script: Path) -> dict[str, str]:
    """The files that this process has imported, other than the script, its caller, and installed ones."""
    found, others = {}, tuple(os.path.join(place, "") for place in map(os.path.realpath, [*NOT_OWN, script]))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import at a plain getattr
        if not isinstance(file, str) or name.endswith("main__") or "-packages" + os.sep in file:
            continue
        if os.path.isfile(file) and not os.path.join(os.path.realpath(file), "").startswith(others):
            found[name] = os.path.abspath(file).removeprefix(os.path.join(os.getcwd(), ""))  # a project may move
    return dict(sorted(found.items()))


def note_modules(config: dict[str, Any], script: Path, has_trained: bool) -> None:
    """A module that changed during a run has each of its digests, joined by +."""
    files, then = loaded_modules(script), config.get("modules", {}) if has_trained else {}
    now = {name: digest(file) for name, file in files.items()}
    changed = {name: f"{then[name]}+{now[name]}" for name in now if not then.get(name, now[name]).endswith(now[name])}
    if changed:
        print(f"{', '.join(changed)} changed since this run last trained, so it is now a variant of its own")
    config |= {"modules": now | then | changed, "module_files": files}


def are_edited(config: Mapping[str, Any]) -> bool:
    """Whether a file that this run imported has other text now."""
    files = config.get("module_files", {})
    return any(os.path.isfile(file) and digest(file) != config["modules"][name] for name, file in files.items())

"""Importing the module that an env id or a wrapper names, and the rule for names that were read from a file."""

import importlib
import os
import shlex
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import gymnasium as gym

from utils.errors import UserError


def import_module(module: str, example: str = "my_module:Name-v0") -> ModuleType:
    _check_name(module, example)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # the module is there, and one of its own imports failed
            raise
        raise UserError(
            f"no module {module!r} in this folder or installed; work in the folder that has it, "
            f"and spell it as {example}, without .py"
        ) from error


def wrapper_classes(module: ModuleType) -> dict[str, type]:
    classes = {name: kind for name, kind in vars(module).items() if isinstance(kind, type)}
    return {name: kind for name, kind in classes.items() if issubclass(kind, gym.Wrapper | gym.vector.VectorWrapper)}


def vet_import(module: str, folder: Path, to_allow: str) -> None:
    """Before importing what a file in `folder` names: refuse code that came with the file, and announce any other."""
    _check_name(module, "my_module:Name-v0")
    if "__main__" in module.split("."):
        raise UserError(f"{folder} asks to import {module}, which would run a program")
    if not Path.cwd().is_relative_to(folder.resolve()):  # the folder that the user works in is the user's own
        for place in _places(module):
            if any(level.resolve() == folder.resolve() for level in (place, *place.parents, *place.resolve().parents)):
                raise UserError(
                    f"{folder} asks to import {module}, which is code that came with it ({place}); "
                    f"if you trust it, type {to_allow}"
                )
    print(f"importing {module}, a module that the files in {folder.absolute()} name", file=sys.stderr)


def vet_wrappers(specs: Collection[str], folder: Path, vetted: str = "") -> None:
    modules = [spec.partition("(")[0].rpartition(":")[0].strip() for spec in specs]
    for module in dict.fromkeys(modules):
        if module not in ("", vetted):
            vet_import(module, folder, shlex.join(["--wrappers", *specs]))


def _check_name(module: str, example: str) -> None:
    if os.getcwd() not in sys.path:  # Python looks beside the script, but the user's module is in the current folder
        sys.path.insert(0, os.getcwd())
    if not all(part and "/" not in part and "\\" not in part for part in module.split(".")):
        raise UserError(f"{module!r} is not a module's name; write {example}, or my_folder.{example}")


def _places(module: str) -> Iterator[Path]:
    """The files and folders of a module and of the packages above it. Nothing is imported."""
    top, *rest = module.split(".")
    spec = find_spec(top)
    while spec:
        folders = list(spec.submodule_search_locations or ())
        yield from (Path(place).absolute() for place in folders + [spec.origin] * spec.has_location if place)
        spec = PathFinder.find_spec(rest.pop(0), folders) if rest and folders else None

"""A run's config and its model files, which the config vouches for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from utils import folder
from utils.errors import writing


class Keeper:
    def __init__(self, run_dir: Path, config: dict[str, Any]) -> None:
        self.dir, self.config = run_dir, config
        self.created: set[str] = set()  # the files that this process has added to the folder

    def note(self, **entries: Any) -> None:
        self.config |= entries
        folder.write_json(self.dir / folder.CONFIG, self.config)

    def write_model(self, name: str, model: bytes) -> None:
        checksums = self.config["checksums"]
        # First, and beside the earlier ones, so that a kill in between leaves no sound model suspect.
        self.note(checksums=checksums | {name: sorted({*checksums.get(name, ()), folder.checksum(model)})})
        self.created |= set() if (self.dir / name).exists() else {name}
        folder.write_bytes(self.dir / name, model)

    def set_aside_results(self, total_timesteps: int) -> None:
        """Keep a finished run's model and results under the names of their last step."""
        results = folder.read_json(self.dir / folder.RESULTS)
        if results and results["total_timesteps"] != total_timesteps:
            model, suffix = self.dir / self.config["model"], f".step-{results['global_step']}"
            if self.config["args"].get("save_model", True) and model.exists():
                self.write_model(model.with_stem(model.stem + suffix).name, model.read_bytes())
            with writing(self.dir):
                (self.dir / folder.RESULTS).replace(self.dir / f"results{suffix}.json")

    def note_schedule(self, step: int, total_timesteps: int) -> None:
        """A run whose schedule was laid out for another length up to `step` is a variant of its own."""
        if (earlier := self.config["args"].get("total_timesteps", total_timesteps)) != total_timesteps:
            self.note(earlier_lengths=[*self.config["earlier_lengths"], [step, earlier]])

    def keep_if_best(self, name: str, step: int, mean_return: float, model: Callable[[], bytes]) -> None:
        """The record is in the config, not the checkpoint, so that a resume from before it keeps the better model."""
        path, checksums = self.dir / name, self.config["checksums"]
        if path.exists() and folder.checksum(path.read_bytes()) not in checksums.get(name, ()):
            self.note(checksums={other: sums for other, sums in checksums.items() if other != name})  # a script's own
        elif "best" not in self.config or mean_return > self.config["best"]["mean_return"]:
            self.write_model(name, model())
            self.note(best={"step": step, "mean_return": mean_return})

"""`--record-gait`: the brittle star's steps as a table, and its first episode as a figure."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from onefile_envs.brittle_star.body import ARMS, SECONDS_PER_STEP
from onefile_envs.brittle_star.env import BrittleStarEnv
from utils import folder
from utils.errors import UserError, require_extra, writing
from wrappers import Episodes, Policy

PLANES = ("in_plane", "out_of_plane")
DISK = ("x", "y", "z", "roll", "pitch", "yaw")
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9")  # Okabe and Ito's, by arm


def star_of(env: Episodes, flag: str) -> BrittleStarEnv:
    if not isinstance(env.unwrapped, BrittleStarEnv):
        raise UserError(f"{flag} is for the brittle star; leave it out for this env")
    return env.unwrapped


def columns_of(star: BrittleStarEnv) -> dict[str, np.ndarray]:
    """The episode so far, with a row for its start and for each step."""
    obs, batch, joints = np.array(star.history), star.batch, star.body.model.nu
    steps, wound = np.arange(len(obs)), batch.wound(0)
    columns = {"step": steps, "time": steps * SECONDS_PER_STEP}
    columns |= {f"disk_{name}": obs[:, 4 * joints + index] for index, name in enumerate(DISK)}
    if star.task == "directed":
        columns |= {f"target_{name}": np.full(len(obs), at) for name, at in zip("xy", batch.targets[0], strict=True)}
    columns["damaged_arm"] = np.where(steps >= batch.damage_step, wound[1] if wound else -1, -1)
    segments = [f"arm{arm}_segment{segment}" for arm, count in enumerate(star.body.arms) for segment in range(count)]
    for index, segment in enumerate(segments):
        for joint, plane in enumerate(PLANES, 2 * index):
            columns[f"{segment}_{plane}_angle"] = obs[:, joint]
            columns[f"{segment}_{plane}_torque"] = obs[:, 2 * joints + joint]
        columns[f"{segment}_contact"] = obs[:, 4 * joints + 12 + index]
    return columns


def draw(episode: dict[str, np.ndarray], kind: str, reach: float = 0.4) -> bytes:
    """`kind` is that of the episode's damage, if it has any."""
    from matplotlib.figure import Figure

    def summed(arm: int, ending: str) -> Any:
        return sum(
            values for name, values in episode.items() if name.startswith(f"arm{arm}_") and name.endswith(ending)
        )

    figure = Figure((10, 6), layout="constrained")
    axes = figure.subplot_mosaic(
        [["ground", "path"], ["in_plane", "path"], ["out_of_plane", "path"]], width_ratios=[3, 2]
    )
    time, x, y, hurt = (episode[name] for name in ("time", "disk_x", "disk_y", "damaged_arm"))
    present = [arm for arm in range(ARMS) if f"arm{arm}_segment0_contact" in episode]
    struck = time[np.argmax(hurt >= 0)]
    for arm in set(range(ARMS)) - set(present):
        axes["ground"].text(time[-1] / 2, arm, "missing", color="grey", ha="center", va="center")
    for arm in present:
        name = f"arm {arm}" + f", {kind} from {struck:g} s" * bool(hurt[-1] == arm)
        touching = [(start - SECONDS_PER_STEP, SECONDS_PER_STEP) for start in time[summed(arm, "contact") > 0]]
        axes["ground"].broken_barh(touching, (arm - 0.4, 0.8), color=COLOURS[arm], linewidth=0)
        for plane in PLANES:
            bend = np.degrees(summed(arm, f"_{plane}_angle"))
            axes[plane].plot(time, bend, color=COLOURS[arm], linewidth=1, label=name)
        for row in (0, len(time) // 2, -1):
            direction = episode["disk_yaw"][row] + 2 * np.pi * arm / ARMS
            ends = x[row] + np.array([0, reach * np.cos(direction)]), y[row] + np.array([0, reach * np.sin(direction)])
            axes["path"].plot(*ends, color=COLOURS[arm], linewidth=2)
    axes["path"].plot(x, y, color="black", linewidth=1)
    axes["path"].annotate("start", (x[0], y[0]), (6, 6), textcoords="offset points")
    if "target_x" in episode:
        target = episode["target_x"][0], episode["target_y"][0]
        axes["path"].plot(*target, "kx")
        axes["path"].annotate("target", target, (0, 6), textcoords="offset points", ha="center")
    axes["path"].set(title="From above, with the arms' bases", xlabel="x (m)", ylabel="y (m)")
    axes["path"].margins(0.1)
    axes["path"].set_aspect("equal", "datalim")
    axes["ground"].set(title="On the ground", ylabel="Arm", yticks=range(ARMS), ylim=(ARMS - 0.5, -0.5))
    axes["in_plane"].set(title="Sideways bend, summed over the arm's joints", ylabel="Degrees")
    axes["out_of_plane"].set(title="Vertical bend", xlabel="Seconds", ylabel="Degrees")
    for name in ("ground", *PLANES):
        axes[name].set_xlim(0, time[-1])
        if struck:
            axes[name].axvline(struck, color="black", linestyle=":", linewidth=1)
    figure.legend(*axes["in_plane"].get_legend_handles_labels(), loc="outside upper center", ncols=ARMS, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


class Gait:
    """Refuses a path that will not do at once, before any episode is played."""

    def __init__(self, path: str) -> None:
        require_extra("brittle-star", "matplotlib")
        self.path = Path(path)
        if self.path.suffix.lower() != ".csv" or self.path.is_dir():  # so that a slip cannot overwrite a model
            raise UserError(f"--record-gait takes a file name that ends in .csv, not {path}")
        self.episodes: list[dict[str, np.ndarray]] = []

    def tap(self, env: Episodes, policy: Policy) -> Policy:
        self.star = star_of(env, "--record-gait")
        self.star.keeps_history = True
        with writing(self.path, "choose another --record-gait"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return policy

    def keep_episode(self) -> None:
        if not self.episodes:
            self.first_damage = (self.star.batch.wound(0) or ("",))[0]
        number = np.full(len(self.star.history), len(self.episodes))
        self.episodes.append({"episode": number} | columns_of(self.star))

    def write(self) -> None:
        rows = np.vstack([np.column_stack(list(episode.values())) for episode in self.episodes])
        with folder.replacing(self.path) as file:
            np.savetxt(file, rows, "%.7g", ",", header=",".join(self.episodes[0]), comments="")
        folder.write_bytes(self.path.with_suffix(".png"), draw(self.episodes[0], self.first_damage))
        print(f"gait: {self.path}, and its first episode in {self.path.with_suffix('.png')}")

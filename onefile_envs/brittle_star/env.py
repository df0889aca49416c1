"""The Gymnasium envs: a vector env, and an ordinary env that is a vector of one."""

import copy
import math
import os
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from onefile_envs.brittle_star import tasks
from onefile_envs.brittle_star.body import SECONDS_PER_STEP, Body, arm_lengths
from onefile_envs.brittle_star.damage import KINDS, UNHURT, damaged_model, inflict
from onefile_envs.brittle_star.native import NativePhysics

LEAST_DISTANCE = 1e-3  # metres: the cost of transport of an animal that stands still stays finite


def require(name: str, value: Any, holds: bool, wanted: str) -> None:
    if not holds:
        raise gym.error.Error(f"{name} must be {wanted}, not {value!r}")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and math.isfinite(value)


class BrittleStarVectorEnv(gym.vector.VectorEnv):
    """docs/brittle-star.md lists the arguments and the observation. Ended envs reset on their next step."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    SAVED = ("obs", "potentials", "targets", "steps", "ended", "wounds", "work")

    def __init__(
        self,
        num_envs: int,
        task: str,
        segments_per_arm: Any = 4,
        control: str = "position",
        target_distance: float = 3.0,
        max_episode_steps: int = 125,
        reset_noise: float = 0.0,
        random_yaw: bool = False,
        solver_iterations: int = 4,
        solver_ls_iterations: int = 10,
        backend: str | None = None,
        threads: int | None = None,
        damage: Any = None,
        damaged_arm: int | str = "random",
        damage_step: int = 0,
        damage_chance: float = 1.0,
    ) -> None:
        backend = backend or "native"
        threads = (os.cpu_count() or 1) if threads is None else threads
        require("task", task, task in tasks.TASKS, f"one of {tasks.TASKS}")
        require("control", control, control in ("position", "torque"), "position or torque")
        require("backend", backend, backend in ("native", "mjx"), "native or mjx")
        require("target_distance", target_distance, is_number(target_distance) and target_distance > 0, "above 0")
        require("reset_noise", reset_noise, is_number(reset_noise) and reset_noise >= 0, "0 or more")
        require("random_yaw", random_yaw, random_yaw in (True, False), "true or false")
        counts = {"num_envs": num_envs, "threads": threads, "max_episode_steps": max_episode_steps}
        counts |= {"solver_iterations": solver_iterations, "solver_ls_iterations": solver_ls_iterations}
        for name, count in counts.items():
            require(name, count, isinstance(count, int | np.integer) and count > 0, "a whole number above 0")

        self.num_envs, self.task, self.backend, self.max_episode_steps = num_envs, task, backend, max_episode_steps
        self.target_distance, self.reset_noise, self.random_yaw = target_distance, reset_noise, random_yaw
        self.body = Body(arm_lengths(segments_per_arm), control, solver_iterations, solver_ls_iterations)
        self._plan_damage(damage, str(damaged_arm), damage_step, damage_chance)
        model = self.body.model
        if backend == "native":
            self.physics: Any = NativePhysics(model, num_envs, threads)
        else:
            from onefile_envs.brittle_star.mjx import MjxPhysics

            self.physics = MjxPhysics(model, num_envs)

        self.generators: list[np.random.Generator] = []
        self.targets, self.steps, self.ended = np.zeros((num_envs, 2)), np.zeros(num_envs, int), np.ones(num_envs, bool)
        self.wounds = np.full((num_envs, 2), UNHURT)  # this episode's kind, as an index of KINDS, and arm
        self.work, self.weights = np.zeros(num_envs), np.ones(num_envs)  # joules in this episode, and newtons
        self.powered = np.ones((num_envs, model.nu), bool)
        self.obs, self.potentials, _ = self._read(np.zeros((num_envs, model.nsensordata)))
        self.single_observation_space = spaces.Box(-np.inf, np.inf, self.obs.shape[1:], np.float64)
        self.low, self.high = model.actuator_ctrlrange.T.astype(np.float32)
        self.single_action_space = spaces.Box(self.low, self.high)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Resets every env, or those in `options["reset_mask"]`. Env i takes `seed` + i, or its entry in a list."""
        if seed is not None:
            super().reset(seed=seed[0] if isinstance(seed, list) else seed)
            seeds = seed if isinstance(seed, list) else range(seed, seed + self.num_envs)
            self.generators = [np.random.default_rng(own_seed) for own_seed in seeds]
        mask = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        model = self.body.model
        state = np.zeros((self.num_envs, model.nq + 2 * model.nv))
        for index in np.flatnonzero(mask):
            generator = self.generators[index] if self.generators else self.np_random
            uniform = generator.uniform
            angle, yaw = uniform(-np.pi, np.pi, 2) * [1, self.random_yaw]
            self.targets[index] = self.target_distance * np.cos(angle), self.target_distance * np.sin(angle)
            pose = *tasks.start_position(self.task), np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
            hinge_angles, hinge_speeds = uniform(-self.reset_noise, self.reset_noise, (2, model.nu))
            start = np.concatenate([pose, model.qpos0[7:] + hinge_angles, np.zeros(6), hinge_speeds])
            state[index, : start.size] = start
            is_hurt = self.kinds and generator.random() < self.damage_chance  # drawn last, so a seed keeps its target
            self.wounds[index] = (generator.choice(self.kinds), generator.choice(self.arms)) if is_hurt else UNHURT
        self.steps[mask], self.ended[mask], self.work[mask] = 0, False, 0
        obs, potentials, _ = self._read(self._place(mask, state))
        self.obs[mask], self.potentials[mask] = obs[mask], potentials[mask]
        return self.obs.copy(), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if self.ended.all():
            return self.reset()[0], np.zeros(self.num_envs), self.ended.copy(), self.ended.copy(), {}
        # As in biorobot, the sensors lag the state by one physics step.
        controls = np.clip(actions, self.low, self.high)
        sensors, unstable = self.physics.step(controls)
        obs, potentials, arrived = self._read(np.where(unstable[:, None], 0, sensors))
        running = ~self.ended
        sound = running & ~unstable  # an unstable simulation ends its episode where it last was, with no reward
        rewards = np.where(sound, potentials - self.potentials, 0)
        self.work += np.where(sound, self._work_done(controls, obs), 0)
        self.obs[sound], self.potentials[sound] = obs[sound], potentials[sound]
        self.steps += 1
        if self.kinds and (struck := sound & (self.steps == self.damage_step) & (self.wounds[:, 0] != UNHURT)).any():
            self._place(struck, self.physics.state())
        terminated = sound & arrived
        truncated = running & (unstable | (self.steps >= self.max_episode_steps))
        info = {"unstable": running & unstable} | ({"is_success": terminated.copy()} if self.task == "directed" else {})
        distance = np.hypot(*(self.obs[:, 4 * self.body.model.nu :][:, :2] - tasks.start_position(self.task)[:2]).T)
        info["speed"] = distance / (self.steps * SECONDS_PER_STEP)
        info["cost_of_transport"] = self.work / (self.weights * np.maximum(distance, LEAST_DISTANCE))
        if self.ended.any():
            self.reset(options={"reset_mask": self.ended})
        self.ended = terminated | truncated
        return self.obs.copy(), rewards, terminated, truncated, info | {f"_{key}": running for key in info}

    def state_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name).copy() for name in self.SAVED}
        saved |= {"physics": self.physics.state(), "generators": copy.deepcopy(self.generators)}
        return saved | {"generator": self.np_random.bit_generator.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.np_random.bit_generator.state = saved["generator"]
        self.generators = copy.deepcopy(saved["generators"])
        for name in self.SAVED:
            getattr(self, name)[...] = saved[name]
        self._place(np.ones(self.num_envs, bool), saved["physics"])

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "physics"):  # an older Gymnasium also closes an env whose arguments were refused
            self.physics.close()

    def wound(self, index: int) -> tuple[str, int] | None:
        """The kind of damage that an env has by now, and the arm."""
        kind, arm = self.wounds[index].tolist()
        return (KINDS[kind], arm) if kind != UNHURT and self.steps[index] >= self.damage_step else None

    def _plan_damage(self, damage: Any, arm: str, step: int, chance: float) -> None:
        kinds = list(damage) if isinstance(damage, list | tuple) else damage.split(",") if type(damage) is str else []
        is_known = damage is None or (bool(kinds) and all(kind in KINDS for kind in kinds))
        require("damage", damage, is_known, f"one of {', '.join(KINDS)}, several with commas between, or None")
        present = np.flatnonzero(self.body.arms).tolist()
        require("damaged_arm", arm, not kinds or arm in ("random", *map(str, present)), f"random, or one of {present}")
        require("damage_step", step, isinstance(step, int | np.integer) and step >= 0, "a whole number, 0 or more")
        require("damage_chance", chance, is_number(chance) and 0 <= chance <= 1, "from 0 to 1")
        if "amputated" in kinds and (self.backend == "mjx" or self.task == "light_escape"):
            raise gym.error.Error("with MJX or light, an arm cannot be amputated by `damage`; use segments_per_arm")
        self.kinds, self.damage_step, self.damage_chance = [KINDS.index(kind) for kind in kinds], step, chance
        self.arms = [each for each in present if arm in ("random", str(each))]
        self._damaged_model = cache(partial(damaged_model, self.body))

    def _place(self, mask: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Put the masked envs into `state`, each with the body that it has by now, and return all envs' sensors."""
        state = state.copy()
        for index in np.flatnonzero(mask).tolist():
            model = self.body.model
            if wound := self.wound(index):
                model = self._damaged_model(*wound)
                if self.steps[index] == self.damage_step:
                    inflict(self.body, *wound, state[index])
            self.physics.set_model(index, model)
            self.powered[index] = model.actuator_gainprm[:, 0] != 0
            self.weights[index] = -model.opt.gravity[2] * model.body_subtreemass[model.jnt_bodyid[0]]
        return self.physics.place(mask, state)

    def _work_done(self, controls: np.ndarray, obs: np.ndarray) -> np.ndarray:
        """The sum of |torque * turn|. A servo's torque is linear in the angle, so the mean of both ends serves."""
        model, joints = self.body.model, self.body.model.nu
        before, after, last_torque = self.obs[:, :joints], obs[:, :joints], obs[:, 2 * joints : 3 * joints]
        wanted = model.actuator_gainprm[:, 0] * controls + model.actuator_biasprm[:, 1] * before
        first_torque = self.powered * np.clip(wanted, *model.actuator_forcerange.T)
        return np.abs((first_torque + last_torque) / 2 * (after - before)).sum(-1)

    def _read(self, sensors: np.ndarray) -> tasks.Reading:
        return tasks.read(self.task, self.body, sensors, self.targets)


class BrittleStarEnv(gym.Env):
    """Takes the vector env's arguments. Gymnasium's TimeLimit wrapper ends its episodes."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / SECONDS_PER_STEP)}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None, backend: str = "native", **arguments: Any) -> None:
        self.batch = BrittleStarVectorEnv(1, task, max_episode_steps=2**62, backend=backend, **arguments)
        self.task, self.body, self.render_mode = task, self.batch.body, render_mode
        self.observation_space, self.action_space = self.batch.single_observation_space, self.batch.single_action_space
        self.mujoco_renderer: Any = None
        self.keeps_history = bool(render_mode)
        self.history: list[np.ndarray] = []  # the episode's observations

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.batch.np_random = self.np_random
        obs = self.batch.reset()[0][0]
        self.history = [obs.copy()]
        return obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, rewards, terminated, truncated, infos = self.batch.step(np.asarray(action)[None])
        if self.keeps_history:
            self.history.append(obs[0].copy())
        info = {key: values[0].item() for key, values in infos.items() if not key.startswith("_")}
        return obs[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        from onefile_envs.brittle_star.camera import FollowingCamera

        if not self.render_mode:
            return None
        self.mujoco_renderer = self.mujoco_renderer or FollowingCamera(self.body)
        physics, model = self.batch.physics, self.body.model
        path = np.array(self.history)[:, 4 * model.nu :][:, :2]
        target = self.batch.targets[0] if self.task == "directed" else None
        return self.mujoco_renderer.picture(physics.state()[0, : model.nq], physics.models[0].geom_rgba, path, target)

    def close(self) -> None:
        self.batch.close()
        if self.mujoco_renderer:
            self.mujoco_renderer.close()
            self.mujoco_renderer = None

"""The brittle star's own view of the world, for one env and for a batch.

The animal has no front. So the arm that points most nearly where it should go is called arm 0, the
others are counted from there, and every vector is given in that arm's frame. One gait then serves all
five directions. A policy for unequal arms keeps its own numbering.

The view is laid out for the body that the policy was made for. What the animal lacks of that reads as zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from onefile_envs.brittle_star.body import ARMS, arm_lengths
from onefile_envs.brittle_star.env import BrittleStarEnv, BrittleStarVectorEnv
from onefile_envs.brittle_star.units import ARM_DIRECTIONS, split
from utils.env_arguments import parse_pairs
from utils.errors import UserError, warn_once
from utils.flags import PositiveInt, RunArgs, Shapes, Steers
from utils.machine import usable_cores
from utils.memory import check_room
from wrappers.episodes import Episodes
from wrappers.layers import layers
from wrappers.make import Wrap, make_env
from wrappers.spaces import Shape, TakesBatches, UnitAction, scaled_in_graph

Unit = Literal["body", "side", "arm"]  # what one pass of the policy's network drives


@dataclass(frozen=True, kw_only=True)
class StarArgs(RunArgs):
    segments_per_arm: tuple[int, ...] = (4,)  # one number, or one for each of the star's five arms; 0 amputates
    policy_segments: tuple[int, ...] = ()  # a larger body to make the networks for; a model brings its own
    controller: Shapes[Literal["central", "arm"]] = "central"  # with arm, all arms share a network
    mirror: Shapes[bool] = True  # the central network drives one side, and its mirror image the other
    backend: Steers[Literal["native", "mjx"] | None] = None  # the star's physics; by default native; mjx is for a GPU
    threads: Steers[PositiveInt | None] = None  # threads for the native physics; by default one per core
    record_gait: Steers[str | None] = None  # with --evaluate: write the star's steps to this .csv file, and draw them
    damage_table: Steers[bool] = False  # with --evaluate: play the star with each kind of damage to each arm

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.record_gait or self.damage_table) and not (self.evaluate and self.eval_episodes):
            raise UserError("--record-gait and --damage-table need the episodes that --evaluate PATH plays")
        if self.damage_table and (self.record_gait or self.record_dataset or self.capture_video or self.upload_model):
            raise UserError("--damage-table plays many bodies, and records none; give each its own command")


class OwnView:
    """Turns a batch of the env's observations into features, and a batch of actions back."""

    def __init__(
        self, env: BrittleStarEnv | BrittleStarVectorEnv, policy_arms: Sequence[int] = (), unit: Unit = "body"
    ) -> None:
        self.task, self.arms = env.task, np.array(env.body.arms)
        self.segments = int(self.arms.sum())
        self.sizes = [2 * self.segments] * 2 + [4 * self.segments, 3, 3, 3, 3, self.segments]  # all but the goal's
        self.parts = [slice(*ends) for ends in pairwise([0, *np.cumsum(self.sizes).tolist(), None])]
        policy_arms = policy_arms or env.body.arms
        if unit == "arm":
            policy_arms = (max(policy_arms),) * ARMS
        if (self.arms > policy_arms).any():
            raise UserError(
                f"the model is for --segments-per-arm {spelt(policy_arms)}, so it cannot drive {spelt(env.body.arms)}: "
                f"arm {np.argmax(self.arms > policy_arms)} has segments that it never had"
            )
        self.symmetric = len(set(policy_arms)) == 1
        self.has_segment = np.concatenate([np.arange(n) < kept for n, kept in zip(policy_arms, self.arms, strict=True)])
        self.has_joint = self.has_segment.repeat(2)
        # For each leading arm: the columns of `observe`'s limbs, where -1 is a zero, and those of the actions.
        sensed = np.concatenate([self.has_joint, self.has_joint, self.has_segment])
        limbs = np.split(np.where(sensed, sensed.cumsum() - 1, -1), [self.has_joint.size, 2 * self.has_joint.size])
        self.limb_order = np.hstack([from_each_arm(columns) for columns in limbs])
        self.joint_order = from_each_arm(np.arange(self.has_joint.size))[-np.arange(ARMS)][:, self.has_joint]
        self.arm_of_base = np.flatnonzero(self.arms)
        self.bases = (np.cumsum(self.arms) - self.arms)[self.arm_of_base]  # each arm's first segment
        directions = ARM_DIRECTIONS[self.arm_of_base]
        self.slope_from_bases = np.linalg.pinv(np.column_stack([directions.real, directions.imag])).T @ [1, 1j]
        self.low, self.high = env.body.model.actuator_ctrlrange.T
        is_split = self.symmetric and unit != "body"
        self.units = split(policy_arms[0], 3 + (self.task == "directed"), unit == "arm") if is_split else None
        if self.units:  # a dense product would wake BLAS's threads, which then spin on the physics' cores
            from scipy.sparse import csr_array  # slow to import, and PPO loads this module for any env

            self.to_units, self.to_joints = csr_array(self.units.senses.T), csr_array(self.units.commands.T)
        self.action_size = len(self.units.commands if self.units else self.has_joint)

    def observe(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, and the leading arms that `command` needs."""
        angles, speeds, _, position, rotation, velocity, spin, touch, goal = (obs[:, part] for part in self.parts)
        roll, pitch, yaw = rotation.T
        to_body = np.exp(-1j * yaw)

        if self.task == "directed":
            heading = planar(goal) * to_body
        elif self.task == "undirected":  # away from the start; the offset decides while the animal is still there
            heading = planar(position) * to_body + 0.1
        else:  # down the slope of the light, as the disk and the arms' bases sense it
            heading = (goal[:, -1:] - goal[:, self.bases]) @ self.slope_from_bases
        bearing = np.angle(heading)
        lead = np.rint(bearing * ARMS / (2 * np.pi)).astype(int) % ARMS * self.symmetric

        up = -np.sin(pitch) + 1j * np.sin(roll) * np.cos(pitch)
        vectors = np.array([np.exp(1j * bearing), up, planar(velocity) * to_body, planar(spin) * to_body]).T
        vectors /= ARM_DIRECTIONS[lead, None]
        limbs = np.concatenate([angles, speeds, np.tanh(touch), np.zeros((len(obs), 1))], axis=1)
        distance = goal[:, 2:] if self.task == "directed" else goal[:, :0]
        disk = [vectors.real, vectors.imag, position[:, 2:], velocity[:, 2:], spin[:, 2:], np.minimum(distance, 1)]
        features = np.concatenate([picked(limbs, self.limb_order[lead]), *disk], axis=1)
        return ((self.to_units @ features.T).T if self.units else features).astype(np.float32, "C"), lead

    def command(self, actions: np.ndarray, lead: np.ndarray) -> np.ndarray:
        """From actions in [-1, 1], counted from the leading arm, to the env's own."""
        actions = (self.to_joints @ actions.astype(np.float32).T).T if self.units else actions
        unit = picked(actions, self.joint_order[lead]).clip(-1, 1)
        return (self.low + (unit + 1) / 2 * (self.high - self.low)).astype(np.float32)

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        """`observe`, the policy and `command` as one function that ONNX can hold: it has no complex numbers."""
        joints, segments = (np.eye(len(has), dtype=np.float32)[has] for has in (self.has_joint, self.has_segment))
        cosines, sines = (np.array([part(ARM_DIRECTIONS)], np.float32) for part in (np.real, np.imag))

        def turned_back(x: Any, y: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
            return x * cos + y * sin, y * cos - x * sin

        def renumbered(values: Any, is_lead: Any, sign: int) -> Any:
            width = values.shape[1]
            turns = (np.roll(np.eye(width, dtype=np.float32), sign * arm * (width // ARMS), 0) for arm in range(ARMS))
            return sum(is_lead[:, arm : arm + 1] * (values @ turn) for arm, turn in enumerate(turns))

        def graph(obs: Any) -> Any:
            angles, speeds, _, position, rotation, velocity, spin, touch, goal = (obs[:, part] for part in self.parts)
            roll, pitch, yaw = rotation[:, :1], rotation[:, 1:2], rotation[:, 2:]
            way, moving, turning = (
                turned_back(vector[:, :1], vector[:, 1:2], xp.cos(yaw), xp.sin(yaw))
                for vector in (goal if self.task == "directed" else position, velocity, spin)
            )
            if self.task == "undirected":
                way = way[0] + 0.1, way[1]
            elif self.task != "directed":
                darker = xp.concatenate(
                    [goal[:, -1:] - goal[:, base : base + 1] for base in self.bases.tolist()], axis=1
                )
                slope = self.slope_from_bases[:, None]
                way = tuple(darker @ np.array(part(slope), np.float32) for part in (np.real, np.imag))
            size = xp.sqrt(way[0] * way[0] + way[1] * way[1])
            way = xp.where(size > 0, way[0] / size, 1.0), xp.where(size > 0, way[1] / size, 0.0)
            lead = xp.argmax(way[0] * cosines + way[1] * sines, axis=1) * int(self.symmetric)
            is_lead = xp.where(lead[:, None] == np.arange(ARMS, dtype=np.int32), 1.0, 0.0)
            up = -xp.sin(pitch), xp.sin(roll) * xp.cos(pitch)
            x, y = (xp.concatenate(parts, axis=1) for parts in zip(way, up, moving, turning, strict=True))
            senses = angles @ joints, speeds @ joints, xp.tanh(touch) @ segments
            limbs = [renumbered(values, is_lead, 1) for values in senses]
            disk = [
                *turned_back(x, y, is_lead @ cosines.T, is_lead @ sines.T),
                position[:, 2:],
                velocity[:, 2:],
                spin[:, 2:],
            ]
            disk += [xp.minimum(goal[:, 2:], 1.0)] if self.task == "directed" else []
            features = xp.concatenate([*limbs, *disk], axis=1)
            if self.units:
                actions = policy(features @ np.float32(self.units.senses)) @ np.float32(self.units.commands)
            else:
                actions = policy(features)
            unit = renumbered(actions, is_lead, -1) @ joints.T
            return scaled_in_graph(spaces.Box(self.low, self.high, dtype=np.float64), unit, xp)

        return graph


def spelt(arms: Sequence[int]) -> str:
    return " ".join(map(str, arms))


def planar(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, 0] + 1j * vectors[:, 1]


def from_each_arm(columns: np.ndarray) -> np.ndarray:
    """Row i has the per-arm `columns`, rotated so that they start with arm i."""
    return np.array([np.roll(columns, -arm * (columns.size // ARMS)) for arm in range(ARMS)])


def picked(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each row's own columns."""
    return values[np.arange(len(values))[:, None], columns]


class OwnObservation(gym.ObservationWrapper, TakesBatches):
    def __init__(self, env: gym.Env, policy_arms: Sequence[int] = (), unit: Unit = "body") -> None:
        super().__init__(env)
        self.view = OwnView(env.unwrapped, policy_arms, unit)  # type: ignore[arg-type]
        features = self.observation(np.zeros(spaces.flatdim(env.observation_space)))
        self.observation_space = spaces.Box(-np.inf, np.inf, features.shape, np.float32)

    def observation(self, observation: np.ndarray, batch: Shape = ()) -> np.ndarray:
        features, self.lead = self.view.observe(np.atleast_2d(observation))
        return features.reshape(*batch, -1)

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        return self.view.in_graph(policy, xp)

    def state_dict(self) -> dict[str, Any]:
        return {"lead": self.lead}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.lead = saved["lead"]


class OwnAction(gym.ActionWrapper, TakesBatches):
    scales_actions = True

    def __init__(self, env: OwnObservation) -> None:
        super().__init__(env)
        self.senses = env
        self.action_space = spaces.Box(-1, 1, (env.view.action_size,), np.float32)

    def action(self, action: Any, batch: Shape = ()) -> np.ndarray:
        return self.senses.view.command(np.atleast_2d(action), self.senses.lead).reshape(*batch, -1)

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        return policy  # the observation's layer does both, since it knows the leading arm


def star_wrappers(env: gym.Env, policy_segments: Sequence[int] = (), unit: Unit = "body") -> gym.Env:
    """The `wrap` of `make_env` that gives a brittle star its own view, and any other env actions in [-1, 1].

    The view is made of the star's own spaces, so under wrappers that change them, the star counts as any other env.
    """
    star, by_arm = env.unwrapped, unit == "arm"
    if not isinstance(star, BrittleStarEnv):
        if by_arm:
            raise UserError("--controller arm is for the brittle star; leave it out for this env")
        return UnitAction(env)
    try:
        policy_arms = arm_lengths(policy_segments or star.body.arms)
    except gym.error.Error as error:
        raise UserError(f"check --policy-segments: {error}") from error
    if (env.observation_space, env.action_space) == (star.observation_space, star.action_space):
        return OwnAction(OwnObservation(env, policy_arms, unit))
    if by_arm or policy_arms != star.body.arms:
        need = "--controller arm" if by_arm else f"a model for --segments-per-arm {spelt(policy_arms)} on another body"
        raise UserError(f"the wrappers change the brittle star's spaces, and {need} needs the animal's own")
    warn_once("the wrappers change the brittle star's spaces, so the policy sees those, and not the animal's own view")
    return UnitAction(env)


def make_star_or_other(args: StarArgs, render_mode: str | None = None, wrappers: Sequence[str | Wrap] = ()) -> Episodes:
    """`make_env` for a script with `--segments-per-arm`."""
    env_kwargs = args.env_kwargs
    if args.segments_per_arm != (4,):  # the env's own default
        if "BrittleStar" not in args.env_id:
            raise UserError(f"--segments-per-arm is for the brittle star, not for {args.env_id}; leave it out")
        env_kwargs = *env_kwargs, f"segments_per_arm={list(args.segments_per_arm)}"
    unit: Unit = "arm" if args.controller == "arm" else "side" if args.mirror else "body"
    view = partial(star_wrappers, policy_segments=args.policy_segments, unit=unit)
    physics = partial(_physics, args)
    env = make_env(args.env_id, args.seed, env_kwargs, render_mode, view, wrappers=wrappers, batch_kwargs=physics)
    if physics(env.plain) and (env.prefers_batch or args.batched):
        check_room({"--num-envs": args.num_envs * mujoco.MjData(env.get_wrapper_attr("body").model).nbuffer})
    elif args.backend and not args.evaluate:
        env.close()
        raise UserError("--backend is for the brittle star without wrappers, or with --batched; leave it out")
    elif args.threads:
        warn_once("--threads has an effect only on the brittle star without wrappers, or with --batched; see --workers")
    return env


def _physics(args: StarArgs, plain: gym.Env) -> dict[str, Any] | None:
    """The batch's own arguments, if `plain` is the star as that batch has it. A thread serves as a worker."""
    spec = plain.spec
    if not (type(plain.unwrapped) is BrittleStarEnv and spec and spec.vector_entry_point) or spec.additional_wrappers:
        return None
    threads = args.threads or (args.workers if args.workers > 1 else spec.kwargs.get("threads"))
    backend = args.backend or spec.kwargs.get("backend")
    return {"threads": threads or len(usable_cores()), "backend": backend}


def units_of(env: Episodes) -> int:
    """How many like parts the observation and the action have, each of which one shared network can serve."""
    views = [layer.view for layer in layers(env) if isinstance(layer, OwnObservation)]
    return views[0].units.number if views and views[0].units else 1


def with_body(settings: dict[str, Any]) -> dict[str, Any]:
    """A model's settings, with the body that it was made for, which a typed body must not change."""
    if "BrittleStar" not in settings.get("env_id", "") or settings.get("policy_segments"):
        return settings
    body = settings.get("segments_per_arm", [4])
    if body == [4]:
        body = parse_pairs(settings["env_kwargs"]).get("segments_per_arm", 4)
    return settings | {"policy_segments": np.ravel(body).tolist()}

"""Wrappers for parameterised actions: a Discrete choice, and one Box of parameters for each choice."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.goal import GoalEnv
from utils.errors import UserError
from wrappers.goal import GoalObservation, ScaledState
from wrappers.spaces import check_bounded, scaled_in_graph, unit_scaling


def choice_and_boxes(space: gym.Space) -> tuple[spaces.Discrete, tuple[Any, ...]]:
    """The parts of a parameterised action space, nested or flat. Refuses any other space."""
    if isinstance(space, spaces.Tuple) and len(space) > 1 and isinstance(space[0], spaces.Discrete):
        choice, *rest = space.spaces
        boxes = rest[0].spaces if len(rest) == 1 and isinstance(rest[0], spaces.Tuple) else tuple(rest)
        assert isinstance(choice, spaces.Discrete)
        if len(boxes) == choice.n and all(isinstance(box, spaces.Box) for box in boxes):
            return choice, boxes
    fits = "use td3_continuous_action_jax.py" if isinstance(space, spaces.Box) else "no script here fits those"
    raise UserError(
        "this script needs actions Tuple((Discrete(k), Box_0, ..., Box_k-1)), nested or flat, with a Box of shape (0,) "
        f"for a choice without parameters; the env has {space}: {fits}"
    )


class FlattenedAction(gym.ActionWrapper):
    """Takes (k, p_0, p_1, ...) for an env that wants (k, (p_0, p_1, ...))."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        choice, boxes = choice_and_boxes(env.action_space)
        self.action_space = spaces.Tuple((choice, *boxes))

    def action(self, action: Any) -> tuple:
        return action[0], tuple(action[1:])

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        return policy


class ScaledAction(gym.ActionWrapper):
    """Takes (k, p_0, p_1, ...) with every parameter in [-1, 1]. It does not clip."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        choice, self.boxes = choice_and_boxes(env.action_space)
        for box in self.boxes:
            check_bounded(box)
        self.scales = [unit_scaling(box) for box in self.boxes]
        self.action_space = spaces.Tuple((choice, *(spaces.Box(-1, 1, box.shape, np.float32) for box in self.boxes)))

    def action(self, action: Any) -> tuple:
        return action[0], *(scale(unit) for scale, unit in zip(self.scales, action[1:], strict=True))

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        def graph(obs: Any) -> tuple:
            (choice, unit), ends = policy(obs), np.cumsum([0, *(box.low.size for box in self.boxes)]).tolist()
            parts = [scaled_in_graph(box, unit[:, ends[k] : ends[k + 1]], xp) for k, box in enumerate(self.boxes)]
            return choice, xp.concatenate(parts, axis=1)

        return graph


class ActionRow(gym.ActionWrapper):
    """Takes one float32 row: the choice, counted from 0, and then every choice's parameters in order."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.choice, boxes = choice_and_boxes(env.action_space)
        self.parameter_sizes = tuple(box.low.size for box in boxes)
        ends = 1 + np.cumsum(self.parameter_sizes)
        self.slices = [slice(end - size, end) for end, size in zip(ends, self.parameter_sizes, strict=True)]
        ones = np.ones(sum(self.parameter_sizes), np.float32)
        self.action_space = spaces.Box(np.insert(-ones, 0, 0), np.insert(ones, 0, self.choice.n - 1))

    def action(self, action: np.ndarray) -> tuple:
        return int(self.choice.start + action[0]), *(action[part] for part in self.slices)

    def in_graph(self, policy: Callable, xp: Any) -> Callable:
        def graph(obs: Any) -> tuple:
            rows = policy(obs)
            return xp.asarray(rows[:, 0], dtype=xp.int32) + int(self.choice.start), rows[:, 1:]

        return graph


def hybrid_wrappers(env: gym.Env) -> gym.Env:
    """The `wrap` of `make_env` for parameterised actions."""
    _, boxes = choice_and_boxes(env.action_space)
    if isinstance(env.unwrapped, GoalEnv):
        env = GoalObservation(env)
    if env.action_space[1] is not boxes[0]:  # type: ignore[index]
        env = FlattenedAction(env)
    env = ScaledAction(env)
    if env.has_wrapper_attr("nominal_low"):
        env = ScaledState(env)
    return ActionRow(env)

"""Wrappers for parameterised actions: a Discrete choice, and one Box of parameters for each choice."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils.errors import UserError
from wrappers.mixed import mixed_wrappers
from wrappers.spaces import check_bounded, unit_scaling


def choice_and_boxes(space: gym.Space) -> tuple[spaces.Discrete, tuple[Any, ...]]:
    """The parts of a parameterised action space, nested or flat. Refuses any other space."""
    if isinstance(space, spaces.Tuple) and len(space) > 1 and isinstance(space[0], spaces.Discrete):
        choice, *rest = space.spaces
        boxes = rest[0].spaces if len(rest) == 1 and isinstance(rest[0], spaces.Tuple) else tuple(rest)
        assert isinstance(choice, spaces.Discrete)
        if len(boxes) == choice.n and all(isinstance(box, spaces.Box) for box in boxes):
            return choice, boxes
    raise UserError(
        "this script needs actions Tuple((Discrete(k), Box_0, ..., Box_k-1)), nested or flat, with a Box of shape (0,) "
        f"for a choice without parameters; the env has {space}, for which see today's hybrid_sac_goal.py"
    )


class FlattenedAction(gym.ActionWrapper):
    """Takes (k, p_0, p_1, ...) for an env that wants (k, (p_0, p_1, ...))."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        choice, boxes = choice_and_boxes(env.action_space)
        self.action_space = spaces.Tuple((choice, *boxes))

    def action(self, action: Any) -> tuple:
        return action[0], tuple(action[1:])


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


def hybrid_wrappers(env: gym.Env) -> gym.Env:
    """The `wrap` of `make_env` for a script that knows only a choice with a Box for each value."""
    choice_and_boxes(env.action_space)
    return mixed_wrappers(env)

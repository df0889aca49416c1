"""Names the faults that users' envs and wrappers commonly have."""

import copy
import re
import traceback
from typing import Any

import gymnasium as gym
import numpy as np

from utils.errors import EnvFault, UserError
from utils.generators import GlobalGenerators, generators_preserved
from wrappers.layers import layers

TRIAL_STEPS = 200  # some statistics wait for their first samples
OLD_RESET = (
    "the env's reset is not of Gymnasium's form; write `def reset(self, *, seed=None, options=None)`, "
    "and end it with `return obs, info`"
)
OLD_STEP = (
    "the env's step gives four values, as in the old Gym; end it with `return obs, reward, terminated, truncated, info`"
)


def name_old_interface(error: Exception) -> None:
    """Raise one line in place of `error`, if that came from calling a `reset` or `step` of the old Gym's form."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(frame.f_locals.get("self"), gym.Wrapper):  # the caller failed, and not the env's own code
        said, method = str(error), frame.f_code.co_name
        if method == "reset" and re.search(
            r"reset\(\) got an unexpected keyword|unpack \(expected 2|cannot unpack", said
        ):
            raise EnvFault(OLD_RESET) from error
        if method == "step" and "unpack (expected 5, got 4)" in said:
            raise EnvFault(OLD_STEP) from error


def refuse_statistics(env: gym.Env, added: list[Any]) -> None:
    """Evaluation and a saved policy get a new env, so statistics that a wrapper gathers would not reach them."""
    for layer in layers(env):
        learns = getattr(layer, "update_running_mean", False)
        if isinstance(layer, gym.wrappers.NormalizeReward) and learns:
            fix = "use --normalize-reward or --reward-scale where the script has them, or a fixed factor"
        elif (isinstance(layer, gym.wrappers.NormalizeObservation) and learns) or (layer in added and _adapts(layer)):
            fix = "use --normalize-obs where the script has it, or fixed bounds"
        else:
            continue
        raise UserError(
            f"{type(layer).__name__} gathers statistics in training, which evaluation and the model would lack; {fix}"
        )


class Canned(gym.Env):
    """Stands in for the env under a wrapper, and starts with a given observation."""

    def __init__(self, like: gym.Env, obs: Any) -> None:
        self.observation_space, self.action_space, self.obs = like.observation_space, like.action_space, obs

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return copy.deepcopy(self.obs), {}


def _adapts(wrapper: gym.Wrapper) -> bool:
    """Whether what it shows at a reset depends on the observations of an earlier episode.

    Only copies are tried, and none is stepped, since a wrapper's `step` may command a machine.
    """

    def shown_after(earlier: Any) -> np.ndarray:
        GlobalGenerators.seed(0)
        canned = Canned(wrapper.env, earlier)
        trial: Any = copy.deepcopy(wrapper, {id(wrapper.env): canned, id(wrapper.unwrapped): canned})
        trial.reset(seed=0)
        for _ in range(TRIAL_STEPS if isinstance(trial, gym.ObservationWrapper) else 0):
            trial.observation(copy.deepcopy(earlier))
        canned.obs = first
        return np.asarray(gym.spaces.flatten(trial.observation_space, trial.reset(seed=0)[0]))

    try:
        with generators_preserved():
            observations = copy.deepcopy(wrapper.env.observation_space)
            observations.seed(0)
            first, *others = (observations.sample() for _ in range(3))
            usual, again, *varied = map(shown_after, (first, first, *others))
    except Exception:  # it needs the real env, so this cannot tell
        return False
    return np.array_equal(usual, again) and not all(np.array_equal(usual, shown) for shown in varied)

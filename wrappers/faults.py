"""Names the fault of an env that has the old Gym's interface."""

import re
import traceback

import gymnasium as gym

from utils.errors import EnvFault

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

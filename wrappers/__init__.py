"""The env stack, for any env."""

from wrappers.episodes import Episodes
from wrappers.make import make_env
from wrappers.steps import Steps
from wrappers.unwrap import Policy
from wrappers.vector import make_envs

__all__ = ["Episodes", "Policy", "Steps", "make_env", "make_envs"]

"""Builds the wrapped env that a script trains on."""

import difflib
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id

import envs  # noqa: F401 (registers the project's envs)
from envs.extras import MissingExtra
from utils.errors import UserError, install_hint
from utils.flags.spelling import parse_pairs
from utils.generators import GlobalGenerators
from wrappers.episodes import Episodes
from wrappers.spaces import FlatObservation, UnitAction

Policy = Callable[[Any], Any]


def make_env(
    env_id: str,
    seed: int,
    env_kwargs: Sequence[str] = (),
    render_mode: str | None = None,
    wrap: Callable[[gym.Env], gym.Env] = UnitAction,
    reference_scores: Sequence[float] = (),
) -> Episodes:
    """A seeded env, already reset, with flat float32 observations. `wrap` gives it its flat actions."""
    GlobalGenerators.seed(seed)
    given = make_given(env_id, env_kwargs, gym.make, **{"render_mode": render_mode} if render_mode else {})
    given.action_space.seed(seed)
    env = Episodes(FlatObservation(wrap(given)), reference_scores)
    env.given = given
    env.action_space.seed(seed)
    env.reset(seed=seed)
    return env


def unwrap_policy(policy: Policy, env: Episodes) -> Policy:
    """Turn a policy for `env` into one from the plain env's observation to its action. Closes `env`."""
    layers = []
    layer: Any = env
    while layer is not env.given:
        layers.append(layer)
        layer = layer.env
    env.close()

    def plain_policy(obs: Any) -> Any:
        for layer in reversed(layers):
            obs = layer.observation(obs) if isinstance(layer, gym.ObservationWrapper) else obs
        action = policy(obs)
        for layer in layers:
            action = layer.action(action) if isinstance(layer, gym.ActionWrapper) else action
        return action

    return plain_policy


def make_given(env_id: str, env_kwargs: Sequence[str], make: Callable = gym.make, **further: Any) -> Any:
    """The env as Gymnasium gives it, or one line that says why not."""
    kwargs = ({"disable_env_checker": True} if make is gym.make else {}) | parse_pairs(env_kwargs) | further
    module, _, name = env_id.rpartition(":")
    if module:
        _import(module)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # published results are for the v4 ids
            return make(name, **kwargs)
    except gym.error.DeprecatedEnv as error:
        raise UserError(f"the env {name} is retired: {error}") from error
    except gym.error.UnregisteredEnv as error:
        known = {known_id.lower(): known_id for known_id in gym.registry}
        nearest = [known[match] for match in difflib.get_close_matches(name.lower(), known, n=1)]
        fix = f"did you mean {nearest[0]}?" if nearest else "for an env of your own, write my_module:Name-v0"
        raise UserError(f"unknown env id {env_id!r}; {fix}") from error
    except MissingExtra as error:
        raise UserError(f"{error.__cause__}; {install_hint(error.extra)}") from error
    except gym.error.Error as error:
        raise UserError(f"cannot make the env {env_id!r}: {error}") from error
    except ImportError as error:
        spec = gym.registry.get(name)
        if spec and not module and spec.version != (newest := find_highest_version(spec.namespace, spec.name)):
            raise UserError(
                f"the env {name} is retired; use {get_env_id(spec.namespace, spec.name, newest)}"
            ) from error
        raise
    except TypeError as error:
        if any(f"unexpected keyword argument '{key}'" in str(error) for key in kwargs) or (
            "__init__() missing" in str(error) and error.__context__ and not error.__context__.__traceback__.tb_next  # type: ignore[union-attr]
        ):
            raise UserError(f"check --env-kwargs: {str(error).partition(' was raised from')[0]}") from error
        raise


def _import(module: str) -> None:
    if os.getcwd() not in sys.path:  # Python looks beside the script, but the user's env is in the current folder
        sys.path.append(os.getcwd())
    if not all(part and "/" not in part for part in module.split(".")):
        raise UserError(f"{module!r} is not a module's name; write my_module:Name-v0, or my_folder.my_module:Name-v0")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # the module is there, and one of its own imports failed
            raise
        raise UserError(
            f"no module {module!r} in this folder or installed; write my_module:Name-v0, without .py"
        ) from error

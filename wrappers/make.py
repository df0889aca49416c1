"""Builds the wrapped env that a script trains on."""

import difflib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from importlib import metadata
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv, VectorWrapper

from utils import no_env  # noqa: F401 (registers it)
from utils.columns import LogColumns
from utils.env_arguments import Unstored, parse_pairs, parse_wrapper, refuse_lost
from utils.errors import UserError, warn_once
from utils.generators import GlobalGenerators
from utils.imports import import_module, wrapper_classes
from wrappers.adapters import BatchOfOne, InNumpy, wrapped
from wrappers.batch import unfit_for_batches
from wrappers.episodes import Episodes
from wrappers.layers import is_foreign, layers
from wrappers.spaces import FlatObservation, FreshObservation, UnitAction, is_bounded
from wrappers.trials import Tape

Wrap = Callable[[gym.Env], gym.Env]
HONEST_ABOUT_BOUNDS = (gym.wrappers.RescaleAction, gym.wrappers.StickyAction)  # their space is what they take


def make_env(
    env_id: str,
    seed: int,
    env_kwargs: Sequence[str] = (),
    render_mode: str | None = None,
    wrap: Wrap = UnitAction,
    reference_scores: Sequence[float] = (),
    wrappers: Sequence[str | Wrap] = (),
    action_range: Sequence[float] = (),
    columns: LogColumns = LogColumns(),  # noqa: B008 (it cannot change)
    batch_kwargs: Callable[[gym.Env], Mapping[str, Any] | None] = lambda plain: None,
) -> Episodes:
    """A seeded env, already reset, with flat float32 observations.

    `wrappers`, as functions or spelt as for --wrappers, see the env's own spaces. `wrap` then gives it flat actions.
    `action_range`, the lowest actions and then the highest, keeps those to a part of the env's.
    `batch_kwargs(plain env)` may give further arguments for the id's vector env, which training then prefers.
    """
    GlobalGenerators.seed(seed)
    if action_range or columns.switches:
        wrap = partial(UnitAction, action_range=action_range, switches=columns.switches)
    wraps = list(map(find_wrapper, wrappers))
    known, rendering = _spec_of(env_id), {"render_mode": render_mode} if render_mode else {}
    is_only_a_batch = bool(known and known.vector_entry_point and not known.entry_point)
    if is_only_a_batch:
        plain: gym.Env = BatchOfOne(make_batch(env_id, env_kwargs, (), 1, **rendering))
    else:
        plain = make_given(env_id, env_kwargs, gym.make, **rendering)
    with ExitStack() as on_failure:
        on_failure.callback(plain.close)
        plain.action_space.seed(seed)
        given = reduce(lambda env, users_wrap: users_wrap(env), wraps, FreshObservation(plain) if wraps else plain)
        given.action_space.seed(seed)
        env = Episodes(FlatObservation(_scaled(wrap(given), given), columns.observation_names), reference_scores)
        env.plain, env.given, env.columns = plain, given, columns
        further = batch_kwargs(plain)
        env.make_batch = partial(make_batch, env_id, env_kwargs, wraps, **further or {})
        env.prefers_batch = is_only_a_batch or (further is not None and not wraps and not unfit_for_batches(env))
        own_wrap = [wrap] if any(map(is_foreign, layers(env, above=given))) else []
        names = [type(layer).__name__ for layer in reversed(layers(env, above=plain)) if is_foreign(layer)]
        if names or any(callable(spec) or isinstance(spec, Unstored) for spec in wrappers):
            tape = Tape(plain, wraps + own_wrap, env, " or ".join(names) or "a wrapper")
            layers(env, above=plain)[-1].env, env.plain, env.given = tape, tape, given if wraps else tape
        env.action_space.seed(seed)
        env.reset(seed=seed)
        on_failure.pop_all()
    return env


def make_batch(
    env_id: str, env_kwargs: Sequence[str], wraps: Sequence[Callable], count: int, **further: Any
) -> VectorEnv:
    spec = _spec_of(env_id)
    if not (spec and spec.vector_entry_point):
        raise UserError(f"--batched needs an id that is registered with a vector_entry_point, and {env_id} has none")
    batch = make_given(env_id, env_kwargs, gym.make_vec, num_envs=count, **further)
    with ExitStack() as on_failure:
        on_failure.callback(batch.close)
        if not isinstance(batch, VectorEnv) or batch.num_envs != count:
            raise UserError(
                f"the vector_entry_point of {env_id} must give a gymnasium.vector.VectorEnv of num_envs envs"
            )
        batch = reduce(lambda env, wrap: wrap(env), wraps, InNumpy(batch))
        on_failure.pop_all()
    return batch


def checked(env: gym.Env) -> Episodes:
    """What a script's `build_env` returned."""
    if not isinstance(env, Episodes):
        env.close()
        raise UserError(
            f"build_env must return what make_env returns, not a {type(env).__name__} around it; "
            "give that wrapper to make_env, as in wrappers=[*args.wrappers, mine]"
        )
    return env


def find_wrapper(text: str | Wrap) -> Callable:
    """The wrapper that `text` spells. Only a wrapper's class is ever called, since the text may come from a file."""
    if isinstance(text, Unstored):
        return find_wrapper(text.value)
    if not isinstance(text, str):
        return (lambda env: wrapped(_fitting(text, env), env)) if isinstance(text, type) else partial(_called, text)
    spec = parse_wrapper(text)
    home = import_module(spec.module, "my_module:Name") if spec.module else gym.wrappers
    known = wrapper_classes(home)
    if spec.name not in known:
        nearest = difflib.get_close_matches(spec.name, known, n=1)
        fix = f"did you mean {nearest[0]}?" if nearest else "for a class of your own, write my_module:Name"
        raise UserError(f"{home.__name__} has no subclass of gymnasium.Wrapper called {spec.name}; {fix}")

    def wrap(env: Any) -> Any:
        kind = _fitting(known[spec.name], env)
        try:
            inspect.signature(kind).bind(env, *spec.arguments, **spec.keywords)
        except TypeError as error:
            raise UserError(f"--wrappers {text}: {error}") from error
        try:
            return wrapped(kind, env, *spec.arguments, **spec.keywords)
        except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
            if spec.module:  # the user's own code keeps its traceback
                raise
            raise UserError(f"--wrappers {text} does not fit this env or these arguments: {error!r}") from error

    return wrap


def _called(function: Callable, env: Any) -> Any:
    try:
        return function(env)
    except (AssertionError, TypeError) as error:
        if isinstance(env, VectorEnv):
            raise UserError(
                f"a function in `wrappers` fails on the batch, which needs a VectorWrapper: {error}"
            ) from error
        raise


def _fitting(kind: type, env: Any) -> type:
    """For a batch, one of Gymnasium's wrappers stands for its vector wrapper of the same name."""
    if not isinstance(env, VectorEnv) or issubclass(kind, VectorWrapper):
        return kind
    if kind is not getattr(gym.wrappers, kind.__name__, None) or not hasattr(gym.wrappers.vector, kind.__name__):
        raise UserError(f"{kind.__name__} wraps one env, and a batch needs a gymnasium.vector.VectorWrapper")
    return getattr(gym.wrappers.vector, kind.__name__)


def _scaled(env: gym.Env, given: gym.Env) -> gym.Env:
    """A `wrap` that leaves the env's Box of actions alone gets the usual scaling on top."""
    added, box = layers(env, above=given), env.action_space
    if any(hasattr(layer, "scales_actions") for layer in added) or not isinstance(given.action_space, gym.spaces.Box):
        return env
    if not isinstance(box, gym.spaces.Box) or not is_bounded(box) or ((box.low == -1) & (box.high == 1)).all():
        return env
    advice = "to keep the usual scaling, give a wrapper as wrappers=[...]"
    if any(isinstance(layer, gym.ActionWrapper) and type(layer) not in HONEST_ABOUT_BOUNDS for layer in added):
        warn_once(f"make_env's `wrap` maps actions itself, so it gets them in [-1, 1] and not in {box}; {advice}")
        return env
    warn_once(f"make_env's `wrap` does not scale actions, so they are scaled to {box} before it gets them; {advice}")
    return UnitAction(env)


def make_given(env_id: str, env_kwargs: Sequence[str], make: Callable = gym.make, **further: Any) -> Any:
    """The env as Gymnasium gives it, or one line that says why not."""
    module, _, name = env_id.rpartition(":")
    known = _spec_of(env_id)
    kwargs = {"disable_env_checker": True} if make is gym.make else {}
    try:
        kwargs |= parse_pairs(env_kwargs, _defaults(known, make is gym.make) if env_kwargs else {}) | further
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # published results are for the v4 ids
            warnings.filterwarnings("ignore", ".*AutoresetMode")  # its default holds, and `InNumpy` checks any other
            return make(known if known and known is not gym.registry.get(known.id) else name, **kwargs)
    except gym.error.DeprecatedEnv as error:
        raise UserError(f"the env {name} is retired: {error}") from error
    except gym.error.UnregisteredEnv as error:
        ids = {known_id.lower(): known_id for known_id in gym.registry}
        nearest = [ids[match] for match in difflib.get_close_matches(name.lower(), ids, n=1)]
        fix = f"did you mean {nearest[0]}?" if nearest else "for an env of your own, write my_module:Name-v0"
        raise UserError(f"unknown env id {env_id!r}; {fix}") from error
    except (gym.error.Error, ImportError) as error:
        spec, lacks_a_module = gym.registry.get(name), isinstance(error, ImportError | gym.error.DependencyNotInstalled)
        newest = find_highest_version(spec.namespace, spec.name) if spec else None
        if lacks_a_module and spec and not module and spec.version != newest:
            successor = get_env_id(spec.namespace, spec.name, newest)
            raise UserError(f"the env {name} is retired; use {successor}") from error
        if isinstance(error, ImportError):
            raise
        raise UserError(f"cannot make the env {env_id!r}: {error}") from error
    except AssertionError as error:
        if not str(error) and "gymnasium_robotics.envs.fetch" in str(getattr(_registered(name), "entry_point", "")):
            raise UserError(
                f"Gymnasium-Robotics' Fetch envs do not work on MuJoCo {metadata.version('mujoco')}; "
                "docs/install.md says how to give them 3.3.7"
            ) from error
        raise
    except TypeError as error:
        if "inherit from" in str(error) or "`gym.Env`" in str(error):
            raise UserError(f"the env {env_id} must be a gymnasium.Env; replace `import gym` in its module") from error
        if any(f"unexpected keyword argument '{key}'" in str(error) for key in (*kwargs, "max_episode_steps")) or (
            "__init__() missing" in str(error) and error.__context__ and not error.__context__.__traceback__.tb_next  # type: ignore[union-attr]
        ):
            raise UserError(f"check --env-kwargs: {str(error).partition(' was raised from')[0]}") from error
        raise


def _spec_of(env_id: str) -> EnvSpec | None:
    module, _, name = env_id.rpartition(":")
    with suppress(gym.error.Error):  # a malformed id, which `make_given` names
        return _unregistered(env_id, import_module(module) if module else None) or _registered(name)
    return None


def _unregistered(env_id: str, module: Any) -> EnvSpec | None:
    """For a class or a function that was given from Python. Of what a text names, only an env's class is called."""
    refuse_lost(env_id)
    if isinstance(env_id, Unstored):
        return _spec_for("Unregistered-v0", env_id.value, env_id.value)
    if not (module and env_id.endswith("()")):
        return None
    kind = getattr(module, name := env_id.rpartition(":")[2].removesuffix("()"), None)
    if not (isinstance(kind, type) and issubclass(kind, gym.Env | VectorEnv)):
        raise UserError(f"{module.__name__} has no subclass of gymnasium.Env called {name}")
    return _spec_for(name, kind, f"{module.__name__}:{name}")


def _spec_for(name: str, kind: Any, entry_point: Any) -> EnvSpec:
    is_batch = isinstance(kind, type) and issubclass(kind, VectorEnv)
    return EnvSpec(name, vector_entry_point=entry_point) if is_batch else EnvSpec(name, entry_point)


def _registered(name: str) -> EnvSpec | None:
    return gym.registry.get(name) or gym.registry.get(f"{name}-v{find_highest_version(*parse_env_id(name)[:2])}")


def _defaults(spec: EnvSpec | None, is_single: bool) -> dict[str, Any]:
    """The defaults of an env's arguments, as far as its constructors show them."""
    if not (spec and (entry_point := spec.entry_point if is_single else spec.vector_entry_point)):
        return {}
    creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    functions = [vars(kind).get("__init__") for kind in creator.__mro__] if inspect.isclass(creator) else [creator]
    signatures = [inspect.signature(function) for function in reversed(functions) if inspect.isfunction(function)]
    parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
    return {p.name: p.default for p in parameters if p.default is not p.empty} | spec.kwargs

"""`--export`: a policy as one ONNX file, from the env's own observations to its own actions."""

import json
import logging
import sys
import warnings
from collections.abc import Callable
from functools import reduce
from itertools import takewhile
from operator import getitem
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from utils import folder
from utils.columns import LogColumns, names_in
from utils.errors import UserError, require_extra, writing
from utils.no_env import LoggedSpaces
from wrappers import Episodes, Policy
from wrappers.layers import layers
from wrappers.mixed import MASK, ActionMask
from wrappers.spaces import FreshObservation, flatten, leaves
from wrappers.unwrap import MappedPolicy

INPUT, OPSET, IR_VERSION = "observations", 18, 8  # the oldest format that has this opset, for devices' runtimes
TRIALS = 500  # observations on which the file is compared with the policy
TOLERANCE, SHARE_OF_TIES = 1e-4, 0.005  # at a tie between two choices, rounding decides


def check_export(path: Path) -> None:
    require_extra("export", "onnx", "onnxruntime", "jax2onnx", "onnxscript")
    if path.suffix.lower() != ".onnx" or path.is_dir():  # so that a slip cannot overwrite a model
        raise UserError(f"--export takes a file name that ends in .onnx, not {path}")


def export(path: Path, env: Episodes, policy: Policy, torch_policy: Any = None, without_wrappers: bool = False) -> None:
    """`policy` is the script's `greedy`. It is traced by JAX, unless there is a `torch_policy` for batches."""
    inside = list(takewhile(_fits_in_graph, layers(env.env, above=env.plain)))
    edge = inside[-1].env
    left_out = [layer for layer in layers(edge, above=env.plain) if type(layer) is not FreshObservation]
    wrappers = left_out[isinstance(edge, ActionMask) :]  # the mask just becomes part of the file's input
    seen, are_idle = _observations(env, edge, policy, inside, wrappers)
    outside = [] if are_idle else [type(layer).__name__ for layer in wrappers]
    if outside and not without_wrappers:
        raise UserError(
            f"these wrappers change observations or actions, and cannot go into the graph: {', '.join(outside)}. "
            "For a file that needs them around it, add --export-without-wrappers"
        )
    places = env.flattening.places or slice(None)  # a file from a log keeps its columns' order
    batch = np.array([flatten(edge.observation_space, obs)[places] for obs in seen])
    reference = MappedPolicy(policy, inside)
    expected = np.array([_flat(edge.action_space, reference(obs)) for obs in seen])

    def with_views(graph: Callable, xp: Any) -> Callable:
        for layer in inside:
            graph = layer.in_graph(graph, xp)
        return graph

    are_boxes = [isinstance(leaf, spaces.Box) for leaf in leaves(edge.action_space).values()]
    outputs = ["actions"] if all(are_boxes) else ["choice", "parameters"][: 1 + any(are_boxes)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable()
        try:
            model = (_from_torch if torch_policy else _from_jax)(with_views, torch_policy or policy, batch, outputs)
        except Exception as error:  # both exporters have errors of many kinds
            cause = error.__cause__ or error
            said = f"{type(cause).__name__}: {next(iter(str(cause).strip().splitlines()), '')}"
            fix = "" if torch_policy else "; `greedy` must use only JAX, and end in jax.device_get, not np.asarray"
            raise UserError(f"the policy cannot be exported ({said}){fix}") from error
        finally:
            logging.disable(logging.NOTSET)

    for key, value in _description(edge, outside, env.columns).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    model.ir_version = IR_VERSION
    content = model.SerializeToString()
    difference = _compare(content, batch, expected)
    with writing(path, "choose another --export"):
        path.parent.mkdir(parents=True, exist_ok=True)
    folder.write_bytes(path, content)
    if outside:
        print(f"the file takes the observations of {', '.join(outside)}, and its actions must go through the same")
    if isinstance(edge, ActionMask):
        print(f"each of its observations ends with the env's {MASK}")
    print(f"exported {path}: {INPUT} (batch, {batch.shape[1]}) to {' and '.join(outputs)}")
    print(f"under onnxruntime it is within {difference:.1g} of the policy, on {len(batch)} observations")


class Spy(gym.Wrapper):
    """Notes every number that passes it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.numbers: list[float] = []

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.numbers += flatten(self.observation_space, obs).tolist()
        return obs, info

    def step(self, action: Any) -> Any:
        self.numbers += _flat(self.action_space, action).tolist()
        obs, *rest = self.env.step(action)
        self.numbers += flatten(self.observation_space, obs).tolist()
        return obs, *rest


def _observations(
    env: Episodes, edge: gym.Env, policy: Policy, inside: list[Any], wrappers: list[Any]
) -> tuple[list[Any], bool]:
    """From the policy's own episodes, or from within the log's range. Also whether `wrappers` changed nothing."""
    if isinstance(env.unwrapped, LoggedSpaces):
        return [edge.observation_space.sample() for _ in range(TRIALS)], not wrappers
    tap, play, spies = FreshObservation(edge), MappedPolicy(policy, inside), []
    for outer in (layers(tap, above=wrappers[0])[-1], wrappers[-1]) if wrappers else ():
        outer.env = Spy(outer.env)
        spies.append(outer.env)
    seen = [tap.reset(seed=0)[0]]
    while len(seen) < TRIALS:
        obs, _, terminated, truncated, _ = tap.step(play(seen[-1]))
        seen.append(tap.reset()[0] if terminated or truncated else obs)
    # One that is made to map them may do so only in states that these episodes missed.
    maps = any(isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper) for layer in wrappers)
    return seen, not spies or (not maps and spies[0].numbers == spies[1].numbers)


def _fits_in_graph(layer: Any) -> bool:
    return hasattr(layer, "in_graph") and not getattr(layer, "reads_info", False)


def _in_order(space: gym.Space) -> list[tuple[tuple, gym.Space]]:
    """Choices first, and then numbers, as the file gives them."""
    return sorted(leaves(space).items(), key=lambda pair: isinstance(pair[1], spaces.Box))


def _flat(space: gym.Space, action: Any) -> np.ndarray:
    return np.concatenate([np.ravel(reduce(getitem, path, action)) for path, _ in _in_order(space)], dtype=np.float64)


def _from_jax(with_views: Callable, policy: Policy, batch: np.ndarray, outputs: list[str]) -> Any:
    import jax.numpy as jnp
    from jax2onnx import to_onnx

    # jax2onnx imports its examples, and its rules for every library, which takes far longer than converting.
    for name in {"examples", "equinox", "dm_pix"} - sys.modules.keys():
        sys.modules.setdefault(f"jax2onnx.plugins.{name}", ModuleType(name))  # no package, so it has no modules
    graph, shape = with_views(policy, jnp), ("batch", batch.shape[1])
    return to_onnx(graph, [shape], model_name="policy", opset=OPSET, input_names=[INPUT], output_names=outputs)


def _from_torch(with_views: Callable, policy: Any, batch: np.ndarray, outputs: list[str]) -> Any:
    import torch

    class Graph(torch.nn.Module):
        def forward(self, observations: torch.Tensor) -> Any:
            with torch.no_grad():
                return with_views(policy, torch)(observations)

    names: Any = {"input_names": [INPUT], "output_names": outputs, "dynamic_shapes": ({0: "batch"},)}
    program: Any = torch.onnx.export(
        Graph(), (torch.from_numpy(batch),), opset_version=OPSET, dynamo=True, verbose=False, **names
    )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model


def _description(edge: gym.Env, outside: list[str], columns: LogColumns) -> dict[str, Any]:
    own = {
        key: []
        if outside or isinstance(edge, ActionMask)
        else list(getattr(columns, key) or getattr(edge.unwrapped, key, ()))
        for key in ("observation_names", "action_names")
    }
    named = [(".".join(map(str, ("action", *path))), leaf) for path, leaf in _in_order(edge.action_space)]
    action_names = [each for name, leaf in named for each in names_in(leaf, name, one_hot=False)]
    return {
        "observation_names": own["observation_names"] or names_in(edge.observation_space, "observation"),
        "action_names": own["action_names"] or action_names,
        "env_id": edge.unwrapped.spec.id if edge.unwrapped.spec else None,
        "wrappers_outside": outside,
    }


def _compare(content: bytes, batch: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between the file's actions and the policy's, in the env's units."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    parts = [session.run(None, {INPUT: rows}) for rows in (batch[:1], batch[1:])]
    given = np.vstack([np.hstack([output.reshape(len(output), -1) for output in part]) for part in parts])
    difference = np.abs(given - expected)
    agrees = (difference <= TOLERANCE * np.abs(expected).max(0) + 1e-9).all(1)
    if (~agrees).mean() > SHARE_OF_TIES:
        raise UserError(
            f"under onnxruntime, the graph differs from the policy by up to {difference.max():.3g}, so no file is "
            "written; a policy that remembers, or draws random numbers, cannot be exported"
        )
    return difference[agrees].max()

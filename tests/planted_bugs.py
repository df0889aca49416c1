"""Bugs to plant in TD3. As a script, it has rl-check catch and name each, and pass the sound script."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import tyro
from driving import ROOT

from onefile_tools.check import check

SCRIPT = ROOT / "td3_continuous_action_jax.py"
STORE = "buffer.add_steps(obs, actions, steps)"


class Bug(NamedTuple):
    sound: str
    faulty: str
    named_as: str  # words that the likely cause must hold


BUGS = {
    "wrong discount": Bug("batch.reward + args.gamma *", "batch.reward + args.gamma**2 *", "the discount acts as"),
    "wrong reward sign": Bug("return batch.reward +", "return -batch.reward +", "wrong sign"),
    "time limit as terminal": Bug(
        STORE, STORE[:-1] + "._replace(terminated=steps.terminated | steps.truncated))", "time limit"
    ),
    "terminal bootstraps": Bug("(1 - batch.terminated) * jnp.minimum", "jnp.minimum", "terminal step bootstraps"),
    "stale next observation": Bug(STORE, STORE[:-1] + "._replace(next_obs=obs))", "next observation is stale"),
    "post-reset next observation": Bug(STORE, STORE[:-1] + "._replace(next_obs=envs.current_obs))", "after the reset"),
    "actions too small": Bug("return nn.tanh(output)", "return 0.5 * nn.tanh(output)", "scale or offset"),
    "actions too large": Bug("envs.step(actions)", "envs.step(2 * actions)", "scale or offset"),
    "actions offset": Bug("envs.step(actions)", "envs.step(actions + 0.5)", "scale or offset"),
    "actor descends": Bug("return -jnp.mean(value)", "return jnp.mean(value)", "lowest value"),
    "targets never move": Bug(
        "optax.incremental_update(critics, state.critic_targets, args.tau)", "state.critic_targets", "never move"
    ),
    "loss broadcasts": Bug("    loss1, loss2 =", "    target = target[:, None]\n    loss1, loss2 =", "broadcasts"),
}


def plant(bug: Bug, folder: Path) -> Path:
    source = SCRIPT.read_text()
    assert source.count(bug.sound) == 1, bug
    (folder / "planted.py").write_text(source.replace(bug.sound, bug.faulty))
    return folder / "planted.py"


def causes(script: Path, seed: int) -> list[str]:
    return list(dict.fromkeys(row.cause for row in check(script, seed) if row.verdict == "FAIL"))


def main(bugs: tuple[str, ...] = tuple(BUGS), seeds: tuple[int, ...] = tuple(range(1, 11))) -> None:
    mistakes = 0
    for name in bugs:
        with tempfile.TemporaryDirectory() as folder:
            said = causes(plant(BUGS[name], Path(folder)), seed=1)
        named = any(BUGS[name].named_as in cause for cause in said)
        mistakes += not named
        print(f"{name}: {'caught and named' if named else 'MISNAMED' if said else 'MISSED'} {said}", flush=True)
    for seed in seeds:
        said = causes(SCRIPT, seed)
        mistakes += bool(said)
        print(f"sound, seed {seed}: {f'FAILED {said}' if said else 'passed'}", flush=True)
    raise SystemExit(bool(mistakes))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

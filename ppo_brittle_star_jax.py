"""PPO: proximal policy optimisation, for a simulated brittle star or any other env with continuous actions.

Schulman, Wolski, Dhariwal, Radford and Klimov, "Proximal Policy Optimization Algorithms" (2017).

    python ppo_brittle_star_jax.py --env-id BrittleStarDirected-v0

Observations and rewards are normalised, as in the authors' code. The defaults are tuned for the brittle
star, whose other tasks are BrittleStarUndirected-v0 and BrittleStarLightEscape-v0. For Hopper and its
like, add --preset mujoco.
"""

import math
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import onefile_rl  # noqa: F401 (first, so that your own utils or wrappers cannot hide the helpers)
from evals import Agent
from onefile_envs.brittle_star import view as star
from onefile_envs.brittle_star.analysis import analyse
from utils import Run, UserError, flags, jit, warn
from utils.normalize import Moments, init_moments, normalize, observe, update_moments
from wrappers import Episodes, Policy, make_envs

PRESETS = {
    "mujoco": {
        "total_timesteps": 1_000_000,
        "num_envs": 8,
        "num_steps": 256,
        "update_epochs": 10,
        "num_minibatches": 16,
        "learning_rate": 5e-4,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "initial_std": 0.5,
    }
}


@dataclass(frozen=True, kw_only=True)
class Args(star.StarArgs):
    presets = PRESETS

    env_id: str = "BrittleStarDirected-v0"  # a brittle-star task, a Gymnasium id, or my_module:Name-v0
    preset: Literal["mujoco"] | None = None  # take other defaults from PRESETS; a typed flag wins over them
    total_timesteps: flags.PositiveInt = 500_000  # env steps over all envs, rounded down to whole rollouts
    num_envs: flags.PositiveInt = 16  # envs that step side by side
    num_steps: flags.RolloutSteps = 32  # steps of each env in one rollout
    update_epochs: flags.PositiveInt = 5  # passes over each rollout
    num_minibatches: flags.PositiveInt = 4  # gradient steps per pass
    learning_rate: flags.Positive = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to 0 over the run
    max_grad_norm: flags.Positive = 0.5  # limit on the gradient's length
    gamma: flags.Fraction = 0.97  # discount per step
    gae_lambda: flags.Fraction = 0.9  # lambda of the advantage estimate: 0 is the one-step error, 1 the whole return
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: flags.Positive = 0.2  # how far from 1 the probability ratio may move and still gain: the paper's epsilon
    clip_vloss: bool = False  # clip the value's change by --clip-coef as well
    target_kl: flags.Positive | None = None  # end a rollout's passes once the policy has moved by this many nats
    ent_coef: flags.NonNegative = 0.0  # weight of the entropy bonus
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    initial_std: flags.Initializes[flags.Positive] = 0.6  # the first standard deviation; actions span [-1, 1]
    hidden_sizes: flags.Widths = (128, 128)  # widths of the tanh layers in every network
    normalize_obs: flags.Shapes[bool] = True  # standardise observations by their running mean and variance
    normalize_reward: flags.Shapes[bool] = True  # divide rewards by the running spread of the discounted return
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file
    checkpoint_frequency: flags.Count = 250_000  # steps between checkpoints; 0 saves only on a signal and at the end


def build_env(args: Args, render_mode: str | None = None) -> Episodes:
    """Observations are flat float32 vectors. Actions are clipped to [-1, 1], then scaled to the env's bounds."""
    return star.make_star_or_other(args, render_mode, wrappers=args.wrappers)


def mlp(x: jax.Array, hidden_sizes: tuple[int, ...], outputs: int, gain: float) -> jax.Array:
    rows, x = x.shape[:-1], x.reshape(-1, x.shape[-1])  # XLA is faster on plain matrices
    for size in hidden_sizes:
        x = nn.tanh(nn.Dense(size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))(x))
    return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(gain))(x).reshape(*rows, outputs)


def by_unit(obs: jax.Array, network: nn.Module, units: int) -> jax.Array:
    """From (..., size) to (..., units, size / units). Once the network has weights, they say how many units it has."""
    if network.has_variable("params", "Dense_0"):
        units = obs.shape[-1] // len(network.get_variable("params", "Dense_0")["kernel"])
    return obs.reshape(*obs.shape[:-1], units, obs.shape[-1] // units)


class Actor(nn.Module):
    """A diagonal Gaussian: its mean, and a log standard deviation that is the same in every state.

    `units`, such as the star's sides or arms, share the network. Each has its part of the observation and the action.
    """

    action_size: int
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, units: int = 1) -> tuple[jax.Array, jax.Array]:
        log_std = self.param("log_std", nn.initializers.constant(math.log(self.args.initial_std)), self.action_size)
        parts = by_unit(obs, self, units)
        means = mlp(parts, self.args.hidden_sizes, self.action_size // parts.shape[-2], gain=0.01)
        return means.reshape(*obs.shape[:-1], self.action_size), log_std


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, units: int = 1) -> jax.Array:
        return mlp(by_unit(obs, self, units), self.args.hidden_sizes, 1, gain=1.0).mean((-2, -1))


Params = Any  # a tree of arrays


class State(NamedTuple):
    """All that the learner remembers. A field added here joins the checkpoint and the model."""

    actor: Params
    critic: Params
    optimizer: optax.OptState
    key: jax.Array
    obs_moments: Moments | None
    return_moments: Moments | None


class Rollout(NamedTuple):
    """Every field starts with the axes (steps, envs)."""

    obs: Any
    action: Any  # as sampled, before clipping
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    discounted_return: Any  # of the episode so far; only its spread is used
    live: Any = 1.0  # 0 where a batch spent the step on a reset, which is no transition


class Samples(NamedTuple):
    """Rows to learn from. `log_prob` and `value` are those of the networks that collected them."""

    obs: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    live: Any = 1.0


def optimizer(args: Args, learning_rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.adam(learning_rate, eps=1e-5))


@jit(static=("action_size", "units"), runs_once=True)
def init_learner(key: jax.Array, obs: np.ndarray, action_size: int, units: int, args: Args) -> State:
    key, actor_key, critic_key = jax.random.split(key, 3)
    actor, critic = Actor(action_size, args).init(actor_key, obs, units), Critic(args).init(critic_key, obs, units)
    return State(
        actor=actor,
        critic=critic,
        optimizer=optimizer(args, args.learning_rate).init((actor, critic)),
        key=key,
        obs_moments=None,
        return_moments=None,
    )


def init_state(args: Args, env: Episodes) -> State:
    obs, units = env.current_obs, star.units_of(env)
    return init_learner(jax.random.PRNGKey(args.seed), obs, env.action_size, units, args)._replace(
        obs_moments=init_moments((obs.size // units,)) if args.normalize_obs else None,
        return_moments=init_moments(()) if args.normalize_reward else None,
    )


def gaussian(actor: Params, obs: jax.Array, args: Args) -> tuple[jax.Array, jax.Array]:
    return Actor(actor["params"]["log_std"].size, args).apply(actor, obs)  # type: ignore[return-value]


def state_value(critic: Params, obs: jax.Array, args: Args) -> Any:
    return Critic(args).apply(critic, obs)


def log_prob(mean: jax.Array, log_std: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.sum(-0.5 * ((action - mean) / jnp.exp(log_std)) ** 2 - log_std - 0.5 * math.log(2 * math.pi), axis=-1)


def average(values: jax.Array, live: Any) -> jax.Array:
    """The mean over the rows that are transitions."""
    return jnp.sum(live * values) / jnp.maximum(jnp.broadcast_to(live, values.shape).sum(), 1)


def gae(rollout: Rollout, value: jax.Array, next_value: jax.Array, args: Args) -> jax.Array:
    """A_t = delta_t + gamma lambda A_{t+1} within an episode. Every term has shape (steps, envs)."""
    # A time limit is not a terminal state, so only `terminated` stops the bootstrap. Either ending cuts the sum.
    delta = rollout.reward + args.gamma * (1 - rollout.terminated) * next_value - value
    decay = args.gamma * args.gae_lambda * (1 - rollout.terminated) * (1 - rollout.truncated)

    def step_back(later: jax.Array, delta_and_decay: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = delta_and_decay[0] + delta_and_decay[1] * later
        return advantage, advantage

    return jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def ppo_loss(networks: tuple[Params, Params], batch: Samples, args: Args) -> tuple[jax.Array, dict]:
    """The clipped surrogate, the value error and the entropy bonus: the paper's equation 9, negated."""
    actor, critic = networks
    mean, log_std = gaussian(actor, batch.obs, args)
    log_ratio = log_prob(mean, log_std, batch.action) - batch.log_prob
    ratio, advantage = jnp.exp(log_ratio), batch.advantage
    if args.norm_adv:
        advantage = advantage - average(advantage, batch.live)
        advantage = advantage / (jnp.sqrt(average(advantage**2, batch.live)) + 1e-8)
    clipped_ratio = jnp.clip(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -average(jnp.minimum(ratio * advantage, clipped_ratio * advantage), batch.live)

    value, target = state_value(critic, batch.obs, args), batch.value + batch.advantage
    errors = (value - target) ** 2
    if args.clip_vloss:
        clipped_value = batch.value + jnp.clip(value - batch.value, -args.clip_coef, args.clip_coef)
        errors = jnp.maximum(errors, (clipped_value - target) ** 2)
    value_loss = 0.5 * average(errors, batch.live)

    entropy = jnp.sum(log_std + 0.5 * math.log(2 * math.pi * math.e))
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/loss": loss,
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": average(ratio - 1 - log_ratio, batch.live),
    }


@jit(donate="state", on_host=("obs_moments", "return_moments"))
def learn(state: State, rollout: Rollout, learning_rate: float, args: Args) -> tuple[State, dict[str, jax.Array]]:
    """GAE, then every pass over the rollout. The losses returned are the means of the last pass."""
    reward_unit: jax.Array | float = 1.0
    if state.return_moments is not None:
        reward_unit = jnp.sqrt(state.return_moments.variance + 1e-8)
        rollout = rollout._replace(reward=jnp.clip(rollout.reward / reward_unit, -10, 10))
    obs, next_obs = normalize(state.obs_moments, rollout.obs), normalize(state.obs_moments, rollout.next_obs)
    value = state_value(state.critic, obs, args)
    advantage = gae(rollout, value, state_value(state.critic, next_obs, args), args)
    old_log_prob = log_prob(*gaussian(state.actor, obs, args), rollout.action)
    samples = Samples(obs, rollout.action, old_log_prob, value, advantage, jnp.broadcast_to(rollout.live, value.shape))
    samples = jax.tree.map(lambda field: field.reshape(value.size, *field.shape[2:]), samples)

    def minibatch_step(state: State, rows: jax.Array) -> tuple[State, dict]:
        networks, batch = (state.actor, state.critic), jax.tree.map(lambda field: field[rows], samples)
        grads, metrics = jax.grad(ppo_loss, has_aux=True)(networks, batch, args)
        updates, optimizer_state = optimizer(args, learning_rate).update(grads, state.optimizer, networks)
        actor, critic = optax.apply_updates(networks, updates)
        return state._replace(actor=actor, critic=critic, optimizer=optimizer_state), metrics

    def epoch(carry: tuple[State, dict, int]) -> tuple[State, dict, int]:
        state, _, epochs = carry
        key, order_key = jax.random.split(state.key)
        minibatches = jax.random.permutation(order_key, value.size).reshape(args.num_minibatches, -1)
        state, metrics = jax.lax.scan(minibatch_step, state._replace(key=key), minibatches)
        return state, jax.tree.map(jnp.mean, metrics), epochs + 1

    def goes_on(carry: tuple[State, dict, int]) -> jax.Array:
        _, metrics, epochs = carry
        return (epochs < args.update_epochs) & (metrics["losses/approx_kl"] <= (args.target_kl or jnp.inf))

    no_metrics = jax.tree.map(jnp.zeros_like, ppo_loss((state.actor, state.critic), samples, args)[1])
    state, metrics, epochs = jax.lax.while_loop(goes_on, epoch, (state, no_metrics, 0))
    return state, metrics | {"charts/epochs": epochs, "charts/mean_value": average(value, rollout.live) * reward_unit}


def update(state: State, rollout: Rollout, learning_rate: float, args: Args) -> tuple[State, dict[str, jax.Array]]:
    """`learn`, between the updates of the two normalisers."""
    live = np.broadcast_to(rollout.live, rollout.reward.shape) > 0
    if state.return_moments is not None:
        state = state._replace(return_moments=update_moments(state.return_moments, rollout.discounted_return[live]))
    state, metrics = learn(state, rollout, learning_rate, args)
    if state.obs_moments is not None:  # last, so that acting and learning saw the same inputs
        state = state._replace(obs_moments=observe(state.obs_moments, rollout.obs, live=live))
    return state, metrics


@jit()
def act(actor: Params, obs_moments: Moments | None, obs: np.ndarray, noise: Any, args: Args) -> jax.Array:
    """`noise` is standard normal, or 0 for the greedy action."""
    mean, log_std = gaussian(actor, normalize(obs_moments, obs), args)
    return mean + jnp.exp(log_std) * noise


def greedy(state: State, args: Args, env: Episodes) -> Policy:
    return lambda obs: jax.device_get(act(state.actor, state.obs_moments, obs, 0.0, args))


@dataclass
class Finished:
    """Sums over the episodes that have ended in this rollout."""

    episodes: float = 0
    returns: float = 0
    lengths: float = 0

    def add(self, episode: dict[str, Any]) -> None:
        count = episode.get("n", 1)  # many that end at once come as their mean
        self.episodes += count
        self.returns += count * float(episode["r"])
        self.lengths += count * float(episode["l"])

    def take_charts(self) -> dict[str, float]:
        sums = {"charts/avg_episodic_return": self.returns, "charts/avg_episodic_length": self.lengths}
        charts = {tag: total / self.episodes for tag, total in sums.items() if self.episodes}
        self.episodes = self.returns = self.lengths = 0
        return charts


def check_rollout(batch_size: int, args: Args) -> None:
    one_rollout = f"one rollout (--num-envs times --num-steps, {batch_size})"
    if args.total_timesteps < batch_size:
        raise UserError(f"--total-timesteps, {args.total_timesteps}, must be at least {one_rollout}")
    if batch_size % args.num_minibatches:
        raise UserError(f"--num-minibatches, {args.num_minibatches}, must divide {one_rollout}")
    if batch_size == args.num_minibatches and args.norm_adv:
        raise UserError(f"a lone advantage standardises to 0, so --num-minibatches must be below {one_rollout}")


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each result is read at once, so a thread only costs
    args = AGENT.settled(args)
    batch_size = args.num_envs * args.num_steps
    check_rollout(batch_size, args)
    last_step = args.total_timesteps // batch_size * batch_size
    run = Run(args, AGENT, scheduled=args.anneal_lr)

    with make_envs(args, build_env) as envs, run:
        obs_size = envs.current_obs.shape[1]
        row_shapes = (obs_size,), (envs.action_size,), (), (obs_size,), (), (), (), ()
        rollout = Rollout(*(np.zeros((args.num_steps, args.num_envs, *shape), np.float32) for shape in row_shapes))
        discounted_return = np.zeros(args.num_envs)
        finished = Finished()
        rng = np.random.default_rng(args.seed)
        state = init_state(args, envs.first)
        if run.starts_from_model:
            state = AGENT.load(args.init_from, state, args, envs.first)
            if state.return_moments and not state.return_moments.samples:
                warn(f"{args.init_from} lacks the unit of its critic's values, so the critic must first adapt to one")
        steps_done, state = run.restore(
            state, rollout=rollout, envs=envs, rng=rng, discounted_return=discounted_return, finished=finished
        )
        if steps_done:  # a resume that had to start a new episode has cut the old one
            newest = ((steps_done + envs.skipped) // args.num_envs - 1) % args.num_steps
            cut = (rollout.next_obs[newest] != envs.current_obs).any(-1)
            rollout.truncated[newest, cut] = True
            discounted_return[cut] = 0

        timed_from, began = steps_done, time.monotonic()
        for _, step in envs.step_numbers(steps_done, last_step):
            obs = envs.current_obs
            noise = rng.normal(size=(args.num_envs, envs.action_size))
            actions = np.asarray(act(state.actor, state.obs_moments, obs, noise, args))

            steps = envs.step(actions)
            discounted_return[:] = args.gamma * discounted_return + steps.reward
            row = obs, actions, steps.reward, steps.next_obs, steps.terminated, steps.truncated, discounted_return, 0
            newest = ((step + envs.skipped) // args.num_envs - 1) % args.num_steps
            for field, values in zip(rollout, row, strict=True):
                field[newest] = values
            rollout.live[newest, steps.live] = 1
            discounted_return[steps.terminated | steps.truncated] = 0
            for own_step, info in steps.episodes(step):
                run.log_episode(own_step, info)
                finished.add(info["episode"])

            if newest == args.num_steps - 1:
                progress = max(step - batch_size, 0) / last_step
                learning_rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate
                state, metrics = jax.block_until_ready(update(state, rollout, learning_rate, args))
                speed = (step - timed_from) / (time.monotonic() - began)
                metrics |= {"charts/learning_rate": learning_rate, "charts/SPS_update": speed}
                run.log(step, metrics | finished.take_charts())
                timed_from, began = step, time.monotonic()

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state)


AGENT = Agent(Args, build_env, init_state, greedy, training_only=("optimizer", "key"), inherit=star.with_body)
load_policy = AGENT.load_policy


def main() -> None:
    AGENT.main(train, evaluate=partial(analyse, AGENT))


if __name__ == "__main__":
    main()

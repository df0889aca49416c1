"""TD3: twin delayed deep deterministic policy gradient, for any env with continuous actions.

Fujimoto, van Hoof and Meger, "Addressing Function Approximation Error in Actor-Critic Methods" (2018).

    python td3_continuous_action_jax.py --env-id Hopper-v4

Where the paper's sizes and rates differ from the authors' code, the defaults follow the code, as CleanRL's do.
--preset fast learns in few minutes, and --preset frugal from few env steps; docs/presets.md says how.

The actor and the targets change only once in d = --policy-frequency critic steps.
Those steps therefore wait and run with the actor's, as one compiled call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import onefile_rl  # noqa: F401 (first, so that your own utils or wrappers cannot hide the helpers)
from evals import Agent
from onefile_envs import is_benchmark
from utils import Batch, ReplayBuffer, Run, RunArgs, flags, jit, warn
from utils.normalize import Moments, init_moments, normalize, observe, update_moments
from wrappers import Episodes, Policy, Steps, make_env, make_envs

PRESETS = {
    "fast": {
        "num_envs": 16,
        "learning_starts": 5000,
        "warm_up_memory": 0.95,
        "buffer_size": 300_000,
        "batch_size": 128,
        "learning_rate": 2e-3,
        "anneal_lr": True,
        "tau": 0.1,
        "normalize_obs": True,
        "hidden_sizes": (128, 128),
        "critic_activation": "silu",
        "n_step": 2,
        "add_lag": True,
        "forfeit_steps": 400,
        "updates_per_step": 0.125,
        "exploration_noise": 0.2,
        "noise_decay": 0.75,
        "normalize_reward": True,
        "action_penalty": 1e-4,
        "clip_target": True,
        "average_critics": True,
    },
    "frugal": {
        "total_timesteps": 100_000,
        "learning_starts": 2000,
        "warm_up_reach": 0.4,
        "hidden_sizes": (128, 128, 128),
        "actor_sizes": (128, 128),
        "batch_size": 128,
        "learning_rate": 3e-3,
        "anneal_lr": True,
        "normalize_obs": True,
        "n_step": 4,
        "anneal_n": True,
        "xqc": True,
        "checkpoint_frequency": 5000,
    },
}
OFTEN = 0.025  # the share of terminal states in the warm-up above which a body counts as one that topples
LONGEST_LAG = 10  # steps that --add-lag looks ahead for an action's first effect
RARE = 0.01  # the share of positive rewards below which a task counts as sparse


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    presets = PRESETS

    env_id: str = "Hopper-v4"  # a Gymnasium id, or my_module:Name-v0 for an env in the current folder
    preset: Literal["fast", "frugal"] | None = None  # take other defaults from PRESETS; a typed flag wins over them
    total_timesteps: flags.PositiveInt = 1_000_000  # env steps to train for
    learning_rate: flags.Positive = 3e-4  # Adam's step size, for the actor and the critics
    anneal_lr: bool = False  # lower the step size linearly to 0 over the run
    buffer_size: flags.BufferSize = 1_000_000  # transitions that the replay buffer keeps
    gamma: flags.Fraction = 0.99  # discount per step
    tau: flags.Fraction = 0.005  # share of the way that the targets move with each actor step
    batch_size: flags.BatchSize = 256  # transitions per gradient step
    policy_noise: flags.NonNegative = 0.2  # standard deviation of the target's smoothing noise; actions span [-1, 1]
    noise_clip: flags.NonNegative = 0.5  # limit on the smoothing noise, in the same unit
    exploration_noise: flags.NonNegative = 0.1  # standard deviation of the noise on actions taken, in the same unit
    learning_starts: flags.Count = 25_000  # env steps of warm-up, with uniform actions and no updates
    policy_frequency: flags.PositiveInt = 2  # critic steps per actor step: the paper's d
    normalize_obs: flags.Shapes[bool | None] = None  # standardise observations; by default, except on benchmarks
    hidden_sizes: flags.Widths = (256, 256)  # widths of the layers in every network
    actor_sizes: flags.Widths | None = None  # the actor's widths, if they are others
    critic_activation: flags.Shapes[Literal["relu", "silu"]] = "relu"  # the critics' non-linearity; the actor's is ReLU
    n_step: flags.PositiveInt = 1  # rewards that the critics' target sums before it bootstraps
    anneal_n: bool = False  # sum ever fewer rewards, from --n-step down to 1, in equal parts of the run
    add_lag: bool = False  # multiply --n-step by 1 + the steps by which the warm-up finds observations to lag
    updates_per_step: flags.Positive = 1.0  # critic steps per env step, made in groups of d; may be below 1
    normalize_reward: flags.Shapes[bool] = False  # divide rewards by the running size of the discounted return
    action_penalty: flags.NonNegative = 0.0  # weight of the actor's squared output before tanh, in its loss
    noise_decay: flags.Fraction = 0.0  # share of the exploration noise that goes, linearly, over the run
    clip_target: bool = False  # keep the critics' target within the values that the rewards so far allow
    average_critics: bool = False  # the actor climbs the mean of both critics, not the first alone
    warm_up_reach: flags.Fraction = 1.0  # share of the actions' range that the warm-up uses, about its middle
    warm_up_memory: flags.ProperFraction = 0.0  # warm-up actions' correlation, given a lag or rare gains
    forfeit_steps: flags.NonNegative = 0.0  # if the body topples, a fall also costs up to so many steps' mean reward
    xqc: flags.Shapes[bool] = False  # replace TD3's networks and update with XQC's, which always normalise rewards
    target_entropy: flags.Finite = -0.5  # with --xqc, the entropy to keep, in nats an action dimension; at most ln 2
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file


def settle(args: Args) -> Args:
    """Published figures are without standardising, and other envs have units of their own."""
    if args.normalize_obs is None:
        return replace(args, normalize_obs=not is_benchmark(args.env_id, args.wrappers))
    return args


def build_env(args: Args, render_mode: str | None = None) -> Episodes:
    """Observations are flat float32 vectors, and each action dimension spans [-1, 1]."""
    return make_env(args.env_id, args.seed, args.env_kwargs, render_mode, wrappers=args.wrappers)


def mlp(x: jax.Array, sizes: tuple[int, ...], activation: Callable) -> jax.Array:
    for size in sizes[:-1]:
        x = activation(nn.Dense(size)(x))
    return nn.Dense(sizes[-1])(x)


class Actor(nn.Module):
    action_size: int
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, squash: bool = True) -> jax.Array:
        output = mlp(obs, (*(self.args.actor_sizes or self.args.hidden_sizes), self.action_size), nn.relu)
        return nn.tanh(output) if squash else output


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        x, activation = jnp.concatenate([obs, action], axis=-1), getattr(nn, self.args.critic_activation)
        return mlp(x, (*self.args.hidden_sizes, 1), activation).squeeze(-1)


Params = Any  # a tree of arrays


class State(NamedTuple):
    """All that the learner remembers. A field added here joins the checkpoint and the model."""

    actor: Params
    critics: tuple[Params, Params]
    actor_target: Params
    critic_targets: tuple[Params, Params]
    actor_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    key: jax.Array
    obs_moments: Moments | None = None
    returns: np.ndarray | None = None  # G: the discounted return of each env's episode so far
    return_stats: tuple[Moments, np.ndarray] | None = None  # G's moments, and the largest |G|
    value_limit: jax.Array | None = None  # the largest |Q| that the rewards so far allow, in the env's unit
    drift: np.ndarray | None = None  # each env's warm-up action, before clipping
    topples: np.ndarray | None = None  # whether the warm-up's episodes ended in falls
    lag: np.ndarray | None = None  # the steps that pass before an action shows in the observations
    log_alpha: jax.Array | None = None  # with --xqc, alpha weighs the entropy


def init_state(args: Args, env: Episodes) -> State:
    key, actor_key, *critic_keys = jax.random.split(jax.random.PRNGKey(args.seed), 4)
    obs, action = env.current_obs, env.action_space.sample()
    scales_rewards = args.normalize_reward or args.xqc  # the bins have a fixed range
    if args.xqc:
        actor, critics = init_xqc(obs.size, action.size, args)
    else:
        actor = Actor(action.size, args).init(actor_key, obs)
        critics = Critic(args).init(critic_keys[0], obs, action), Critic(args).init(critic_keys[1], obs, action)
    return State(
        actor=actor,
        critics=critics,
        actor_target=jax.tree.map(jnp.copy, actor),
        critic_targets=jax.tree.map(jnp.copy, critics),
        actor_optimizer=optax.adam(args.learning_rate).init(actor),
        critic_optimizer=optax.adam(args.learning_rate).init(critics),
        key=key,
        obs_moments=init_moments(obs.shape) if args.normalize_obs else None,
        returns=np.zeros(args.num_envs) if scales_rewards else None,
        return_stats=(init_moments(()), np.zeros(())) if scales_rewards else None,
        value_limit=jnp.zeros(()) if args.clip_target else None,
        drift=np.zeros((args.num_envs, action.size)) if args.warm_up_memory else None,
        topples=np.array(False) if args.forfeit_steps else None,
        lag=np.array(0) if args.add_lag else None,
        log_alpha=jnp.log(jnp.float32(FIRST_ALPHA)) if args.xqc else None,
    )


def policy_action(actor: Params, obs: jax.Array, args: Args, squash: bool = True) -> Any:
    last_layer = actor["params"][f"Dense_{len(args.actor_sizes or args.hidden_sizes)}"]
    return Actor(last_layer["bias"].size, args).apply(actor, obs, squash)


def q_value(critic: Params, obs: jax.Array, action: jax.Array, args: Args) -> Any:
    return Critic(args).apply(critic, obs, action)


def td_target(state: State, batch: Batch, noise: jax.Array, args: Args) -> jax.Array:
    """y = r + gamma * min_i Q'_i(s', pi'(s') + clipped noise). `noise` is standard normal, and shaped like actions."""
    smoothing = jnp.clip(args.policy_noise * noise, -args.noise_clip, args.noise_clip)
    next_action = jnp.clip(policy_action(state.actor_target, batch.next_obs, args) + smoothing, -1, 1)
    next_q1, next_q2 = (q_value(target, batch.next_obs, next_action, args) for target in state.critic_targets)
    # A time limit is not a terminal state, so only `terminated` stops the bootstrap.
    return batch.reward + args.gamma * (1 - batch.terminated) * jnp.minimum(next_q1, next_q2)


def critic_loss(critics: Params, batch: Batch, target: jax.Array, args: Args) -> tuple[jax.Array, dict]:
    """The sum of both critics' mean squared errors. Values and `target` have shape (batch,)."""
    q1, q2 = (q_value(critic, batch.obs, batch.action, args) for critic in critics)
    loss1, loss2 = jnp.mean((q1 - target) ** 2), jnp.mean((q2 - target) ** 2)
    return loss1 + loss2, critic_metrics(loss1, loss2, q1, q2)


def critic_metrics(loss1: jax.Array, loss2: jax.Array, q1: jax.Array, q2: jax.Array) -> dict[str, jax.Array]:
    return {
        "losses/qf1_loss": loss1,
        "losses/qf2_loss": loss2,
        "losses/qf1_values": q1.mean(),
        "losses/qf2_values": q2.mean(),
        "charts/mean_value": (q1.mean() + q2.mean()) / 2,
    }


def actor_loss(actor: Params, critic: Params, batch: Batch, args: Args, twin: Params = None) -> jax.Array:
    """-Q_1(s, pi(s)), whose gradient is the deterministic policy gradient. The penalty keeps tanh from going flat."""
    output = policy_action(actor, batch.obs, args, squash=False)
    action = nn.tanh(output)
    value = q_value(critic, batch.obs, action, args)
    if twin is not None:  # (Q_1 + Q_2) / 2, as in TD7: one critic's error is then harder to exploit
        value = (value + q_value(twin, batch.obs, action, args)) / 2
    return -jnp.mean(value) + args.action_penalty * jnp.mean(output**2)


def adam_step(params: Params, grads: Params, optimizer: Any, rate: float, momentum: float = 0.9) -> tuple[Params, Any]:
    updates, optimizer = optax.adam(rate, momentum).update(grads, optimizer, params)
    return optax.apply_updates(params, updates), optimizer


# Extensions, which the presets turn on. The paper has none of them.


def warm_up(
    state: State, rewards: np.ndarray, rng: np.random.Generator, shape: tuple[int, int], args: Args
) -> tuple[State, np.ndarray]:
    """Uniform actions, or clip(z) with z = rho z + sqrt(1 - rho^2) noise, which pushes one way for a while.

    That is only for a plant that lags, in which uniform actions cancel out, or whose `rewards` are rarely positive.
    It throws a HalfCheetah on its back.
    """
    if state.drift is None or not (state.lag or np.count_nonzero(rewards > 0) < RARE * len(rewards)):
        return state, args.warm_up_reach * rng.uniform(-1, 1, shape)
    drift = args.warm_up_memory * state.drift + (1 - args.warm_up_memory**2) ** 0.5 * rng.normal(size=shape)
    return state._replace(drift=drift), args.warm_up_reach * drift.clip(-1, 1)


def body_topples(buffer: ReplayBuffer) -> bool:
    """Whether episodes end in falls: often, at no fixed time, and on steps that pay less than others, unlike a goal."""
    if buffer.added > len(buffer):  # overwritten rows would hide the episodes' lengths
        return False
    ends, age = buffer["terminated"] > 0, np.zeros(len(buffer))
    for row in np.flatnonzero(buffer.successor[: len(buffer)] >= 0):
        age[buffer.successor[row]] = age[row] + 1
    return bool(ends.mean() > OFTEN and np.ptp(age[ends]) and buffer["reward"][ends].mean() < buffer["reward"].mean())


def sensor_lag(buffer: ReplayBuffer) -> int:
    """The least k for which a random action at step t correlates with an observation's change at t + k, or else 0."""
    earlier = np.flatnonzero(buffer.successor[: len(buffer)] >= 0)
    rows, before = buffer.successor[earlier], buffer["action"][earlier]
    # Only what the action before does not predict is new, since --warm-up-memory correlates them.
    news = buffer["action"][rows] - before @ np.linalg.lstsq(before, buffer["action"][rows])[0]
    for lag in range(LONGEST_LAG + 1):
        if not len(rows):
            break
        change = buffer["next_obs"][rows] - buffer["obs"][rows]
        products = (news - news.mean(0)).T @ (change - change.mean(0))
        if np.any(abs(products) > 5 * len(rows) ** 0.5 * np.outer(news.std(0), change.std(0))):  # 5 standard errors
            return lag
        goes_on = buffer.successor[rows] >= 0
        news, rows = news[goes_on], buffer.successor[rows][goes_on]
    return 0


def with_findings(state: State, buffer: ReplayBuffer, now: range, args: Args) -> State:
    """What the warm-up has shown of the env. The lag is also sought halfway, as it changes the rest of the warm-up."""
    halfway, at_end = args.learning_starts // 2 in now, args.learning_starts in now
    # A lag once found stands: `sensor_lag` would misread a mix of uniform and correlated actions.
    if args.add_lag and (halfway or at_end) and not state.lag and (lag := sensor_lag(buffer)):
        print(f"The observations lag the actions by {lag}, so --add-lag multiplies --n-step by {1 + lag}.")
        state = state._replace(lag=np.array(lag))
    if args.forfeit_steps and at_end and body_topples(buffer):
        print("The warm-up's episodes end in falls, so --forfeit-steps applies.")
        state = state._replace(topples=np.array(True))
    return state


def track_returns(state: State, steps: Steps, args: Args) -> State:
    """G = gamma G + r for each env, and G's statistics."""
    if state.returns is None or state.return_stats is None:
        return state
    returns = args.gamma * state.returns + steps.reward
    moments, largest = state.return_stats
    if args.xqc:  # its bins must also hold the value of going on past a time limit
        largest = np.maximum(largest, abs(steps.reward * steps.truncated).max() / max(1 - args.gamma, 1e-3))
    stats = update_moments(moments, returns[steps.live]), np.maximum(largest, abs(returns).max())
    return state._replace(returns=np.where(steps.terminated | steps.truncated, 0, returns), return_stats=stats)


def reward_unit(state: State) -> jax.Array | float:
    """max(std G, max |G| / 4.5), so that values stay within a few units, whatever the env's own unit."""
    if state.return_stats is None:
        return 1.0
    moments, largest = state.return_stats
    return jnp.where(largest > 0, jnp.maximum(jnp.sqrt(moments.variance), largest / 4.5), 1)


def standardized(state: State, batch: Batch) -> Batch:
    obs, next_obs = normalize(state.obs_moments, batch.obs), normalize(state.obs_moments, batch.next_obs)
    return batch._replace(obs=obs, next_obs=next_obs, reward=batch.reward / reward_unit(state))


def widen_limit(limit: jax.Array, batch: Batch, args: Args) -> jax.Array:
    """No true |Q| is above max |r| / (1 - gamma), over all rewards. A terminal state's reward counts only once."""
    horizon = 1 / jnp.maximum(1 - args.gamma * (1 - batch.terminated), 1e-6)  # finite even if gamma is 1
    return jnp.maximum(limit, jnp.max(abs(batch.reward) * horizon))


def rewards_to_sum(state: State, progress: float, args: Args) -> int:
    """A long sum carries rewards back quickly, and a short one has less bias. An action takes 1 + lag steps to show."""
    n = args.n_step - int(args.n_step * progress) if args.anneal_n else args.n_step
    return n * (1 + int(state.lag or 0))


def look_ahead(buffer: ReplayBuffer, batch: Batch, args: Args, n: int, forfeit_steps: float = 0.0) -> Batch:
    """Stretch each transition over k <= n steps, so that y = r_0 + ... + gamma^(k-1) r_(k-1) + gamma^k Q'(s_k)."""
    reward, last, weight = batch.reward, batch.indices, np.ones_like(batch.reward)  # weight = gamma^(k-1)
    for _ in range(n - 1):
        following = buffer.successor[last]
        goes_on = following >= 0  # not at an episode's end, nor at an env's newest row
        last = np.where(goes_on, following, last)
        weight = np.where(goes_on, args.gamma * weight, weight)
        reward = np.where(goes_on, reward + weight * buffer["reward"][last], reward)
    if forfeit_steps:  # a fall loses the rest of its episode, of which the discount sees only 1 / (1 - gamma) steps
        mean_reward = np.maximum(np.mean(batch.reward * (1 - batch.terminated)), 0)
        fell = buffer["terminated"][last] * ((1 - args.gamma) * buffer["reward"][last] < mean_reward)  # not a goal
        reward = reward - weight * fell * forfeit_steps * mean_reward
    # A discount acts as a chance of termination, so `td_target` needs no other change.
    terminated = 1 - weight * (1 - buffer["terminated"][last])
    return batch._replace(reward=reward, next_obs=buffer["next_obs"][last], terminated=terminated)


# The update and the loop.


ON_HOST = ("obs_moments", "returns", "return_stats", "drift", "topples", "lag")


@jit(on_host=ON_HOST)
def update(state: State, batches: Batch, learning_rate: float, args: Args) -> tuple[State, dict[str, jax.Array]]:
    """One critic step for each of d stacked batches, then one step of the actor and the targets."""
    if state.value_limit is not None:
        state = state._replace(value_limit=widen_limit(state.value_limit, batches, args))
    batches = standardized(state, batches)
    key, noise_key = jax.random.split(state.key)
    targets = td_target(state, batches, jax.random.normal(noise_key, batches.action.shape), args)  # (d, batch)
    if state.value_limit is not None:  # this keeps an overestimate from feeding on itself without end
        limit = state.value_limit / reward_unit(state)
        targets = jnp.clip(targets, -limit, limit)

    def critic_step(carry: tuple, inputs: tuple[Batch, jax.Array]) -> tuple[tuple, dict]:
        (critics, critic_optimizer), (batch, target) = carry, inputs
        grads, metrics = jax.grad(critic_loss, has_aux=True)(critics, batch, target, args)
        return adam_step(critics, grads, critic_optimizer, learning_rate), metrics

    carry = state.critics, state.critic_optimizer
    (critics, critic_optimizer), metrics = jax.lax.scan(critic_step, carry, (batches, targets))
    last_batch, metrics = jax.tree.map(lambda stack: stack[-1], (batches, metrics))
    metrics["charts/mean_value"] *= reward_unit(state)

    twin = critics[1] if args.average_critics else None
    loss, grads = jax.value_and_grad(actor_loss)(state.actor, critics[0], last_batch, args, twin)
    actor, actor_optimizer = adam_step(state.actor, grads, state.actor_optimizer, learning_rate)

    state = state._replace(
        actor=actor,
        critics=critics,
        actor_target=optax.incremental_update(actor, state.actor_target, args.tau),
        critic_targets=optax.incremental_update(critics, state.critic_targets, args.tau),
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        key=key,
    )
    return state, metrics | {"losses/actor_loss": loss}


@jit()
def act(actor: Params, obs_moments: Moments | None, obs: np.ndarray, noise: Any, args: Args) -> jax.Array:
    """`noise` is normal, in units of the usual exploration, or 0 for the greedy action."""
    if args.xqc:
        return sample_action(actor, normalize(obs_moments, obs), noise)[0]
    return jnp.clip(policy_action(actor, normalize(obs_moments, obs), args) + args.exploration_noise * noise, -1, 1)


def greedy(state: State, args: Args, env: Episodes) -> Policy:
    return lambda obs: jax.device_get(act(state.actor, state.obs_moments, obs, 0.0, args))


def updates_by(step: int, args: Args) -> int:
    """How often `update` has run by the end of `step`."""
    due = int(step * args.updates_per_step // args.policy_frequency)
    skipped = int(args.learning_starts * args.updates_per_step // args.policy_frequency)
    return max(due - skipped, 0)


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds."""
    args = AGENT.settled(args)
    if not updates_by(args.total_timesteps, args):
        warn(f"this run makes no update: it ends at step {args.total_timesteps}; see --learning-starts")
    run = Run(args, AGENT, scheduled=any((args.anneal_lr, args.anneal_n, args.noise_decay, args.forfeit_steps)))

    with make_envs(args, build_env, one_will_do=True) as envs, run:
        args = envs.args  # with one env, if a preset's many cannot be built
        buffer = ReplayBuffer(args.buffer_size, envs.observation_space, envs.action_space)
        rng = np.random.default_rng(args.seed)
        state = init_state(args, envs.first)
        if run.starts_from_model:
            state = AGENT.load(args.init_from, state, args, envs.first)
        steps_done, state = run.restore(state, buffer=buffer, envs=envs, rng=rng)

        for earlier, step in envs.step_numbers(steps_done, args.total_timesteps):
            obs, action_shape = envs.current_obs, (args.num_envs, envs.action_size)
            progress = (step - 1) / args.total_timesteps
            if state.obs_moments is not None:
                state = state._replace(obs_moments=observe(state.obs_moments, obs, buffer["obs"], envs.live))

            if len(buffer) and not args.init_from:
                state = with_findings(state, buffer, range(earlier, step), args)

            # Act and learn. Both calls return at once, so the update runs while the envs step.
            if step <= args.learning_starts and not args.init_from:
                state, chosen = warm_up(state, buffer["reward"], rng, action_shape, args)
            else:
                noise = rng.normal(0, 1 - args.noise_decay * progress, action_shape).astype(np.float32)
                chosen = act(state.actor, state.obs_moments, obs, noise, args)
            learning_rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate
            n, forfeit = rewards_to_sum(state, progress, args), args.forfeit_steps * progress if state.topples else 0
            for _ in range(updates_by(step, args) - updates_by(earlier, args) if len(buffer) else 0):
                batches = buffer.sample(rng, (args.policy_frequency, args.batch_size))
                batches = look_ahead(buffer, batches, args, n, forfeit)
                state, metrics = (xqc_update if args.xqc else update)(state, batches, learning_rate, args)
                run.log(step, metrics, every=100)

            actions = np.asarray(chosen)
            steps = envs.step(actions)
            buffer.add_steps(obs, actions, steps)
            state = track_returns(state, steps, args)
            run.log_episodes(step, steps)

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state)


# --xqc: the frugal preset's networks and update, after XQC (Palenicek et al., 2025). TD3 needs nothing of this part.

BINS = np.linspace(-5, 5, 32, dtype=np.float32)  # the values that a critic weighs, in the rewards' unit
FIRST_ALPHA, ALPHA_RATE = 1e-3, 2e-3  # the entropy's weight, and the most that an update changes its logarithm
ENTROPY_BAND = 0.25  # within so many nats of the target, alpha slows down
MEAN_GAIN = 0.25  # slows the actor's mean, or it would reach the bounds before the critics know anything
TARGET_WIDTH = 0.75  # in bins: the Gaussian then covers a few, and they keep its mean
MOMENTUM = 0.5  # Adam's, as in CrossQ


def init_xqc(obs_size: int, action_size: int, args: Args) -> tuple[Params, tuple[Params, Params]]:
    rng = np.random.default_rng([args.seed, 1])

    def layers(*sizes: int, last_scale: float = 1) -> Params:
        *weights, last = (rng.normal(0, rows**-0.5, (rows, columns)) for rows, columns in pairwise(sizes))
        hidden = [{"weight": each, "gain": np.ones(each.shape[1]), "bias": np.zeros(each.shape[1])} for each in weights]
        return jax.tree.map(jnp.float32, {"hidden": hidden, "weight": last_scale * last, "bias": np.zeros(sizes[-1])})

    critic_sizes = obs_size + action_size, *args.hidden_sizes, len(BINS)
    actor = layers(obs_size + 1, *(args.actor_sizes or args.hidden_sizes), 2 * action_size, last_scale=0.1)
    return actor, (layers(*critic_sizes), layers(*critic_sizes))


def sample_action(actor: Params, obs: jax.Array, noise: Any) -> tuple[jax.Array, jax.Array]:
    """a = tanh(mean + std * noise), and log pi(a | s), as in SAC (Haarnoja et al., 2018)."""
    x = jnp.concatenate([obs, jnp.ones_like(obs[..., :1])], axis=-1)  # without the 1, LayerNorm would hide obs's size
    for layer in actor["hidden"]:  # with LayerNorm
        x = nn.relu(jax.nn.standardize(x @ layer["weight"]) * layer["gain"] + layer["bias"])
    mean, spread = jnp.split(x @ actor["weight"] + actor["bias"], 2, axis=-1)
    log_std = -5 + 7 * nn.sigmoid(2 * spread)  # within [-5, 2], and near -1.5 at first
    x = MEAN_GAIN * mean + jnp.exp(log_std) * noise
    log_slope = 2 * (jnp.log(2) - x - nn.softplus(-2 * x))  # log(1 - tanh(x)^2)
    return nn.tanh(x), jnp.sum(jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope, axis=-1)


def value_logits(critic: Params, obs: jax.Array, action: jax.Array, stats: Any = None) -> tuple[jax.Array, list]:
    """Logits over BINS, and the mean and variance that each layer's BatchNorm used: `stats`, or else this batch's."""
    x, used = jnp.concatenate([obs, action], axis=-1), []
    shares = jnp.full(len(x), 1 / len(x))  # on a CPU, this product is far quicker than a mean over rows
    for depth, layer in enumerate(critic["hidden"]):
        x = x @ layer["weight"]
        mean, variance = stats[depth] if stats else (shares @ x, shares @ (x - shares @ x) ** 2)
        used.append((mean, variance))
        x = nn.relu((x - mean) * (jax.lax.rsqrt(variance + 1e-5) * layer["gain"]) + layer["bias"])
    return x @ critic["weight"] + critic["bias"], used


def xqc_critic_loss(
    critics: Params, batch: Batch, next_action: jax.Array, bonus: jax.Array, args: Args
) -> tuple[jax.Array, tuple[list, dict]]:
    """The cross-entropy with a narrow Gaussian (Imani and White, 2018) about y = r + gamma (min_i Q_i(s', a') + bonus).

    As in CrossQ (Bhatt et al., 2024), one pass over (s, a) and (s', a') gives both the values and their targets.
    """
    obs, action = jnp.concatenate([batch.obs, batch.next_obs]), jnp.concatenate([batch.action, next_action])
    logits, stats = zip(*(value_logits(critic, obs, action) for critic in critics), strict=True)
    (q1, next_q1), (q2, next_q2) = (jnp.split(nn.softmax(each) @ BINS, 2) for each in logits)
    target = batch.reward + (1 - batch.terminated) * args.gamma * (jnp.minimum(next_q1, next_q2) + bonus)
    distance = (jnp.clip(jax.lax.stop_gradient(target), BINS[0], BINS[-1])[:, None] - BINS) / (BINS[1] - BINS[0])
    chances = nn.softmax(-0.5 * (distance / TARGET_WIDTH) ** 2)  # (batch, bins)
    first, second = (optax.softmax_cross_entropy(each[: len(target)], chances).mean() for each in logits)
    return first + second, (list(stats), critic_metrics(first, second, q1, q2))


def xqc_actor_loss(
    actor: Params, critics: Params, stats: list, obs: jax.Array, noise: jax.Array, alpha: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """alpha log pi(a | s) - (Q_1 + Q_2) / 2, and the entropy for each action dimension."""
    action, log_pi = sample_action(actor, obs, noise)
    q1, q2 = (nn.softmax(value_logits(critics[i], obs, action, stats[i])[0]) @ BINS for i in range(2))
    return jnp.mean(alpha * log_pi - (q1 + q2) / 2), -log_pi.mean() / action.shape[-1]


def with_unit_weights(network: Params) -> Params:
    """Each normalised unit's weights get length 1, or their growth would shrink the step size."""
    hidden = [each | {"weight": each["weight"] / jnp.linalg.norm(each["weight"], axis=0)} for each in network["hidden"]]
    return network | {"hidden": hidden}


@jit(on_host=ON_HOST)
def xqc_update(state: State, batches: Batch, learning_rate: float, args: Args) -> tuple[State, dict[str, jax.Array]]:
    """One critic step for each of d stacked batches, then one step of the actor and of alpha. There are no targets."""
    assert state.log_alpha is not None
    batches, alpha = standardized(state, batches), jnp.exp(state.log_alpha)
    key, noise_key = jax.random.split(state.key)
    noise = jax.random.normal(noise_key, (args.policy_frequency + 1, *batches.action.shape[1:]))
    next_actions, next_log_pi = sample_action(state.actor, batches.next_obs, noise[1:])

    def critic_step(carry: tuple, inputs: tuple) -> tuple[tuple, tuple]:
        critics, critic_optimizer = carry
        grads, seen = jax.grad(xqc_critic_loss, has_aux=True)(critics, *inputs, args)
        critics, critic_optimizer = adam_step(critics, grads, critic_optimizer, learning_rate, MOMENTUM)
        return (tuple(map(with_unit_weights, critics)), critic_optimizer), seen

    carry, inputs = (state.critics, state.critic_optimizer), (batches, next_actions, -alpha * next_log_pi)
    (critics, critic_optimizer), seen = jax.lax.scan(critic_step, carry, inputs, unroll=2)
    obs, (stats, metrics) = jax.tree.map(lambda stack: stack[-1], (batches.obs, seen))
    metrics["charts/mean_value"] *= reward_unit(state)

    gradient = jax.value_and_grad(xqc_actor_loss, has_aux=True)
    (loss, entropy), grads = gradient(state.actor, critics, stats, obs, noise[0], alpha)
    actor, actor_optimizer = adam_step(state.actor, grads, state.actor_optimizer, learning_rate, MOMENTUM)
    shortfall = jnp.clip((args.target_entropy - entropy) / ENTROPY_BAND, -1, 1)

    return state._replace(
        critics=critics,
        actor=with_unit_weights(actor),
        critic_optimizer=critic_optimizer,
        actor_optimizer=actor_optimizer,
        log_alpha=jnp.clip(state.log_alpha + ALPHA_RATE * shortfall, -30, 0),  # even if the target is out of reach
        key=key,
    ), metrics | {"losses/actor_loss": loss, "losses/entropy": entropy, "losses/alpha": alpha}


def networks_for_cleanrl(args: Args) -> tuple[str, ...]:
    """CleanRL's evaluation plays a model that has its own networks and no normaliser."""
    is_cleanrls = args.hidden_sizes == (256, 256) and args.critic_activation == "relu" and not args.normalize_obs
    is_cleanrls = is_cleanrls and not (args.actor_sizes or args.xqc)
    return ("actor", "critics/0", "critics/1") if is_cleanrls else ()


AGENT = Agent(
    Args,
    build_env,
    init_state,
    greedy,
    training_only=("actor_optimizer", "critic_optimizer", "key", "returns", "drift"),
    targets={"actor_target": "actor", "critic_targets": "critics"},
    settle=settle,
    listed=networks_for_cleanrl,
)
load_policy = AGENT.load_policy


def main() -> None:
    AGENT.main(train)


if __name__ == "__main__":
    main()

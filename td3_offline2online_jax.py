"""PROTO: learn from a dataset with IQL or XQL, then go on with TD3 in a trust region around a slow copy of the policy.

Li, Hu, Xu, Liu, Zhan and Zhang, "PROTO: Iterative Policy Regularized Offline-to-Online Reinforcement Learning" (2023).

    python td3_offline2online_jax.py --dataset D4RL/door/human-v2 --download-dataset

With --preset paper, this is the paper's algorithm. The defaults depart from it, to gain from few env steps and a few
demonstrations, and --preset log does so for a large, poor log. docs/offline-to-online.md credits each departure, and
docs/from-a-log.md has the way without any env.
"""

from dataclasses import dataclass, replace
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
from evals.value import estimate_values
from utils import Batch, ReplayBuffer, Run, UserError, datasets, flags, folder, jit, join
from utils.normalize import Moments, init_moments, normalize, observe
from wrappers import Episodes, Policy, make_env, make_envs

UPDATES_PER_CALL = 100  # offline
LEAST_SHARE = 0.1  # of a batch, that a fading dataset keeps

PRESETS: dict[str, dict[str, Any]] = {
    "log": {
        "actor_lr": 2e-3,
        "critic_lr": 2e-3,
        "tau": 0.05,
        "layernorm_depth": 1,
        "n_step": 3,
        "pull_half_life": 2000,
        "share_half_life": 10_000,
        "exploration_noise": 0.2,
        "noise_decay": 0.75,
        "noise_scale": 0.2,
        "tau_actor": 0.01,
        "act_with_anchor": True,
        "track_obs": False,
    },
    "paper": {  # its settings for Hopper and Walker2d
        "offline_steps": 100_000,
        "total_timesteps": 1_000_000,
        "batch_size": 256,
        "normalize_obs": False,
        "hidden_dims": (256, 256),
        "critic_activation": "relu",
        "value_unit": 1.0,
        "actor_lr": 3e-4,
        "critic_lr": 3e-4,
        "value_lr": 3e-4,
        "tau": 0.005,
        "vanilla": False,
        "loss_temp": 2.0,
        "opt_decay_schedule": "none",
        "critic_warmup": 0,
        "symmetric": False,
        "preload": 25_000,
        "exploration_noise": 0.2,
        "noise_scale": 0.2,
        "double_q_online": True,
        "temp_online": 2.0,
        "n_step": 1,
        "pull": 0.0,
        "average_critics": False,
        "anneal_lr": False,
        "track_obs": False,
    },
}


@dataclass(frozen=True, kw_only=True)
class Args(datasets.DatasetArgs):
    presets = PRESETS

    env_id: str = ""  # a Gymnasium id, or my_module:Name-v0; by default the dataset's, or none: offline only
    preset: Literal["log", "paper"] | None = None  # take other defaults from PRESETS; a typed flag wins over them
    offline_steps: flags.Count = 10_000  # updates on the dataset alone; with --init-from, 0 by default
    total_timesteps: flags.Count = 100_000  # env steps that follow them
    batch_size: flags.BatchSize = 128  # transitions per gradient step
    gamma: flags.Fraction = 0.99  # discount per step
    reward_scale: flags.Positive | None = None  # factor on the critics' rewards; by default 2 / their logged spread
    reward_shift: flags.Finite = 0.0  # added to each reward after that
    normalize_obs: flags.Shapes[bool] = True  # standardise observations by the dataset's mean and variance
    hidden_dims: flags.Widths = (128, 128)  # widths of the layers in every network
    layernorm: flags.Shapes[bool] = True  # LayerNorm in the critics and in V
    layernorm_depth: flags.Shapes[flags.PositiveInt | None] = None  # how many of their first layers have it; or all
    critic_activation: flags.Shapes[Literal["relu", "silu"]] = "silu"  # in the critics and in V; the actor's is ReLU
    value_unit: flags.Shapes[flags.Positive] = 20.0  # factor on their outputs, since a value sums many rewards
    actor_lr: flags.Positive = 1e-3  # Adam's step size for the actor
    critic_lr: flags.Positive = 1e-3  # Adam's step size for the critics
    tau: flags.Fraction = 0.02  # share of the way that the target critics move with each of their updates
    value_lr: flags.Positive = 1e-3  # offline: Adam's step size for V
    vanilla: bool = True  # offline: fit V with IQL's expectile loss; otherwise with XQL's Gumbel loss
    expectile: flags.Fraction = 0.8  # offline: the expectile of Q that V learns
    loss_temp: flags.Positive | None = None  # offline: beta, the unit of advantages; 1, or 0.3 without an env
    max_clip: flags.Positive = 7.0  # offline: limit on the Gumbel loss's exponent
    double_q: bool = True  # offline: use the lower of both target critics; otherwise the first
    dropout_rate: flags.ProperFraction | None = None  # offline: share of the actor's units that each update drops
    opt_decay_schedule: Literal["cosine", "none"] = "cosine"  # offline: how the actor's step size falls
    critic_warmup: flags.Count = 1000  # online: env steps at first in which only the critics learn
    symmetric: bool = True  # online: draw half of each batch from the whole dataset
    preload: flags.Count = 0  # online: random transitions of the dataset that count as part of the buffer
    buffer_size: flags.BufferSize = 1_000_000  # online: env steps that the replay buffer keeps
    exploration_noise: flags.NonNegative = 0.05  # online: spread of the noise on actions taken, which span [-1, 1]
    noise_scale: flags.NonNegative = 0.1  # online: spread of the target's smoothing noise, in the same unit
    max_noise: flags.NonNegative = 0.5  # online: limit on both kinds of noise, in the same unit
    double_q_online: bool = False  # online: bootstrap from min Q at the anchor's action, not a random Q at the actor's
    update_freq: flags.PositiveInt = 2  # online: critic steps per step of the actor and the targets
    lmbda: flags.NonNegative = 2.5  # online: weight of Q, in units of its mean size, in the actor's loss
    tau_actor: flags.Fraction = 0.005  # online: share of the way to the actor that the anchor moves with each step
    temp_online: flags.NonNegative = 0.0  # online: alpha, the weight of the distance to the anchor, at the hand-over
    decay_speed: flags.NonNegative = 0.9  # online: share of that weight that is gone by the last step
    min_temp_online: flags.NonNegative = 0.0  # online: the least weight
    entropy_backup: bool = True  # online: charge the distance to the anchor in the critics' target too
    n_step: flags.PositiveInt = 5  # online: rewards that the critics' target sums before it bootstraps
    pull: flags.NonNegative = 0.3  # online: weight of the distance to the dataset's actions, as the actor starts
    pull_half_life: flags.PositiveInt = 15_000  # online: env steps in which that weight halves
    share_half_life: flags.PositiveInt | None = None  # online: the same for the dataset's half of a batch; or never
    average_critics: bool = True  # online: the actor climbs the mean of both critics, not the first alone
    anneal_lr: bool = True  # online: lower the step sizes linearly to 0 over the run
    noise_decay: flags.Fraction = 0.0  # online: share of the exploration noise that goes, linearly, over the run
    act_with_anchor: bool = False  # online: the anchor takes the env's steps, which keeps the actor's swings from it
    track_obs: bool = True  # online: the env's observations join the dataset's mean and variance
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file
    checkpoint_frequency: flags.Count = 25_000  # steps between checkpoints; 0 saves only on a signal and at the end
    eval_frequency: flags.Count = 5000  # steps between greedy evaluations; 0 evaluates at the hand-over and the end


def settle(args: Args) -> Args:
    args = datasets.with_dataset_settings(args)
    if args.loss_temp is None:  # with no online phase to follow, the offline actor must take more of the gain
        args = replace(args, loss_temp=1.0 if args.has_env else 0.3)
    if args.holdout and args.gamma == 1:
        raise UserError("a value is estimated only for --gamma below 1; --holdout 0 leaves the estimate out")
    if not (args.offline_steps or args.total_timesteps or args.eval_episodes):
        raise UserError("with neither an env nor --offline-steps there is nothing to do; give --env-id to go on online")
    return args


def build_env(args: Args, render_mode: str | None = None) -> Episodes:
    """Observations are flat float32 vectors, and each action dimension spans [-1, 1]."""
    return make_env(
        args.env_id,
        args.seed,
        args.env_kwargs,
        render_mode,
        reference_scores=args.reference_scores,
        wrappers=args.wrappers,
        action_range=args.action_range,
        columns=args.columns,
    )


def dense(x: jax.Array, size: int, gain: float = 2**0.5) -> jax.Array:
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain))(x)


class Actor(nn.Module):
    """A Gaussian's mean and log standard deviation. Online, the mean alone is the policy."""

    action_size: int
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, dropout_rate: float = 0.0) -> tuple[jax.Array, jax.Array]:
        log_std = self.param("log_std", nn.initializers.zeros, self.action_size)
        x = obs
        for size in self.args.hidden_dims:
            x = nn.Dropout(dropout_rate, deterministic=False)(nn.relu(dense(x, size)))
        return nn.tanh(dense(x, self.action_size)), jnp.clip(log_std, -5, 2)


class Critic(nn.Module):
    """Q(s, a) or V(s)."""

    args: Args

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        args, x = self.args, jnp.concatenate(inputs, axis=-1)
        for depth, size in enumerate(args.hidden_dims, 1):
            x = dense(x, size)
            if args.layernorm and depth <= (args.layernorm_depth or depth):
                x = nn.LayerNorm()(x)
            x = getattr(nn, args.critic_activation)(x)
        return args.value_unit * dense(x, 1, gain=2**0.5 / args.value_unit).squeeze(-1)


Params = Any  # a tree of arrays


class State(NamedTuple):
    """All that the learner remembers. A field added here joins the checkpoint and the model."""

    actor: Params
    critics: tuple[Params, Params]
    value: Params  # offline only
    actor_target: Params  # the anchor; online only
    critic_targets: tuple[Params, Params]
    actor_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    value_optimizer: optax.OptState
    key: jax.Array
    obs_moments: Moments | None
    reward_scale: jax.Array


class Schedule(NamedTuple):
    """What changes over the online phase."""

    alpha: float  # weight of the distance to the anchor
    pull: float  # weight of the distance to the dataset's actions
    share: float  # of a batch, that is drawn from the whole dataset
    rate: float  # factor on the step sizes
    noise: float


def schedule(t: int, args: Args) -> Schedule:
    """For the online step t, which counts from 1."""
    progress, since_warmup = (t - 1) / args.total_timesteps, max(t - args.critic_warmup, 0)
    share = max(0.5 * 0.5 ** (since_warmup / args.share_half_life), LEAST_SHARE) if args.share_half_life else 0.5
    return Schedule(
        alpha=max(args.temp_online * (1 - args.decay_speed * progress), args.min_temp_online),
        pull=args.pull * 0.5 ** (since_warmup / args.pull_half_life),
        share=share if args.symmetric else 0.0,
        rate=1 - progress if args.anneal_lr else 1.0,
        noise=args.exploration_noise * (1 - args.noise_decay * progress),
    )


@jit(runs_once=True)
def init_learner(key: jax.Array, obs: np.ndarray, action: np.ndarray, args: Args) -> State:
    key, actor_key, value_key, *critic_keys = jax.random.split(key, 5)
    actor, value = Actor(action.size, args).init(actor_key, obs), Critic(args).init(value_key, obs)
    critics = Critic(args).init(critic_keys[0], obs, action), Critic(args).init(critic_keys[1], obs, action)
    return State(
        actor=actor,
        critics=critics,
        value=value,
        actor_target=jax.tree.map(jnp.copy, actor),  # copies, since the updates reuse the state's memory
        critic_targets=jax.tree.map(jnp.copy, critics),
        actor_optimizer=optax.adam(args.actor_lr).init(actor),
        critic_optimizer=optax.adam(args.critic_lr).init(critics),
        value_optimizer=optax.adam(args.value_lr).init(value),
        key=key,
        obs_moments=None,
        reward_scale=jnp.ones(()),
    )


def init_state(args: Args, env: Episodes) -> State:
    state = init_learner(jax.random.PRNGKey(args.seed), env.current_obs, env.action_space.sample(), args)
    return state._replace(obs_moments=init_moments(env.current_obs.shape) if args.normalize_obs else None)


def fit_to_rewards(state: State, dataset: datasets.Dataset, args: Args) -> State:
    """Scale rewards by their spread, and start Q and V no higher than the data's mean value, or unseen states lure."""
    mean, spread = dataset.reward_moments()
    scale = 2 / (max(spread, abs(mean) / 4) or 2)  # an expert's rewards are nearly equal, so the spread has a floor
    leak = max(1 - args.gamma * (1 - dataset.terminated.mean()), 1e-3)  # level = r + gamma (1 - terminated) level
    level = min((scale * mean + args.reward_shift) / leak, 0)
    for network in (state.value, *state.critics, *state.critic_targets):
        network["params"][f"Dense_{len(args.hidden_dims)}"]["bias"] = jnp.float32([level / args.value_unit])
    return state._replace(reward_scale=jnp.float32(scale))


def policy_action(actor: Params, obs: jax.Array, args: Args) -> Any:
    return Actor(actor["params"]["log_std"].size, args).apply(actor, obs)[0]


def q_value(critic: Params, obs: jax.Array, action: jax.Array, args: Args) -> Any:
    return Critic(args).apply(critic, obs, action)


def state_value(value: Params, obs: jax.Array, args: Args) -> Any:
    return Critic(args).apply(value, obs)


def prepare(state: State, batch: Batch, args: Args) -> Batch:
    """The dataset and the buffer hold raw numbers, and both phases see them through this."""
    obs, next_obs = normalize(state.obs_moments, batch.obs), normalize(state.obs_moments, batch.next_obs)
    reward = state.reward_scale * batch.reward + args.reward_shift * batch.extra.get("shifts", 1)
    return batch._replace(obs=obs, next_obs=next_obs, reward=reward)


def value_loss(value: Params, obs: jax.Array, q: jax.Array, args: Args) -> jax.Array:
    """Fits V to the upper part of Q over the dataset's actions. Every term has shape (batch,)."""
    delta = q - state_value(value, obs, args)
    if args.vanilla:
        return jnp.mean(jnp.where(delta > 0, args.expectile, 1 - args.expectile) * delta**2)
    z = jnp.minimum(delta / args.loss_temp, args.max_clip)
    c = jax.lax.stop_gradient(jnp.maximum(z.max(), -1))  # e^z - z - 1, times e^-c so that it cannot overflow
    return jnp.mean(jnp.exp(z - c) - (z + 1) * jnp.exp(-c))


def offline_actor_loss(actor: Params, batch: Batch, advantage: jax.Array, key: jax.Array, args: Args) -> jax.Array:
    """The dataset's actions' negative log-likelihood, weighted by exp(advantage / beta)."""
    network: Any = Actor(batch.action.shape[-1], args)
    mean, log_std = network.apply(actor, batch.obs, args.dropout_rate or 0.0, rngs={"dropout": key})
    log_prob = jax.scipy.stats.norm.logpdf(batch.action, mean, jnp.exp(log_std)).sum(-1)
    assert args.loss_temp  # `settle` has chosen it
    return -jnp.mean(jnp.minimum(jnp.exp(advantage / args.loss_temp), 100) * log_prob)


def critic_loss(critics: Params, batch: Batch, next_value: jax.Array, args: Args) -> tuple[jax.Array, dict]:
    """Both critics' mean squared error. The phases differ only in `next_value`, of shape (batch,)."""
    # A time limit is not a terminal state, so only `terminated` stops the bootstrap.
    target = batch.reward + args.gamma * (1 - batch.terminated) * next_value
    q = jnp.stack([q_value(critic, batch.obs, batch.action, args) for critic in critics])
    loss = jnp.mean((q - target) ** 2)
    return loss, {"losses/critic_loss": loss, "charts/mean_value": q.mean()}


def online_next_value(
    state: State, next_obs: jax.Array, noise: jax.Array, pick: jax.Array, alpha: float, args: Args
) -> jax.Array:
    """Q' - alpha (pi - anchor)^2 at s'. `noise` is standard normal; `pick`, 0 or 1, is single Q's critic."""
    action, anchor = policy_action(state.actor, next_obs, args), policy_action(state.actor_target, next_obs, args)
    smoothing = jnp.clip(args.noise_scale * noise, -args.max_noise, args.max_noise)
    next_action = jnp.clip((anchor if args.double_q_online else action) + smoothing, -1, 1)
    q = jnp.stack([q_value(target, next_obs, next_action, args) for target in state.critic_targets])
    penalty = alpha * jnp.mean((action - anchor) ** 2, axis=-1) if args.entropy_backup else 0
    return (q.min(0) if args.double_q_online else q[pick]) - penalty


def online_actor_loss(actor: Params, state: State, batch: Batch, now: Schedule, args: Args) -> tuple[jax.Array, dict]:
    """-lambda Q_1(s, pi(s)) + alpha (pi(s) - anchor(s))^2, where lambda takes out the scale of Q.

    The pull adds w (pi(s) - a)^2 on the dataset's rows, as in TD3+BC.
    """
    action = policy_action(actor, batch.obs, args)
    q = q_value(state.critics[0], batch.obs, action, args)
    if args.average_critics:
        q = (q + q_value(state.critics[1], batch.obs, action, args)) / 2
    to_anchor = jnp.mean((action - policy_action(state.actor_target, batch.obs, args)) ** 2)
    is_logged = batch.extra["is_logged"]
    to_data = jnp.sum(is_logged * jnp.mean((action - batch.action) ** 2, axis=-1)) / jnp.maximum(is_logged.sum(), 1)
    weight = jax.lax.stop_gradient(args.lmbda / (jnp.abs(q).mean() + 1e-6))
    loss = -weight * q.mean() + now.alpha * to_anchor + now.pull * to_data
    return loss, {"losses/actor_loss": loss, "losses/regularizer": to_anchor, "losses/data_distance": to_data}


def adam_step(params: Params, grads: Params, optimizer: optax.OptState, rate: Any) -> tuple[Params, optax.OptState]:
    updates, optimizer = optax.adam(rate).update(grads, optimizer, params)
    return optax.apply_updates(params, updates), optimizer


def critic_step(state: State, batch: Batch, next_value: jax.Array, rate: float, args: Args) -> tuple[State, dict]:
    grads, metrics = jax.grad(critic_loss, has_aux=True)(state.critics, batch, next_value, args)
    critics, optimizer = adam_step(state.critics, grads, state.critic_optimizer, rate)
    metrics["charts/mean_value"] /= state.reward_scale  # in the env's unit
    return state._replace(critics=critics, critic_optimizer=optimizer), metrics


def offline_step(state: State, batch_and_progress: tuple, args: Args) -> tuple[State, dict]:
    """V, then the actor, the critics and their targets. `progress` is the share of the offline phase that is done."""
    batch, progress = batch_and_progress
    batch, (key, dropout_key) = prepare(state, batch, args), jax.random.split(state.key)
    q1, q2 = (q_value(target, batch.obs, batch.action, args) for target in state.critic_targets)
    q = jnp.minimum(q1, q2) if args.double_q else q1
    v_loss, grads = jax.value_and_grad(value_loss)(state.value, batch.obs, q, args)
    value, value_optimizer = adam_step(state.value, grads, state.value_optimizer, args.value_lr)

    advantage = q - state_value(value, batch.obs, args)
    pi_loss, grads = jax.value_and_grad(offline_actor_loss)(state.actor, batch, advantage, dropout_key, args)
    decay = (1 + jnp.cos(jnp.pi * progress)) / 2 if args.opt_decay_schedule == "cosine" else 1
    actor, actor_optimizer = adam_step(state.actor, grads, state.actor_optimizer, args.actor_lr * decay)

    state, metrics = critic_step(state, batch, state_value(value, batch.next_obs, args), args.critic_lr, args)
    state = state._replace(value=value, value_optimizer=value_optimizer, actor=actor, actor_optimizer=actor_optimizer)
    targets = optax.incremental_update(state.critics, state.critic_targets, args.tau)
    metrics |= {"losses/value_loss": v_loss, "losses/offline_actor_loss": pi_loss}
    return state._replace(critic_targets=targets, key=key), metrics


@jit(donate="state", on_host=("obs_moments",))
def offline_update(state: State, batches: Batch, progress: np.ndarray, args: Args) -> tuple[State, dict]:
    """One `offline_step` for each of the stacked batches. Returns the mean losses."""
    state, metrics = jax.lax.scan(partial(offline_step, args=args), state, (batches, progress))
    return state, jax.tree.map(jnp.mean, metrics)


@jit()
def held_out_losses(state: State, batch: Batch, args: Args) -> dict[str, jax.Array]:
    batch = prepare(state, batch, args)
    td_error = critic_loss(state.critics, batch, state_value(state.value, batch.next_obs, args), args)[0]
    distance = jnp.mean((policy_action(state.actor, batch.obs, args) - batch.action) ** 2)
    return {"holdout/td_error": td_error, "holdout/action_distance": distance}


def hand_over(state: State, args: Args) -> State:
    """The anchor starts at the offline actor, and the actor's Adam starts afresh."""
    fresh = optax.adam(args.actor_lr).init(state.actor)
    return state._replace(actor_target=jax.tree.map(jnp.copy, state.actor), actor_optimizer=fresh)


@jit(static=("targets_move", "actor_moves"), on_host=("obs_moments",))
def online_update(
    state: State, batch: Batch, now: Schedule, targets_move: bool, actor_moves: bool, args: Args
) -> tuple[State, dict]:
    batch, (key, noise_key, pick_key) = prepare(state, batch, args), jax.random.split(state.key, 3)
    noise, pick = jax.random.normal(noise_key, batch.action.shape), jax.random.randint(pick_key, (), 0, 2)
    next_value = online_next_value(state, batch.next_obs, noise, pick, now.alpha, args)
    state, metrics = critic_step(state._replace(key=key), batch, next_value, now.rate * args.critic_lr, args)
    if actor_moves:
        grads, actor_metrics = jax.grad(online_actor_loss, has_aux=True)(state.actor, state, batch, now, args)
        actor, optimizer = adam_step(state.actor, grads, state.actor_optimizer, now.rate * args.actor_lr)
        anchor = optax.incremental_update(actor, state.actor_target, args.tau_actor)
        state = state._replace(actor=actor, actor_optimizer=optimizer, actor_target=anchor)
        metrics |= actor_metrics
    if targets_move:
        state = state._replace(critic_targets=optax.incremental_update(state.critics, state.critic_targets, args.tau))
    return state, metrics


def look_ahead(source: datasets.Dataset | ReplayBuffer, indices: np.ndarray, args: Args) -> Batch:
    """Transitions over k <= n steps, so that y = r_0 + ... + gamma^(k-1) r_(k-1) + gamma^k Q'(s_k)."""
    batch = source.take(indices)
    reward, last, weight = batch.reward, indices, np.ones_like(batch.reward)  # weight = gamma^(k-1)
    shifts = np.ones_like(weight)  # 1 + ... + gamma^(k-1): --reward-shift is due at every step
    for _ in range(args.n_step - 1):
        following = source.successor[last]
        goes_on = following >= 0  # not at an episode's end, nor at an env's newest row
        last = np.where(goes_on, following, last)
        weight = np.where(goes_on, args.gamma * weight, weight)
        reward, shifts = reward + goes_on * weight * source.rewards_at(last), shifts + goes_on * weight
    # A discount acts as a chance of termination, so the losses need no other change.
    end = source.take(last)
    terminated = 1 - weight * (1 - end.terminated)
    return batch._replace(reward=reward, next_obs=end.next_obs, terminated=terminated, extra={"shifts": shifts})


def mixed_batch(
    dataset: datasets.Dataset,
    preloaded: np.ndarray,
    buffer: ReplayBuffer,
    share: float,
    rng: np.random.Generator,
    args: Args,
) -> Batch:
    """A `share` from the dataset. The rest is uniform over the buffer and the preloaded transitions."""
    offline = int(share * args.batch_size)
    online = rng.binomial(args.batch_size - offline, len(buffer) / (len(buffer) + len(preloaded)))
    from_preloaded = rng.choice(preloaded, args.batch_size - offline - online)
    logged = np.append(rng.integers(len(dataset), size=offline), from_preloaded)
    batch = join(look_ahead(dataset, logged, args), look_ahead(buffer, rng.integers(len(buffer), size=online), args))
    return batch._replace(extra=batch.extra | {"is_logged": np.arange(args.batch_size) < len(logged)})


@jit()
def act(actor: Params, obs_moments: Moments | None, obs: np.ndarray, args: Args) -> jax.Array:
    return policy_action(actor, normalize(obs_moments, obs), args)


def greedy(state: State, args: Args, env: Episodes) -> Policy:
    return lambda obs: jax.device_get(act(state.actor, state.obs_moments, obs, args))


def first_state(dataset: datasets.Dataset, env: Episodes, from_model: bool, args: Args) -> State:
    """In the dataset's units, or in those that a model's networks know."""
    state = init_state(args, env)._replace(obs_moments=dataset.obs_moments() if args.normalize_obs else None)
    if not args.reward_scale:
        state = fit_to_rewards(state, dataset, args)
    if from_model:
        state = AGENT.load(folder.offline_result(args.init_from), state, args, env)
    return state._replace(reward_scale=jnp.float32(args.reward_scale)) if args.reward_scale else state


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds. Steps count offline updates and then env steps."""
    args = AGENT.settled(args)
    scheduled = args.anneal_lr or args.noise_decay > 0 or args.decay_speed * args.temp_online > 0
    run = Run(args, AGENT, scheduled=scheduled, offline_steps=args.offline_steps)

    with make_envs(args, build_env) as envs, run:
        dataset = datasets.Dataset(args.dataset, envs.first, args.holdout, args.unit_actions, args.interleaved)
        buffer = ReplayBuffer(args.buffer_size, envs.observation_space, envs.action_space)
        rng = np.random.default_rng(args.seed)
        preloaded = rng.choice(len(dataset), min(args.preload, len(dataset)), replace=False)
        state = first_state(dataset, envs.first, run.starts_from_model, args)
        steps_done, state = run.restore(state, dataset=dataset, buffer=buffer, envs=envs, rng=rng)
        print(f"{dataset}; the critics see rewards times {state.reward_scale:.3g}")

        while steps_done < args.offline_steps:
            progress = np.array(range(steps_done, args.offline_steps)[:UPDATES_PER_CALL]) / args.offline_steps
            batches = dataset.sample(rng, (len(progress), args.batch_size))
            state, metrics = offline_update(state, batches, progress, args)
            steps_done += len(progress)
            if args.holdout:
                metrics |= held_out_losses(state, dataset.held_out, args)
            run.log(steps_done, metrics)
            run.evaluate_if_due(steps_done, state)
            run.checkpoint_if_due(steps_done, state)

        if steps_done == args.offline_steps:
            state = hand_over(state, args)
            run.milestone(steps_done, state, folder.OFFLINE_RESULT)

        for earlier, step in envs.step_numbers(steps_done, args.offline_steps + args.total_timesteps):
            obs = envs.current_obs
            if args.track_obs and state.obs_moments is not None:
                state = state._replace(obs_moments=observe(state.obs_moments, obs, live=envs.live))

            # Act and learn, once for each transition. Both calls return at once, so updates run while the envs step.
            chosen = act(state.actor_target if args.act_with_anchor else state.actor, state.obs_moments, obs, args)
            for t in range(earlier - args.offline_steps + 1, step - args.offline_steps + 1):
                now, targets_move = schedule(t, args), t % args.update_freq == 0
                actor_moves = targets_move and t > args.critic_warmup
                if len(buffer):
                    batch = mixed_batch(dataset, preloaded, buffer, now.share, rng, args)
                    state, metrics = online_update(state, batch, now, targets_move, actor_moves, args)
                    run.log(step, metrics | {"losses/regularizer_weight": now.alpha}, every=100)

            noise = rng.normal(0, now.noise, chosen.shape).clip(-args.max_noise, args.max_noise)
            actions = np.clip(np.asarray(chosen) + noise, -1, 1)
            steps = envs.step(actions)
            buffer.add_steps(obs, actions, steps)
            run.log_episodes(step, steps)

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state, partial(estimate_values, dataset, greedy(state, args, envs.first), args.gamma))


AGENT = Agent(
    Args,
    build_env,
    init_state,
    greedy,
    training_only=("actor_optimizer", "critic_optimizer", "value_optimizer", "key"),
    targets={"actor_target": "actor", "critic_targets": "critics"},
    settle=settle,
    inherit=lambda settings: settings | {"offline_steps": 0, "holdout": None},  # a model has had its offline phase
    aliases={"discount": "gamma", "hidden_sizes": "hidden_dims", "policy_frequency": "update_freq"},
)
load_policy = AGENT.load_policy


def main() -> None:
    AGENT.main(train)


if __name__ == "__main__":
    main()

"""PROTO: learn from a dataset with IQL or XQL, then go on with TD3 in a trust region around a slow copy of the policy.

Li, Hu, Xu, Liu, Zhan and Zhang, "PROTO: Iterative Policy Regularized Offline-to-Online Reinforcement Learning" (2023).

    python td3_offline2online_jax.py --dataset D4RL/door/human-v2 --download-dataset

Against a dip at the hand-over, the actor waits while the critics learn its value, and half of each batch stays
offline. docs/offline-to-online.md has the paper's exact flags, and docs/from-a-log.md the way without any env.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from evals.policy import Evaluator
from evals.value import estimate_values
from utils.buffer import Batch, ReplayBuffer, join
from utils.datasets import Dataset, with_dataset_settings
from utils.errors import plain_errors
from utils.flags import parse_args, saved_args
from utils.folder import OFFLINE_RESULT, has_checkpoint, offline_result
from utils.models import read_settings, restore_model, to_bytes
from utils.normalize import Moments, init_moments, normalize
from utils.ranges import Count, Finite, Fraction, NonNegative, Positive, PositiveInt, ProperFraction, Seed, keyword
from utils.run import Run
from utils.run_flags import settings_of
from wrappers.make import Episodes, Policy, make_env, unwrap_policy
from wrappers.vector import make_envs

UPDATES_PER_CALL = 100  # offline
ALIASES = {"discount": "gamma", "hidden_sizes": "hidden_dims", "policy_frequency": "update_freq"}
MODEL_SETTINGS = ("env_id", "env_kwargs", "hidden_dims", "layernorm", "normalize_obs", "gamma", "reward_shift")


@dataclass(frozen=True)
class Args:
    dataset: str = ""  # an HDF5 file of D4RL or d3rlpy, an .npz file, or a Minari id or folder; see rl-import
    download_dataset: bool = False  # fetch a Minari id that is not on this machine
    env_id: str = ""  # a Gymnasium id, or my_module:Name-v0; by default the dataset's, or none: offline only
    env_kwargs: tuple[str, ...] = ()  # KEY=VALUE pairs for gym.make
    wrappers: tuple[str, ...] = keyword(())  # around the env, as "FrameStackObservation(3)" or my_module:Name
    num_envs: PositiveInt = keyword(1)  # envs that step side by side; every count of env steps is over all of them
    workers: PositiveInt = keyword(1)  # processes to step them in; this never changes the result
    reference_scores: tuple[Finite, ...] = ()  # the returns that score 0 and 100; by default the dataset's, or D4RL's
    action_range: tuple[Finite, ...] = keyword(())  # lowest actions, then highest; by default the env's, or the log's
    holdout: ProperFraction | None = keyword(None)  # share of the data kept to judge by; by default 0.1 without an env
    offline_steps: Count = 30_000  # updates on the dataset alone; with --init-from, 0 by default
    total_timesteps: Count = 100_000  # env steps that follow them
    batch_size: PositiveInt = 256  # transitions per gradient step
    gamma: Fraction = 0.99  # discount per step
    reward_scale: Positive | None = None  # factor on the critics' rewards; by default 2 / their spread in the data
    reward_shift: Finite = 0.0  # added to each reward after that
    normalize_obs: bool = True  # standardise observations by the dataset's mean and variance
    hidden_dims: tuple[PositiveInt, ...] = (256, 256)  # widths of the ReLU layers in every network
    layernorm: bool = True  # LayerNorm in the critics and in V
    actor_lr: Positive = 3e-4  # Adam's step size for the actor
    critic_lr: Positive = 3e-4  # Adam's step size for the critics
    tau: Fraction = 0.005  # share of the way that the target critics move with each of their updates
    value_lr: Positive = 3e-4  # offline: Adam's step size for V
    vanilla: bool = True  # offline: fit V with IQL's expectile loss; otherwise with XQL's Gumbel loss
    expectile: Fraction = 0.8  # offline: the expectile of Q that V learns
    loss_temp: Positive = 1.0  # offline: beta, which divides advantages in the actor's weights and in the Gumbel loss
    max_clip: Positive = 7.0  # offline: limit on the Gumbel loss's exponent
    double_q: bool = True  # offline: use the lower of both target critics; otherwise the first
    dropout_rate: ProperFraction | None = None  # offline: share of the actor's units that each update drops
    opt_decay_schedule: Literal["cosine", "none"] = "cosine"  # offline: how the actor's step size falls
    critic_warmup: Count = 2500  # online: env steps at first in which only the critics learn
    symmetric: bool = True  # online: draw half of each batch from the whole dataset
    preload: Count = 0  # online: random transitions of the dataset that count as part of the buffer
    buffer_size: PositiveInt = 1_000_000  # online: env steps that the replay buffer keeps
    noise_scale: NonNegative = 0.2  # online: standard deviation of exploration and smoothing; actions span [-1, 1]
    max_noise: NonNegative = 0.5  # online: limit on that noise, in the same unit
    double_q_online: bool = True  # online: bootstrap from min Q at the anchor's action, not a random Q at the actor's
    update_freq: PositiveInt = 2  # online: critic steps per step of the actor and the targets
    lmbda: NonNegative = 2.5  # online: weight of Q, in units of its mean size, in the actor's loss
    tau_actor: Fraction = 0.005  # online: share of the way that the anchor moves towards the actor with each actor step
    temp_online: NonNegative = 1.0  # online: alpha, the weight of the distance to the anchor, at the hand-over
    decay_speed: NonNegative = 0.9  # online: share of that weight that is gone by the last step
    min_temp_online: NonNegative = 0.0  # online: the least weight
    entropy_backup: bool = True  # online: charge the distance to the anchor in the critics' target too

    seed: Seed = 1  # seeds the networks, the noise and the env
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    resume: bool = False  # continue the run in --run-dir, or start it if there is none
    checkpoint_frequency: Count = 25_000  # steps between checkpoints; 0 saves only on a signal and at the end
    init_from: str | None = None  # start from this run folder's offline result, or from this model file
    evaluate: str | None = None  # do not train: play this run folder or model file, and print the returns as JSON
    export: str | None = keyword(None)  # with --evaluate: write the policy to this .onnx file
    export_without_wrappers: bool = keyword(False)  # let that file need your --wrappers around it
    record_dataset: str | None = None  # with --evaluate: save the episodes under this Minari id, as hopper/mine-v0
    record_noise: NonNegative = 0.0  # standard deviation of noise on the recorded actions, which span [-1, 1]
    eval_frequency: Count = 5000  # steps between greedy evaluations; 0 evaluates only at the hand-over and at the end
    eval_episodes: Count = 10  # episodes per evaluation; 0 turns evaluation off
    capture_video: bool = False  # film the first episode of each evaluation
    save_model: bool = True  # write the final model into the run's folder
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "cleanRL"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team; by default your own
    upload_model: bool = False  # push the model, a card and a video to a private Hugging Face repository
    hf_public: bool = keyword(False)  # make that repository public
    hf_entity: str | None = ""  # the Hugging Face user or organisation; by default your own


def build_env(args: Args, render_mode: str | None = None) -> Episodes:
    """Observations are flat float32 vectors, and each action dimension spans [-1, 1]."""
    further: Any = dict(reference_scores=args.reference_scores, wrappers=args.wrappers, action_range=args.action_range)
    return make_env(args.env_id, args.seed, args.env_kwargs, render_mode, **further)


def mlp(x: jax.Array, sizes: tuple[int, ...], layernorm: bool, dropout_rate: float = 0.0) -> jax.Array:
    dense = partial(nn.Dense, kernel_init=nn.initializers.orthogonal(2**0.5))
    for size in sizes[:-1]:
        x = dense(size)(x)
        x = nn.Dropout(dropout_rate, deterministic=False)(nn.relu(nn.LayerNorm()(x) if layernorm else x))
    return dense(sizes[-1])(x)


class Actor(nn.Module):
    """A Gaussian's mean and log standard deviation. Online, the mean alone is the policy."""

    action_size: int
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, dropout_rate: float = 0.0) -> tuple[jax.Array, jax.Array]:
        log_std = self.param("log_std", nn.initializers.zeros, self.action_size)
        mean = nn.tanh(mlp(obs, (*self.args.hidden_dims, self.action_size), False, dropout_rate))
        return mean, jnp.clip(log_std, -5, 2)


class Critic(nn.Module):
    """Q(s, a) or V(s)."""

    args: Args

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return mlp(jnp.concatenate(inputs, axis=-1), (*self.args.hidden_dims, 1), self.args.layernorm).squeeze(-1)


Params = Any  # a tree of arrays


class State(NamedTuple):
    """All that the learner remembers. A field added here is checkpointed with the rest."""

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


def init_state(args: Args, env: Episodes) -> State:
    key, actor_key, value_key, *critic_keys = jax.random.split(jax.random.PRNGKey(args.seed), 5)
    obs, action = env.current_obs, env.action_space.sample()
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
        obs_moments=init_moments(obs.shape) if args.normalize_obs else None,
        reward_scale=jnp.ones(()),
    )


def fit_to_rewards(state: State, dataset: Dataset, args: Args) -> State:
    """Scale rewards by their spread, and start Q and V no higher than the data's mean value, or unseen states lure."""
    mean, spread = dataset.reward_moments()
    scale = 2 / (max(spread, abs(mean) / 4) or 2)  # an expert's rewards are nearly equal, so the spread has a floor
    leak = max(1 - args.gamma * (1 - dataset.terminated.mean()), 1e-3)  # level = r + gamma (1 - terminated) level
    level = min((scale * mean + args.reward_shift) / leak, 0)
    for network in (state.value, *state.critics, *state.critic_targets):
        network["params"][f"Dense_{len(args.hidden_dims)}"]["bias"] = jnp.float32([level])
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
    return batch._replace(obs=obs, next_obs=next_obs, reward=state.reward_scale * batch.reward + args.reward_shift)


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
    return -jnp.mean(jnp.minimum(jnp.exp(advantage / args.loss_temp), 100) * log_prob)


def critic_loss(critics: Params, batch: Batch, next_value: jax.Array, args: Args) -> tuple[jax.Array, dict]:
    """Both critics' mean squared error. The phases differ only in `next_value`, of shape (batch,)."""
    # A time limit is not a terminal state, so only `terminated` stops the bootstrap.
    target = batch.reward + args.gamma * (1 - batch.terminated) * next_value
    q = jnp.stack([q_value(critic, batch.obs, batch.action, args) for critic in critics])
    loss = jnp.mean((q - target) ** 2)
    return loss, {"losses/critic_loss": loss, "charts/mean_value": q.mean()}


def online_next_value(state: State, next_obs: jax.Array, noise: Any, pick: Any, alpha: Any, args: Args) -> jax.Array:
    """Q' - alpha (pi - anchor)^2 at s'. `noise` is standard normal; `pick`, 0 or 1, is single Q's critic."""
    action, anchor = policy_action(state.actor, next_obs, args), policy_action(state.actor_target, next_obs, args)
    smoothing = jnp.clip(args.noise_scale * noise, -args.max_noise, args.max_noise)
    next_action = jnp.clip((anchor if args.double_q_online else action) + smoothing, -1, 1)
    q = jnp.stack([q_value(target, next_obs, next_action, args) for target in state.critic_targets])
    penalty = alpha * jnp.mean((action - anchor) ** 2, axis=-1) if args.entropy_backup else 0
    return (q.min(0) if args.double_q_online else q[pick]) - penalty


def online_actor_loss(actor: Params, state: State, obs: jax.Array, alpha: Any, args: Args) -> tuple[jax.Array, dict]:
    """-lambda Q_1(s, pi(s)) + alpha (pi(s) - anchor(s))^2, where lambda takes out the scale of Q."""
    action = policy_action(actor, obs, args)
    q = q_value(state.critics[0], obs, action, args)
    distance = jnp.mean((action - policy_action(state.actor_target, obs, args)) ** 2)
    loss = -jax.lax.stop_gradient(args.lmbda / (jnp.abs(q).mean() + 1e-6)) * q.mean() + alpha * distance
    return loss, {"losses/actor_loss": loss, "losses/regularizer": distance}


def adam_step(params: Params, grads: Params, optimizer: optax.OptState, rate: Any) -> tuple[Params, optax.OptState]:
    updates, optimizer = optax.adam(rate).update(grads, optimizer, params)
    return optax.apply_updates(params, updates), optimizer


def critic_step(state: State, batch: Batch, next_value: jax.Array, args: Args) -> tuple[State, dict]:
    grads, metrics = jax.grad(critic_loss, has_aux=True)(state.critics, batch, next_value, args)
    critics, optimizer = adam_step(state.critics, grads, state.critic_optimizer, args.critic_lr)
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

    state, metrics = critic_step(state, batch, state_value(value, batch.next_obs, args), args)
    state = state._replace(value=value, value_optimizer=value_optimizer, actor=actor, actor_optimizer=actor_optimizer)
    targets = optax.incremental_update(state.critics, state.critic_targets, args.tau)
    metrics |= {"losses/value_loss": v_loss, "losses/offline_actor_loss": pi_loss}
    return state._replace(critic_targets=targets, key=key), metrics


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def offline_update(state: State, batches: Batch, progress: np.ndarray, args: Args) -> tuple[State, dict]:
    """One `offline_step` for each of the stacked batches. Returns the mean losses."""
    state, metrics = jax.lax.scan(partial(offline_step, args=args), state, (batches, progress))
    return state, jax.tree.map(jnp.mean, metrics)


@partial(jax.jit, static_argnames="args")
def held_out_losses(state: State, batch: Batch, args: Args) -> dict[str, jax.Array]:
    batch = prepare(state, batch, args)
    td_error = critic_loss(state.critics, batch, state_value(state.value, batch.next_obs, args), args)[0]
    distance = jnp.mean((policy_action(state.actor, batch.obs, args) - batch.action) ** 2)
    return {"holdout/td_error": td_error, "holdout/action_distance": distance}


def hand_over(state: State, args: Args) -> State:
    """The anchor starts at the offline actor, and the actor's Adam starts afresh."""
    fresh = optax.adam(args.actor_lr).init(state.actor)
    return state._replace(actor_target=jax.tree.map(jnp.copy, state.actor), actor_optimizer=fresh)


@partial(jax.jit, static_argnames=("targets_move", "actor_moves", "args"), donate_argnames="state")
def online_update(
    state: State, batch: Batch, alpha: float, targets_move: bool, actor_moves: bool, args: Args
) -> tuple[State, dict]:
    batch, (key, noise_key, pick_key) = prepare(state, batch, args), jax.random.split(state.key, 3)
    noise, pick = jax.random.normal(noise_key, batch.action.shape), jax.random.randint(pick_key, (), 0, 2)
    next_value = online_next_value(state, batch.next_obs, noise, pick, alpha, args)
    state, metrics = critic_step(state._replace(key=key), batch, next_value, args)
    if actor_moves:
        grads, actor_metrics = jax.grad(online_actor_loss, has_aux=True)(state.actor, state, batch.obs, alpha, args)
        actor, optimizer = adam_step(state.actor, grads, state.actor_optimizer, args.actor_lr)
        anchor = optax.incremental_update(actor, state.actor_target, args.tau_actor)
        state = state._replace(actor=actor, actor_optimizer=optimizer, actor_target=anchor)
        metrics |= actor_metrics
    if targets_move:
        state = state._replace(critic_targets=optax.incremental_update(state.critics, state.critic_targets, args.tau))
    return state, metrics


def mixed_batch(dataset: Dataset, preloaded: np.ndarray, buffer: ReplayBuffer, rng: Any, args: Args) -> Batch:
    """If symmetric, half from the dataset. The rest is uniform over the buffer and the preloaded transitions."""
    offline = args.batch_size // 2 if args.symmetric else 0
    online = rng.binomial(args.batch_size - offline, len(buffer) / (len(buffer) + len(preloaded)))
    from_preloaded = dataset.take(rng.choice(preloaded, args.batch_size - offline - online))
    return join(dataset.sample(rng, offline), from_preloaded, buffer.sample(rng, online))


@partial(jax.jit, static_argnames="args")
def act(actor: Params, obs_moments: Moments | None, obs: np.ndarray, args: Args) -> jax.Array:
    return policy_action(actor, normalize(obs_moments, obs), args)


def greedy(state: State, args: Args, env: Episodes) -> Policy:
    return lambda obs: jax.device_get(act(state.actor, state.obs_moments, obs, args))


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds. Steps count offline updates and then env steps."""
    args = with_dataset_settings(args)
    evaluator = Evaluator(args, build_env, greedy)
    envs = make_envs(args, build_env, first_seed=args.seed)
    dataset = Dataset(args.dataset, envs.first, args.holdout)
    buffer = ReplayBuffer(args.buffer_size, envs.observation_space, envs.action_space)
    rng = np.random.default_rng(args.seed)
    preloaded = rng.choice(len(dataset), min(args.preload, len(dataset)), replace=False)
    state = init_state(args, envs.first)
    state = state if args.reward_scale else fit_to_rewards(state, dataset, args)
    state = state._replace(obs_moments=dataset.obs_moments() if args.normalize_obs else None)
    if args.init_from and not has_checkpoint(args):
        state = load_model(state, offline_result(args.init_from))  # with the reward scale that its critics know
    state = state._replace(reward_scale=jnp.float32(args.reward_scale or state.reward_scale))

    to_model, scheduled = partial(save_model, args=args), args.decay_speed > 0
    with envs, Run(args, __file__, to_model, evaluator, offline_steps=args.offline_steps, scheduled=scheduled) as run:
        steps_done, state = run.restore(state, dataset=dataset, buffer=buffer, envs=envs, rng=rng)
        print(f"{dataset}; the critics see rewards times {state.reward_scale:.3g}")
        while steps_done < args.offline_steps:
            progress = np.array(range(steps_done, args.offline_steps)[:UPDATES_PER_CALL]) / args.offline_steps
            batches = dataset.sample(rng, (len(progress), args.batch_size))
            state, metrics = offline_update(state, batches, progress, args)
            steps_done += len(progress)
            run.log(steps_done, metrics | (held_out_losses(state, dataset.held_out, args) if args.holdout else {}))
            run.evaluate_if_due(steps_done, state)
            run.checkpoint_if_due(steps_done, state)

        if steps_done == args.offline_steps:
            state = hand_over(state, args)
            run.milestone(steps_done, state, OFFLINE_RESULT)

        for step in range(steps_done + args.num_envs, args.offline_steps + args.total_timesteps + 1, args.num_envs):
            obs, noise = envs.current_obs, rng.normal(0, args.noise_scale, (args.num_envs, envs.action_size))
            actions = np.clip(greedy(state, args, envs.first)(obs) + noise.clip(-args.max_noise, args.max_noise), -1, 1)

            steps = envs.step(actions)
            buffer.add_steps(obs, actions, steps)
            run.log_episodes(step, steps)

            online_steps = step - args.offline_steps
            for t in range(online_steps - args.num_envs + 1, online_steps + 1):  # one update for each transition
                remaining = 1 - args.decay_speed * (t - 1) / args.total_timesteps
                alpha = max(args.temp_online * remaining, args.min_temp_online)
                due = t % args.update_freq == 0
                batch = mixed_batch(dataset, preloaded, buffer, rng, args)
                state, metrics = online_update(state, batch, alpha, due, due and t > args.critic_warmup, args)
                run.log(step, metrics | {"losses/regularizer_weight": alpha}, every=100)

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state, partial(estimate_values, dataset, greedy(state, args, envs.first), args.gamma))


def model_of(state: State) -> list:
    return [state.actor, state.critics, state.value, state.obs_moments, state.reward_scale]


def save_model(state: State, args: Args) -> bytes:
    return to_bytes([settings_of(args, MODEL_SETTINGS), model_of(state)])


def load_model(state: State, path: str | Path) -> State:
    actor, critics, value, obs_moments, reward_scale = restore_model(path, like=model_of(state), has_settings=True)
    state = state._replace(actor=actor, critics=critics, value=value, critic_targets=jax.tree.map(jnp.copy, critics))
    return state._replace(obs_moments=obs_moments, reward_scale=reward_scale)


def model_settings(path: str | Path) -> dict[str, Any]:
    return read_settings(path, MODEL_SETTINGS)


def load_policy(path: str | Path, **overrides: Any) -> Policy:
    """A saved policy, from the env's own observation to its own action."""
    args = saved_args(Args, model_settings, path, **overrides)
    env = build_env(args)
    return unwrap_policy(greedy(load_model(init_state(args, env), path), args, env), env)


@plain_errors()
def main() -> None:
    args = parse_args(Args, model_settings, None, ALIASES, {"offline_steps": 0}, complete=with_dataset_settings)
    if args.evaluate:
        with build_env(args) as env:
            state = load_model(init_state(args, env), args.evaluate)
        Evaluator(args, build_env, greedy).report(state, __file__)
    else:
        train(args)


if __name__ == "__main__":
    main()

"""TD3: twin delayed deep deterministic policy gradient, for any env with continuous actions.

Fujimoto, van Hoof and Meger, "Addressing Function Approximation Error in Actor-Critic Methods" (2018).

    python td3_continuous_action_jax.py --env-id Hopper-v4

Where the paper's sizes and rates differ from the authors' code, the defaults follow the code, as CleanRL's do.
With --preset fast, they give way to ones that learn sooner on a CPU.

The actor and the targets change only once in d = --policy-frequency critic steps.
Those steps therefore wait and run with the actor's, as one compiled call.
"""

from collections.abc import Callable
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
from utils.buffer import Batch, ReplayBuffer
from utils.errors import plain_errors, warn
from utils.flags import parse_args, saved_args, with_presets
from utils.folder import has_checkpoint
from utils.models import read_model, read_settings, restore_appendix, restore_model, to_bytes
from utils.normalize import Moments, init_moments, normalize, observe, on_host, update_moments, warn_if_badly_scaled
from utils.ranges import Count, Fraction, NonNegative, Positive, PositiveInt, Seed, keyword
from utils.run import Run
from utils.run_flags import settings_of
from wrappers.benchmarks import with_normalization
from wrappers.make import Episodes, Policy, make_env, unwrap_policy
from wrappers.vector import make_envs

PRESETS = {
    "fast": {
        "learning_starts": 5000,
        "buffer_size": 300_000,
        "batch_size": 128,
        "learning_rate": 2e-3,
        "anneal_lr": True,
        "tau": 0.1,
        "normalize_obs": True,
        "hidden_sizes": (128, 128),
        "critic_activation": "silu",
        "n_step": 2,
        "updates_per_step": 0.125,
        "exploration_noise": 0.2,
        "noise_decay": 0.75,
        "normalize_reward": True,
        "action_penalty": 1e-4,
        "clip_target": True,
        "average_critics": True,
    }
}
CLEANRL_NETWORKS = {"hidden_sizes": (256, 256), "critic_activation": "relu"}
MODEL_SETTINGS = ("env_id", "env_kwargs", "hidden_sizes", "critic_activation", "normalize_obs")


@with_presets(PRESETS)
@dataclass(frozen=True)
class Args:
    env_id: str = "Hopper-v4"  # a Gymnasium id, or my_module:Name-v0 for an env in the current folder
    env_kwargs: tuple[str, ...] = ()  # KEY=VALUE pairs for gym.make
    wrappers: tuple[str, ...] = keyword(())  # around the env, as "FrameStackObservation(3)" or my_module:Name
    num_envs: PositiveInt = keyword(1)  # envs that step side by side; every count of env steps is over all of them
    workers: PositiveInt = keyword(1)  # processes to step them in; this never changes the result
    preset: Literal["fast"] | None = None  # take other defaults from PRESETS; a typed flag wins over them
    total_timesteps: PositiveInt = 1_000_000  # env steps to train for
    learning_rate: Positive = 3e-4  # Adam's step size, for the actor and the critics
    anneal_lr: bool = False  # lower the step size linearly to 0 over the run
    buffer_size: PositiveInt = 1_000_000  # transitions that the replay buffer keeps
    gamma: Fraction = 0.99  # discount per step
    tau: Fraction = 0.005  # share of the way that the targets move with each actor step
    batch_size: PositiveInt = 256  # transitions per gradient step
    policy_noise: NonNegative = 0.2  # standard deviation of the target's smoothing noise; actions span [-1, 1]
    noise_clip: NonNegative = 0.5  # limit on the smoothing noise, in the same unit
    exploration_noise: NonNegative = 0.1  # standard deviation of the noise on actions taken, in the same unit
    learning_starts: Count = 25_000  # env steps of warm-up, with uniform actions and no updates
    policy_frequency: PositiveInt = 2  # critic steps per actor step: the paper's d
    normalize_obs: bool | None = None  # standardise observations; by default on, except for benchmark envs
    hidden_sizes: tuple[PositiveInt, ...] = (256, 256)  # widths of the layers in every network
    critic_activation: Literal["relu", "silu"] = "relu"  # the critics' non-linearity; the actor's is ReLU
    n_step: PositiveInt = 1  # rewards that the critics' target sums before it bootstraps
    updates_per_step: Positive = 1.0  # critic steps per env step, made in groups of d; may be below 1
    normalize_reward: bool = keyword(False)  # divide rewards by the running size of the discounted return
    action_penalty: NonNegative = keyword(0.0)  # weight of the actor's squared output before tanh, in its loss
    noise_decay: Fraction = keyword(0.0)  # share of the exploration noise that goes, linearly, over the run
    clip_target: bool = keyword(False)  # keep the critics' target within the values that the rewards so far allow
    average_critics: bool = keyword(False)  # the actor climbs the mean of both critics, not the first alone

    seed: Seed = 1  # seeds the networks, the noise and the env
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    resume: bool = False  # continue the run in --run-dir, or start it if there is none
    checkpoint_frequency: Count = 100_000  # env steps between checkpoints; 0 saves only on a signal and at the end
    init_from: str | None = None  # start from the networks and env of this run or model file; warm-up acts with them
    evaluate: str | None = None  # do not train: play this run folder or model file, and print the returns as JSON
    export: str | None = keyword(None)  # with --evaluate: write the policy to this .onnx file
    export_without_wrappers: bool = keyword(False)  # let that file need your --wrappers around it
    record_dataset: str | None = None  # with --evaluate: save the episodes under this Minari id, as hopper/mine-v0
    record_noise: NonNegative = 0.0  # standard deviation of noise on the recorded actions, which span [-1, 1]
    eval_frequency: Count = 0  # env steps between greedy evaluations; 0 evaluates only at the end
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
        output = mlp(obs, (*self.args.hidden_sizes, self.action_size), nn.relu)
        return nn.tanh(output) if squash else output


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        activation = getattr(nn, self.args.critic_activation)
        return mlp(jnp.concatenate([obs, action], axis=-1), (*self.args.hidden_sizes, 1), activation).squeeze(-1)


Params = Any  # a tree of arrays


class State(NamedTuple):
    """All that the learner remembers. A field added here is checkpointed with the rest."""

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


def init_state(args: Args, env: Episodes) -> State:
    key, actor_key, *critic_keys = jax.random.split(jax.random.PRNGKey(args.seed), 4)
    obs, action = env.current_obs, env.action_space.sample()
    actor = Actor(action.size, args).init(actor_key, obs)
    critics = Critic(args).init(critic_keys[0], obs, action), Critic(args).init(critic_keys[1], obs, action)
    return State(
        actor=actor,
        critics=critics,
        actor_target=jax.tree.map(jnp.copy, actor),  # copies, since `update` reuses the state's memory
        critic_targets=jax.tree.map(jnp.copy, critics),
        actor_optimizer=optax.adam(args.learning_rate).init(actor),
        critic_optimizer=optax.adam(args.learning_rate).init(critics),
        key=key,
        obs_moments=init_moments(obs.shape) if args.normalize_obs else None,
        returns=np.zeros(args.num_envs) if args.normalize_reward else None,
        return_stats=(init_moments(()), np.zeros(())) if args.normalize_reward else None,
        value_limit=jnp.zeros(()) if args.clip_target else None,
    )


def policy_action(actor: Params, obs: jax.Array, args: Args, squash: bool = True) -> Any:
    last_layer = actor["params"][f"Dense_{len(args.hidden_sizes)}"]
    return Actor(last_layer["bias"].size, args).apply(actor, obs, squash)


def q_value(critic: Params, obs: jax.Array, action: jax.Array, args: Args) -> Any:
    return Critic(args).apply(critic, obs, action)


def track_returns(returns: Any, stats: Any, reward: np.ndarray, ended: np.ndarray, args: Args) -> tuple:
    returns, (moments, largest) = args.gamma * returns + reward, stats
    return np.where(ended, 0, returns), (update_moments(moments, returns), np.maximum(largest, abs(returns).max()))


def reward_unit(state: State) -> Any:
    """max(std G, max |G| / 4.5), so that values stay within a few units, whatever the env's own unit."""
    if state.return_stats is None:
        return 1.0
    moments, largest = state.return_stats
    return jnp.where(largest > 0, jnp.maximum(jnp.sqrt(moments.variance), largest / 4.5), 1)


def td_target(state: State, batch: Batch, noise: jax.Array, args: Args) -> jax.Array:
    """y = r + gamma * min_i Q'_i(s', pi'(s') + clipped noise). `noise` is standard normal, shaped like the actions."""
    smoothing = jnp.clip(args.policy_noise * noise, -args.noise_clip, args.noise_clip)
    next_action = jnp.clip(policy_action(state.actor_target, batch.next_obs, args) + smoothing, -1, 1)
    next_q1, next_q2 = (q_value(target, batch.next_obs, next_action, args) for target in state.critic_targets)
    # A time limit is not a terminal state, so only `terminated` stops the bootstrap.
    return batch.reward + args.gamma * (1 - batch.terminated) * jnp.minimum(next_q1, next_q2)


def widen_limit(limit: Any, batch: Batch, args: Args) -> jax.Array:
    """No true |Q| is above max |r| / (1 - gamma), over all rewards. A terminal state's reward counts only once."""
    horizon = 1 / jnp.maximum(1 - args.gamma * (1 - batch.terminated), 1e-6)  # finite even if gamma is 1
    return jnp.maximum(limit, jnp.max(abs(batch.reward) * horizon))


def critic_loss(critics: Params, batch: Batch, target: jax.Array, args: Args) -> tuple[jax.Array, dict]:
    """The sum of both critics' mean squared errors. Values and `target` have shape (batch,)."""
    q1, q2 = (q_value(critic, batch.obs, batch.action, args) for critic in critics)
    loss1, loss2 = jnp.mean((q1 - target) ** 2), jnp.mean((q2 - target) ** 2)
    metrics = {
        "losses/qf1_loss": loss1,
        "losses/qf2_loss": loss2,
        "losses/qf1_values": q1.mean(),
        "losses/qf2_values": q2.mean(),
        "charts/mean_value": (q1.mean() + q2.mean()) / 2,
    }
    return loss1 + loss2, metrics


def actor_loss(actor: Params, critic: Params, batch: Batch, args: Args, twin: Params = None) -> jax.Array:
    """-Q_1(s, pi(s)), whose gradient is the deterministic policy gradient. The penalty keeps tanh from going flat."""
    output = policy_action(actor, batch.obs, args, squash=False)
    penalty = args.action_penalty and args.action_penalty * jnp.mean(output**2)
    action = nn.tanh(output)
    value = q_value(critic, batch.obs, action, args)
    if twin is not None:  # (Q_1 + Q_2) / 2, as in TD7: one critic's error is then harder to exploit
        value = (value + q_value(twin, batch.obs, action, args)) / 2
    return -jnp.mean(value) + penalty


def adam_step(params: Params, grads: Params, optimizer: optax.OptState, rate: Any) -> tuple[Params, optax.OptState]:
    updates, optimizer = optax.adam(rate).update(grads, optimizer, params)
    return optax.apply_updates(params, updates), optimizer


@on_host("obs_moments", "returns", "return_stats")
@partial(jax.jit, static_argnames="args", donate_argnames="state")
def update(state: State, batches: Batch, learning_rate: float, args: Args) -> tuple[State, dict[str, jax.Array]]:
    """One critic step for each of d stacked batches, then one step of the actor and the targets."""
    if args.clip_target:
        state = state._replace(value_limit=widen_limit(state.value_limit, batches, args))
    obs, next_obs = normalize(state.obs_moments, batches.obs), normalize(state.obs_moments, batches.next_obs)
    batches = batches._replace(obs=obs, next_obs=next_obs, reward=batches.reward / reward_unit(state))
    key, noise_key = jax.random.split(state.key)
    targets = td_target(state, batches, jax.random.normal(noise_key, batches.action.shape), args)  # (d, batch)
    if args.clip_target:  # so that an overestimate cannot feed on itself without end
        limit = state.value_limit / reward_unit(state)
        targets = jnp.clip(targets, -limit, limit)

    def critic_step(carry: tuple, batch_and_target: tuple[Batch, jax.Array]) -> tuple[tuple, dict]:
        critics, critic_optimizer = carry
        grads, metrics = jax.grad(critic_loss, has_aux=True)(critics, *batch_and_target, args)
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


def look_ahead(buffer: ReplayBuffer, batch: Batch, args: Args) -> Batch:
    """Stretch each transition over k <= n steps, so that y = r_0 + ... + gamma^(k-1) r_(k-1) + gamma^k Q'(s_k)."""
    reward, last, weight = batch.reward, batch.indices, np.ones_like(batch.reward)  # weight = gamma^(k-1)
    for _ in range(args.n_step - 1):
        following = buffer.successor[last]
        goes_on = following >= 0  # not at an episode's end, nor at an env's newest row
        last, weight = np.where(goes_on, following, last), np.where(goes_on, args.gamma * weight, weight)
        reward = reward + goes_on * weight * buffer["reward"][last]
    # A discount acts as a chance of termination, so `td_target` needs no other change.
    terminated = 1 - weight * (1 - buffer["terminated"][last])
    return batch._replace(reward=reward, next_obs=buffer["next_obs"][last], terminated=terminated)


@partial(jax.jit, static_argnames="args")
def act(actor: Params, obs_moments: Moments | None, obs: np.ndarray, args: Args) -> jax.Array:
    return policy_action(actor, normalize(obs_moments, obs), args)


def greedy(state: State, args: Args, env: Episodes) -> Policy:
    return lambda obs: jax.device_get(act(state.actor, state.obs_moments, obs, args))


def updates_by(step: int, args: Args) -> int:
    """How often `update` has run by the end of `step`."""
    due, skipped = (int(t * args.updates_per_step // args.policy_frequency) for t in (step, args.learning_starts))
    return max(due - skipped, 0)


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each result is read at once, so a thread only costs
    args = with_normalization(args, model_settings)
    evaluator = Evaluator(args, build_env, greedy)
    envs = make_envs(args, build_env, first_seed=args.seed)
    buffer = ReplayBuffer(args.buffer_size, envs.observation_space, envs.action_space)
    rng = np.random.default_rng(args.seed)
    state = init_state(args, envs.first)
    if args.init_from and not has_checkpoint(args):
        state = load_model(state, args.init_from)
    if not updates_by(args.total_timesteps, args):
        warn(f"this run makes no update: it ends at step {args.total_timesteps}; see --learning-starts")

    scheduled = args.anneal_lr or args.noise_decay > 0
    with envs, Run(args, __file__, partial(save_model, args=args), evaluator, scheduled=scheduled) as run:
        steps_done, state = run.restore(state, buffer=buffer, envs=envs, rng=rng)
        for step in range(steps_done + args.num_envs, args.total_timesteps + 1, args.num_envs):
            obs, action_shape = envs.current_obs, (args.num_envs, envs.action_size)
            progress = (step - 1) / args.total_timesteps
            if state.obs_moments is not None:
                state = state._replace(obs_moments=observe(state.obs_moments, obs, earlier=buffer["obs"]))

            if step <= args.learning_starts and not args.init_from:
                actions = rng.uniform(-1, 1, action_shape)
            else:
                noise = rng.normal(0, args.exploration_noise * (1 - args.noise_decay * progress), action_shape)
                actions = np.clip(np.asarray(act(state.actor, state.obs_moments, obs, args)) + noise, -1, 1)

            steps = envs.step(actions)
            buffer.add_steps(obs, actions, steps)
            run.log_episodes(step, steps)
            if args.normalize_reward:
                ended = steps.terminated | steps.truncated
                returns, stats = track_returns(state.returns, state.return_stats, steps.reward, ended, args)
                state = state._replace(returns=returns, return_stats=stats)

            for updates_done in range(updates_by(step - args.num_envs, args), updates_by(step, args)):
                if updates_done == 0 and not args.normalize_obs:
                    warn_if_badly_scaled(buffer["obs"])
                learning_rate = args.learning_rate * (1 - args.anneal_lr * progress)
                batches = buffer.sample(rng, (args.policy_frequency, args.batch_size))
                state, metrics = update(state, look_ahead(buffer, batches, args), learning_rate, args)
                run.log(step, metrics, every=100)

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state)


def model_of(state: State) -> list:
    return [state.actor, *state.critics] + ([] if state.obs_moments is None else [state.obs_moments])


def save_model(state: State, args: Args) -> bytes:
    """With CleanRL's networks and no further settings, the file has CleanRL's layout: only `model_of`."""
    settings = settings_of(args, MODEL_SETTINGS)
    if args.normalize_reward:  # the critics' values then have a unit of their own
        return to_bytes([settings | {"normalize_reward": True}, model_of(state), state.return_stats])
    is_cleanrls = CLEANRL_NETWORKS.items() <= settings.items() and settings.keys() <= set(MODEL_SETTINGS)
    return to_bytes(model_of(state) if is_cleanrls else [settings, model_of(state)])


def load_model(state: State, path: str | Path) -> State:
    actor, qf1, qf2, *moments = restore_model(path, like=model_of(state))
    state = state._replace(actor=actor, critics=(qf1, qf2), obs_moments=moments[0] if moments else None)
    state = state._replace(return_stats=restore_appendix(path, like=state.return_stats))
    actor_target, critic_targets = jax.tree.map(jnp.copy, (state.actor, state.critics))
    return state._replace(actor_target=actor_target, critic_targets=critic_targets)


def model_settings(path: str | Path) -> dict[str, Any]:
    cleanrls = CLEANRL_NETWORKS | {"normalize_obs": len(read_model(path)) == 4}
    return {"normalize_reward": False} | read_settings(path, MODEL_SETTINGS, otherwise=cleanrls)


def load_policy(path: str | Path, **overrides: Any) -> Policy:
    """A saved policy, from the env's own observation to its own action. CleanRL's layout alone needs `env_id`."""
    args = saved_args(Args, model_settings, path, **overrides)
    env = build_env(args)
    return unwrap_policy(greedy(load_model(init_state(args, env), path), args, env), env)


@plain_errors()
def main() -> None:
    args = parse_args(Args, model_settings)
    if args.evaluate:
        with build_env(args) as env:
            state = load_model(init_state(args, env), args.evaluate)
        Evaluator(args, build_env, greedy).report(state, __file__)
    else:
        train(args)


if __name__ == "__main__":
    main()

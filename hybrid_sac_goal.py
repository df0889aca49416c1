"""Hybrid SAC: soft actor-critic for any mix of choices and numbers, in PyTorch.

Delalleau, Peter, Alonso and Logut, "Discrete and Continuous Action Representation for Practical RL in
Video Games" (2019).

    python hybrid_sac_goal.py --env-id Goal-v0

The critics' loss is the paper's. Where each choice has parameters of its own, its value sees only those (Bester et al.,
2019), and they learn however unlikely the choice is. docs/hybrid-sac.md lists the departures.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from evals.policy import Evaluator
from utils.buffer import Batch
from utils.errors import UserError, importing_extra, plain_errors, warn
from utils.flags import parse_args, saved_args
from utils.folder import has_checkpoint
from utils.normalize import warn_if_badly_scaled
from utils.ranges import Count, Finite, Fraction, Positive, PositiveInt, Seed, keyword
from utils.run import Run
from utils.run.tags import describe, is_goal, log_goals
from utils.run_flags import settings_of
from wrappers.benchmarks import with_normalization
from wrappers.make import Episodes, Policy, make_env, unwrap_policy
from wrappers.mixed import Layout, mixed_wrappers
from wrappers.vector import make_envs

with importing_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn.functional import layer_norm, softplus

    from utils.pytorch import (
        Standardize,
        TorchGenerators,
        TorchReplayBuffer,
        compiled,
        descend,
        init_layer,
        read_model,
        restore_modules,
        set_up_torch,
        to_bytes,
    )

ALIASES = {"gym_id": "env_id", "prod_mode": "track"}
MODEL_SETTINGS = ("env_id", "hidden_sizes")
ENTROPY_PER_PARAMETER, ENTROPY_SHARE = -1.5, 0.2  # the default targets
FORBIDDEN = -1e9  # a masked choice's logit: its probability is exactly 0, and 0 log 0 stays 0


@dataclass(frozen=True)
class Args:
    env_id: str = "Goal-v0"  # a Gymnasium id, or my_module:Name-v0 for an env in the current folder
    env_kwargs: tuple[str, ...] = ()  # KEY=VALUE pairs for gym.make
    wrappers: tuple[str, ...] = keyword(())  # around the env, as "FrameStackObservation(3)" or my_module:Name
    num_envs: PositiveInt = keyword(1)  # envs that step side by side; every count of env steps is over all of them
    workers: PositiveInt = keyword(1)  # processes to step them in; this never changes the result
    action_mask: bool = keyword(True, formerly=False)  # obey an action_mask in the env's info or Dict observation
    mask_method: bool = keyword(True, formerly=False)  # where there is none, obey the env's action_masks()
    total_timesteps: PositiveInt = 150_000  # env steps to train for
    learning_starts: Count = 1000  # env steps of warm-up, with uniform actions and no updates
    buffer_size: PositiveInt = 100_000  # transitions that the replay buffer keeps
    batch_size: PositiveInt = 128  # transitions per gradient step
    updates_per_step: Positive = keyword(0.25, formerly=1.0)  # critic steps per env step; may be below 1
    gamma: Fraction = 0.95  # discount per step
    reward_scale: Positive | None = None  # factor on the critics' rewards; it overrules the next flag
    normalize_reward: bool = keyword(True, formerly=False)  # divide rewards by a running measure of their size
    normalize_obs: bool | None = keyword(None, formerly=False)  # standardise observations; by default not benchmarks'
    tau: Fraction = 0.1  # share of the way that the target critics move with each of their updates
    target_network_frequency: PositiveInt = 1  # critic steps between updates of the target critics
    policy_frequency: PositiveInt = 1  # every this many critic steps, the actor and the temperatures take their steps
    policy_steps: PositiveInt | None = keyword(None)  # how many they then take; by default as many as the critics took
    policy_lr: Positive = 1e-3  # Adam's step size for the actor
    q_lr: Positive = 2e-3  # Adam's step size for the critics
    anneal_lr: bool = True  # lower those two step sizes linearly to 0 over the run
    alpha_lr: Positive | None = None  # Adam's step size for log alpha; by default 3e-4, or more in a short annealed run
    alpha: Positive = 0.1  # both temperatures; under --autotune, only their starting value
    alpha_d: Positive | None = keyword(None)  # the same for the choices' temperature alone; by default --alpha
    autotune: bool = True  # tune the temperatures towards --ent-c and --ent-d
    max_alpha: Positive | None = keyword(1.0, formerly=None)  # tuning raises no temperature above this
    ent_c: Finite | None = None  # target entropy of the parameters in use, in nats; by default -1.5 for each
    ent_d: Finite | None = None  # target entropy of the choices, in nats; by default a fifth of the most possible
    multi_pass: bool = keyword(True, formerly=False)  # a choice's value sees only that choice's own parameters
    equal_weights: bool = keyword(True, formerly=False)  # a choice's own parameters learn however unlikely it is
    critic_norm: bool = keyword(True, formerly=False)  # layer normalisation after the critics' first product
    hidden_sizes: tuple[PositiveInt, ...] = (128, 128)  # widths of the ReLU layers in every network
    log_std_min: Finite = -5.0  # lowest log standard deviation of a parameter, before tanh
    log_std_max: Finite = 0.0  # highest log standard deviation of a parameter, before tanh
    weights_init: Literal["xavier", "orthogonal", "uniform", "kaiming"] = "kaiming"  # how weights start
    bias_init: Literal["zeros", "uniform"] = "zeros"  # how biases start; uniform is within 1/sqrt(inputs)
    cuda: bool = True  # use a GPU if there is one
    torch_deterministic: bool = True  # ask cuDNN for repeatable results
    compile: bool = False  # run the losses through torch.compile, which needs a C++ compiler

    seed: Seed = 1  # seeds the networks, the noise and the env
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    resume: bool = False  # continue the run in --run-dir, or start it if there is none
    checkpoint_frequency: Count = 25_000  # env steps between checkpoints; 0 saves only on a signal and at the end
    init_from: str | None = None  # start from the networks and env of this run or model file; warm-up acts with them
    evaluate: str | None = None  # do not train: play this run folder or model file, and print the returns as JSON
    export: str | None = keyword(None)  # with --evaluate: write the policy to this .onnx file
    export_without_wrappers: bool = keyword(False)  # let that file need your --wrappers around it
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
    """An action is one row, [*k, *u]: the choice in each discrete part, then all parameters in [-1, 1]."""
    view = partial(mixed_wrappers, masked=args.action_mask, mask_method=args.mask_method)
    return make_env(args.env_id, args.seed, args.env_kwargs, render_mode, view, wrappers=args.wrappers)


class Actor(nn.Module):
    """From an observation to K log-probabilities, part by part, and D parameters' means and log standard deviations."""

    owner: Tensor  # (D, K): 1 where a choice uses a parameter

    def __init__(self, obs_size: int, parameter_sizes: Layout | tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.layout, sizes = Layout.of(parameter_sizes), [obs_size, *args.hidden_sizes]
        self.register_buffer("owner", torch.tensor(self.layout.owner, dtype=torch.float32))
        self.head_sizes = [sum(self.layout.parts), len(self.owner), len(self.owner)]
        self.normalize: Any = Standardize(obs_size) if args.normalize_obs else nn.Identity()
        self.trunk = nn.ModuleList(init_layer(inputs, outputs, args) for inputs, outputs in pairwise(sizes))
        self.heads = init_layer(sizes[-1], sum(self.head_sizes), args, gain=0.01)  # small, for a broad first policy
        self.log_std_min, self.log_std_span = args.log_std_min, args.log_std_max - args.log_std_min
        self.equal_weights = args.equal_weights and self.layout.is_exclusive

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        allowed, x = x[..., -self.head_sizes[0] :], self.normalize(x)
        for layer in self.trunk:
            x = layer(x).relu_()
        logits, mean, z = self.heads(x).split(self.head_sizes, dim=-1)
        logits = logits.masked_fill(allowed == 0, FORBIDDEN) if self.layout.masked else logits
        log_pi = torch.cat([part.log_softmax(-1) for part in logits.split(self.layout.parts, dim=-1)], dim=-1)
        return log_pi, mean, self.log_std_min + self.log_std_span / 2 * (z.tanh() + 1)


class Critics(nn.Module):
    """Both critics, stacked so that a layer is one batched product. From (s, u) to values of shape (2, batch, K).

    With several discrete parts, Q(s, k, u) is the sum of the chosen entries, one from each part.
    """

    uses: Tensor  # (K, D)

    def __init__(self, obs_size: int, parameter_sizes: Layout | tuple[int, ...], args: Args) -> None:
        super().__init__()
        layout, self.norm = Layout.of(parameter_sizes), args.critic_norm
        self.multi_pass = args.multi_pass and layout.is_exclusive
        self.register_buffer("uses", torch.tensor(layout.owner.T, dtype=torch.float32), persistent=False)
        self.rewards: Any = Standardize(1) if args.normalize_reward else None  # their moments give the values' unit
        self.layers: Any = nn.ModuleList()
        for inputs, outputs in pairwise([obs_size + len(layout.owner), *args.hidden_sizes, sum(layout.parts)]):
            twins = [init_layer(inputs, outputs, args) for _ in range(2)]
            weight = torch.stack([twin.weight.T for twin in twins])
            bias = torch.stack([twin.bias[None] for twin in twins])
            self.layers.append(nn.ParameterDict({"weight": weight.detach(), "bias": bias.detach()}))

    def one_pass(self, obs: Tensor, u: Tensor) -> Tensor:
        x = torch.cat([obs, u], dim=-1).expand(2, -1, -1)
        for depth, layer in enumerate(self.layers):
            x = layer_norm(x, x.shape[-1:]) if self.norm and depth == 1 else x
            x = torch.baddbmm(layer.bias, x.relu_() if depth else x, layer.weight)
        return x

    def forward(self, obs: Tensor, u: Tensor) -> Tensor:
        if not self.multi_pass:
            return self.one_pass(obs, u)
        values = self.one_pass(obs.repeat(len(self.uses), 1), (self.uses[:, None] * u).flatten(0, 1))
        return values.unflatten(1, (len(self.uses), -1)).diagonal(dim1=1, dim2=3)  # choice k's value from pass k


class Temperatures(nn.Module):
    """The pairs are (continuous, discrete). An entropy's target is `target_entropies` + `per_size` times its size."""

    target_entropies: Tensor
    per_size: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        log_alphas = [math.log(args.alpha), math.log(args.alpha_d or args.alpha)]
        self.log_alphas = nn.Parameter(torch.tensor(log_alphas), requires_grad=args.autotune)
        self.highest = max(math.log(args.max_alpha or math.inf), *log_alphas)
        per_size = [ENTROPY_PER_PARAMETER * (args.ent_c is None), ENTROPY_SHARE * (args.ent_d is None)]
        self.register_buffer("target_entropies", torch.tensor([args.ent_c or 0.0, args.ent_d or 0.0]), persistent=False)
        self.register_buffer("per_size", torch.tensor(per_size), persistent=False)


class State(NamedTuple):
    """All that the learner remembers. A field added here is checkpointed with the rest."""

    actor: Actor
    critics: Critics
    critic_targets: Critics
    temperatures: Temperatures
    actor_optimizer: torch.optim.Optimizer  # also moves the temperatures
    critic_optimizer: torch.optim.Optimizer


def init_state(args: Args, env: Episodes) -> State:
    device = set_up_torch(args)
    sizes = env.current_obs.size, env.get_wrapper_attr("layout")
    actor, critics = Actor(*sizes, args).to(device), Critics(*sizes, args).to(device)
    temperatures = Temperatures(args).to(device)
    # A short run must cool too. Without annealing, nothing depends on a run's length, so it can be extended exactly.
    alpha_lr = args.alpha_lr or max(3e-4, args.anneal_lr * 4 / (args.total_timesteps * args.updates_per_step))
    groups: Any = [{"params": actor.parameters()}, {"params": temperatures.parameters(), "lr": alpha_lr}]
    return State(
        actor=actor,
        critics=critics,
        critic_targets=copy.deepcopy(critics).requires_grad_(False),
        temperatures=temperatures,
        actor_optimizer=torch.optim.Adam(groups, args.policy_lr, fused=True),
        critic_optimizer=torch.optim.Adam(critics.parameters(), args.q_lr, fused=True),
    )


def soft_value(actor: Actor, critics: Critics, obs: Tensor, noise: Tensor, alphas: Tensor) -> tuple[Tensor, dict]:
    """V(s) = sum_k pi_k min_j Q_j(s, u)_k + alpha_c H_c + alpha_d H_d, at the u that standard normal `noise` gives."""
    log_pi, mean, log_std = actor(obs)
    x = mean + log_std.exp() * noise
    # The density of u = tanh(x), by log(1 - u^2) = 2 (log 2 - x - softplus(-2x)).
    log_density = 2 * (x + softplus(-2 * x)) - log_std - (noise.square() / 2 + math.log(4 * math.sqrt(2 * math.pi)))
    pi, both = log_pi.exp(), critics(actor.normalize(obs), x.tanh())
    if len(actor.layout.parts) == 1:
        q = both.amin(0)  # (batch, K)
    else:  # only a sum over the parts has a meaning, so the minimum is taken of the expected sums
        q = torch.where((pi * (both[0] - both[1])).sum(-1, keepdim=True) < 0, *both)
    logs = torch.stack([log_density @ actor.owner, log_pi])
    entropies = -(pi * logs).sum(-1)  # (2, batch): H_c and H_d
    return (pi * q).sum(-1) + alphas @ entropies, {"pi": pi, "q": q, "entropies": entropies, "logs": logs}


def critic_losses(state: State, batch: Batch, noise: Tensor, gamma: float, reward_scale: float) -> Tensor:
    """Each critic's mean squared error on the stored choice and parameters."""
    with torch.no_grad():
        alphas = state.temperatures.log_alphas.exp()
        next_value, _ = soft_value(state.actor, state.critic_targets, batch.next_obs, noise, alphas)
        # A time limit is not a terminal state, so only `terminated` stops the bootstrap.
        target = reward_scale * batch.reward + gamma * (1 - batch.terminated) * next_value
    starts = batch.action.new_tensor(state.actor.layout.starts)
    choices, u = (batch.action[:, : len(starts)] + starts).long(), batch.action[:, len(starts) :]
    u = u * state.critics.uses[choices[:, 0]] if state.critics.multi_pass else u
    q = state.critics.one_pass(state.actor.normalize(batch.obs), u).gather(-1, choices.expand(2, -1, -1)).sum(-1)
    return (q - target).square().mean(-1)


def actor_losses(state: State, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, dict]:
    """The actor's loss, -V(s), and both temperatures' losses, log(alpha) (H - target H)."""
    actor, temperatures, alphas = state.actor, state.temperatures, state.temperatures.log_alphas.detach().exp()
    value, terms = soft_value(actor, state.critics, obs, noise, alphas)
    pi, allowed = terms["pi"].detach(), terms["logs"][1] > FORBIDDEN / 2
    if actor.equal_weights:  # this adds 0, and turns the weight of a choice's parameters from pi_k into 1 / choices
        worth = terms["q"] - alphas[0] * terms["logs"][0]
        value = value + ((allowed / allowed.sum(-1, keepdim=True) - pi) * (worth - worth.detach())).sum(-1)
    most_entropy = torch.stack([part.sum(-1) for part in allowed.split(actor.layout.parts, dim=-1)]).log().sum(0)
    sizes = torch.stack([pi @ actor.owner.sum(0), most_entropy]).mean(-1)  # the parameters in use, and the highest H_d
    excess = terms["entropies"].detach().mean(-1) - temperatures.target_entropies - temperatures.per_size * sizes
    return -value.mean(), temperatures.log_alphas * excess, terms


def update(state: State, batch: Batch, step: int, reward_scale: float, args: Args) -> dict[str, Tensor]:
    """Critics, then actor and temperatures, then targets. Returns tensors for `describe`.

    `step` is the env's step times --updates-per-step, so it rises by one with each update.
    """
    remaining = 1 - args.anneal_lr * (step - 1) / (args.total_timesteps * args.updates_per_step)
    state.actor_optimizer.param_groups[0]["lr"] = args.policy_lr * remaining
    state.critic_optimizer.param_groups[0]["lr"] = args.q_lr * remaining

    u = batch.action[:, len(state.actor.layout.parts) :]
    q_losses = compiled(critic_losses, args.compile)(state, batch, torch.randn_like(u), args.gamma, reward_scale)
    descend(state.critic_optimizer, q_losses.mean())
    seen = {"q_losses": q_losses, "reward": batch.reward}

    if step % args.policy_frequency == 0:
        for _ in range(args.policy_steps or args.policy_frequency):
            noise = torch.randn_like(u)
            policy_loss, alpha_losses, terms = compiled(actor_losses, args.compile)(state, batch.obs, noise)
            descend(state.actor_optimizer, policy_loss + alpha_losses.sum())
            state.temperatures.log_alphas.data.clamp_(max=state.temperatures.highest)
        seen |= terms | {"policy_loss": policy_loss, "alpha_losses": alpha_losses}

    if step % args.target_network_frequency == 0:
        with torch.no_grad():
            torch._foreach_lerp_(list(state.critic_targets.parameters()), list(state.critics.parameters()), args.tau)
    return {name: value.detach() for name, value in seen.items()}


@torch.inference_mode()
def act(actor: Actor, obs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """For each observation, the row [*k, *u]: sampled, or without `rng` greedy."""
    log_pi, x, log_std = (head.cpu().numpy() for head in actor(torch.from_numpy(obs).to(actor.owner.device)))
    if rng:
        log_pi = log_pi + rng.gumbel(size=log_pi.shape)  # its argmax is then a sample of pi
        x = x + np.exp(log_std) * rng.normal(size=x.shape)
    return np.concatenate([actor.layout.best(log_pi), np.tanh(x)], axis=-1)


def greedy(state: State, args: Args, env: Episodes) -> Policy:
    return lambda obs: act(state.actor, obs, rng=None)


def greedy_rows(actor: Actor, obs: Tensor) -> Tensor:
    """The same in PyTorch alone, for --export, which checks that the two agree."""
    log_pi, mean, _ = actor(obs)
    choices = [part.argmax(-1, keepdim=True).float() for part in log_pi.split(actor.layout.parts, dim=-1)]
    return torch.cat([*choices, mean.tanh()], dim=-1)


def scale_of_rewards(state: State, args: Args) -> float:
    """The unit is the best reward, so that large penalties do not drown it. Until there is a gain, it is the worst."""
    if seen := state.critics.rewards:
        unit = max(seen.highest[0], seen.root_mean_square() / 2) if seen.highest[0] > 0 else -seen.lowest[0]
        return args.reward_scale or 1 / (unit or 1)
    return args.reward_scale or (1 / 50 if is_goal(args.env_id) else 1.0)


def updates_by(step: int, args: Args) -> int:
    """The number of the last update by the end of `step`. Those of the warm-up count, though none is made."""
    return int(max(step, args.learning_starts) * args.updates_per_step)


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds."""
    if args.log_std_min > args.log_std_max:
        raise UserError(f"--log-std-min, {args.log_std_min}, must not exceed --log-std-max, {args.log_std_max}")
    args = with_normalization(args, model_settings)
    evaluator = Evaluator(args, build_env, greedy)
    envs = make_envs(args, build_env, first_seed=args.seed)
    state = init_state(args, envs.first)
    device = state.actor.owner.device
    buffer = TorchReplayBuffer(args.buffer_size, envs.observation_space, envs.action_space, device)
    rng = np.random.default_rng(args.seed)
    if args.init_from and not has_checkpoint(args):
        state = load_model(state, args.init_from)
    if updates_by(args.total_timesteps, args) == updates_by(0, args):
        warn(f"this run makes no update: it ends at step {args.total_timesteps}; see --learning-starts")
    print(envs.first.get_wrapper_attr("reading")())
    tally = np.zeros(2)  # episodes and goals since charts/p_goal was last logged

    run = Run(args, __file__, partial(save_model, args=args), evaluator, ".pth", str(device), scheduled=args.anneal_lr)
    with envs, run:
        steps_done, state = run.restore(state, buffer=buffer, envs=envs, rng=rng, torch=TorchGenerators(), tally=tally)
        for step in range(steps_done + args.num_envs, args.total_timesteps + 1, args.num_envs):
            obs = envs.current_obs
            if args.normalize_obs:
                state.actor.normalize.observe(obs, earlier=buffer.observations)

            if step <= args.learning_starts and not args.init_from:
                actions = state.actor.layout.uniform(obs, rng)
            else:
                actions = act(state.actor, obs, rng)

            steps = envs.step(actions)
            buffer.add_steps(obs, actions, steps)
            log_goals(run, step, steps, tally)
            if args.normalize_reward:
                state.critics.rewards.take_in(steps.reward)

            for number in range(updates_by(step - args.num_envs, args) + 1, updates_by(step, args) + 1):
                if number == updates_by(0, args) + 1 and not args.normalize_obs:
                    warn_if_badly_scaled(buffer.observations)
                reward_scale = scale_of_rewards(state, args)
                seen = update(state, buffer.sample(args.batch_size), number, reward_scale, args)
                if number % 100 == 0 or not seen.get("policy_loss", seen["q_losses"]).isfinite().all():
                    run.log(step, describe(state, seen, actions[-1], reward_scale, args))

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state)


def model_of(state: State) -> dict[str, nn.Module]:
    return {"actor": state.actor, "critics": state.critics}


def save_model(state: State, args: Args) -> bytes:
    return to_bytes(settings_of(args, MODEL_SETTINGS), model_of(state))


def load_model(state: State, path: str | Path) -> State:
    restore_modules(path, model_of(state))
    state.critic_targets.load_state_dict(state.critics.state_dict())
    return state


def model_settings(path: str | Path) -> dict[str, Any]:
    return read_model(path)["settings"]


def load_policy(path: str | Path, **overrides: Any) -> Policy:
    """A saved policy, from the env's own observation to its own action."""
    args = saved_args(Args, model_settings, path, **overrides)
    env = build_env(args)
    return unwrap_policy(greedy(load_model(init_state(args, env), path), args, env), env)


@plain_errors()
def main() -> None:
    args = parse_args(Args, model_settings, aliases=ALIASES, new_weights_only=("weights_init", "bias_init"))
    if args.evaluate:
        with build_env(args) as env:
            state = load_model(init_state(args, env), args.evaluate)
        Evaluator(args, build_env, greedy).report(state, __file__, partial(greedy_rows, state.actor.cpu()))
    else:
        train(args)


if __name__ == "__main__":
    main()

"""Hybrid SAC: soft actor-critic for any mix of choices and numbers, in PyTorch.

Delalleau, Peter, Alonso and Logut, "Discrete and Continuous Action Representation for Practical RL in
Video Games" (2019).

    python hybrid_sac_goal.py --env-id Goal-v0

The critics' loss is the paper's. Where each choice has parameters of its own, its value sees only those (Bester et al.,
2019), and they learn however unlikely the choice is. Of many such choices, the critics judge only a few at a time, and
know each by a learnt code. docs/hybrid-sac.md lists the departures.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

import onefile_rl  # noqa: F401 (first, so that your own utils or wrappers cannot hide the helpers)
from evals import Agent
from onefile_envs import is_benchmark
from onefile_envs.published import published_view
from utils import Batch, Run, RunArgs, UserError, flags, importing_extra, warn
from wrappers import Episodes, Policy, make_env, make_envs
from wrappers.mixed import Layout, mixed_wrappers

with importing_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn.functional import embedding, layer_norm, pad, softplus

    from utils import pytorch

ENTROPY_PER_PARAMETER, ENTROPY_SHARE = -1.5, 0.2  # the default targets
FORBIDDEN = -1e9  # a masked choice's logit: its probability is exactly 0, and 0 log 0 stays 0
FEW_CHOICES = 8  # up to so many, each has an output of its own in the critics
CODE_SPREAD = 0.1  # of a new code
MOST_TAGS = 16  # choices, or parameters, that are logged one by one


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    env_id: str = "Goal-v0"  # a Gymnasium id, or my_module:Name-v0 for an env in the current folder
    action_mask: flags.Shapes[bool] = True  # obey an action_mask in the env's info or Dict observation
    mask_method: bool = True  # where there is none, obey the env's action_masks()
    total_timesteps: flags.PositiveInt = 150_000  # env steps to train for
    learning_starts: flags.Count = 1000  # env steps of warm-up, with uniform actions and no updates
    buffer_size: flags.BufferSize = 100_000  # transitions that the replay buffer keeps
    batch_size: flags.BatchSize = 128  # transitions per gradient step
    updates_per_step: flags.Positive = 0.25  # critic steps per env step; may be below 1
    gamma: flags.Fraction = 0.95  # discount per step
    reward_scale: flags.Positive | None = None  # factor on the critics' rewards; it overrules the next flag
    normalize_reward: flags.Shapes[bool] = True  # divide rewards by a running measure of their size
    normalize_obs: flags.Shapes[bool | None] = None  # standardise observations; by default not benchmarks'
    tau: flags.Fraction = 0.1  # share of the way that the target critics move with each of their updates
    target_network_frequency: flags.PositiveInt = 1  # critic steps between updates of the target critics
    policy_frequency: flags.PositiveInt = 1  # every this many critic steps, the actor and the temperatures learn
    policy_steps: flags.PositiveInt | None = None  # how many they then take; by default as many as the critics took
    policy_lr: flags.Positive = 1e-3  # Adam's step size for the actor
    q_lr: flags.Positive = 2e-3  # Adam's step size for the critics
    anneal_lr: bool = True  # lower those two step sizes linearly to 0 over the run
    alpha_lr: flags.Positive | None = None  # Adam's step size for log alpha; by default 3e-4, or more in a short run
    alpha: flags.Positive = 0.1  # both temperatures; under --autotune, only their starting value
    alpha_d: flags.Positive | None = None  # the same for the choices' temperature alone; by default --alpha
    autotune: bool = True  # tune the temperatures towards --ent-c and --ent-d
    max_alpha: flags.Positive | None = 1.0  # tuning raises no temperature above this
    ent_c: flags.Finite | None = None  # target entropy of the parameters in use, in nats; by default -1.5 for each
    ent_d: flags.Finite | None = None  # target entropy of the choices, in nats; by default a fifth of the most possible
    multi_pass: flags.Shapes[bool] = True  # a choice's value sees only that choice's own parameters
    equal_weights: bool = True  # a choice's own parameters learn however unlikely it is
    drawn_choices: flags.PositiveInt | None = 4  # with --multi-pass, how many choices V(s) is estimated from; or all
    embedding_size: flags.Shapes[flags.Count] = 8  # length of a code for each of more than 8 such choices; or 0
    critic_norm: flags.Shapes[bool] = True  # layer normalisation after the critics' first product
    hidden_sizes: flags.Widths = (128, 128)  # widths of the ReLU layers in every network
    log_std_min: flags.Finite = -5.0  # lowest log standard deviation of a parameter, before tanh
    log_std_max: flags.Finite = 0.0  # highest log standard deviation of a parameter, before tanh
    weights_init: flags.Initializes[Literal["xavier", "orthogonal", "uniform", "kaiming"]] = "kaiming"  # scheme
    bias_init: flags.Initializes[Literal["zeros", "uniform"]] = "zeros"  # uniform is within 1/sqrt(inputs)
    cuda: flags.Steers[bool] = True  # use a GPU if there is one
    torch_deterministic: bool = True  # ask cuDNN for repeatable results
    compile: flags.Steers[bool] = False  # run the losses through torch.compile, which needs a C++ compiler
    exp_name: str = Path(__file__).stem  # names the run's folder and its model file
    checkpoint_frequency: flags.Count = 25_000  # steps between checkpoints; 0 saves only on a signal and at the end


def settle(args: Args) -> Args:
    if args.log_std_min > args.log_std_max:
        raise UserError(f"--log-std-min, {args.log_std_min}, must not exceed --log-std-max, {args.log_std_max}")
    if args.drawn_choices == 1:
        raise UserError("--drawn-choices counts the likeliest choice too, so it must be 2 or more")
    if args.normalize_obs is None:  # published figures are without it, and other envs have units of their own
        return replace(args, normalize_obs=not is_benchmark(args.env_id, args.wrappers))
    return args


def build_env(args: Args, render_mode: str | None = None) -> Episodes:
    """An action is one row, [*k, *u]: the choice in each discrete part, then all parameters in [-1, 1]."""

    def view(env: gym.Env) -> gym.Env:
        return mixed_wrappers(published_view(env), masked=args.action_mask, mask_method=args.mask_method)

    return make_env(args.env_id, args.seed, args.env_kwargs, render_mode, view, wrappers=args.wrappers)


def init_layer(inputs: int, outputs: int, args: Args, gain: float = 1.0) -> nn.Linear:
    """A layer that starts as --weights-init and --bias-init say, times `gain`."""
    layer = nn.Linear(inputs, outputs)  # its weights and biases start uniform
    if args.weights_init == "xavier":
        nn.init.xavier_uniform_(layer.weight)
    elif args.weights_init == "orthogonal":
        nn.init.orthogonal_(layer.weight)
    elif args.weights_init == "kaiming":
        nn.init.kaiming_normal_(layer.weight)
    layer.weight.data *= gain
    layer.bias.data *= gain if args.bias_init == "uniform" else 0
    return layer


def code_size(layout: Layout, args: Args) -> int:
    """Each of many choices is seen rarely, so they must share all weights but a short code."""
    is_many = args.multi_pass and layout.is_exclusive and layout.parts[0] > FEW_CHOICES
    return args.embedding_size if is_many else 0


class Actor(nn.Module):
    """From an observation to K log-probabilities, part by part, and D parameters' means and log standard deviations."""

    owners: Tensor  # (D,): the choice that uses each parameter, or K if all do
    starts: Tensor  # (P,): each part's first choice
    mask_codes: Tensor | None  # (K, E), fixed

    def __init__(self, obs_size: int, layout: Layout, args: Args) -> None:
        super().__init__()
        self.layout, choices, code = layout, sum(layout.parts), code_size(layout, args)
        self.register_buffer("owners", torch.tensor(layout.owners), persistent=False)
        self.register_buffer("starts", torch.tensor(layout.starts), persistent=False)
        mask_codes = torch.randn(choices, code) / math.sqrt(choices) if code and layout.masked else None
        self.register_buffer("mask_codes", mask_codes)
        self.input_size = obs_size if mask_codes is None else obs_size - choices + code
        self.head_sizes, sizes = [choices, len(self.owners), len(self.owners)], [self.input_size, *args.hidden_sizes]
        self.normalize: Any = pytorch.Standardize(obs_size) if args.normalize_obs else nn.Identity()
        self.trunk = nn.ModuleList(init_layer(inputs, outputs, args) for inputs, outputs in pairwise(sizes))
        self.heads = init_layer(sizes[-1], sum(self.head_sizes), args, gain=0.01)  # small, for a broad first policy
        self.log_std_min, self.log_std_span = args.log_std_min, args.log_std_max - args.log_std_min
        self.equal_weights = args.equal_weights and self.layout.is_exclusive

    def inputs(self, obs: Tensor) -> Tensor:
        """What every network reads of an observation. A long mask becomes the sum of its forbidden choices' codes."""
        if self.mask_codes is None:
            return self.normalize(obs)
        mask = slice(-len(self.mask_codes), None)
        return torch.cat([self.normalize(obs)[..., : mask.start], (1 - obs[..., mask]) @ self.mask_codes], dim=-1)

    def forward(self, obs: Tensor, inputs: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        x = self.inputs(obs) if inputs is None else inputs
        for layer in self.trunk:
            x = layer(x).relu_()
        logits, mean, z = self.heads(x).split(self.head_sizes, dim=-1)
        if self.layout.masked:
            logits = logits.masked_fill(obs[..., -self.head_sizes[0] :] == 0, FORBIDDEN)
        log_pi = [part.log_softmax(-1) for part in logits.split(self.layout.parts, dim=-1)]
        return torch.cat(log_pi, dim=-1), mean, self.log_std_min + self.log_std_span * (2 * z).sigmoid()

    def by_parameter(self, weights: Tensor) -> Tensor:
        """From a weight for each choice, (batch, K), to that of each parameter's choice, (batch, D); 1 if shared."""
        return pad(weights, (0, 1), value=1).gather(-1, self.owners.expand(len(weights), -1))


class Critics(nn.Module):
    """Both critics, stacked so that a layer is one batched product.

    With several discrete parts, Q(s, k, u) is the sum of the chosen values, one from each part.
    """

    owners: Tensor
    own: Tensor  # (K, M): each choice's parameters, filled up with D

    def __init__(self, input_size: int, layout: Layout, args: Args) -> None:
        super().__init__()
        self.norm, code = args.critic_norm, code_size(layout, args)
        self.multi_pass = args.multi_pass and layout.is_exclusive
        self.draws = args.drawn_choices if self.multi_pass else None  # one pass gives all values anyway
        self.register_buffer("owners", torch.tensor(layout.owners), persistent=False)
        self.rewards: Any = pytorch.Standardize(1) if args.normalize_reward else None  # they give the values' unit
        self.codes, sizes = None, [input_size + len(layout.owners), *args.hidden_sizes, sum(layout.parts)]
        if code:
            own = torch.arange(len(layout.owners)).split(np.bincount(layout.owners, minlength=layout.parts[0]).tolist())
            self.register_buffer(
                "own", nn.utils.rnn.pad_sequence(list(own), True, len(layout.owners)), persistent=False
            )
            self.codes = nn.Parameter(CODE_SPREAD * torch.randn(len(own), 1 + self.own.shape[1], 2, code))
            sizes = [input_size + code, *args.hidden_sizes, 1]
        self.layers: Any = nn.ModuleList()
        for inputs, outputs in pairwise(sizes):
            twins = [init_layer(inputs, outputs, args) for _ in range(2)]
            weight = torch.stack([twin.weight.T for twin in twins])
            bias = torch.stack([twin.bias[None] for twin in twins])
            self.layers.append(nn.ParameterDict({"weight": weight.detach(), "bias": bias.detach()}))

    def networks(self, inputs: Tensor, action: Tensor) -> Tensor:
        """A pass for each of n actions, which are ([2,] batch, n, size). Returns (2, batch, n, outputs)."""
        shape = (2, *action.shape[-3:-1], -1)
        x = torch.cat([inputs[:, None].expand(shape), action.expand(shape)], dim=-1).flatten(1, 2)
        for depth, layer in enumerate(self.layers):
            x = layer_norm(x, x.shape[-1:]) if self.norm and depth == 1 else x
            x = torch.baddbmm(layer.bias, x.relu_() if depth else x, layer.weight)
        return x.view(shape)

    def forward(self, inputs: Tensor, u: Tensor, choices: Tensor) -> Tensor:
        """Q_j(s, k, u) for each k of `choices`, which are (batch, n). Returns (2, batch, n)."""
        if self.codes is not None:  # the networks read e_k + sum_m u_m e_km, over the choice's own parameters m
            own_u = pad(u, (0, 1)).gather(-1, self.own[choices].flatten(1)).view(*choices.shape, -1)
            codes = embedding(choices, self.codes.flatten(1)).unflatten(-1, self.codes.shape[1:])
            action = (pad(own_u, (1, 0), value=1)[..., None, None] * codes).sum(2)
            return self.networks(inputs, action.movedim(2, 0))[..., 0]
        if self.multi_pass:  # choice k's value is output k of a pass that has zeros for all other parameters
            values = self.networks(inputs, u[:, None] * (self.owners == choices[..., None]))
            return values.gather(-1, choices[..., None].expand(2, -1, -1, 1))[..., 0]
        return self.networks(inputs, u[:, None])[:, :, 0].gather(-1, choices.expand(2, -1, -1))


class Temperatures(nn.Module):
    """The pairs are (continuous, discrete). An entropy's target is `target_entropies` + `per_size` times its size."""

    target_entropies: Tensor
    per_size: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        log_alphas = [math.log(args.alpha), math.log(args.alpha_d or args.alpha)]
        self.log_alphas = nn.Parameter(torch.tensor(log_alphas), requires_grad=args.autotune)
        self.highest = max(math.log(args.max_alpha or math.inf), *log_alphas)
        per_size = [ENTROPY_PER_PARAMETER if args.ent_c is None else 0.0, ENTROPY_SHARE if args.ent_d is None else 0.0]
        self.register_buffer("target_entropies", torch.tensor([args.ent_c or 0.0, args.ent_d or 0.0]), persistent=False)
        self.register_buffer("per_size", torch.tensor(per_size), persistent=False)


class State(NamedTuple):
    """All that the learner remembers. A field added here joins the checkpoint and the model."""

    actor: Actor
    critics: Critics
    critic_targets: Critics
    temperatures: Temperatures
    actor_optimizer: torch.optim.Optimizer  # also moves the temperatures
    critic_optimizer: torch.optim.Optimizer


def temperatures_rate(args: Args) -> float:
    """A short run must cool too. Without annealing, nothing depends on a run's length, so it extends exactly."""
    if args.alpha_lr:
        return args.alpha_lr
    updates = args.total_timesteps * args.updates_per_step
    return max(3e-4, 4 / updates) if args.anneal_lr else 3e-4


def init_state(args: Args, env: Episodes) -> State:
    device = pytorch.set_up_torch(args.seed, args.cuda, args.torch_deterministic, args.compile)
    actor = Actor(env.current_obs.size, env.get_wrapper_attr("layout"), args).to(device)
    critics = Critics(actor.input_size, actor.layout, args).to(device)
    temperatures = Temperatures(args).to(device)
    groups: list[dict] = [
        {"params": actor.parameters()},
        {"params": temperatures.parameters(), "lr": temperatures_rate(args)},
    ]
    return State(
        actor=actor,
        critics=critics,
        critic_targets=copy.deepcopy(critics).requires_grad_(False),
        temperatures=temperatures,
        actor_optimizer=torch.optim.Adam(groups, args.policy_lr, fused=True),
        critic_optimizer=torch.optim.Adam(critics.parameters(), args.q_lr, fused=True),
    )


def draw_choices(log_pi: Tensor, number: int | None) -> tuple[Tensor, Tensor | float]:
    """The choices for the critics to judge, (batch, n), and how often each is expected among them.

    These are all, or else the likeliest and n - 1 draws from the other allowed ones: half by pi and half uniformly.
    """
    rows, size = log_pi.shape
    if number is None or size <= number:
        return torch.arange(size, device=log_pi.device).expand(rows, -1), 1.0
    best = log_pi.argmax(-1, keepdim=True)
    likely, allowed = (weights.scatter(-1, best, 0) for weights in (log_pi.exp(), (log_pi > FORBIDDEN / 2).float()))
    by_pi, uniform = (half * ((number - 1) / 2 / (half.sum(-1, keepdim=True) + 1e-30)) for half in (likely, allowed))
    expected = by_pi + uniform
    marks = torch.arange(number - 1, device=best.device) + torch.rand_like(
        log_pi[:, :1]
    )  # evenly spaced, for less noise
    drawn = torch.searchsorted(expected.cumsum(-1), marks, right=True).clamp(max=size - 1)
    counts = expected.gather(-1, drawn)
    drawn, counts = drawn.where(counts > 0, best), counts.where(counts > 0, math.inf)  # if no other is allowed
    return torch.cat([best, drawn], dim=-1), pad(counts, (1, 0), value=1)


def soft_value(actor: Actor, critics: Critics, obs: Tensor, noise: Tensor, alphas: Tensor) -> tuple[Tensor, dict]:
    """V(s) = sum_k pi_k min_j Q_j(s, k, u) + alpha_c H_c + alpha_d H_d, at the u that standard normal `noise` gives."""
    inputs = actor.inputs(obs)
    log_pi, mean, log_std = actor(obs, inputs)
    pi, x = log_pi.exp(), mean + log_std.exp() * noise
    # The density of u = tanh(x), by log(1 - u^2) = 2 (log 2 - x - softplus(-2x)).
    log_density = 2 * (x + softplus(-2 * x)) - log_std - (noise.square() / 2 + math.log(4 * math.sqrt(2 * math.pi)))
    in_use = actor.by_parameter(pi)
    entropies = -torch.stack([(in_use * log_density).sum(-1), (pi * log_pi).sum(-1)])  # (2, batch): H_c and H_d

    choices, counts = draw_choices(log_pi.detach(), critics.draws)
    weights, both = pi.gather(-1, choices) / counts, critics(inputs, x.tanh(), choices)
    if len(actor.layout.parts) == 1:
        q = both.amin(0)  # (batch, n)
    else:  # only a sum over the parts has a meaning, so the minimum is taken of the expected sums
        q = torch.where((weights * (both[0] - both[1])).sum(-1, keepdim=True) < 0, *both)
    # The weights add up to 1 a part only on average. With the first value as a baseline, that adds little noise.
    baseline = q[:, :1].detach()
    mean_q = (weights * (q - baseline)).sum(-1) + len(actor.layout.parts) * baseline[:, 0]
    terms = {"log_pi": log_pi, "pi": pi, "log_density": log_density, "in_use": in_use, "entropies": entropies}
    return mean_q + alphas @ entropies, terms | {"choices": choices, "counts": counts, "q": q, "mean_q": mean_q}


def critic_losses(state: State, batch: Batch, noise: Tensor, gamma: float, reward_scale: float) -> Tensor:
    """Each critic's mean squared error on the stored choice and parameters."""
    with torch.no_grad():
        alphas = state.temperatures.log_alphas.exp()
        next_value, _ = soft_value(state.actor, state.critic_targets, batch.next_obs, noise, alphas)
        # A time limit is not a terminal state, so only `terminated` stops the bootstrap.
        target = reward_scale * batch.reward + gamma * (1 - batch.terminated) * next_value
    starts = state.actor.starts
    choices, u = batch.action[:, : len(starts)].long() + starts, batch.action[:, len(starts) :]
    q = state.critics(state.actor.inputs(batch.obs), u, choices).sum(-1)
    return (q - target).square().mean(-1)


def actor_losses(state: State, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, dict]:
    """The actor's loss, -V(s), and both temperatures' losses, log(alpha) (H - target H)."""
    actor, temperatures, alphas = state.actor, state.temperatures, state.temperatures.log_alphas.detach().exp()
    value, terms = soft_value(actor, state.critics, obs, noise, alphas)
    allowed = (terms["log_pi"] > FORBIDDEN / 2).float()
    if actor.equal_weights:  # this adds 0, and turns the weight of a choice's parameters from pi_k into 1 / choices
        lacking = allowed / allowed.sum(-1, keepdim=True) - terms["pi"].detach()
        worth = (lacking.gather(-1, terms["choices"]) / terms["counts"] * terms["q"]).sum(-1)
        worth = worth - alphas[0] * (actor.by_parameter(lacking) * terms["log_density"]).sum(-1)
        value = value + (worth - worth.detach())
    most_entropy = torch.stack([part.sum(-1) for part in allowed.split(actor.layout.parts, dim=-1)]).log().sum(0)
    sizes = torch.stack([terms["in_use"].detach().sum(-1), most_entropy]).mean(-1)  # parameters in use; the highest H_d
    excess = terms["entropies"].detach().mean(-1) - temperatures.target_entropies - temperatures.per_size * sizes
    return -value.mean(), temperatures.log_alphas * excess, terms


def update(state: State, batch: Batch, step: int, reward_scale: float, args: Args) -> dict[str, Tensor]:
    """Critics, then actor and temperatures, then targets. Returns tensors for `describe`.

    `step` is the env's step times --updates-per-step, so it rises by one with each update.
    """
    if args.anneal_lr:
        remaining = 1 - (step - 1) / (args.total_timesteps * args.updates_per_step)
        state.actor_optimizer.param_groups[0]["lr"] = args.policy_lr * remaining
        state.critic_optimizer.param_groups[0]["lr"] = args.q_lr * remaining

    u = batch.action[:, len(state.actor.layout.parts) :]
    q_losses = pytorch.compiled(critic_losses, args.compile)(
        state, batch, torch.randn_like(u), args.gamma, reward_scale
    )
    pytorch.descend(state.critic_optimizer, q_losses.mean())
    seen = {"q_losses": q_losses, "reward": batch.reward}

    if step % args.policy_frequency == 0:
        for _ in range(args.policy_steps or args.policy_frequency):
            noise = torch.randn_like(u)
            policy_loss, alpha_losses, terms = pytorch.compiled(actor_losses, args.compile)(state, batch.obs, noise)
            pytorch.descend(state.actor_optimizer, policy_loss + alpha_losses.sum())
            state.temperatures.log_alphas.data.clamp_(max=state.temperatures.highest)
        seen |= {name: terms[name] for name in ("pi", "q", "mean_q", "entropies")}
        seen |= {"policy_loss": policy_loss, "alpha_losses": alpha_losses}

    if step % args.target_network_frequency == 0:
        with torch.no_grad():
            torch._foreach_lerp_(list(state.critic_targets.parameters()), list(state.critics.parameters()), args.tau)
    return {name: value.detach() for name, value in seen.items()}


@torch.inference_mode()
def act(actor: Actor, obs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """For each observation, the row [*k, *u]: sampled, or without `rng` greedy."""
    log_pi, x, log_std = (head.cpu().numpy() for head in actor(pytorch.on_device(obs, actor.owners.device)))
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
    if args.reward_scale:
        return args.reward_scale
    if seen := state.critics.rewards:
        unit = max(seen.highest[0], seen.root_mean_square() / 2) if seen.highest[0] > 0 else -seen.lowest[0]
        return 1 / unit if unit else 1.0
    is_goal = args.env_id.rpartition(":")[2] in ("Goal", "Goal-v0")
    return 1 / 50 if is_goal else 1.0


def updates_by(step: int, args: Args) -> int:
    """The number of the last update by the end of `step`. Those of the warm-up count, though none is made."""
    return int(max(step, args.learning_starts) * args.updates_per_step)


def describe(state: State, seen: dict[str, Tensor], action: np.ndarray, reward_scale: float, args: Args) -> dict:
    """The tags to log, from the tensors that `update` returns."""
    alphas = state.temperatures.log_alphas.detach().exp()
    metrics = {f"losses/soft_q_value_{j + 1}_loss": loss for j, loss in enumerate(seen["q_losses"])}
    metrics |= {"losses/qf_loss": seen["q_losses"].mean(), "losses/alpha": alphas[0], "losses/alpha_d": alphas[1]}
    metrics |= {"debug/mean_r": reward_scale * seen["reward"].mean(), "actions/discrete": action[0] + 1}
    metrics |= {f"actions_c/{i}": value for i, value in enumerate(action[len(state.actor.starts) :][:MOST_TAGS])}
    if args.normalize_reward:
        metrics["debug/reward_scale"] = reward_scale
    if "policy_loss" in seen:
        pi, q, entropies = seen["pi"], seen["q"], seen["entropies"].mean(-1)
        metrics["losses/policy_loss"] = seen["policy_loss"]
        metrics["charts/mean_value"] = seen["mean_q"].mean() / reward_scale
        metrics |= {"debug/ent_bonus": alphas @ entropies, "debug/policy_ent_d": entropies[1], "debug/mean_q": q.mean()}
        metrics |= {f"debug_pi/pi_{k}": value for k, value in enumerate(pi.mean(0)[:MOST_TAGS])}
        if q.shape == pi.shape:  # no choices were drawn
            metrics |= {f"debug_q/q_{k}": value for k, value in enumerate(q.mean(0)[:MOST_TAGS])}
        if args.autotune:
            metrics["losses/alpha_loss"], metrics["losses/alpha_d_loss"] = seen["alpha_losses"]
    return metrics


@dataclass
class Tally:
    """Since charts/p_goal was last logged."""

    episodes: float = 0
    goals: float = 0


def log_episode(run: Run, step: int, info: dict[str, Any], tally: Tally) -> None:
    """On Goal, also each hundred episodes' share of goals."""
    run.log_episode(step, info)
    run.log(step, {"charts/episode_reward": info["episode"]["r"], "charts/episode_length": info["episode"]["l"]})
    if "p_goal" in info:
        tally.episodes += 1
        tally.goals += info["p_goal"]
        if tally.episodes == 100:
            run.log(step, {"charts/p_goal": tally.goals / 100})
            tally.episodes = tally.goals = 0


def train(args: Args) -> dict[str, Any]:
    """Train, and return what the run's results.json holds."""
    args = AGENT.settled(args)
    if updates_by(args.total_timesteps, args) == updates_by(0, args):
        warn(f"this run makes no update: it ends at step {args.total_timesteps}; see --learning-starts")
    run = Run(args, AGENT, scheduled=args.anneal_lr)

    with make_envs(args, build_env) as envs, run:
        print(envs.first.get_wrapper_attr("reading")())
        state = init_state(args, envs.first)
        if run.starts_from_model:
            state = AGENT.load(args.init_from, state, args, envs.first)
        device = state.actor.owners.device
        buffer = pytorch.TorchReplayBuffer(args.buffer_size, envs.observation_space, envs.action_space, device)
        rng, generators, tally = np.random.default_rng(args.seed), pytorch.TorchGenerators(), Tally()
        steps_done, state = run.restore(state, buffer=buffer, envs=envs, rng=rng, torch=generators, tally=tally)

        for earlier, step in envs.step_numbers(steps_done, args.total_timesteps):
            obs = envs.current_obs
            if args.normalize_obs:
                state.actor.normalize.observe(obs[envs.live], earlier=buffer.observations)

            if step <= args.learning_starts and not args.init_from:
                actions = state.actor.layout.uniform(obs, rng)
            else:
                actions = act(state.actor, obs, rng)

            steps = envs.step(actions)
            buffer.add_steps(obs, actions, steps)
            for own_step, info in steps.episodes(step):
                log_episode(run, own_step, info, tally)
            if args.normalize_reward:
                state.critics.rewards.take_in(steps.reward[steps.live])

            for number in range(updates_by(earlier, args) + 1, updates_by(step, args) + 1):
                reward_scale = scale_of_rewards(state, args)
                seen = update(state, buffer.sample(args.batch_size), number, reward_scale, args)
                run.watch(
                    step, {"losses/qf_loss": seen["q_losses"].mean(), "losses/policy_loss": seen.get("policy_loss", 0)}
                )
                if number % 100 == 0:
                    run.log(step, describe(state, seen, actions[-1], reward_scale, args))

            run.evaluate_if_due(step, state)
            run.checkpoint_if_due(step, state)
        return run.finish(state)


AGENT = Agent(
    Args,
    build_env,
    init_state,
    greedy,
    training_only=("temperatures", "actor_optimizer", "critic_optimizer"),
    targets={"critic_targets": "critics"},
    settle=settle,
    aliases={"gym_id": "env_id", "prod_mode": "track"},
    torch_greedy=lambda state: partial(greedy_rows, state.actor.cpu()),
)
load_policy = AGENT.load_policy


def main() -> None:
    AGENT.main(train)


if __name__ == "__main__":
    main()

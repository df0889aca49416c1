"""The further tags that Hybrid SAC and PPO keep from the scripts that they replace."""

import time
from typing import Any

import numpy as np

from utils.run import Run


def is_goal(env_id: str) -> bool:
    return env_id.rpartition(":")[2] in ("Goal", "Goal-v0")


def log_goals(run: Run, step: int, steps: Any, tally: np.ndarray) -> None:
    """`run.log_episodes`, and on Goal each hundred episodes' share of goals. `tally` counts both in between."""
    for own_step, info in steps.episodes(step):
        run.log_episode(own_step, info)
        totals = info["episode"]
        run.log(own_step, {"charts/episode_reward": totals["r"], "charts/episode_length": totals["l"]})
        tally += 1, info.get("p_goal", 0)
        if tally[0] == 100 and is_goal(run.args.env_id):
            run.log(own_step, {"charts/p_goal": tally[1] / 100})
            tally[:] = 0


def describe(state: Any, seen: dict[str, Any], action: np.ndarray, reward_scale: float, args: Any) -> dict:
    """Hybrid SAC's tags, from the tensors that its `update` returns."""
    alphas = state.temperatures.log_alphas.detach().exp()
    metrics = {f"losses/soft_q_value_{j + 1}_loss": loss for j, loss in enumerate(seen["q_losses"])}
    metrics |= {"losses/qf_loss": seen["q_losses"].mean(), "losses/alpha": alphas[0], "losses/alpha_d": alphas[1]}
    metrics |= {"debug/mean_r": reward_scale * seen["reward"].mean(), "actions/discrete": action[0] + 1}
    metrics |= {f"actions_c/{i}": value for i, value in enumerate(action[len(state.actor.layout.parts) :])}
    metrics |= {"debug/reward_scale": reward_scale} if args.normalize_reward else {}
    if "policy_loss" in seen:
        pi, q, entropies = seen["pi"], seen["q"], seen["entropies"].mean(-1)
        metrics["losses/policy_loss"] = seen["policy_loss"]
        metrics["charts/mean_value"] = (pi * q).sum(-1).mean() / reward_scale
        metrics |= {"debug/ent_bonus": alphas @ entropies, "debug/policy_ent_d": entropies[1], "debug/mean_q": q.mean()}
        metrics |= {f"debug_q/q_{k}": value for k, value in enumerate(q.mean(0))}
        metrics |= {f"debug_pi/pi_{k}": value for k, value in enumerate(pi.mean(0))}
        if args.autotune:
            metrics["losses/alpha_loss"], metrics["losses/alpha_d_loss"] = seen["alpha_losses"]
    return metrics


class RolloutCharts:
    """PPO's speed and mean episode for each rollout. `finished` sums the episodes, their returns and their lengths."""

    def __init__(self, run: Run, step: int, finished: np.ndarray) -> None:
        self.run, self.finished, self.step, self.time = run, finished, step, time.monotonic()

    def log_episodes(self, step: int, steps: Any) -> None:
        self.run.log_episodes(step, steps)
        for info in steps.last_infos.values():
            self.finished += 1, info["episode"]["r"], info["episode"]["l"]

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        episodes, returns, lengths = self.finished
        charts = {"charts/SPS_update": (step - self.step) / (time.monotonic() - self.time)}
        if episodes:
            charts |= {
                "charts/avg_episodic_return": returns / episodes,
                "charts/avg_episodic_length": lengths / episodes,
            }
        self.run.log(step, metrics | charts)
        self.finished[:], self.step, self.time = 0, step, time.monotonic()

"""The project's own envs. Importing this package registers them."""

from collections.abc import Sequence

from gymnasium import register, registry

register("ProbeDiscount-v0", "onefile_envs.probes:DiscountProbe")
register("ProbeTimeLimit-v0", "onefile_envs.probes:TimeLimitProbe", max_episode_steps=1)
register("ProbeBounds-v0", "onefile_envs.probes:BoundsProbe")
register("ProbeTerminal-v0", "onefile_envs.probes:TerminalProbe")
register("ProbeLastObservation-v0", "onefile_envs.probes:LastObservationProbe")
register("ProbeReach-v0", "onefile_envs.probes:ReachProbe")
register("ProbeChoice-v0", "onefile_envs.probes:ChoiceProbe")
register("HeatedTank-v0", "onefile_envs.tank:TankEnv", max_episode_steps=1000)
register("Goal-v0", "onefile_envs.goal:GoalEnv")
register("Steering-v0", "onefile_envs.steering:SteeringEnv")
register("CatchPoint-v0", "onefile_envs.particle:CatchPointEnv", max_episode_steps=25)
register("HardMove-v0", "onefile_envs.particle:HardMoveEnv", max_episode_steps=30)
register("Platform-v0", "onefile_envs.platform:PlatformEnv", max_episode_steps=200)

for name, task in {"Directed": "directed", "Undirected": "undirected", "LightEscape": "light_escape"}.items():
    register(
        f"BrittleStar{name}-v0",
        entry_point="onefile_envs.brittle_star.env:BrittleStarEnv",
        vector_entry_point="onefile_envs.brittle_star.env:BrittleStarVectorEnv",
        max_episode_steps=125,
        kwargs={"task": task},
    )


def is_benchmark(env_id: str, wrappers: Sequence[str] = ()) -> bool:
    """Whether it is one of Gymnasium's own, Goal or Platform, in units that no wrapper of the user's has changed."""
    module, _, name = env_id.rpartition(":")
    homes = "gymnasium.envs.", "onefile_envs.goal:", "onefile_envs.platform:"
    specs = [spec for spec in registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    is_known = module in ("", __name__, "gymnasium") and any(str(spec.entry_point).startswith(homes) for spec in specs)
    return is_known and all(wrapper.partition("(")[0].strip().isidentifier() for wrapper in wrappers)

"""The project's own envs. Importing this package registers them."""

from gymnasium import register

register("ProbeDiscount-v0", "envs.probes:DiscountProbe")
register("ProbeTimeLimit-v0", "envs.probes:TimeLimitProbe", max_episode_steps=1)
register("ProbeBounds-v0", "envs.probes:BoundsProbe")
register("ProbeTerminal-v0", "envs.probes:TerminalProbe")
register("ProbeLastObservation-v0", "envs.probes:LastObservationProbe")
register("ProbeReach-v0", "envs.probes:ReachProbe")
register("ProbeChoice-v0", "envs.probes:ChoiceProbe")
register("NoEnv-v0", "envs.logged:LoggedSpaces")
register("HeatedTank-v0", "envs.tank:TankEnv", max_episode_steps=1000)
register("Goal-v0", "envs.goal:GoalEnv")
register("Steering-v0", "envs.steering:SteeringEnv")
register("Platform-v0", "envs.platform:PlatformEnv", max_episode_steps=200)

for name, task in {"Directed": "directed", "Undirected": "undirected", "LightEscape": "light_escape"}.items():
    register(
        f"BrittleStar{name}-v0",
        entry_point="envs.brittle_star.env:BrittleStarEnv",
        vector_entry_point="envs.brittle_star.env:BrittleStarVectorEnv",
        max_episode_steps=125,
        kwargs={"task": task},
    )

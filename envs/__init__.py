"""The project's own envs. Importing this package registers them."""

from gymnasium import register

register("ProbeDiscount-v0", "envs.probes:DiscountProbe")
register("ProbeTimeLimit-v0", "envs.probes:TimeLimitProbe", max_episode_steps=1)
register("ProbeBounds-v0", "envs.probes:BoundsProbe")
register("Goal-v0", "envs.goal:GoalEnv")
register("Platform-v0", "envs.platform:PlatformEnv", max_episode_steps=200)
register("ProbeChoice-v0", "envs.probes:ChoiceProbe")

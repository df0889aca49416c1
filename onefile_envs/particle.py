"""HardMove-v0 and CatchPoint-v0: a damped particle must reach a target (Li et al., "HyAR", 2022).

Points are complex numbers, x + iy.
"""

from cmath import rect
from math import pi
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DAMPING, TIMESTEP, FORCE = 0.75, 0.1, 2.0
RADIUS, BONUS, MOST_MISSES = 0.2, 20.0, 10
MOST_ACTUATORS = 13
MOVE, CATCH = range(2)
PIXELS, SHOWN = 480, 1.5  # a frame's side, and how far from the middle it shows


class Particle(gym.Env):
    """The observation is the velocity, and the way to the target."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.target = (complex(*self.np_random.uniform(-1, 1, 2)) for _ in range(2))
        self.velocity, self.misses, self.trail, self.caption = 0j, 0, [self.position], ""
        return self._observe(), {}

    def render(self) -> Any:
        from onefile_envs.drawing import BLUE, INK, RED, WHITE, captioned, dots, pygame

        def pixel(point: complex) -> tuple[float, float]:
            return PIXELS / 2 * (1 + point.real / SHOWN), PIXELS / 2 * (1 - point.imag / SHOWN)

        surface = pygame.Surface((PIXELS, PIXELS))
        surface.fill(WHITE)
        pygame.draw.circle(surface, RED, pixel(self.target), PIXELS / 2 * RADIUS / SHOWN, width=3)
        dots(surface, INK, list(map(pixel, self.trail)))
        pygame.draw.circle(surface, BLUE, pixel(self.position), 7)
        return captioned(surface, f"step {len(self.trail) - 1}   {self.caption}")

    def _push(self, force: complex) -> float:
        """Returns the distance to the target."""
        self.velocity = DAMPING * self.velocity + TIMESTEP * force
        self.position += TIMESTEP * self.velocity
        self.trail.append(self.position)
        return abs(self.target - self.position)

    def _observe(self) -> np.ndarray:
        way = self.target - self.position
        return np.array([self.velocity.real, self.velocity.imag, way.real, way.imag])


def _within_one(parameter: Any) -> float:
    return min(max(float(parameter[0]), -1), 1)


class HardMoveEnv(Particle):
    """Choice k switches on the actuators of its set bits, and its own parameter scales their force."""

    def __init__(self, actuators: int = 4, render_mode: str | None = None) -> None:
        if type(actuators) is not int or not 1 <= actuators <= MOST_ACTUATORS:
            raise gym.error.Error(f"actuators must be a whole number from 1 to {MOST_ACTUATORS}, not {actuators!r}")
        super().__init__(render_mode)
        self.actuators, choices = actuators, 2**actuators
        directions = np.exp(2j * pi * np.arange(actuators) / actuators).round(3)
        is_on = np.arange(choices)[:, None] >> np.arange(actuators)[::-1] & 1  # the highest bit is actuator 0
        self.moves = is_on @ directions / abs(is_on @ directions).max()
        self.action_space = spaces.Tuple((spaces.Discrete(choices), spaces.Tuple([spaces.Box(-1, 1, (1,))] * choices)))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        choice, parameters = action
        strength = _within_one(parameters[choice])
        distance = self._push(FORCE * strength * complex(self.moves[choice]))
        self.caption, arrived = f"actuators {choice:0{self.actuators}b} at {strength:+.2f}", distance < RADIUS
        return self._observe(), BONUS * arrived - distance**2, arrived, False, {"is_success": arrived}


class CatchPointEnv(Particle):
    """Move, at the angle pi u from the y axis towards the x axis, or catch."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.action_space = spaces.Tuple((spaces.Discrete(2), spaces.Box(-1, 1, (1,)), spaces.Box(0, 0, (0,))))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        catches = bool(action[0] == CATCH)
        distance = self._push(0 if catches else rect(FORCE, pi / 2 - pi * _within_one(action[1])))
        caught = catches and distance < RADIUS
        self.misses += catches and not caught
        self.caption = f"{'catch' if catches else 'move'}   misses {self.misses}"
        gives_up = self.misses > MOST_MISSES
        reward = 0.0 if gives_up else BONUS * caught - distance**2
        return self._observe(), reward, caught or gives_up, False, {"is_success": caught}

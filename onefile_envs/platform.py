"""Platform-v0: a runner crosses three platforms, two gaps and two enemies (Masson, Ranchod and Konidaris, 2016).

It behaves as Craig Bester's gym-platform does, quirks included, so that scores compare with published ones.
A position is the lower left corner of a body.
"""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PLATFORMS = ((0.0, 250.0), (475.0, 275.0), (985.0, 50.0))  # left edge, width
FINISH = 1035.0
GROUND = 40.0  # the height of every platform's top
BODY_WIDTH, BODY_HEIGHT = 20.0, 30.0
DT = 0.05
GRAVITY = 9.8

RUN = 0
CHOICES = ("run", "hop", "leap")
PARAMETER_LIMITS = (30.0, 720.0, 430.0)
LAUNCH_SPEEDS = (0.0, 35.0, 25.0)
RUN_TICKS = 20

# For each platform: its width, the next one's, the gap between them, its left edge, the step in height.
TERRAIN = (
    (250 / 275, 1.0, 225 / 235, 0.0, 0.0),
    (1.0, 50 / 275, 1.0, 475 / FINISH, 0.0),
    (50 / 275, 0.0, 0.0, 985 / FINISH, 0.0),
)


def clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


@dataclass(slots=True)
class Enemy:
    left: float  # it patrols from `left` to `right`
    right: float
    x: float
    speed: float = -30.0


class PlatformEnv(gym.Env):
    """Choices: run, hop, leap, each with a strength. The return is the share of the course covered."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012
    nominal_low, nominal_high = np.zeros(9), np.ones(9)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        boxes = [spaces.Box(0, limit, (1,), np.float32) for limit in PARAMETER_LIMITS]
        self.action_space = spaces.Tuple((spaces.Discrete(3), spaces.Tuple(boxes)))
        self.observation_space = spaces.Box(0, 1, (9,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.x, self.y, self.speed_x, self.speed_y = 0.0, GROUND, 0.0, 0.0
        self.enemies = (Enemy(0, 230, x=230), Enemy(475, 730, x=730))
        self.trail = [(self.x, self.y)]
        self.caption = "start"
        return self._observe(), {"ticks": 0}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        choice = int(action[0])
        strength = clip(float(action[1][choice][0]), 0, PARAMETER_LIMITS[choice])
        start, ticks, terminated, complete = self.x, 0, False, False
        grounded = self._grounded()
        while not (terminated or complete):
            terminated = self._tick(choice, strength, grounded)
            ticks += 1
            grounded = self._grounded()
            complete = ticks == RUN_TICKS if choice == RUN else grounded

        self.caption = f"{CHOICES[choice]} {strength:.0f}"
        if terminated:
            self.caption += ", finished!" if self.x >= FINISH else ", fell" if self.y < GROUND else ", hit"
        # Quirk: a fatal jump is paid for the distance that it covers.
        return self._observe(), (self.x - start) / FINISH, terminated, False, {"ticks": ticks}

    def render(self) -> Any:
        return draw_platform(self) if self.render_mode else None

    def _tick(self, choice: int, strength: float, grounded: bool) -> bool:
        """Advance the physics once. Returns whether the episode ends."""
        normal = self.np_random.standard_normal
        if not grounded:
            self._impulse(0, -GRAVITY * DT)
        elif choice == RUN:
            self._impulse(strength, 0)
        else:
            launch = LAUNCH_SPEEDS[choice]
            flight_time = 2 * launch / GRAVITY + 1
            forwards = clip(strength / flight_time - self.speed_x, -600, 200 - launch)
            self._impulse(forwards - abs(normal()), launch - abs(normal()))
        if grounded:
            self.speed_x = min(self.speed_x, 70)

        enemy = self._active_enemy()  # quirk: only this one moves, but both are deadly
        self.x = clip(self.x + self.speed_x * DT, 0, FINISH)
        self.y += self.speed_y * DT
        self.speed_x *= 0.99

        if not enemy.left < enemy.x < enemy.right:
            enemy.speed = -enemy.speed
        enemy.speed = clip(enemy.speed + 0.025 * normal(), -30, 30)
        enemy.x = clip(enemy.x + enemy.speed * DT, enemy.left, enemy.right)

        if -BODY_HEIGHT < self.y < GROUND:
            self._touch_platforms()
        if self.render_mode:
            self.trail.append((self.x, self.y))
        if self.y < GROUND or self.x >= FINISH:
            return True
        return self.y < GROUND + BODY_HEIGHT and any(e.x - BODY_WIDTH < self.x < e.x + BODY_WIDTH for e in self.enemies)

    def _impulse(self, x: float, y: float) -> None:
        drag = abs(0.025 * self.np_random.standard_normal())
        self.speed_x = clip(self.speed_x + clip(x, -30, 30) - drag, 0, 100)
        self.speed_y = clip(self.speed_y + clip(y, -200, 200), -200, 200)

    def _touch_platforms(self) -> None:
        """Leave an overlapped platform by the shorter way: off its side, or up onto it."""
        for left, width in PLATFORMS:
            if left - BODY_WIDTH < self.x < left + width:
                self.speed_x = 0.0
                on_edge = self.x < left or self.x > left + width - BODY_WIDTH
                side = left - BODY_WIDTH if self.x < left else left + width
                if on_edge and abs(self.x - side) < GROUND - self.y:
                    self.x = side
                else:
                    self.y, self.speed_y = GROUND, 0.0

    def _grounded(self) -> bool:
        return self.y == GROUND and any(-BODY_WIDTH <= self.x - left <= width for left, width in PLATFORMS)

    def _active_enemy(self) -> Enemy:
        return self.enemies[self.x > PLATFORMS[1][0]]

    def _observe(self) -> np.ndarray:
        enemy = self._active_enemy()
        terrain = TERRAIN[sum(self.x >= left for left, _ in PLATFORMS[1:])]
        player = (self.x + BODY_WIDTH) / (FINISH + BODY_WIDTH), self.speed_x / 100
        return np.array([*player, enemy.x / FINISH, (enemy.speed + 30) / 60, *terrain])


def draw_platform(env: PlatformEnv) -> np.ndarray:
    from onefile_envs.drawing import BLUE, RED, captioned, dots, pygame  # of the extra `video`

    surface = pygame.Surface((1088, 208))
    surface.fill("#dcecf7")
    margin, floor = 16, surface.get_height()
    size = BODY_WIDTH, BODY_HEIGHT

    def block(colour: str, x: float, y: float, width: float, height: float) -> None:
        pygame.draw.rect(surface, colour, (margin + x, floor - y - height, width, height))

    for left, width in PLATFORMS:
        block("#6b5b4a", left, 0, width, GROUND)
    block("#2f9e44", FINISH - 2, GROUND, 2, 100)
    for enemy in env.enemies:
        block(RED, enemy.x, GROUND, *size)
    dots(surface, BLUE, [(margin + x + size[0] / 2, floor - y - size[1] / 2) for x, y in env.trail[::3]])
    block(BLUE, env.x, env.y, *size)
    return captioned(surface, env.caption)

"""Frames of Goal and Platform. One step is many ticks, so a frame shows the paths taken so far."""

from collections.abc import Sequence

import numpy as np

from envs import goal, platform
from envs.extras import MissingExtra

try:
    import pygame
except ImportError as error:
    raise MissingExtra("video") from error

WHITE, INK, BLUE, RED = "#ffffff", "#1b1b1b", "#1f6fd6", "#d6451f"


def draw_goal(env: goal.GoalEnv) -> np.ndarray:
    scale = 16  # pixels per metre
    surface = pygame.Surface((448, 560))
    surface.fill("#5fa85f")

    def pixel(point: complex) -> tuple[float, float]:
        return (point.real + 2.5) * scale, (18.5 - point.imag) * scale

    def outline(left: float, right: float, half_width: float, width: int) -> None:
        corners = [(left, -half_width), (right, -half_width), (right, half_width), (left, half_width)]
        pygame.draw.lines(surface, WHITE, True, [pixel(complex(*corner)) for corner in corners], width)

    outline(0, goal.LENGTH, goal.HALF_WIDTH, 2)
    outline(goal.LENGTH, goal.LENGTH + goal.NET_DEPTH, goal.POST, 5)
    pygame.draw.circle(surface, RED, pixel(env.keeper.position), goal.CATCH_RADIUS * scale, 1)
    bodies = env.player, env.keeper, env.ball
    for body, colour, path in zip(bodies, (BLUE, RED, WHITE), zip(*env.trail, strict=True), strict=True):
        _dots(surface, colour, [pixel(point) for point in path])
        pygame.draw.circle(surface, colour, pixel(body.position), body.radius * scale)
        pygame.draw.circle(surface, INK, pixel(body.position), body.radius * scale, 1)
    return _captioned(surface, env.caption)


def draw_platform(env: platform.PlatformEnv) -> np.ndarray:
    surface = pygame.Surface((1088, 208))
    surface.fill("#dcecf7")
    margin, floor = 16, surface.get_height()
    size = platform.BODY_WIDTH, platform.BODY_HEIGHT

    def block(colour: str, x: float, y: float, width: float, height: float) -> None:
        pygame.draw.rect(surface, colour, (margin + x, floor - y - height, width, height))

    for left, width in platform.PLATFORMS:
        block("#6b5b4a", left, 0, width, platform.GROUND)
    block("#2f9e44", platform.FINISH - 2, platform.GROUND, 2, 100)
    for enemy in env.enemies:
        block(RED, enemy.x, platform.GROUND, *size)
    _dots(surface, BLUE, [(margin + x + size[0] / 2, floor - y - size[1] / 2) for x, y in env.trail[::3]])
    block(BLUE, env.x, env.y, *size)
    return _captioned(surface, env.caption)


def _dots(surface: pygame.Surface, colour: str, points: Sequence[tuple[float, float]]) -> None:
    for point in points:
        pygame.draw.circle(surface, colour, point, 2)


def _captioned(surface: pygame.Surface, caption: str) -> np.ndarray:
    pygame.font.init()
    surface.blit(pygame.font.Font(None, 28).render(caption, True, INK), (16, 14))
    return pygame.surfarray.array3d(surface).swapaxes(0, 1).copy()

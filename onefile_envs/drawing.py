"""What the frames of our flat envs share. A frame shows the paths taken so far."""

from collections.abc import Sequence

import numpy as np

from onefile_envs.extras import MissingExtra

try:
    import pygame as pygame
except ImportError as error:
    raise MissingExtra("video", error) from error

WHITE, INK, BLUE, RED = "#ffffff", "#1b1b1b", "#1f6fd6", "#d6451f"


def dots(surface: pygame.Surface, colour: str, points: Sequence[tuple[float, float]]) -> None:
    for point in points:
        pygame.draw.circle(surface, colour, point, 2)


def captioned(surface: pygame.Surface, caption: str) -> np.ndarray:
    pygame.font.init()
    surface.blit(pygame.font.Font(None, 28).render(caption, True, INK), (16, 14))
    return pygame.surfarray.array3d(surface).swapaxes(0, 1).copy()

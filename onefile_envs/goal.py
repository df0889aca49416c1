"""Goal-v0: a striker kicks and shoots past a keeper (Masson, Ranchod and Konidaris, 2016).

It behaves as Craig Bester's gym-goal does, quirks included, so that scores compare with published ones.
Points and velocities in the plane are complex numbers, x + iy.
"""

from cmath import phase, rect
from dataclasses import dataclass
from math import pi, remainder
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LENGTH = 20.0  # the goal line is x = LENGTH
HALF_WIDTH = 15.0
POST = 7.01  # the posts stand at y = ±POST
NET_DEPTH = 2.44
REACH = 1.6
CATCH_RADIUS = 2.0
GOAL_REWARD = 50.0
LAST_STEP = 100

KICK = 0
PARAMETER_BOUNDS = (([0.0, -HALF_WIDTH], [40.0, HALF_WIDTH]), ([-POST], [POST]), ([-POST], [POST]))


@dataclass(slots=True)
class Body:
    position: complex
    heading: float = 0.0
    velocity: complex = 0j
    radius: float = 0.9
    power_rate: float = 0.006
    noise: float = 0.1
    limit: float = 1.0  # on each component of acceleration and of velocity
    decay: float = 0.4


def clip(vector: complex, limit: float) -> complex:
    if abs(vector) <= limit:  # nearly always, and far cheaper
        return vector
    return complex(min(max(vector.real, -limit), limit), min(max(vector.imag, -limit), limit))


def separate(first: Body, second: Body) -> None:
    """If two bodies overlap, move them apart and bounce both."""
    overlap = first.radius + second.radius - abs(first.position - second.position)
    if overlap > 0:
        outwards, inwards = phase(first.position - second.position), phase(second.position - first.position)
        first.position += rect(overlap / 2, outwards)
        second.position += rect(overlap / 2, inwards)
        first.velocity, second.velocity = -first.velocity, -second.velocity


def miss(ball: complex) -> float:
    """The penalty for an episode that ends with the ball here."""
    if ball.real < LENGTH:
        return abs(ball - complex(LENGTH, min(max(ball.imag, -POST), POST)))
    if ball.imag < -POST:
        return POST - ball.imag  # quirk: far more than the mirror image above the goal
    return max(ball.imag - POST, 0.0)


class GoalEnv(gym.Env):
    """Choices: kick to (x, y), shoot at y, shoot at y. Observation: the player, the keeper and the ball."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012
    # For scaling only: observations do leave these bounds.
    nominal_high = np.array([LENGTH, HALF_WIDTH, 1, 1, pi] * 2 + [LENGTH, HALF_WIDTH, 3, 3])
    nominal_low = np.array([0, -HALF_WIDTH, -1, -1, -pi] * 2 + [0, -HALF_WIDTH, -3, -3])

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        boxes = [spaces.Box(np.float32(low), np.float32(high)) for low, high in PARAMETER_BOUNDS]  # type: ignore[arg-type]
        self.action_space = spaces.Tuple((spaces.Discrete(3), spaces.Tuple(boxes)))
        self.observation_space = spaces.Box(-np.inf, np.inf, (14,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        start = complex(0, self.np_random.uniform(-HALF_WIDTH, HALF_WIDTH))
        self.player = Body(start, heading=phase(LENGTH - start))
        ball = start + rect(REACH - 1e-12, self.player.heading)  # in reach despite rounding
        self.ball = Body(ball, radius=0.4, power_rate=0.027, noise=0.05, limit=2.7, decay=0.94)
        keeper = complex(14.5, 5.5 * ball.imag / (LENGTH - ball.real))
        self.keeper = Body(keeper, heading=phase(ball - keeper))
        self.steps = 0
        self.trail = [(start, keeper, ball)]
        self.caption = "kick-off"
        return self._observe(), {"ticks": 0}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        choice = int(action[0])
        low, high = PARAMETER_BOUNDS[choice]
        aim = min(max(float(action[1][choice][0]), low[0]), high[0])
        target = complex(aim, aim) if choice == KICK else complex(LENGTH + 0.4, aim)  # quirk: a kick ignores its y

        self.steps += 1
        ticks = 0
        # The last step is a rule of the game with its own penalty, so it terminates and does not truncate.
        outcome = -miss(self.ball.position) if self.steps == LAST_STEP else None
        while outcome is None:
            outcome = self._tick(target)
            ticks += 1
            if choice == KICK and self._in_reach() and abs(self.ball.velocity) <= 0.1:
                break

        scored = outcome == GOAL_REWARD
        self.caption = f"step {self.steps}: {'kick' if choice == KICK else 'shot'}"
        if outcome is not None:
            self.caption += ", goal!" if scored else ", no goal"
        return self._observe(), outcome or 0.0, outcome is not None, False, {"ticks": ticks, "p_goal": float(scored)}

    def render(self) -> Any:
        return draw_goal(self) if self.render_mode else None

    def _tick(self, target: complex) -> float | None:
        """Advance the physics once. Returns the reward if the episode ends."""
        player, keeper, ball = self.player, self.keeper, self.ball
        self._move_player(target)
        self._move_keeper()
        for body in (player, keeper, ball):
            body.position += body.velocity
            body.velocity *= body.decay
        separate(player, keeper)
        separate(player, ball)
        separate(keeper, ball)
        if self.render_mode:
            self.trail.append((player.position, keeper.position, ball.position))

        x, y = ball.position.real, ball.position.imag
        if LENGTH <= x <= LENGTH + NET_DEPTH and abs(y) <= POST:
            return GOAL_REWARD
        self.np_random.random()  # quirk: the catch is drawn, although it cannot fail
        caught = abs(keeper.position - ball.position) < CATCH_RADIUS
        return -miss(ball.position) if caught or not 0 <= x <= LENGTH or abs(y) > HALF_WIDTH else None

    def _move_player(self, target: complex) -> None:
        player, ball = self.player, self.ball
        to_ball = ball.position - player.position
        turn = remainder(phase(to_ball) - player.heading, 2 * pi)
        if self._in_reach():
            efficiency = 1 - 0.25 * abs(turn) / pi - 0.25 * abs(to_ball) / REACH
            wanted = 0.06 * (target - player.position) - ball.velocity
            self._push(ball, efficiency * min(abs(wanted) / (ball.power_rate * efficiency), 100), phase(wanted))
        elif abs(turn) >= pi / 8:
            player.heading += turn / (1 + 5 * abs(player.velocity))
        else:
            self._push(player, 10, player.heading)

    def _move_keeper(self) -> None:
        keeper, ball = self.keeper, self.ball.position
        rest = ball + self.ball.velocity / 0.06
        path = rest - ball
        slope = path.imag / path.real if path.real else 0.0
        aim, power = rest, 8
        if rest.real > LENGTH and abs(ball.imag + slope * (LENGTH - ball.real)) <= 9.01 and slope:
            # Intercept at the nearest point of the ball's line.
            offset = keeper.position - ball
            aim, power = ball + (offset.real + slope * offset.imag) / (1 + slope**2) * complex(1, slope), 20
        keeper.heading = phase(aim - keeper.position)
        self._push(keeper, power, keeper.heading)

    def _push(self, body: Body, power: float, angle: float) -> None:
        turn, x, y = self.np_random.random(3).tolist()  # the same draws as three of `uniform`, several times faster
        angle *= 1 + (2 * body.noise * turn - body.noise)  # quirk: the noise grows with the angle
        spread = body.noise * abs(body.velocity)
        jitter = complex(2 * spread * x - spread, 2 * spread * y - spread)
        acceleration = clip(rect(power * body.power_rate, angle) + jitter, body.limit)
        body.velocity = clip(body.velocity + acceleration, body.limit)

    def _in_reach(self) -> bool:
        return abs(self.player.position - self.ball.position) <= REACH

    def _observe(self) -> np.ndarray:
        rows = [
            (body.position.real, body.position.imag, body.velocity.real, body.velocity.imag, body.heading)
            for body in (self.player, self.keeper, self.ball)
        ]
        return np.array(rows).ravel()[:-1]  # the ball has no heading


def draw_goal(env: GoalEnv) -> np.ndarray:
    from onefile_envs.drawing import BLUE, INK, RED, WHITE, captioned, dots, pygame  # of the extra `video`

    scale = 16  # pixels per metre
    surface = pygame.Surface((448, 560))
    surface.fill("#5fa85f")

    def pixel(point: complex) -> tuple[float, float]:
        return (point.real + 2.5) * scale, (18.5 - point.imag) * scale

    def outline(left: float, right: float, half_width: float, width: int) -> None:
        corners = [(left, -half_width), (right, -half_width), (right, half_width), (left, half_width)]
        pygame.draw.lines(surface, WHITE, True, [pixel(complex(*corner)) for corner in corners], width)

    outline(0, LENGTH, HALF_WIDTH, 2)
    outline(LENGTH, LENGTH + NET_DEPTH, POST, 5)
    pygame.draw.circle(surface, RED, pixel(env.keeper.position), CATCH_RADIUS * scale, 1)
    bodies = env.player, env.keeper, env.ball
    for body, colour, path in zip(bodies, (BLUE, RED, WHITE), zip(*env.trail, strict=True), strict=True):
        dots(surface, colour, [pixel(point) for point in path])
        pygame.draw.circle(surface, colour, pixel(body.position), body.radius * scale)
        pygame.draw.circle(surface, INK, pixel(body.position), body.radius * scale, 1)
    return captioned(surface, env.caption)

"""Splits the brittle star's view among like units, which then share one network: its two sides, or its five arms.

Features and joints are counted from the leading arm, so arms 1 and 2 are on the left, and 3 and 4 on the right.
A unit on the right sees and acts in a mirror, so that one stroke serves both sides.
"""

from typing import NamedTuple

import numpy as np

from onefile_envs.brittle_star.body import ARMS

ARM_DIRECTIONS = np.exp(2j * np.pi * np.arange(ARMS) / ARMS)  # vectors in the plane are complex numbers, x + iy
LEFT = (0, 1, 2)
SPINS = np.array([1, 1, 1, -1])  # of heading, up, velocity and spin: a mirror reverses a spin


class Units(NamedTuple):
    number: int
    senses: np.ndarray  # from the features to each unit's, side by side
    commands: np.ndarray  # from the units' actions, side by side, to the joints'


def split(segments: int, scalars: int, by_arm: bool) -> Units:
    """The features are angles, speeds and touch, four vectors' x and y, and `scalars` whose third is the spin."""
    joints = 2 * segments * ARMS
    ends = np.cumsum([joints, joints, segments * ARMS, 4, 4, scalars])
    *limbs, x, y, rest = np.split(np.eye(ends[-1]), ends[:-1], axis=1)
    angles, speeds, touch, moves = (values.reshape(len(values), ARMS, -1) for values in (*limbs, np.eye(joints)))

    def unit(facing: int, hand: int, seen: tuple[int, ...], moved: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """`hand` is -1 in the mirror. `seen` and `moved` count arms from the one that the unit faces."""
        signs, vectors = np.tile([hand, 1], segments), (x + 1j * y) / ARM_DIRECTIONS[facing]
        vectors = vectors if hand == 1 else vectors.conj() * SPINS
        arms = [(facing + hand * arm) % ARMS for arm in seen]
        senses = [part for arm in arms for part in (signs * angles[:, arm], signs * speeds[:, arm], touch[:, arm])]
        senses += [vectors.real, vectors.imag, rest * np.where(np.arange(scalars) == 2, hand, 1)]
        return np.hstack(senses), np.hstack([signs * moves[:, (facing + hand * arm) % ARMS] for arm in moved])

    if by_arm:
        units = [unit(arm, 1 if arm in LEFT else -1, seen=(0, 1, -1), moved=(0,)) for arm in range(ARMS)]
    else:
        units = [unit(0, hand, seen=tuple(range(ARMS)), moved=LEFT) for hand in (1, -1)]
    senses, commands = map(np.hstack, zip(*units, strict=True))
    return Units(len(units), senses, commands.T / abs(commands).sum(1))  # both sides move the leading arm

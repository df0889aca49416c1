"""Envs of the kinds that users write. Tests reach them as `user_envs:Name-v0`."""

import copy
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
from gymnasium import spaces


class Drift(gym.Env):
    """A point to steer to 0. Its arguments switch on the habits and faults of real envs."""

    def __init__(self, length=7, untidy=None, fault=None, fault_at=0, low=-1.0, high=1.0, randomness="own"):
        self.length, self.untidy, self.fault, self.fault_at, self.randomness = (
            length,
            untidy,
            fault,
            fault_at,
            randomness,
        )
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(np.float32(low), np.float32(high), (1,))
        self.shared, self.lifetime = np.zeros(2), 0

    def draw(self):
        draws = {
            "own": self.np_random.random,
            "global": lambda: np.random.randn() * random.random(),
            "clock": time.time,
        }
        return draws[self.randomness]() % 1

    def observe(self):
        self.shared[:] = self.x, self.steps / 10
        return self.shared if self.untidy == "same_array" else self.shared.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.draw(), 0
        return self.observe(), {}

    def step(self, action):
        self.x += 0.1 * float(action[0]) + 0.01 * self.draw()
        self.steps += 1
        self.lifetime += 1
        reward = -abs(self.x)
        if self.lifetime == self.fault_at:
            if self.fault == "crash":
                raise ZeroDivisionError("a bug in the env")
            reward = {"nan_reward": np.nan, "huge_reward": 1e30}.get(self.fault, reward)
            self.x = np.inf if self.fault == "infinite_obs" else self.x
        reward = {"numpy_scalar": np.float64(reward), "one_element": np.array([reward])}.get(self.untidy, reward)
        info = {"is_success": abs(self.x) < 0.5, "note": "text", "trace": np.zeros(3)}
        return self.observe(), reward, False, self.steps == self.length, info


class Counter(gym.Env):
    """Observes its episode and step, so that a stored row shows where it came from. Odd episodes terminate."""

    observation_space = spaces.Box(0, 1000, (2,), np.int64)
    action_space = spaces.Box(-1, 1, (1,))
    episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return np.array([self.episode, 0]), {}

    def step(self, action):
        self.steps += 1
        last, odd = self.steps == 3, self.episode % 2 == 1
        return np.array([self.episode, self.steps]), float(self.steps), last and odd, last and not odd, {}


class SavesItself(Drift):
    """Its episodes depend on all earlier ones, so no replay of the last could rebuild it."""

    wear = 0.0

    def draw(self):
        self.wear += 0.01
        return super().draw() + self.wear

    def state_dict(self):
        return {"x": self.x, "steps": self.steps, "wear": self.wear}

    def load_state_dict(self, saved):
        vars(self).update(saved)


OBSERVATIONS = {
    "grid": spaces.Box(0, 255, (2, 3), np.uint8),
    "discrete": spaces.Discrete(4, start=2),
    "nested": spaces.Dict(a=spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, ()))), b=spaces.MultiBinary(2)),
}
ACTIONS = {
    "matrix": spaces.Box(np.array([[0.1, -5], [2, 3]]), np.array([[0.3, -4], [2, 300]]), dtype=np.float64),
    "scalar": spaces.Box(0, 1, ()),
    "whole": spaces.Box(-3, 3, (2,), np.int32),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "largest": spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
    "flat_hybrid": spaces.Tuple((spaces.Discrete(2, start=5), spaces.Box(2, 3, (2, 2)), spaces.Box(0, 1, (0,)))),
    "bare_choices": spaces.Tuple((spaces.Discrete(2), spaces.Tuple([spaces.Box(0, 1, (0,))] * 2))),
}


class Spaces(gym.Env):
    """Raises if an action lies outside its space."""

    def __init__(self, obs="grid", action="matrix"):
        self.observation_space, self.action_space = copy.deepcopy(OBSERVATIONS[obs]), ACTIONS[action]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 0.0, False, False, {}


NUMBERS = spaces.Box(0, 1, (2,))
MIXES = {
    "shared": spaces.Tuple((spaces.Discrete(3), NUMBERS)),
    "dict": spaces.Dict(brakes=NUMBERS, gear=spaces.Discrete(3, start=-1)),
    "several": spaces.Tuple((spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(2), NUMBERS)),
    "nested": spaces.Dict(
        arm=spaces.Dict(how=spaces.Tuple((NUMBERS, spaces.Box(0, 1, ()))), what=spaces.Discrete(2)),
        lamps=spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]),
    ),
    "choice": spaces.Discrete(3),
    "numbers": NUMBERS,
    "text": spaces.Tuple((spaces.Discrete(2), spaces.Text(3))),
    "many": spaces.MultiBinary(101),
    "vast": spaces.Discrete(10**12),
}


class Mixed(gym.Env):
    """Each choice should be 1, and each number the observation. A mask forbids the first part's 1 half of the time."""

    def __init__(self, form="shared", mask_in=None, steps=1, mask=None):
        self.action_space, self.mask_in, self.length, self.fixed_mask = MIXES[form], mask_in, steps, mask
        spot = spaces.Box(0, 1, (1,))
        with_mask = spaces.Dict([("spot", spot), ("action_mask", spaces.MultiBinary(3))])
        self.observation_space = with_mask if mask_in == "obs" else spot

    def show(self, ended=False):
        self.spot, self.mask = self.np_random.random(1, np.float32), np.int8([1, self.np_random.integers(2), 1])
        mask = self.fixed_mask or self.mask * (not ended)
        if self.mask_in == "obs":
            return {"spot": self.spot, "action_mask": mask}, {}
        return self.spot, {"action_mask": mask} if self.mask_in else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.mask_in or self.mask[action[0]], "a masked choice was sent"
        parts = map(np.asarray, jax.tree.leaves(action))
        error = sum(abs(part - self.spot).mean() if part.dtype.kind == "f" else (part != 1).mean() for part in parts)
        self.steps += 1
        obs, info = self.show(ended := self.steps == self.length)
        return obs, -float(error), ended, False, info


class SlowToPay(gym.Env):
    """One choice pays 0.5. The other pays 1 once its four parameters equal the observation, and far less until then."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Tuple((spaces.Discrete(2), spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (4,))))

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.spot = self.np_random.random(1, np.float32)
        return self.spot * self.unit, {}

    def step(self, action):
        reward = 1 - 2 * np.square(action[2] - self.spot).sum() if action[0] else 0.5
        return self.spot * self.unit, self.unit * float(reward), True, False, {}


class Tank(gym.Env):
    """Hold a heated tank at 330 K. It reports kelvin and pascals, and takes watts."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Box(0, 2000, (1,))

    def observe(self):
        return np.array([self.kelvin, 101_325 * self.kelvin / 293])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kelvin = self.np_random.uniform(310, 350)
        return self.observe(), {}

    def step(self, action):
        self.kelvin += float(action[0]) / 200 - 5
        return self.observe(), -abs(self.kelvin - 330) / 10, False, False, {}


class Faulty(Drift):
    """Breaks Gymnasium's interface in the way that `form` names."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    FRAMES = {
        "grey": np.full((33, 32), 204, np.uint8),
        "unit": np.full((32, 32, 3), 0.8),
        "planes": np.zeros((3, 9, 9)),
    }

    def __init__(self, form="", render_mode=None):
        super().__init__()
        self.form, self.render_mode, self.score = form, render_mode, np.zeros(1)
        declared = {"bytes": spaces.Box(0, 1, (2,), np.uint8), "choices": spaces.MultiDiscrete([2, 2])}
        self.observation_space = (declared | {"keys": spaces.Dict(x=spaces.Discrete(2))}).get(
            form, self.observation_space
        )
        if form == "seedless":
            self.reset = lambda: self.observe()
            self.reset.__qualname__ = "Faulty.reset"

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.total = 0.0
        return obs if self.form == "bare" else (obs, info)

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        self.total = self.score[0] = self.total + reward
        info = {"score": self.score, "handle": (step for step in ())}  # no pickle takes a generator
        return (obs, reward, truncated, info) if self.form == "four" else (obs, reward, terminated, truncated, info)

    def render(self):
        return self.FRAMES.get(self.form)


class Robot(gym.Wrapper):
    """Allows one connection at a time."""

    connected = False

    def __init__(self, env):
        if Robot.connected:
            raise ConnectionError("another client is connected")
        super().__init__(env)
        Robot.connected = True

    def close(self):
        Robot.connected = False


class Switches(Drift):
    """Has arguments of each kind, and keeps what it was given."""

    def __init__(self, strict=True, mode="on", count=3, limit=1.0, target=None, **others):
        super().__init__()
        self.given = dict(strict=strict, mode=mode, count=count, limit=limit, target=target, **others)


class Repeat(gym.Wrapper):
    def __init__(self, env, times=2):
        super().__init__(env)
        self.times = times

    def step(self, action):
        total = 0.0
        for _ in range(self.times):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class Bonus(gym.RewardWrapper):
    def __init__(self, env, amount=1.0):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


class Curriculum(gym.RewardWrapper):
    """Pays double from its 80th step on, however many episodes that takes."""

    def __init__(self, env):
        super().__init__(env)
        self.age = 0

    def reward(self, reward):
        self.age += 1
        return reward * (1 + (self.age >= 80))


class SavedCurriculum(Curriculum):
    def reward(self, reward):
        return super().reward(reward) + self.age / 100

    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, saved):
        self.age = saved["age"]


class Centre(gym.ObservationWrapper):
    """Subtracts a running mean."""

    mean = 0.0

    def observation(self, obs):
        self.mean = 0.9 * self.mean + 0.1 * obs
        return obs - self.mean


class Jitter(gym.ObservationWrapper):
    def observation(self, obs):
        return obs + np.random.default_rng().normal(size=obs.shape)


class Obeys(gym.Wrapper):
    """In a step, it does what a file `order` in the current folder says."""

    def step(self, action):
        order = Path("order").read_text() if Path("order").exists() else ""
        if order == "raise":
            raise ZeroDivisionError("a bug in the simulator")
        if order == "die":
            os._exit(7)
        if order == "hang":
            Path("hanging").touch()
            time.sleep(600)
        return self.env.step(action)


class Tripwire(gym.Wrapper):
    """Sends this process a real signal, or hangs, as TRIPWIRE asks: "SIGTERM 120", or "SIGHUP evaluation"."""

    lifetime, training_env = 0, None

    def step(self, action):
        Tripwire.lifetime += 1
        Tripwire.training_env = Tripwire.training_env or self
        name, at = os.environ.get("TRIPWIRE", "never 0").split()
        if at == str(Tripwire.lifetime) or (at == "evaluation" and self is not Tripwire.training_env):
            if name == "hang":
                Path("hanging").touch()
                time.sleep(600)
            os.kill(os.getpid(), getattr(signal, name))
        return self.env.step(action)


gym.register("Drift-v0", Drift)
gym.register("lab/Drift-v0", Drift)
gym.register("Counter-v0", "user_envs:Counter")
gym.register("SavesItself-v0", SavesItself, max_episode_steps=5)
gym.register("Spaces-v0", Spaces, max_episode_steps=4)
gym.register("Faulty-v0", Faulty, max_episode_steps=50)
gym.register("Switches-v0", Switches)
gym.register("Tank-v0", Tank, max_episode_steps=20)
gym.register("Tripwire-v0", lambda inner: Tripwire(gym.make(inner)), order_enforce=False)
gym.register("Mixed-v0", Mixed)
gym.register("SlowToPay-v0", SlowToPay)

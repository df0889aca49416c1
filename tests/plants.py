"""Simulators and wrappers with the habits of real plants. Tests reach them as `plants:Name-v0`."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dial(gym.Env):
    """The action should equal the needle. Ten steps cost about 0.3 if the policy sees it, and 5 if it is blind.

    `wild` maps counts of readings to what the sensor then says. A file `jam` holds the count at which a step fails.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    gain = 1.0

    def __init__(self, zero=0.0, wild=None, failure_rate=0.0, note=None):
        self.zero, self.wild, self.failure_rate, self.readings = zero, wild or {}, failure_rate, 0

    def read(self):
        self.needle, self.readings = self.np_random.uniform(-1, 1), self.readings + 1
        return np.float32([self.wild.get(self.readings, self.zero + self.needle)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.read(), {}

    def step(self, action):
        self.time += 1
        kind, count = Path("jam").read_text().split() if Path("jam").exists() else ("", "")
        if count == str(self.readings) and kind == "hang":
            Path("hanging").touch()
            time.sleep(600)
        if count == str(self.readings) or self.np_random.random() < self.failure_rate:
            raise ArithmeticError("the integrator gave up")
        reward = -abs(action.item() - self.needle)
        return self.read(), reward, False, False, {}


class OwnGenerator(Dial):
    """Makes a new generator at each reset, from whatever seed it gets."""

    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return super().reset()


class Lottery(gym.Env):
    """A winning episode earns 1, and tells of it in three ways."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.script = [{"success": 0.0}] * 3
        if self.np_random.random() < 0.3:
            self.script = [{"success": 1.0}, {"success": 0.0}, {"success": 0.0, "is_success": True, "won": True}]
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = self.script.pop(0)
        return np.zeros(1, np.float32), info["success"], not self.script, False, info


class Shift(gym.Env):
    """Pays 1 for each step, and ends by itself after `length` of them."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=30):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), 1.0, False, self.left == 0, {}


class Lanes(gym.Env):
    """One lane of four is closed, which only `action_masks` tells."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.closed = self.np_random.integers(4)
        return np.ones(1, np.float32), {}

    def action_masks(self):
        return [lane != self.closed for lane in range(4)]

    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {"trespass": action == self.closed}


class Tare(gym.Wrapper):
    """Learns the sensor's zero in `step`, and takes it off there."""

    zero = 0.0

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.zero += (obs.item() - self.zero) / 100
        return obs - self.zero, *rest


class Ramp(gym.ActionWrapper):
    """Lets more of each action through as training goes on."""

    share = 0.0

    def action(self, action):
        self.share = min(self.share + 1e-3, 1)
        return self.share * action


class Hiss(gym.ObservationWrapper):
    """Noise from a generator of its own, which runs on from one episode into the next."""

    def __init__(self, env):
        super().__init__(env)
        self.noise = np.random.default_rng(0)

    def observation(self, obs):
        return obs + self.noise.normal(0, 0.1)


class Peek(gym.ObservationWrapper):
    def observation(self, obs):
        return np.float32([self.unwrapped.needle])


class Calibrated(gym.ObservationWrapper):
    """Reads only what never changes."""

    def observation(self, obs):
        return (obs - self.unwrapped.zero) * self.unwrapped.gain


class Shaped(gym.Wrapper):
    """Reads the simulator, but only for the reward."""

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.unwrapped.time / 100, *rest


class Probing(gym.RewardWrapper):
    """Calls one of the simulator's methods."""

    def reward(self, reward):
        return reward + bool(self.unwrapped.read)


class Journal(gym.ActionWrapper):
    def action(self, action):
        with Path("journal").open("a") as journal:
            print(action, file=journal)
        return action


class Reverse(gym.Wrapper):
    def step(self, action):
        return self.env.step(-action)


gym.register("Dial-v0", Dial, max_episode_steps=10)
gym.register("OwnGenerator-v0", OwnGenerator, max_episode_steps=10)
gym.register("Lottery-v0", Lottery)
gym.register("Shift-v0", Shift)
gym.register("Lanes-v0", Lanes)

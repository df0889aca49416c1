"""Makes any env a slow simulator."""

import time
from typing import Any

import gymnasium as gym


class Sleep(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return self.env.step(action)

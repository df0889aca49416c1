"""What an env raises when an optional dependency is missing."""

from gymnasium.error import DependencyNotInstalled


class MissingExtra(DependencyNotInstalled):
    def __init__(self, extra: str) -> None:
        super().__init__(f"this env needs onefile-rl's extra `{extra}`")
        self.extra = extra

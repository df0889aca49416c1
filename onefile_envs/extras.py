"""What an env raises when an optional dependency is missing."""

from gymnasium.error import DependencyNotInstalled


class MissingExtra(DependencyNotInstalled):
    def __init__(self, extra: str, cause: Exception) -> None:
        super().__init__(f"{cause}; in a checkout of onefile-rl, run: pip install -c constraints.txt -e '.[{extra}]'")

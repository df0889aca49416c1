"""The commands rl-check, rl-launch, rl-report and rl-import. No script imports them."""

import onefile_rl  # noqa: F401

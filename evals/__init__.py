"""What is done with any policy: saving, loading, playing, filming, recording and exporting it."""

from evals.agent import Agent

__all__ = ["Agent"]

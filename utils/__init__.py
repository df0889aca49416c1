"""Plumbing that the scripts share: flags, the run folder, logs, checkpoints and buffers."""

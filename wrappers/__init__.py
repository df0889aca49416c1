"""Gymnasium wrappers, and the functions that build a wrapped env."""

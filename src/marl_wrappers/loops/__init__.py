"""Executors, and the loops that run them over an environment."""

"""Preprocessing, written once on arrays for parallel, sequential and vector environments."""

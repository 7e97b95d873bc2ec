"""Recorded experience, and its files. Nothing here knows how it was recorded."""

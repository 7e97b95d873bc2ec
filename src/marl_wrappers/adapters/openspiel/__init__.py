"""OpenSpiel: its games are loaded in `games`, and played in `adapter`."""

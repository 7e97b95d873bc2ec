"""The `marl-wrappers` command: argument parsing and printing only."""

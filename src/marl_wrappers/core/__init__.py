"""The environment contract, written once for every backend, form and batch size.

Inside, an environment is an `ArrayEnv`: it takes arrays of actions and gives an `ArrayStep`. Layers
go around it, and the top one is the `Stack`. The user's `Environment` holds the stack, and turns
dicts into arrays and back. Start with `array_env.py` and `step.py`.
"""

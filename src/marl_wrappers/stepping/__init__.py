"""Turns what adapters report into an `ArrayEnv`. Only here is an agent's life decided.

An adapter drives one backend. Its books note who is in play, who has left, and what each agent is
owed. A stepper advances the books of one or many environments, and copies the results into arrays.
Start with `books.py`. `batched` does the same for simulators that step many environments at once.
"""

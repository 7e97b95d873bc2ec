"""Training batches from vector environments, outside simulators and Ray actors.

A `Sampler` plays: it gives each step's timesteps to the `Asker`, which gets the actions from the
policies that the `Roster` has seated, and it gives both to the `Recorder`, which cuts the batches.
"""

"""The contract in arrays, for simulators that step all rows in one call."""

"""The environment contract, written once for every backend, form and batch size."""

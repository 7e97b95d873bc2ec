"""One module per backend: the only code that drives one. Each is imported on first use."""

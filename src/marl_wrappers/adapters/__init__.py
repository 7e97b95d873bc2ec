"""One module or folder for each backend, imported on first use, and what they share."""

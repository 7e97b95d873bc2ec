"""Training batches from vector environments, outside simulators and Ray actors."""

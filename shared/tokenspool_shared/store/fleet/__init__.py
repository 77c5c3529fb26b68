"""Models, workers, keys, owners and totals in Redis."""

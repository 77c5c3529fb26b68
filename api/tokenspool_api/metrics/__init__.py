"""What the fleet has done, for Prometheus and the console."""

"""The ways to compute a step, and the probe that checks them."""

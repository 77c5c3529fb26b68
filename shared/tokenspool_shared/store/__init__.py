"""Every Redis key and script. Nothing else in the project talks to Redis."""

"""Seeing and changing a running fleet: stored configs, commands to workers and rolling reloads."""

"""One folder for each protocol. It translates to the one request model and from the one event model."""

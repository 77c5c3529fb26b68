"""Each protocol's bodies and replies: thin translations to the one request model and from the one event model."""

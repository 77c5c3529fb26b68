"""Webhooks that wait in Redis to be delivered."""

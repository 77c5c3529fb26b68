"""Delivering finished jobs and batches to their owners' URLs."""

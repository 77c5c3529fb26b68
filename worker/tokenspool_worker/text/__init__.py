"""Everything between text and token ids, written once for all engines."""

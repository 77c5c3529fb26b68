"""The parts of `tokenspool batch`: reading a file, running it as batches, and writing the answers."""

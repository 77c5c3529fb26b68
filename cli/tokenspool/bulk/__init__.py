"""What `tokenspool batch` is made of: reading a file, running it as batches, and writing the answers."""

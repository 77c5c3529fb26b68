"""C kernels for the Llama family on a CPU, which run a whole step in one call."""

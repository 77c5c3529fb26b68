"""The embedded engine: continuous batching of transformers models, on a CPU or CUDA."""

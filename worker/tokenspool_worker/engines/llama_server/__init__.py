"""The `llama-server` engine: GGUF files on a supervised llama.cpp process."""

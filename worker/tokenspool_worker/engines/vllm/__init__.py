"""The `vllm` engine: vLLM batches, in processes of its own."""

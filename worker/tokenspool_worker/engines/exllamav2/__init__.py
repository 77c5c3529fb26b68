"""The `exllamav2` engine: EXL2, GPTQ and 16-bit weights on ExLlamaV2's dynamic generator."""

"""A vLLM platform for tests. vLLM's scheduler, cache, model code and sampler are real; only C++ kernels are not."""


def platform():
    return "vllm_plain_cpu.platform.PlainCpuPlatform"

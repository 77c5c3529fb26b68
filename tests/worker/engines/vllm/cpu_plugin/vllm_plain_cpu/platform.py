"""vLLM's CPU platform, minus everything that needs its compiled extension."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from vllm_plain_cpu import kernels


class PlainCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        # On x86, vLLM insists on Triton. Elsewhere it has a runner that needs none.
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        # Only the Triton runner speculates. Triton's interpreter runs its kernels, slowly.
        return os.environ.get("TRITON_INTERPRET") != "1"

    @classmethod
    def import_kernels(cls):
        kernels.install()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)
        # A process of its own for the one model worker would only slow the start.
        if vllm_config.parallel_config.world_size == 1:
            vllm_config.parallel_config.distributed_executor_backend = "uni"
        os.environ["TORCHDYNAMO_DISABLE"] = "1"

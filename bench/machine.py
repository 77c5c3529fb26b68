"""What this machine can read and multiply, which caps any server without speculation."""

import time

import torch

from bench.figures import Figure


def _best_seconds(work):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(8))


def figures():
    memory = torch.ones(2**28)
    yield Figure("memory read", memory.nbytes / _best_seconds(memory.sum) / 1e9, "GB/s")
    size = 2048
    square = torch.randn(size, size)
    packed = square.to_mkldnn()
    seconds = min(
        _best_seconds(lambda: square @ square), _best_seconds(lambda: torch._C._nn.mkldnn_linear(packed, packed))
    )
    yield Figure("float32 matrix product", 2 * size**3 / seconds / 1e9, "GFLOP/s")

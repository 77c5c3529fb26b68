"""The transformers engine on the device, against the stock model. `python -m tests.gpu_check` runs these."""

import warnings

import pytest
import torch

from tests.support.device import DEVICE
from tests.support.tiny_models import prompt, request, run, stock_greedy, stock_logprobs, tiny_engine, tiny_model
from tokenspool_worker.engines.interface import SamplingParams
from tokenspool_worker.engines.transformers.runners.attention import takes_pages

pytestmark = pytest.mark.gpu

PROMPTS = [prompt(600), prompt(550), prompt(3, 1), prompt(90, 2)]
ON_DEVICE = {"device": DEVICE, "max_position_embeddings": 1024}
# A CPU's fast kernels would leave out the code that a GPU runs.
KERNELS = "auto" if DEVICE == "cuda" else "plain"
needs_cuda = pytest.mark.needs("CUDA", present=DEVICE == "cuda")


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "mixtral", "gpt_oss", "bloom"])
@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_greedy_output_equals_generate_in_float32(kind, speculation):
    engine, _ = tiny_engine(kind, model=ON_DEVICE, kernels=KERNELS, speculation=speculation, step_tokens=200)
    outputs = run(engine, *(request(str(n), each) for n, each in enumerate(PROMPTS)))
    stock = tiny_model(kind, **ON_DEVICE)
    assert [output.tokens for output in outputs] == [stock_greedy(stock, each, 12) for each in PROMPTS]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.1), (torch.bfloat16, 0.3)], ids=str)
def test_16_bit_weights_give_the_stock_logprobs_in_a_running_batch(kind, cache, dtype, tolerance):
    half = ON_DEVICE | {"dtype": dtype}
    options = {"kv_cache_dtype": cache}
    engine, info = tiny_engine(kind, model=half, kernels=KERNELS, step_tokens=200, engine_option=options)
    assert info.kernels in ("flash", "plain")
    requests = [request(str(n), each, logprobs=0, sampling=SamplingParams(seed=n)) for n, each in enumerate(PROMPTS)]
    stock = tiny_model(kind, **half).float()
    for ids, output in zip(PROMPTS, run(engine, *requests), strict=True):
        expected = stock_logprobs(stock, ids + output.tokens)[-12:]
        assert [each.logprob for each in output.logprobs] == pytest.approx(expected, abs=tolerance)


@pytest.mark.needs(
    "CUDA, a card from Ampere on, and a torch whose flash attention takes pages",
    present=DEVICE == "cuda" and takes_pages() and torch.cuda.get_device_capability() >= (8, 0),
)
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3"])
def test_16_bit_weights_use_the_paged_kernel(kind):
    assert tiny_engine(kind, model=ON_DEVICE | {"dtype": torch.float16})[1].kernels == "flash"


@needs_cuda
def test_a_seed_gives_the_text_that_it_gives_on_a_cpu():
    sampling = SamplingParams(seed=3, top_k=40, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.3)
    requests = [request(str(n), each, sampling=sampling) for n, each in enumerate(PROMPTS)]
    on_gpu, on_cpu = (
        [output.tokens for output in run(tiny_engine(model=ON_DEVICE | {"device": device})[0], *requests)]
        for device in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu


@needs_cuda
def test_a_step_waits_for_the_gpu_no_more_often_with_more_sequences():
    def waits(sequences):
        engine, _ = tiny_engine(model=ON_DEVICE | {"dtype": torch.float16})
        for n in range(sequences):
            engine.add(engine.prepare(request(str(n), prompt(9, n), sampling=SamplingParams(seed=n))))
        engine.step()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                engine.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    assert 0 < waits(16) <= waits(1)

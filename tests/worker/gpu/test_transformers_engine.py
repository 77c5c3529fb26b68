import warnings

import pytest
import torch

from tests.support.tiny_models import prompt, request, run, stock_greedy, stock_logprobs, tiny_engine, tiny_model
from tokenspool_worker.engines.interface import SamplingParams
from tokenspool_worker.engines.transformers.runners.attention import takes_pages

pytestmark = pytest.mark.gpu

PROMPTS = [prompt(600), prompt(550), prompt(3, 1), prompt(90, 2)]
ON_GPU = {"device": "cuda", "max_position_embeddings": 1024}


@pytest.fixture(autouse=True)
def cuda():
    assert torch.cuda.is_available(), "These tests need a CUDA device."


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "mixtral", "bloom"])
@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_greedy_output_equals_generate_in_float32(kind, speculation):
    engine, _ = tiny_engine(kind, model=ON_GPU, speculation=speculation, step_tokens=200)
    outputs = run(engine, *(request(str(n), each) for n, each in enumerate(PROMPTS)))
    stock = tiny_model(kind, **ON_GPU)
    assert [output.tokens for output in outputs] == [stock_greedy(stock, each, 12) for each in PROMPTS]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_16_bit_weights_use_the_paged_kernel_where_torch_has_one(kind, cache):
    half = ON_GPU | {"dtype": torch.float16}
    engine, info = tiny_engine(kind, model=half, step_tokens=200, engine_option={"kv_cache_dtype": cache})
    assert info.kernels == ("flash" if takes_pages() and cache == "auto" else "plain")
    requests = [request(str(n), each, logprobs=0, sampling=SamplingParams(seed=n)) for n, each in enumerate(PROMPTS)]
    stock = tiny_model(kind, **half).float()
    for ids, output in zip(PROMPTS, run(engine, *requests), strict=True):
        expected = stock_logprobs(stock, ids + output.tokens)[-12:]
        assert [each.logprob for each in output.logprobs] == pytest.approx(expected, abs=0.1)


def test_a_seed_gives_the_text_that_it_gives_on_a_cpu():
    sampling = SamplingParams(seed=3, top_k=40, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.3)
    requests = [request(str(n), each, sampling=sampling) for n, each in enumerate(PROMPTS)]
    on_gpu, on_cpu = (
        [output.tokens for output in run(tiny_engine(model=ON_GPU | {"device": device})[0], *requests)]
        for device in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu


def test_a_step_waits_for_the_gpu_no_more_often_with_more_sequences():
    def waits(sequences):
        engine, _ = tiny_engine(model=ON_GPU | {"dtype": torch.float16})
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

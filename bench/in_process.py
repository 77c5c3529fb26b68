"""The transformers engine in this process, on a Llama with random weights, against transformers' own `generate`.

python -m bench.in_process DEVICE SIZE     # `python -m tests.gpu_check` runs it after the checks
"""

import itertools
import random
import sys
import time
from dataclasses import asdict, dataclass

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench.figures import Figure, alternate
from tests.gpu_check.records import record
from tests.support.tiny_models import GREEDY, request, run, stock_logprobs
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.interface import SamplingParams
from tokenspool_worker.engines.transformers.load import assemble

_seeds = itertools.count()


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    vocabulary: int
    sequences: tuple[int, ...]
    # Each sequence's prompt and output are this long.
    tokens: int
    long_prompt: int


# The full model has about 1.2 billion parameters.
SIZES = {"full": Size(16, 2048, 128_256, (1, 8, 32), 64, 4000), "small": Size(2, 256, 2048, (1, 4), 16, 300)}


def random_llama(size, device):
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=4 * size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=size.hidden // 64,
        num_key_value_heads=size.hidden // 256,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    old_card = device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16 if old_card else torch.bfloat16).eval()


def fresh_prompt(size, length):
    """A prompt that no cache has seen."""
    return random.Random(next(_seeds)).choices(range(size.vocabulary), k=length)


def engine_seconds(engine, prompts, count, sampling=GREEDY):
    """An engine hands its tokens to the host, so the device has finished when it has."""
    requests = [request(str(index), each, count, sampling=sampling) for index, each in enumerate(prompts)]
    start = time.perf_counter()
    outputs = run(engine, *requests)
    seconds = time.perf_counter() - start
    assert [len(output.tokens) for output in outputs] == [count] * len(prompts), [o.updates[-1] for o in outputs]
    return seconds


def stock_seconds(model, prompts, count):
    start = time.perf_counter()
    ids = torch.tensor(prompts, device=model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False).tolist()
    return time.perf_counter() - start


def output_rates(engine, stock, size, sequences):
    def rate(measure, subject, *more):
        def once(_):
            prompts = [fresh_prompt(size, size.tokens) for _ in range(sequences)]
            return sequences * size.tokens / measure(subject, prompts, size.tokens, *more)

        return once

    sampled = rate(engine_seconds, engine, SamplingParams(temperature=0.8, top_p=0.9))
    return alternate({"greedy": rate(engine_seconds, engine), "sampled": sampled, "stock": rate(stock_seconds, stock)})


def logprob_error(engine, stock, size):
    """Speed counts only while the answers are right at this size too."""
    ids = fresh_prompt(size, size.long_prompt // 8)
    [output] = run(engine, request("scored", ids, 16, logprobs=0))
    expected = stock_logprobs(stock, ids + output.tokens)[-16:]
    return max(abs(ours.logprob - theirs) for ours, theirs in zip(output.logprobs, expected, strict=True))


def figures(device, size):
    settings = ModelSettings(model="random", device=device, speculation="off", slots=max(size.sequences))
    stock, start = random_llama(size, device), time.perf_counter()
    engine, info = assemble(settings, lambda: random_llama(size, device))
    name = f"{info.parameters / 1e6:,.0f}M parameters, {info.dtype}, {info.kernels} kernels"
    yield Figure(f"start, {name}", time.perf_counter() - start, "s")
    yield Figure("log-probabilities' distance from stock", logprob_error(engine, stock, size), "nats", at_most=0.25)
    stock_seconds(stock, [fresh_prompt(size, 8)], 4)
    for sequences in size.sequences:
        rates = output_rates(engine, stock, size, sequences)
        yield Figure(f"greedy, {sequences} sequences / generate", rates["greedy"], "tokens/s", rates["stock"])
        yield Figure(f"top-p, {sequences} sequences", rates["sampled"], "tokens/s")

    prompts = {number: [fresh_prompt(size, size.long_prompt)] for number in range(1, 4)}
    for state in ("new", "cached"):
        waits = alternate({state: lambda number: 1000 * engine_seconds(engine, prompts[number], 1)}, len(prompts))
        yield Figure(f"first token, {state} prompt of {size.long_prompt} tokens", waits[state], "ms")
    if device == "cuda":
        yield Figure("peak memory, with the stock model", torch.cuda.max_memory_allocated() / 2**30, "GiB")
    engine.close()


def main(device, size):
    missed = False
    for figure in figures(device, SIZES[size]):
        print(f"  {figure}", flush=True)
        record("figures", asdict(figure))
        missed |= figure.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

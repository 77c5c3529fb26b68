"""An engine called in-process, with no queue: what the full path is compared with.

It loads the model that its JSON argument describes, and then answers each JSON line of input with a line of figures.
"""

import json
import os
import statistics
import sys
import time

from bench.traffic import conversations
from tokenspool_shared.requests import GenerateRequest, Sampling
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.registry import load_model
from tokenspool_worker.text.generation import Generation
from tokenspool_worker.text.learning import learn_chat_format
from tokenspool_worker.text.planning import plan_job


def closed_loop(model, waiting, clients, max_tokens):
    chat = learn_chat_format(model.tokenizer)
    running, first_tokens, tokens, start = {}, [], 0, time.perf_counter()
    while waiting or running:
        while waiting and len(running) < clients:
            began = time.perf_counter()
            sampling = Sampling(temperature=0, max_tokens=max_tokens)
            request = GenerateRequest(messages=waiting.pop(), seed=0, sampling=sampling)
            plan = plan_job(request, Sampling(), chat, model.info)
            generation = Generation("job", request, plan, model.tokenizer, [])
            [sequence] = generation.sequences(1, "")
            model.engine.add(model.engine.prepare(sequence))
            running[sequence.id] = generation, began
        for update in model.engine.step() or ():
            generation, began = running[update.id]
            generation.feed(update)
            tokens += len(update.token_ids)
            if began and update.token_ids:
                first_tokens.append(time.perf_counter() - began)
                running[update.id] = generation, None
            if update.finish:
                del running[update.id]
    return {
        "tokens_per_s": tokens / (time.perf_counter() - start),
        "first_token_ms_p50": 1000 * statistics.median(first_tokens),
    }


def main(settings):
    # Engines' libraries print to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    model = load_model(ModelSettings(**settings))
    for line in sys.stdin:
        workload, clients, requests, seed, max_tokens = json.loads(line)
        closed_loop(model, [[{"role": "user", "content": "Hello"}]], 1, 8)
        result = closed_loop(model, conversations(workload, requests, seed), clients, max_tokens)
        print(json.dumps(result), file=answers, flush=True)
    model.engine.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

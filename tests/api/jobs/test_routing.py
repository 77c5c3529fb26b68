import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import ADMIN_KEY, ENDLESS, Scrape, workers
from tests.worker.engines.conformance.tiny_model import write_tiny_model
from tokenspool_api.jobs.intake import prefix_digests
from tokenspool_shared.requests import GenerateRequest

PREFIX = "A long document that several questions are about. " * 8


def digests(owner="a", model="m", **fields):
    return prefix_digests(GenerateRequest(seed=1, **fields), owner, model)


def test_a_next_turn_shares_the_whole_of_the_turn_before():
    turn = [{"role": "system", "content": PREFIX}, {"role": "user", "content": "Why?"}]
    following = [*turn, {"role": "assistant", "content": "Because."}, {"role": "user", "content": "And?"}]
    assert digests(messages=turn)[0] in digests(messages=following)


@pytest.mark.parametrize("other", [{"owner": "b"}, {"model": "n"}])
def test_owners_and_models_share_no_prefix(other):
    assert set(digests(prompts=[PREFIX])).isdisjoint(digests(prompts=[PREFIX], **other))


def start(stack, *models, **settings):
    started = {name: stack.worker(*models, name=name, wait=False, **settings) for name in "ab"}
    api = stack.api(admin_key=ADMIN_KEY)
    for worker in started.values():
        worker.wait_ready()
    return api, started


def hold_slot(api):
    return api.until(api.submit(PREFIX + ENDLESS["prompt"], max_tokens=7000), lambda job: job["status"] == "running")


def test_a_job_follows_its_prefix_but_never_waits_for_a_busy_or_dead_worker(stack):
    api, started = start(stack, slots=2)
    first = hold_slot(api)
    (other,) = set(started) - {first["worker"]}
    assert api.run(PREFIX + "Why?")["worker"] == first["worker"]
    assert api.run("Unrelated. " * 40)["worker"] == other
    assert stack.api(cache_routing=False).run(PREFIX + "Why?")["worker"] == other

    assert hold_slot(api)["worker"] == first["worker"]
    assert api.run(PREFIX + "Why?")["worker"] == other

    api.cancel(first)
    started[other].kill()
    job = api.run(PREFIX + "Why?")
    assert (job["worker"], job["attempt"]) == (first["worker"], 1)


def converse(api, seed):
    """The turns of one conversation, as finished jobs."""
    words, messages, jobs = random.Random(seed), [], []
    for length in (300, 30, 30, 30):
        messages.append({"role": "user", "content": "".join(words.choices("abcdefgh ", k=length))})
        jobs.append(api.run(messages=messages, max_tokens=2, temperature=0))
        messages.append({"role": "assistant", "content": "I see."})
    return jobs


def test_two_real_workers_serve_nine_tenths_of_reusable_tokens_from_cache(stack, tmp_path):
    model = str(write_tiny_model(tmp_path / "model", context=1024))
    small = {"kernels": "plain", "threads": 1, "kv_cache_mb": 64, "slots": 4}
    api, _ = start(stack, model, engine="transformers", speculation="ngram", draft_tokens=3, **small)
    with ThreadPoolExecutor(4) as pool:
        conversations = list(pool.map(lambda seed: converse(api, seed), range(16)))
    reusable = sum(job["usage"]["prompt_tokens"] for jobs in conversations for job in jobs[:-1])
    cached = sum(job["timings"]["cached_tokens"] for jobs in conversations for job in jobs[1:])
    assert cached >= 0.9 * reusable > 0
    assert {jobs[0]["worker"] for jobs in conversations} == {"a", "b"}

    repetitive = api.run("go", max_tokens=30, temperature=0, logit_bias={"70": 100})
    assert repetitive["timings"]["accepted_tokens"] > 0
    metric, timings = Scrape(api), [job["timings"] for jobs in (*conversations, [repetitive]) for job in jobs]
    for name in ("cached_tokens", "drafted_tokens", "accepted_tokens"):
        assert metric(f"{name}_total") == sum(each[name] for each in timings)

    details = workers(api)["a"]["details"]
    assert (details["architecture"], details["context"], details["device"]) == ("LlamaForCausalLM", 1024, "cpu")
    assert all(
        details[name] for name in ("parameters", "layers", "hidden_size", "vocab_size", "dtype", "weights_bytes")
    )

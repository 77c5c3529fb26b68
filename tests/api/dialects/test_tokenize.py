"""`/tokenize` and `/detokenize`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import ADMIN_KEY, admin, ok
from tests.support.processes import wait_until

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est Zürich? 🙂"}]
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}
FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "object", "description": "A place"}}}


def post(api, path, **body):
    response = api.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "Once upon a <|im_end|> time"},
        {"messages": MESSAGES},
        {"messages": MESSAGES, "tools": [TOOL]},
        {"messages": MESSAGES, "response_format": FORMAT},
        {"messages": MESSAGES, "truncate_prompt_tokens": 9},
        {"messages": [*MESSAGES, {"role": "assistant", "content": "In"}], "continue_final_message": True},
    ],
)
def test_count_is_the_prompt_tokens_of_the_same_request(real, body):
    counted = post(real, "/tokenize", **body)
    assert counted["count"] == len(counted["tokens"]) == real.run(**body, max_tokens=1)["usage"]["prompt_tokens"]
    assert (counted["max_model_len"], counted["token_strs"]) == (8192, None)


def test_tokens_read_back_as_their_text(real):
    text = "<|im_start|>user\nOù est Zürich? 🙂"
    assert post(real, "/detokenize", tokens=post(real, "/tokenize", prompt=text)["tokens"]) == {"prompt": text}
    spelt = post(real, "/tokenize", prompt="Hello world", add_special_tokens=False, return_token_strs=True)
    assert spelt["token_strs"] == ["Hello", " world"]
    assert post(real, "/tokenize", prompt="")["count"] == 0
    assert post(real, "/detokenize", tokens=[]) == {"prompt": ""}


def test_a_prompt_far_past_the_context_is_counted_exactly(scripted):
    assert post(scripted, "/tokenize", prompt="a" * 400_000)["count"] == 400_000
    counted = post(scripted, "/tokenize", messages=[{"role": "user", "content": "a" * 9000}], max_tokens=5)
    assert counted["count"] == len("<user>\n<assistant>") + 9000


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "unknown"}, 404, "model"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens[0]"),
        ("/detokenize", {"tokens": [257]}, 400, "tokens"),
    ],
)
def test_bad_input_is_named(scripted, path, body, status, param):
    response = scripted.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_counting_passes_a_full_queue_survives_its_worker_and_leaves_nothing(stack):
    api = stack.api(models=["scripted"], max_queued_jobs=1)
    response = api.http.post("/tokenize", json={"prompt": "abc"})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")

    workers = [stack.worker(slots=1, wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_ready()
    jobs = [api.submit("[pace:600]") for _ in range(3)]
    assert post(api, "/tokenize", prompt="abc")["count"] == 3

    def questions():
        return list(stack.redis.client.scan_iter("tokenspool:question:*"))

    wait_until(lambda: not questions())
    by_id = {each["id"]: each["name"] for each in api.http.get("/v1/workers").json()["data"]}
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        counted = threads.submit(post, api, "/tokenize", prompt="abcd")
        asked = by_id[stack.redis.client.hget(wait_until(questions)[0], "worker")]
        for worker in workers:
            worker.signal(signal.SIGKILL if worker.name == asked else signal.SIGCONT)
        assert counted.result()["count"] == 4
    wait_until(lambda: not questions())
    assert len(api.http.get("/v1/jobs").json()["data"]) == len(jobs)


def test_a_truncated_count_follows_the_models_stored_defaults(stack):
    worker, api = stack.worker(context=100, wait=False), stack.api(admin_key=ADMIN_KEY)
    worker.wait_ready()
    ok(admin(api, "PATCH", "/models/scripted/config", {"max_tokens": 7}))
    body = {"messages": [{"role": "user", "content": "a" * 200}], "truncate": {"keep": 3}}
    assert post(api, "/tokenize", **body)["count"] == api.run(**body)["usage"]["prompt_tokens"] == 93


@pytest.mark.parametrize("body", [{"prompt": "abcdefgh", "truncate_prompt_tokens": 3}, {"prompt": [97, 98, 99]}])
def test_a_prompt_is_counted_as_a_completion_would_read_it(scripted, body):
    assert post(scripted, "/tokenize", **body)["count"] == scripted.run(**body)["usage"]["prompt_tokens"] == 3


def test_counting_takes_none_of_the_memory_that_is_kept_for_running_jobs(stack):
    worker, api = stack.worker(wait=False), stack.api(max_redis_fill=0.1)
    worker.wait_ready()
    stack.redis.client.config_set("maxmemory", 5 * stack.redis.client.info("memory")["used_memory"])
    for path in ("/v1/jobs", "/tokenize", "/v1/messages/count_tokens"):
        response = api.http.post(path, json={"messages": MESSAGES})
        assert (path, response.status_code, "store_full" in response.text) == (path, 503, True)
    stack.redis.client.config_set("maxmemory", 0)
    assert post(api, "/tokenize", prompt="abc")["count"] == 3

import openai
import pytest

from tests.api.batches.batching import COMPLETIONS, by_id, codes, jsonl, line, seeded, seeded_texts, texts
from tests.support.processes import wait_until
from tests.support.stack import text_of

SLOW = "[pace:0.05]"
ENDLESS = {"prompt": "[pace:0.2]", "tokens": 5000}


def test_the_openai_package_runs_a_chat_batch(api, batches):
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", _strict_response_validation=True)
    prompts = {"ok": "[say:héllo\u2028there]", "bad": "[fail:2]"}
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions"}
        | {"body": {"model": "scripted", "messages": [{"role": "user", "content": prompt}], "max_tokens": 99}}
        for name, prompt in prompts.items()
    ]
    file = client.files.create(file=("chat.jsonl", jsonl(lines)), purpose="batch")
    made = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", metadata={"run": "é"}
    )
    assert (made.status, made.expires_at - made.created_at) == ("validating", 24 * 3600)
    batches.wait({"id": made.id})

    batch = client.batches.retrieve(made.id)
    assert (batch.status, batch.model, batch.metadata, batch.errors) == ("completed", "scripted", {"run": "é"}, None)
    assert batch.request_counts.model_dump() == {"total": 2, "completed": 1, "failed": 1}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    (output,) = by_id(client.files.content(batch.output_file_id).text).values()
    assert (output["custom_id"], output["error"], output["response"]["status_code"]) == ("ok", None, 200)
    completion = openai.types.chat.ChatCompletion.model_validate(output["response"]["body"])
    assert completion.choices[0].message.content == "héllo\u2028there"
    assert (batch.usage.input_tokens, batch.usage.total_tokens) == (
        completion.usage.prompt_tokens,
        completion.usage.total_tokens,
    )
    (failure,) = by_id(client.files.content(batch.error_file_id).text).values()
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("bad", 500)
    assert failure["error"]["code"] == failure["response"]["body"]["error"]["code"] == "engine_error"
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert client.batches.list(limit=1).data[0].id == batch.id
    assert client.batches.cancel(batch.id).status == "completed"


def test_every_line_is_answered_once_and_leaves_no_job(batches, bulk_stack):
    batch = batches.run(seeded(300))
    assert batch["request_counts"] == {"total": 300, "completed": 300, "failed": 0}
    assert batch["error_file_id"] is None
    answers = by_id(batches.content(batch["output_file_id"]))
    assert texts(answers) == seeded_texts(300)
    keys = [f"tokenspool:job:{answer['response']['request_id']}" for answer in answers.values()]
    assert bulk_stack.redis.client.exists(*keys) == 0


def test_one_custom_id_in_two_batches_gets_two_answers(batches):
    made = [batches.create([line("same", f"[say:{word}]")]) for word in ("one", "two")]
    assert [texts(batches.results(batches.wait(batch))) for batch in made] == [{"same": "one"}, {"same": "two"}]


def test_defaults_fill_in_what_a_line_leaves_out(batches):
    lines = [line("default"), line("null", max_tokens=None), line("own", max_tokens=2)]
    answers = texts(batches.results(batches.run(lines, defaults={"max_tokens": 7, "seed": 0})))
    text = seeded_texts(1, 7)["line-0"]
    assert answers == {"default": text, "null": text, "own": text[:2]}


def test_a_line_that_only_the_worker_can_refuse_fails_alone(batches):
    answers = batches.results(batches.run([line("long", "x" * 9000), line("fine", max_tokens=1)]))
    assert codes(answers) == {"long": "context_length_exceeded", "fine": None}
    assert answers["long"]["response"]["status_code"] == 400


def test_a_running_batch_shows_its_results_so_far_and_cancels(api, batches):
    quick = seeded(3)
    batch = batches.create(quick + [line(f"slow-{n}", SLOW, max_tokens=5000, priority="high") for n in range(200)])
    live = batches.until_completed(batch, 3)
    assert (live["status"], live["output_file_id"], live["request_counts"]["total"]) == ("in_progress", None, 203)
    assert texts(batches.results(batch)) == seeded_texts(3)

    window = batches.jobs(batch)
    assert 8 <= len(window) <= 2 * 8 + 16
    job = api.until(window["slow-0"], lambda job: job["text"])
    assert (job["status"], job["priority"]) == ("running", "batch")
    assert job["id"] not in [listed["id"] for listed in api.http.get("/v1/jobs").json()["data"]]
    assert api.run("[say:not kept waiting]")["text"] == "not kept waiting"

    assert batches.post(batch, "cancel")["status"] == "cancelling"
    ended = batches.wait(batch)
    assert (ended["status"], ended["request_counts"]) == ("cancelled", {"total": 203, "completed": 3, "failed": 200})
    assert texts(by_id(batches.content(ended["output_file_id"]))) == seeded_texts(3)
    assert codes(by_id(batches.content(ended["error_file_id"]))) == {f"slow-{n}": "batch_cancelled" for n in range(200)}
    assert batches.jobs(batch) == {}


def test_a_batch_cancelled_at_once_still_answers_each_line(batches):
    batch = batches.create(seeded(3000, **ENDLESS))
    batches.post(batch, "cancel")
    assert batches.wait(batch)["status"] == "cancelled"
    assert codes(batches.results(batch)) == dict.fromkeys(seeded_texts(3000), "batch_cancelled")


def test_a_reader_of_a_line_sees_it_end(api, batches):
    batch = batches.create(seeded(1, SLOW, tokens=40))
    job = api.get(wait_until(lambda: batches.jobs(batch))["line-0"])
    events = list(api.events(job))
    assert (text_of(events), events[-1].data["status"]) == (seeded_texts(1, 40)["line-0"], "completed")


def test_the_completion_window_ends_a_batch(batches):
    batch = batches.run(seeded(100, **ENDLESS), completion_window="1s")
    assert (batch["status"], batch["request_counts"]["failed"]) == ("expired", 100)
    assert batch["expired_at"] >= batch["expires_at"]
    assert codes(batches.results(batch)) == dict.fromkeys(seeded_texts(100), "batch_expired")


def test_a_retry_runs_only_the_lines_that_failed(api, batches):
    lines = [*seeded(9), line("cancelled", SLOW), line("deleted", SLOW), line("hopeless", "[fail:1]")]
    first = batches.create(lines, defaults={"max_tokens": 60, "seed": 0}, metadata={"a": "b"})
    window = wait_until(lambda: batches.jobs(first))
    assert batches.call("POST", f"/v1/batches/{first['id']}/retry").json()["error"]["code"] == "batch_not_finished"
    api.cancel(window["cancelled"])
    api.http.delete(f"/v1/jobs/{window['deleted']['id']}").raise_for_status()
    assert batches.wait(first)["request_counts"] == {"total": 12, "completed": 9, "failed": 3}

    key = {"Idempotency-Key": first["id"]}
    second = batches.wait(batches.post(first, "retry", headers=key))
    assert batches.post(first, "retry", headers=key)["id"] == second["id"]
    assert (second["retry_of"], second["metadata"]) == (first["id"], {"a": "b"})
    text = seeded_texts(1, 60)["line-0"]
    assert texts(by_id(batches.content(second["output_file_id"]))) == {"cancelled": text, "deleted": text}

    third = batches.wait(batches.post(second, "retry", json={"completion_window": "3d"}))
    assert (codes(batches.results(third)), third["completion_window"]) == ({"hopeless": "engine_error"}, "3d")

    batches.json("DELETE", f"/v1/files/{first['input_file_id']}")
    refused = batches.call("POST", f"/v1/batches/{third['id']}/retry")
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "file_not_found")


def test_a_batch_with_no_failures_has_nothing_to_retry(batches):
    refused = batches.call("POST", f"/v1/batches/{batches.run(seeded(1))['id']}/retry")
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "nothing_to_retry")


def test_an_idempotency_key_gives_the_same_batch(batches):
    body = {"input_file_id": batches.upload(seeded(1))["id"], "endpoint": COMPLETIONS}
    key = {"Idempotency-Key": body["input_file_id"]}
    first, again = (batches.json("POST", "/v1/batches", json=body, headers=key) for _ in range(2))
    assert first["id"] == again["id"]
    assert batches.call("POST", "/v1/batches", json=body | {"defaults": {"n": 2}}, headers=key).status_code == 409


def test_a_late_small_batch_does_not_wait_for_a_large_one(batches):
    large = batches.create(seeded(3000, "[pace:0.01]"))
    batches.until_completed(large, 1)
    assert batches.run(seeded(20, "[pace:0.01]"))["request_counts"]["completed"] == 20
    assert batches.post(large, "cancel")["request_counts"]["completed"] < 2000
    batches.wait(large)


def test_a_batch_outlives_the_deletion_of_its_file(batches, bulk_stack):
    lines = [each | {"padding": "x" * 20_000} for each in seeded(100)]
    batch = batches.create(lines)
    content = "tokenspool:content:" + bulk_stack.redis.client.hget(f"tokenspool:batch:{batch['id']}", "input_content")
    batches.json("DELETE", f"/v1/files/{batch['input_file_id']}")
    assert texts(batches.results(batches.wait(batch))) == seeded_texts(100)
    assert not bulk_stack.redis.client.exists(content)


def test_results_are_refused_once_a_part_is_deleted(batches):
    batch = batches.run([*seeded(1), line("bad", "[fail:1]")])
    batches.json("DELETE", f"/v1/files/{batch['error_file_id']}")
    refused = batches.call("GET", f"/v1/batches/{batch['id']}/results")
    assert refused.status_code == 404
    assert batch["error_file_id"] in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"endpoint": "/v1/images"}, 400, "endpoint"),
        ({"endpoint": None}, 400, "endpoint"),
        ({"completion_window": "soon"}, 400, "completion_window"),
        ({"completion_window": "31d"}, 400, "completion_window"),
        ({"defaults": []}, 400, "defaults"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, 400, "metadata"),
        ({"webhook": "not a URL"}, 400, "webhook"),
        ({"input_file_id": "file-none"}, 404, "input_file_id"),
    ],
)
def test_a_bad_request_names_its_field(batches, change, status, param):
    body = {"input_file_id": batches.upload(seeded(1))["id"], "endpoint": COMPLETIONS}
    response = batches.call("POST", "/v1/batches", json=body | change)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)

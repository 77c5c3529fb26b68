from openai.types import Completion, CreateEmbeddingResponse
from openai.types.responses import Response

from tests.api.batches.batching import COMPLETIONS


def bodies(batches, endpoint, requests, **fields):
    lines = [{"custom_id": str(n), "method": "POST", "url": endpoint, "body": body} for n, body in enumerate(requests)]
    batch = batches.run(lines, endpoint=endpoint, **fields)
    assert batch["request_counts"]["completed"] == len(requests), batch
    return [answer["response"]["body"] for _, answer in sorted(batches.results(batch).items())]


def test_completions(batches):
    (body,) = bodies(batches, COMPLETIONS, [{"prompt": ["[say:a]", "[say:b]"], "stream": True}])
    assert [choice.text for choice in Completion.model_validate(body).choices] == ["a", "b"]


def test_a_chat_line_overrides_a_default_limit_in_either_form(batches):
    chat = {"messages": [{"role": "user", "content": "go"}]}
    requests, defaults = [chat, chat | {"max_tokens": 2}], {"max_completion_tokens": 6}
    answers = bodies(batches, "/v1/chat/completions", requests, defaults=defaults)
    assert [body["usage"]["completion_tokens"] for body in answers] == [6, 2]


def test_responses_which_can_continue_an_earlier_one(api, batches):
    earlier = api.http.post("/v1/responses", json={"input": "[say:remembered]"}).raise_for_status().json()
    requests = [{"input": "[say:fresh]"}, {"input": "again", "previous_response_id": earlier["id"]}]
    answers = bodies(batches, "/v1/responses", requests, defaults={"max_output_tokens": 50})
    assert [Response.model_validate(body).output_text for body in answers] == ["fresh", "remembered"]


def test_embeddings(batches, bulk_stack):
    bulk_stack.worker("counting", engine="tests.api.batches.counting_embedder:load")
    answers = bodies(batches, "/v1/embeddings", [{"input": "a"}, {"input": ["bb", "ccc"]}])
    vectors = [[entry.embedding for entry in CreateEmbeddingResponse.model_validate(body).data] for body in answers]
    assert vectors == [[[1, 97]], [[2, 196], [3, 297]]]


def test_rerank(batches, bulk_stack):
    bulk_stack.worker("ranking", engine="tests.api.batches.counting_reranker:load")
    requests = [{"query": "a"}, {"query": "b", "top_n": 1}]
    answers = bodies(batches, "/v1/rerank", requests, defaults={"documents": ["abbb", "aab"]})
    ranked = [[(each["document"]["text"], each["relevance_score"]) for each in body["results"]] for body in answers]
    assert ranked == [[("aab", 2), ("abbb", 1)], [("abbb", 3)]]

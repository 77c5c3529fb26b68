import pytest

from tests.api.dialects.clients import MODEL, post, say, streamed
from tests.support.scripted_engine import expected_text

ROUTE = "/v1/completions"
# The `openai` package marks the whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_the_route_stops_at_16_tokens_and_a_job_runs_to_its_end(client, scripted):
    prompt = say("x" * 40)
    [choice] = client.completions.create(model=MODEL, prompt=prompt).choices
    assert (choice.text, choice.finish_reason) == ("x" * 16, "length")
    assert scripted.run(prompt, max_tokens=None)["result"]["choices"][0]["text"] == "x" * 40


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        (say("a"), "aa"),
        ([say("a"), say("b")], "aabb"),
        (list(b"[say:a]"), "aa"),
        ([list(b"[say:a]"), list(b"[say:b]")], "aabb"),
    ],
)
def test_each_form_of_a_prompt_gets_its_choices_in_order(client, scripted, prompt, texts):
    choices = client.completions.create(model=MODEL, prompt=prompt, n=2).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(texts))
    pieces = [chunk["choices"][0] for chunk in streamed(scripted, ROUTE, prompt=prompt, n=2)[:-1]]
    assert sorted((piece["index"], piece["text"]) for piece in pieces if piece["text"]) == list(enumerate(texts))
    assert sorted(piece["index"] for piece in pieces if piece["finish_reason"]) == list(range(len(texts)))


def test_echo_scores_a_prompt_without_generating(scripted):
    reply = post(scripted, ROUTE, prompt="aéb", echo=True, logprobs=2, max_tokens=0)
    [choice] = reply["choices"]
    scores = choice["logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == ("aéb", 0)
    assert scores["token_logprobs"] == [None, *(-byte / 256 for byte in "éb".encode())]
    assert (scores["top_logprobs"][0], scores["top_logprobs"][3]) == (None, {"b": -98 / 256, "c": -98 / 256 - 1})
    assert (scores["text_offset"][:2], scores["text_offset"][3]) == ([0, 1], 2)


def test_the_end_token_is_listed_only_with_echo_where_harnesses_count_from_the_end(scripted):
    def tokens(**options):
        return post(scripted, ROUTE, prompt=say("a"), logprobs=1, **options)["choices"][0]["logprobs"]["tokens"]

    assert tokens() == ["a"]
    assert tokens(echo=True) == [*"[say:a]a", "<|end|>"]


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(scripted, echo):
    body = {"prompt": say("aé😀b"), "echo": echo, "logprobs": 1}
    [whole] = post(scripted, ROUTE, **body)["choices"]
    pieces = [chunk["choices"][0] for chunk in streamed(scripted, ROUTE, **body)[:-1]]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for piece in pieces if piece["logprobs"] for value in piece["logprobs"][name]] == values


def test_best_of_returns_the_likeliest_and_counts_them_all(client):
    reply = client.completions.create(model=MODEL, prompt="go", n=2, best_of=5, seed=3, max_tokens=6)
    rivals = sorted((expected_text(3, 6, choice) for choice in range(5)), key=lambda text: sum(text.encode()))
    assert [(choice.text, choice.logprobs) for choice in reply.choices] == [(text, None) for text in rivals[:2]]
    assert reply.usage.completion_tokens == 30

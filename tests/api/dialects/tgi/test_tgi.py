import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from tests.api.dialects.clients import MODEL, post, say, streamed, user
from tests.support.scripted_engine import expected_text
from tokenspool_api.dialects.tgi.body import TgiParameters


@pytest.fixture
def hub(scripted):
    with InferenceClient(base_url=scripted.url, token="unused") as hub:
        yield hub


def test_each_route_has_its_own_shape(hub, scripted):
    assert hub.text_generation(say("Hi")) == "Hi"
    assert post(scripted, "/generate", inputs=say("Hi"), stream=True)["generated_text"] == "Hi"
    assert post(scripted, "/", inputs=say("Hi"), parameters=None)[0]["generated_text"] == "Hi"
    assert streamed(scripted, "/generate_stream", inputs=say("Hi"))[-1]["generated_text"] == "Hi"


def test_the_hub_client_also_chats(hub):
    assert hub.chat_completion(user(say("Hi")), model=MODEL).choices[0].message.content == "Hi"
    assert (
        "".join(
            chunk.choices[0].delta.content or ""
            for chunk in hub.chat_completion(user(say("Hi")), model=MODEL, stream=True)
        )
        == "Hi"
    )


def test_details_list_the_prompt_and_the_answer(hub):
    prompt = say("aé")
    reply = hub.text_generation(prompt, details=True, decoder_input_details=True, top_n_tokens=2)
    details = reply.details
    assert (reply.generated_text, details.finish_reason, details.generated_tokens) == ("aé", "eos_token", 4)
    assert [(token.text, token.special) for token in details.tokens] == [
        ("a", False),
        ("", False),
        ("é", False),
        ("<|end|>", True),
    ]
    assert ("".join(token.text for token in details.prefill), details.prefill[0].logprob) == (prompt, None)
    assert ([len(rivals) for rivals in details.top_tokens], details.seed) == ([2] * 4, None)


@pytest.mark.parametrize(
    ("said", "options", "text", "reason"),
    [
        ("a\n😀\u2028b", {}, "a\n😀\u2028b", "eos_token"),
        ("PQRST", {"stop": ["QRS"]}, "P", "stop_sequence"),
        ("PQR", {"stop": ["QRS"]}, "PQR", "eos_token"),
        ("PQRST", {"max_new_tokens": 2}, "PQ", "length"),
    ],
)
def test_a_stream_has_one_frame_a_token_and_sums_up_in_the_last(hub, said, options, text, reason):
    *earlier, last = frames = list(hub.text_generation(say(said), stream=True, details=True, **options))
    assert "".join(each.token.text for each in frames if not each.token.special) == text
    assert "".join(hub.text_generation(say(said), stream=True, **options)) == text
    assert (last.generated_text, last.details.finish_reason) == (text, reason)
    assert (last.details.generated_tokens, last.details.input_length) == (len(frames), len(say(said).encode()))
    assert all(each.generated_text is None and each.details is None for each in earlier)


def test_a_seed_full_text_and_truncation_are_honoured(hub):
    options = {"do_sample": True, "seed": 7, "max_new_tokens": 5, "return_full_text": True, "details": True}
    reply = hub.text_generation("abcdef", truncate=2, decoder_input_details=True, **options)
    assert (reply.generated_text, reply.details.seed) == ("abcdef" + expected_text(7, 5), 7)
    assert [token.text for token in reply.details.prefill] == ["e", "f"]


def test_best_of_puts_the_likeliest_first(hub):
    reply = hub.text_generation("go", do_sample=True, best_of=3, seed=3, max_new_tokens=6, details=True)
    texts = [reply.generated_text, *(other.generated_text for other in reply.details.best_of_sequences)]
    assert texts == sorted((expected_text(3, 6, choice) for choice in range(3)), key=lambda text: sum(text.encode()))


@pytest.mark.parametrize(
    ("given", "temperature"),
    [
        ({}, 0),
        ({"temperature": 1, "top_p": 1.0, "top_k": 0}, 0),
        ({"do_sample": True}, None),
        ({"temperature": 0.5}, 0.5),
        ({"top_k": 5}, None),
        ({"do_sample": True, "temperature": 0}, 0),
    ],
)
def test_decoding_is_greedy_until_an_option_asks_for_sampling(given, temperature):
    assert TgiParameters.model_validate(given).sampling().temperature == temperature


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"watermark": True}, "watermark"),
        ({"adapter_id": "a"}, "adapter_id"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"best_of": 2}, "best_of"),
        ({"top_p": 2}, "parameters.top_p"),
        ({"grammar": {"type": "regex", "value": "("}}, "parameters.grammar"),
    ],
)
def test_a_refusal_is_a_validation_error(hub, stream, options, words):
    with pytest.raises(ValidationError, match=words):
        hub.text_generation("go", stream=stream, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_prompt_must_fit_the_context(hub, stream):
    assert "".join(hub.text_generation("[say:Yes]", stream=stream, max_new_tokens=9000)) == "Yes"
    with pytest.raises(ValidationError, match="8192"):
        hub.text_generation("a" * 9000, stream=stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_a_generation_error(hub, stream):
    with pytest.raises(GenerationError, match="Scripted failure"):
        list(hub.text_generation("[fail:3]", stream=stream))


@pytest.mark.parametrize("route", ["/", "/generate", "/generate_stream"])
def test_a_broken_body_gets_the_tgi_shape(scripted, route):
    response = scripted.http.post(route, content=b"{")
    assert (response.status_code, response.json()["error_type"]) == (400, "validation")

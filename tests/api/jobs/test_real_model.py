"""The main path, with a real model and the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.stack import SMALL_MODEL, text_of

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_job_the_synchronous_route_and_its_stream_give_one_answer(real):
    options = {"model": SMALL_MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 24}
    streamed_job = text_of(real.events(real.submit(**options)))
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
        whole = client.chat.completions.create(**options)
        *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "Paris" in streamed_job
    assert whole.choices[0].message.content == streamed_job
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == streamed_job
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_seed_gives_one_text_alone_and_among_extreme_neighbours(real):
    seeded = {"prompt": "Once upon a time", "seed": 11, "temperature": 0.9, "max_tokens": 32}
    alone = real.run(**seeded)["text"]
    bodies = [seeded, seeded | {"temperature": 1e-30}, seeded | {"top_p": 1e-30}, seeded | {"seed": 12}]
    with ThreadPoolExecutor(4) as clients:
        jobs = list(clients.map(lambda body: real.run(**body), bodies))
    assert [job["status"] for job in jobs] == ["completed"] * 4
    assert jobs[0]["text"] == alone != jobs[3]["text"]
    assert jobs[1]["text"] == jobs[2]["text"]

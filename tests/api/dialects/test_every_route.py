"""What running as a job gives to each protocol."""

import itertools
import json
import socket

import pytest
from huggingface_hub import InferenceClient

from tests.api.dialects.clients import MODEL, openai_client, user
from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text

SLOW = "[pace:0.05]"
BODIES = {
    "/v1/chat/completions": {"messages": user(SLOW)},
    "/v1/completions": {"prompt": SLOW, "max_tokens": 8000},
    "/v1/responses": {"input": SLOW},
    "/v1/messages": {"messages": user(SLOW), "max_tokens": 8000},
    "/": {"inputs": SLOW},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_client_that_leaves_cancels_its_job(scripted, route, stream):
    label = {"test": f"leaves {route} {stream}"}
    body = json.dumps(BODIES[route] | {"stream": stream, "metadata": label})

    def running():
        jobs = scripted.http.get("/v1/jobs", params={"status": "running"}).json()["data"]
        return next((job for job in jobs if job["metadata"] == label), None)

    with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1:{scripted.port}\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        job = wait_until(running, what="the job runs")
    assert scripted.wait_job(job)["status"] == "cancelled"


def test_each_clients_stream_goes_on_through_a_killed_worker(stack):
    first, api = stack.worker(wait=False), stack.api()
    first.wait_ready()
    prompt, count = SLOW, 8000
    with openai_client(api) as client, InferenceClient(base_url=api.url, token="unused") as hub:
        options = {"model": MODEL, "stream": True, "extra_body": {"seed": 1}}
        chunks = client.chat.completions.create(messages=user(prompt), max_tokens=count, **options)
        events = client.responses.create(input=prompt, max_output_tokens=count, **options)
        streams = [
            (chunk.choices[0].delta.content or "" for chunk in chunks),
            (getattr(event, "delta", "") for event in events),
            hub.text_generation(prompt, stream=True, seed=1, max_new_tokens=count),
        ]
        wait_until(lambda: sum(bool(job["text"]) for job in api.http.get("/v1/jobs").json()["data"]) == 3)
        first.kill()
        length = 20 + max(len(job["text"]) for job in api.http.get("/v1/jobs").json()["data"])
        stack.worker(wait=False)
        texts = ["".join(itertools.islice(filter(None, stream), length)) for stream in streams]
        attempts = [job["attempt"] for job in api.http.get("/v1/jobs").json()["data"]]
    assert texts == [expected_text(1, length)] * 3
    assert attempts == [2] * 3

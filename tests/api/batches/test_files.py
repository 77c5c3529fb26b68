import random
import socket

import openai
import pytest

from tests.api.batches.batching import COMPLETIONS, seeded
from tests.support.processes import wait_until

FORM = {"Content-Type": "multipart/form-data; boundary=b"}
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="in.jsonl"\r\n\r\n'


@pytest.fixture
def client(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", _strict_response_validation=True)


def test_the_openai_package_uploads_downloads_and_deletes(client):
    content = random.Random(0).randbytes(1_000_000)
    file = client.files.create(file=("résumé; 1.jsonl", content), purpose="batch")
    assert (file.filename, file.bytes, file.purpose) == ("résumé; 1.jsonl", len(content), "batch")
    assert file.expires_at - file.created_at == 7 * 24 * 3600
    assert client.files.wait_for_processing(file.id) == file
    download = client.files.content(file.id)
    assert download.content == content
    assert download.response.headers["content-disposition"].endswith("r%C3%A9sum%C3%A9%3B%201.jsonl")
    assert client.files.delete(file.id).deleted
    for gone in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            gone(file.id)


def test_a_listing_pages_both_ways_even_past_deleted_files(client, batches):
    start, *ids = (batches.upload(b"x")["id"] for _ in range(6))
    assert [file.id for file in client.files.list(limit=5).data] == ids[::-1]
    assert client.files.list(purpose="batch_output", order="asc", after=start).data == []
    assert [client.files.delete(file.id).id for file in client.files.list(order="asc", after=start, limit=2)] == ids
    assert client.files.list(limit=1).data[0].id == start


def test_a_file_expires_when_its_owner_asks(client, batches):
    file = client.files.create(file=b"x", purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    assert file.expires_at - file.created_at == 1
    wait_until(lambda: batches.call("GET", f"/v1/files/{file.id}").status_code == 404)
    assert file.id not in [listed.id for listed in client.files.list()]


def test_an_output_file_expires_when_asked_and_is_no_input(batches):
    batch = batches.run(seeded(1), output_expires_after={"anchor": "created_at", "seconds": 3600})
    output = batches.json("GET", f"/v1/files/{batch['output_file_id']}")
    assert output["expires_at"] - output["created_at"] == 3600
    refused = batches.call("POST", "/v1/batches", json={"input_file_id": output["id"], "endpoint": COMPLETIONS})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input_file_id")


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"json": {}}, "multipart/form-data"),
        ({"files": {"file": b"x"}}, "purpose"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, "'batch'"),
        ({"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "soon"}}, "expires_after"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch"}}, "file is required"),
        ({"files": {"other": b"x" * 100_000}}, "the field `file`"),
        ({"files": {"file": b""}, "data": {"purpose": "batch"}}, "empty"),
        ({"files": {"file": (None, b"in.jsonl")}}, "file=@PATH"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "more than one"),
        ({"headers": FORM, "content": FILE_PART + b"cut off"}, "cut off"),
        ({"headers": FORM, "content": b"--b\r\n\0\0"}, "not valid"),
    ],
)
def test_a_bad_form_names_the_cause(batches, request_, words):
    response = batches.call("POST", "/v1/files", **request_)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_an_abandoned_upload_has_an_expiry_and_is_removed(api, bulk_stack):
    redis = bulk_stack.redis.client
    before = set(redis.keys("tokenspool:content:*"))
    head = f"POST /v1/files HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {FORM['Content-Type']}\r\n"
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(f"{head}Content-Length: 9000000\r\n\r\n".encode() + FILE_PART + b"x" * 600_000)
        (partial,) = wait_until(lambda: set(redis.keys("tokenspool:content:*")) - before)
        assert 0 < redis.ttl(partial) <= 600
    wait_until(lambda: not redis.exists(partial))

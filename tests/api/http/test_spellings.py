"""The other ways in which clients spell a URL, a key, a model's name and a body."""

import gzip
import json
import zlib

import httpx
import pytest

from tests.api.batches.batching import Batches, jsonl, line, texts
from tests.support.fleet import ADMIN_KEY, admin, bearer, ok, refusal
from tests.support.stack import Stack

LIMIT = 100_000
GZIP = {"Content-Encoding": "gzip"}
SAYS_HI = json.dumps({"model": "scripted", "prompt": "[say:hi]"}).encode()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """An API that needs a key, and knows models that no worker serves."""
    with Stack(tmp_path_factory.mktemp("spellings")) as stack:
        worker = stack.worker(wait=False)
        models = ["Org/Model-7B", "tagged:latest", "twin", "Twin"]
        api = stack.api(admin_key=ADMIN_KEY, models=models, max_body_bytes=LIMIT, max_file_bytes=LIMIT)
        api.key = ok(admin(api, "POST", "/keys", {"owner": "team"}))["key"]
        api.http.headers.update(bearer(api.key))
        worker.wait_ready()
        yield api


def said(response):
    return ok(response)["choices"][0]["text"]


@pytest.mark.parametrize("base", ["", "/v1", "/v1/v1", "/v1/"])
def test_a_base_url_works_with_any_number_of_v1(api, base):
    assert said(api.http.post(f"{base}/completions", content=SAYS_HI)) == "hi"
    assert ok(api.http.get(f"{base}/models/scripted"))["id"] == "scripted"
    assert ok(api.http.post(f"{base}/tokenize", content=SAYS_HI))["count"] == 8
    assert ok(api.http.post(f"{base}/generate", json={"model": "scripted", "inputs": "[say:hi]"}))["generated_text"]
    assert refusal(api.http.get(f"{base}/jobs", headers=bearer("wrong"))) == (401, "invalid_api_key")


@pytest.mark.parametrize("path", ["/v1/admin/keys", "/v1/metrics", "/workers"])
def test_an_operators_route_has_one_path(api, path):
    assert refusal(api.http.get(path, headers=bearer(ADMIN_KEY))) == (404, "not_found")


def test_any_other_base_url_is_told_the_right_one(api):
    response = api.http.post("/api/v1/chat/completions", content=SAYS_HI)
    assert refusal(response) == (404, "not_found")
    assert f"{api.url}/v1 " in response.json()["error"]["message"]


@pytest.mark.parametrize("header", ["x-api-key", "api-key"])
def test_a_key_may_come_in_another_header(api, header):
    job = api.submit(model="scripted")
    with httpx.Client(base_url=api.url, trust_env=False) as client:
        assert ok(client.get(f"/v1/jobs/{job['id']}", headers={header: api.key}))["id"] == job["id"]
        assert refusal(client.get("/v1/jobs", headers={header: "wrong"})) == (401, "invalid_api_key")
        assert ok(client.get("/admin/keys", headers={header: ADMIN_KEY}))["data"]


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("org/model-7b", "Org/Model-7B"),
        ("Org/Model-7B:latest", "Org/Model-7B"),
        ("TAGGED", "tagged:latest"),
        ("Twin", "Twin"),
    ],
)
def test_a_name_means_the_one_model_that_matches(api, asked, meant):
    assert api.cancel(api.submit(model=asked))["model"] == meant
    assert ok(api.http.get(f"/v1/models/{asked}"))["id"] == meant


@pytest.mark.parametrize("asked", ["TWIN", "twin:latest", "scripted:7b"])
def test_a_name_that_matches_several_or_none_is_unknown(api, asked):
    assert refusal(api.http.post("/v1/jobs", json={"model": asked, "prompt": "a"})) == (404, "model_not_found")


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("gzip", gzip.compress(SAYS_HI)),
        ("GZIP", gzip.compress(SAYS_HI[:9]) + gzip.compress(SAYS_HI[9:])),
        ("gzip", gzip.compress(SAYS_HI.ljust(LIMIT))),
        ("deflate", zlib.compress(SAYS_HI)),
        ("utf-8", SAYS_HI),
    ],
    ids=["gzip", "members", "at the limit", "deflate", "no compression"],
)
def test_a_compressed_body_is_inflated(api, encoding, content):
    bytewise = iter([content[start : start + 1] for start in range(len(content))])
    for sent in (content, bytewise):
        assert said(api.http.post("/v1/completions", content=sent, headers={"Content-Encoding": encoding})) == "hi"


@pytest.mark.parametrize(
    ("encoding", "content", "refused"),
    [
        ("gzip", gzip.compress(SAYS_HI.ljust(LIMIT + 1)), (413, "body_too_large")),
        ("gzip", gzip.compress(SAYS_HI.ljust(200 * LIMIT)), (413, "body_too_large")),
        ("gzip", gzip.compress(SAYS_HI)[:-6], (400, "invalid_encoding")),
        ("gzip", SAYS_HI, (400, "invalid_encoding")),
        ("zstd", SAYS_HI, (415, "unsupported_encoding")),
    ],
    ids=["just past the limit", "far past it", "cut off", "not gzip", "zstd"],
)
def test_a_bad_compressed_body_is_refused(api, encoding, content, refused):
    assert refusal(api.http.post("/v1/jobs", content=content, headers={"Content-Encoding": encoding})) == refused


def test_an_upload_may_be_compressed_too(api):
    def upload(content):
        form = api.http.build_request("POST", "/v1/files", data={"purpose": "batch"}, files={"file": ("in", content)})
        headers = GZIP | {"Content-Type": form.headers["Content-Type"]}
        return api.http.post("/v1/files", content=gzip.compress(form.read()), headers=headers)

    content = jsonl([line("a")])
    assert Batches(api).content(ok(upload(content))["id"]) == content
    assert refusal(upload(b"\n" * (LIMIT + 1))) == (413, "file_too_large")


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"a\ud83d", "a\ufffd"),
        (rb"\uDE00b\ud83d\ud83d\ude00\ud83d\n", "\ufffdb\ufffd😀\ufffd\n"),
        (rb"\\ud83d\\\ud83d", "\\ud83d\\\ufffd"),
        (rb"\ud83d\u0041", "\ufffdA"),
        ("é\ud83d".encode(errors="surrogatepass"), "é\ufffd"),
    ],
)
def test_a_lone_surrogate_becomes_the_replacement_character(api, written, read):
    assert (
        said(api.http.post("/v1/completions", content=SAYS_HI.replace(b"hi", written)[:-1] + b',"max_tokens":50}'))
        == read
    )


def test_a_batchs_lines_may_be_spelt_in_these_ways(api):
    lines = [
        line("cut", "[say:a\ud83d]", model="scripted"),
        line("name", "[say:b]", model="Scripted:latest"),
        line("url", "[say:c]", model="scripted") | {"url": "/v1/v1/completions"},
    ]
    batches = Batches(api)
    batch = batches.run("\n".join(map(json.dumps, lines)).encode())
    assert texts(batches.results(batch)) == {"cut": "a\ufffd", "name": "b", "url": "c"}


def test_a_number_as_the_priority_is_lowered_to_the_owners_limit(api):
    def priorities():
        return [api.cancel(api.submit(model="twin", priority=number))["priority"] for number in (-3, 0, 5)]

    assert priorities() == ["high", "normal", "batch"]
    ok(admin(api, "PATCH", "/owners/team", {"max_priority": "normal"}))
    assert priorities() == ["normal", "normal", "batch"]

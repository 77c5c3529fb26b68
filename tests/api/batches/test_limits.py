"""Owners, limits and expiry, on an API with small limits and no worker."""

import pytest

from tests.api.batches.batching import COMPLETIONS, Batches, line, seeded
from tests.support.processes import wait_until
from tests.support.stack import Stack

DAY = 24 * 3600
KEYS = {"ann": "ann-" + "a" * 32, "bob": "bob-" + "b" * 32, "admin": "admin-" + "c" * 32}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    limits = {"max_file_bytes": 300_000, "max_batch_lines": 5, "max_body_bytes": 2000, "max_active_batches": 2}
    with Stack(tmp_path_factory.mktemp("limits")) as stack:
        access = {"api_keys": f"{KEYS['ann']},{KEYS['bob']}", "admin_key": KEYS["admin"]}
        api = stack.api(models="idle", **limits, **access)
        yield stack, *(Batches(api, key) for key in KEYS.values())


def test_files_batches_keys_and_secrets_belong_to_their_owner(small):
    _, ann, bob, admin = small
    body = {"input_file_id": ann.upload(seeded(1))["id"], "endpoint": COMPLETIONS}
    key = {"Idempotency-Key": "shared"}
    batch = ann.json("POST", "/v1/batches", json=body, headers=key)
    file_path, batch_path = f"/v1/files/{body['input_file_id']}", f"/v1/batches/{batch['id']}"
    reads = [file_path, f"{file_path}/content", batch_path, f"{batch_path}/results", f"{batch_path}/jobs"]
    writes = [("DELETE", file_path), ("POST", f"{batch_path}/cancel"), ("POST", f"{batch_path}/retry")]
    assert {bob.call(*call).status_code for call in [*(("GET", path) for path in reads), *writes]} == {404}
    assert bob.call("POST", "/v1/batches", json=body, headers=key).status_code == 404
    assert bob.json("GET", "/v1/files")["data"] == bob.json("GET", "/v1/batches")["data"] == []
    assert {who.call("GET", path).status_code for path in reads for who in (ann, admin)} == {200}
    assert admin.json("GET", "/v1/batches")["first_id"] == batch["id"]
    assert len({who.json("GET", "/v1/webhooks/secret")["secret"] for who in (ann, ann, bob, admin)}) == 3
    assert ann.wait(admin.post(batch, "cancel"))["status"] == "cancelled"


def test_a_file_past_the_limit_gets_413_and_leaves_nothing(small):
    stack, ann, *_ = small
    assert ann.upload(b"x" * 300_000)["bytes"] == 300_000
    before = set(stack.redis.client.keys("tokenspool:content:*"))
    for size in (300_001, 1_000_000):
        response = ann.call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": b"x" * size})
        assert response.status_code == 413
        assert "300000" in response.json()["error"]["message"]
    wait_until(lambda: set(stack.redis.client.keys("tokenspool:content:*")) == before)


@pytest.mark.parametrize(
    ("lines", "number", "words"),
    [(seeded(6), 6, "limit of 5 lines"), ([line("a"), line("b", "x" * 3000)], 2, "limit of 2000 bytes")],
)
def test_a_batch_past_a_limit_fails_and_names_it(small, lines, number, words):
    (error,) = small[1].run(lines)["errors"]["data"]
    assert error["line"] == number
    assert words in error["message"]


def test_an_owner_has_only_so_many_unfinished_batches(small):
    ann = small[1]
    made = [ann.create(seeded(5)) for _ in range(2)]
    body = {"input_file_id": made[0]["input_file_id"], "endpoint": COMPLETIONS}
    refused = ann.call("POST", "/v1/batches", json=body)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "30")
    for batch in made:
        ann.wait(ann.post(batch, "cancel"))
    ann.wait(ann.post(ann.json("POST", "/v1/batches", json=body), "cancel"))


def test_a_nearly_full_redis_takes_no_upload_and_no_batch(small):
    stack, ann, *_ = small
    redis, file = stack.redis.client, ann.upload(seeded(1))
    redis.set("ballast", "x" * 20_000_000)
    redis.config_set("maxmemory", int(redis.info("memory")["used_memory"] / 0.9))
    try:
        upload = ann.call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": b"x"})
        batch = ann.call("POST", "/v1/batches", json={"input_file_id": file["id"], "endpoint": COMPLETIONS})
        assert {(each.status_code, each.json()["error"]["code"]) for each in (upload, batch)} == {(503, "store_full")}
        assert ann.json("DELETE", f"/v1/files/{file['id']}")["deleted"]
    finally:
        redis.config_set("maxmemory", 0)


def test_every_key_of_a_finished_batch_expires_with_it(small):
    stack, ann, *_ = small
    for lines in (seeded(5), [line("twice"), line("twice")]):
        body = {"input_file_id": ann.upload(lines)["id"], "endpoint": COMPLETIONS}
        batch = ann.json("POST", "/v1/batches", json=body, headers={"Idempotency-Key": body["input_file_id"]})
        ann.until(batch, lambda now: now["status"] != "validating")
        ann.wait(ann.post(batch, "cancel"))
    redis, week = stack.redis.client, 7 * DAY
    assert redis.keys("tokenspool:job*") == redis.keys("tokenspool:outbox*") == []
    for kind in ("file", "content", "batch"):
        names = redis.keys(f"tokenspool:{kind}*")
        assert names
        for name in names:
            assert week - 600 < redis.ttl(name) <= week + 1 + (DAY if "-index:" in name else 0), name

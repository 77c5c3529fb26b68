"""Passwords, TLS, Sentinel and replicas, against real servers."""

from contextlib import suppress

import pytest
import redis
import trustme

from tests.support.processes import Process, RedisServer, free_port, wait_until
from tests.support.watched_job import WatchedJob

PASSWORD = "p@ss/w:rd#%"
QUOTED = "p%40ss%2Fw%3Ard%23%25"
QUICK_SYNC = ("--repl-diskless-sync-delay", 0)


class Certificates:
    def __init__(self, folder):
        authority = trustme.CA()
        self.ca_file, server = folder / "ca.pem", folder / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
        self.options = ["--tls-cert-file", server, "--tls-key-file", server, "--tls-ca-cert-file", self.ca_file]
        self.options += ["--tls-auth-clients", "no"]


@pytest.fixture
def certificates(tmp_path):
    return Certificates(tmp_path)


def wait_in_sync(replica):
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up", what="the replica is in sync")


def assert_cannot_start(process, words):
    assert process.wait() != 0
    assert words in process.log
    assert "Traceback" not in process.log


def test_a_password_works_in_the_url_or_beside_it_and_a_wrong_one_stops_the_start(stack, start):
    stack.redis.client.config_set("requirepass", PASSWORD)
    wrong = stack.api(redis_password="not-the-password", wait=False)
    url = f"redis://:{QUOTED}@127.0.0.1:{stack.redis.port}/2"
    api, worker = start({"redis_url": url.replace(f":{QUOTED}@", ""), "redis_password": PASSWORD}, redis_url=url)

    assert api.run()["status"] == "completed"
    assert_cannot_start(wrong, "redis_password")
    assert not any(secret in api.log + worker.log + wrong.log for secret in (PASSWORD, QUOTED, "not-the-password"))


def test_a_named_user_works_over_a_unix_socket(stack, start, tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "r"
    server = stack.adopt(RedisServer(stack.folder / "unix", "--unixsocket", path))
    server.client.execute_command("ACL", "SETUSER", "spool", "on", f">{PASSWORD}", "~*", "&*", "+@all")
    server.client.execute_command("ACL", "SETUSER", "default", "off")
    api, _ = start({}, redis_url=f"unix://spool:{QUOTED}@{path}?db=1")
    assert api.run()["status"] == "completed"


def test_tls_works_and_an_untrusted_certificate_stops_the_start(stack, start, certificates):
    port = free_port()
    stack.adopt(RedisServer(stack.folder / "tls", "--tls-port", port, *certificates.options))
    url = f"rediss://127.0.0.1:{port}/0"
    untrusting = stack.api(redis_url=url, wait=False)
    mistyped = stack.api(redis_url=url, redis_ca_file="missing.pem", wait=False)
    api, _ = start({}, redis_url=url, redis_ca_file=certificates.ca_file)

    WatchedJob(api, max_tokens=5).assert_whole()
    assert_cannot_start(untrusting, "not trusted")
    assert_cannot_start(mistyped, "missing.pem")


def test_with_wait_replicas_a_job_is_accepted_only_once_a_replica_holds_it(stack):
    stack.redis.client.config_set("repl-diskless-sync-delay", 0)
    api = stack.api(wait_replicas=1, models=["scripted"])
    refusal = api.http.post("/v1/jobs", json={"prompt": "go"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "not_replicated")
    assert api.http.get("/v1/jobs").json()["data"] == []

    replica = stack.adopt(RedisServer(stack.folder / "replica", "--replicaof", "127.0.0.1", stack.redis.port))
    wait_in_sync(replica)
    wait_until(lambda: api.http.post("/v1/jobs", json={"prompt": "go"}).status_code == 202)
    assert all(replica.client.exists(f"tokenspool:job:{api.submit()['id']}") for _ in range(20))


def test_a_primary_that_is_demoted_for_a_while_stops_nothing(stack, start):
    api, _ = start({})
    watched = WatchedJob(api).wait_tokens()
    successor = stack.adopt(RedisServer(stack.folder / "successor", "--repl-diskless-sync-delay", 600))
    stack.redis.client.replicaof("127.0.0.1", successor.port)
    assert api.http.post("/v1/jobs", json={"prompt": "go"}).status_code == 503
    stack.redis.client.replicaof("no", "one")

    watched.assert_whole()
    assert api.wait_ready().run()["status"] == "completed"


def start_sentinel(stack, primary_port, certificates):
    """Gives its port, once it could fail over."""
    port, config = free_port(), stack.folder / "sentinel.conf"
    config.write_text(
        f"sentinel monitor spool 127.0.0.1 {primary_port} 1\n"
        "sentinel auth-pass spool secret\n"
        "sentinel down-after-milliseconds spool 2000\n"
        "sentinel failover-timeout spool 5000\n"
        "requirepass watchword\n"
    )
    command = [stack.redis.command[0], config, "--sentinel", "--bind", "127.0.0.1", "--port", 0, "--tls-port", port]
    stack.adopt(Process([*command, "--tls-replication", "yes", *certificates.options], stack.folder / "sentinel.log"))
    client = redis.Redis("127.0.0.1", port, password="watchword", ssl=True, ssl_ca_certs=certificates.ca_file)

    def knows_the_replica():
        with suppress(redis.ConnectionError):
            return [replica for replica in client.sentinel_slaves("spool") if replica["master-link-status"] == "ok"]

    with client:
        wait_until(knows_the_replica, interval=0.2)
    return port


def test_a_sentinel_failover_with_tls_and_passwords_loses_nothing(stack, start, certificates):
    def server(name, tls_port, *options):
        shared = ["--tls-port", tls_port, "--tls-replication", "yes", "--masterauth", "secret", *QUICK_SYNC]
        return stack.adopt(
            RedisServer(stack.folder / name, *shared, *certificates.options, *options, password="secret")
        )

    primary_port = free_port()
    primary = server("primary", primary_port)
    replica = server("replica", free_port(), "--replicaof", "127.0.0.1", primary_port)
    wait_in_sync(replica)
    sentinel_port = start_sentinel(stack, primary_port, certificates)
    # The first sentinel in the URL is down.
    stack.redis.kill()
    api, worker = start(
        {"slots": 1},
        api={"wait_replicas": 1},
        redis_url=f"sentinel://:secret@127.0.0.1:{stack.redis.port},127.0.0.1:{sentinel_port}/0",
        sentinel_master="spool",
        sentinel_password="watchword",
        sentinel_tls=True,
        redis_ca_file=certificates.ca_file,
    )
    # Tokens are far apart, so that the replica holds the last one when the primary dies.
    watched = WatchedJob(api, "[pace:2]", max_tokens=3).wait_tokens(1)
    queued = [api.submit() for _ in range(3)]
    primary.kill()

    watched.assert_whole()
    assert [api.wait_job(job)["status"] for job in queued] == ["completed"] * 3
    assert replica.client.info("replication")["role"] == "master"
    assert worker.alive

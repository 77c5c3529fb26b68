from contextlib import suppress

import httpx
import pytest

from tests.cli.running import run
from tests.support.processes import Process, free_port, tokenspool
from tokenspool.commands.servers import flower_login
from tokenspool_shared.settings.flower import FlowerSettings


@pytest.mark.parametrize(
    ("settings", "login"),
    [
        ({"admin_key": "key"}, None),
        ({"flower_host": "0.0.0.0", "admin_key": "key"}, "admin:key"),
        ({"flower_host": "::", "admin_key": "key", "flower_login": "me:pass:word"}, "me:pass:word"),
    ],
)
def test_only_loopback_goes_without_a_login(settings, login):
    assert flower_login(FlowerSettings(**settings)) == login


def test_beyond_loopback_it_does_not_start_without_a_login():
    assert "Flower needs a login to listen on 0.0.0.0" in run("flower", "--host", "0.0.0.0", status=2).err


def test_the_login_is_asked_for(stack, tmp_path):
    port = free_port()
    command = tokenspool("flower", "--port", port, "--redis-url", stack.redis.url)
    flower = stack.adopt(Process(command, tmp_path / "flower.log", {"TOKENSPOOL_FLOWER_LOGIN": "me:pass,word"}))

    def status(**options):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/tasks", trust_env=False, **options).status_code

    assert flower.wait_for(status, "Flower answers") == 401
    assert (status(auth=("me", "wrong")), status(auth=("me", "pass,word"))) == (401, 200)
    assert flower.terminate() == 0

import httpx
import pytest
from pydantic import ValidationError

from tests.support.fleet import ADMIN, ADMIN_KEY, bearer, post_job, refusal
from tests.support.stack import Stack
from tokenspool_api.app import create_app
from tokenspool_shared.settings.access import AccessSettings
from tokenspool_shared.settings.api import ApiSettings

LISTED = "https://app.example"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("origins")) as stack:
        yield stack.api(admin_key=ADMIN_KEY, models="m", allowed_origins=f"{LISTED}:443/", allowed_hosts="llm.example")


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1", f"{LISTED}.other.example"])
def test_a_foreign_origin_is_refused_before_any_job_is_made(api, origin):
    before = api.http.get("/v1/jobs").json()
    for response in (post_job(api, {"Origin": origin}), api.http.options("/v1/jobs", headers={"Origin": origin})):
        assert refusal(response) == (403, "origin_not_allowed")
        assert "Access-Control-Allow-Origin" not in response.headers
    assert api.http.get("/v1/jobs").json() == before


def test_the_apis_own_pages_may_call_it_even_behind_a_proxy(api):
    assert post_job(api, {"Origin": api.url}).status_code == 202
    assert post_job(api, {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}).status_code == 202


def test_a_listed_origin_gets_its_preflight_and_can_read_replies_and_errors(api):
    asked = {"Origin": LISTED, "Access-Control-Request-Method": "PATCH", "Access-Control-Request-Headers": "prefer"}
    preflight = api.http.options("/admin/keys", headers=asked)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (204, "prefer")
    accepted, refused = post_job(api, {"Origin": LISTED}), api.http.get("/admin/keys", headers={"Origin": LISTED})
    assert (accepted.status_code, refused.status_code) == (202, 401)
    for response in (preflight, accepted, refused):
        assert response.headers["Access-Control-Allow-Origin"] == LISTED
    assert "X-Job-Id" in accepted.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("host", ["other.example", "127.0.0.1.other.example:80", "localhost.other.example"])
def test_a_keyless_loopback_api_refuses_a_foreign_host(api, host):
    for path in ("/", "/v1/jobs"):
        response = api.http.get(path, headers={"Host": host, "Origin": f"http://{host}"})
        assert refusal(response) == (403, "host_not_allowed")
    assert api.http.get("/v1/jobs", headers={"Host": host} | ADMIN).status_code == 200


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000", "127.0.0.2", "llm.example:443"])
def test_local_and_listed_hosts_are_served(api, host):
    assert api.http.get("/v1/jobs", headers={"Host": host}).status_code == 200


async def test_listing_hosts_turns_the_check_on_beyond_loopback(stack):
    settings = ApiSettings(host="0.0.0.0", no_auth=True, allowed_hosts="api", redis_url=stack.redis.url)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app := create_app(settings))) as http:
        assert (await http.get("http://api/v1/jobs")).status_code == 200
        assert refusal(await http.get("http://other.example/v1/jobs")) == (403, "host_not_allowed")
    await app.state.database.close()


def test_an_api_with_keys_answers_to_any_host(stack):
    api = stack.api(api_keys="k")
    assert api.http.get("/v1/jobs", headers={"Host": "other.example"} | bearer("k")).status_code == 200


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/page", "https://*.example"])
def test_a_listed_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(ValidationError, match="is no origin"):
        AccessSettings(allowed_origins=origin)

import pytest

from tests.support.fleet import ADMIN_KEY, admin, ok, refusal, workers
from tests.support.stack import Stack

CONFIG = "/models/org/model/config"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("config")) as stack:
        worker = stack.worker("org/model", slots=4, wait=False)
        api = stack.api(admin_key=ADMIN_KEY)
        worker.wait_ready()
        yield api


@pytest.fixture
def api(served):
    yield served
    ok(admin(served, "DELETE", CONFIG))


def test_defaults_hold_from_the_next_job_and_yield_to_the_request(api):
    config = ok(admin(api, "PATCH", CONFIG, {"defaults": {"max_tokens": 3, "logit_bias": {"65": 1}}}))
    assert config["reload_required"] is False
    chat = {"messages": [{"role": "user", "content": "[say:abcdefgh]"}]}
    assert (api.run(**chat)["text"], api.run(**chat, max_tokens=5)["text"]) == ("abc", "abcde")
    assert ok(admin(api, "DELETE", CONFIG))["defaults"] == {}
    assert api.run(**chat)["text"] == "abcdefgh"


def test_a_change_merges_and_null_removes(api):
    ok(admin(api, "PATCH", CONFIG, {"defaults": {"temperature": 0, "top_k": 5}, "load": {"context": 64}}))
    ok(admin(api, "PATCH", CONFIG, {"top_k": None, "top_p": 0.5, "slots": 2}))
    config = ok(admin(api, "GET", CONFIG))
    assert (config["defaults"], config["load"]) == ({"temperature": 0, "top_p": 0.5}, {"context": 64, "slots": 2})
    assert ok(admin(api, "PATCH", CONFIG, {"load": None}))["load"] == {}


def test_reload_required_says_whether_a_reload_would_change_anything(api):
    assert ok(admin(api, "PATCH", CONFIG, {"load": {"slots": 4}}))["reload_required"] is False
    assert ok(admin(api, "PATCH", CONFIG, {"load": {"slots": 2}}))["reload_required"] is True
    ok(admin(api, "POST", "/models/org/model/reload"))
    assert (workers(api)["worker-0"]["slots"], ok(admin(api, "GET", CONFIG))["reload_required"]) == (2, False)
    assert ok(admin(api, "DELETE", CONFIG))["reload_required"] is True
    ok(admin(api, "POST", "/models/org/model/reload"))
    assert (workers(api)["worker-0"]["slots"], ok(admin(api, "GET", CONFIG))["reload_required"]) == (4, False)


@pytest.mark.parametrize("name", ["trust_remote_code", "llama_server", "engine", "engine_option", "chat_template"])
def test_code_and_programs_can_never_be_set_over_http(api, name):
    for method, path, body in (
        ("PATCH", CONFIG, {name: "x"}),
        ("PATCH", CONFIG, {"load": {name: "x"}}),
        ("POST", "/workers/worker-0/load", {"model": "other", name: "x"}),
    ):
        response = admin(api, method, path, body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"defaults": {"temprature": 1}}, "Did you mean temperature?"),
        ({"defaults": {"temperature": "hot"}}, "defaults.temperature"),
        ({"defaults": {"max_tokens": 0}}, "defaults.max_tokens"),
        ({"defaults": {"logit_bias": {"999": 1}}}, "0 to 256"),
        ({"defaults": {"engine_sampling": {"mirostat": 1}}}, "cannot honour 'mirostat'"),
        ({"defaults": []}, "give an object"),
        ({"top_k": 3, "load": {"slots": 0}}, "load.slots"),
        ({"load": {"slots": True}}, "load.slots"),
        ({"load": {"dtype": "int3"}}, "load.dtype"),
        ({"load": {"revision": "a\nb"}}, "load.revision"),
    ],
)
def test_a_bad_change_names_its_fault_and_stores_nothing(api, body, said):
    response = admin(api, "PATCH", CONFIG, body)
    assert response.status_code == 400
    assert said in response.json()["error"]["message"]
    config = ok(admin(api, "GET", CONFIG))
    assert config["defaults"] == config["load"] == {}


def test_an_unknown_model_or_worker_is_told_the_known_ones(api):
    for method, path in (("GET", "/config"), ("DELETE", "/config"), ("POST", "/reload"), ("DELETE", "")):
        response = admin(api, method, f"/models/other{path}")
        assert (refusal(response), "org/model" in response.text) == ((404, "model_not_found"), True)
    response = admin(api, "POST", "/workers/other/drain")
    assert (refusal(response), "worker-0" in response.text) == ((404, "worker_not_found"), True)

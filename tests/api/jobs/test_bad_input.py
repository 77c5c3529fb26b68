"""Bad submissions get an error that names the cause, and harm nobody else."""

from tests.support.scripted_engine import expected_text


def test_an_unknown_model_is_404_with_the_known_ones(scripted):
    response = scripted.http.post("/v1/jobs", json={"prompt": "a", "model": "other"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "scripted" in response.json()["error"]["message"]


def test_a_model_must_be_named_only_where_there_are_several_and_no_default(stack):
    undecided, decided = stack.api(models="a,b"), stack.api(models="a,b", default_model="b")
    assert undecided.http.post("/v1/jobs", json={"prompt": "a"}).json()["error"]["param"] == "model"
    assert decided.submit()["model"] == "b"


def test_bad_jobs_fail_alone(scripted):
    good = scripted.submit("[pace:0.01]", seed=5, max_tokens=50)
    too_long, broken = scripted.run("x" * 9000), scripted.run("[fail:3]")
    assert (too_long["status"], too_long["error"]["code"]) == ("failed", "context_length_exceeded")
    assert "8192" in too_long["error"]["message"]
    assert (broken["status"], broken["error"]["code"], len(broken["text"])) == ("failed", "engine_error", 3)
    assert scripted.wait_job(good)["text"] == expected_text(5, 50)

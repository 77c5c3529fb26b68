import signal

from tests.support.stack import parse_events
from tests.support.watched_job import WatchedJob


def test_a_reader_of_a_killed_api_misses_nothing_at_another(stack, start):
    second = stack.api(wait=False)
    first, _ = start({})
    second.wait_ready()
    watched = WatchedJob(first).wait_tokens()
    first.kill()
    assert watched.ending().type == "token"

    watched.read_from(second)
    watched.assert_whole()


def test_sigterm_lets_job_streams_go_and_finishes_synchronous_answers(stack, start):
    second = stack.api(wait=False)
    first, _ = start({}, api={"grace_period": 100})
    second.wait_ready()
    watched = WatchedJob(first, max_tokens=250).wait_tokens()
    body = {"messages": [{"role": "user", "content": "[pace:0.02]"}], "max_tokens": 60, "stream": True}
    with first.http.stream("POST", "/v1/chat/completions", json=body) as response:
        first.signal(signal.SIGTERM)
        assert list(parse_events(response.iter_lines()))[-1].data == "[DONE]"

    assert first.wait() == 0
    assert watched.ending().type == "token"
    assert not watched.cut_off
    watched.read_from(second)
    watched.assert_whole()


def test_an_answer_that_outlasts_the_grace_period_ends_with_an_error_and_is_cancelled(stack, start):
    api, _ = start({}, api={"grace_period": 4})
    body = {"messages": [{"role": "user", "content": "[pace:0.1]"}], "max_tokens": 5000, "stream": True}
    with api.http.stream("POST", "/v1/chat/completions", json=body) as response:
        api.signal(signal.SIGTERM)
        errors = [event.data["error"] for event in parse_events(response.iter_lines()) if "error" in event.data]

    assert [error["code"] for error in errors] == ["server_stopping"]
    assert api.wait() == 0
    assert stack.redis.client.hget(f"tokenspool:job:{response.headers['x-job-id']}", "status") == "cancelled"

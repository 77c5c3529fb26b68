"""Each engine in a real worker, reached over HTTP, and killed in mid-answer."""

import psutil
import pytest

from tests.conformance.children import has_ended
from tests.conformance.setups import ENGINES, setting_values
from tests.support.processes import wait_until
from tests.support.stack import text_of

# Tokens and choices: enough that each engine is still at work when its worker is killed.
WORK = {"transformers": (900, 2), "vllm": (500, 2), "exllamav2": (300, 2), "llama_server": (900, 12)}
# Held to the tokens a to z, a text tells which tokens made it. No two letters of the prompt make a token.
LETTERS = range(67, 93)
PROMPT = "gobyjp"


def letter_ids(text):
    return [LETTERS[ord(letter) - ord("a")] for letter in text]


@pytest.mark.parametrize("name", ENGINES)
def test_a_job_outlives_its_killed_worker_which_leaves_no_process_behind(name, stack, tiny, stock):
    settings = setting_values(name, tiny, served_name="tiny")
    workers = {worker.name: worker for worker in (stack.worker(wait=False, **settings) for _ in range(2))}
    api = stack.api()
    for worker in workers.values():
        worker.wait_ready()
    children = {worker.name: psutil.Process(worker.pid).children(recursive=True) for worker in workers.values()}

    tokens, choices = WORK[name]
    job = api.submit(PROMPT, max_tokens=tokens, temperature=0, logit_bias=dict.fromkeys(LETTERS, 100), n=choices)
    events, victim = [], None
    for event in api.events(job):
        events.append(event)
        if event.type == "token" and victim is None:
            victim = next(each.data["worker"] for each in events if each.type == "started")
            workers[victim].kill()

    done = events[-1].data
    assert (done["status"], done["attempt"]) == ("completed", 2)
    assert done["worker"] != victim
    assert done["usage"]["completion_tokens"] == choices * tokens
    logged = [event.id for event in events if event.id is not None]
    assert logged == list(range(1, len(logged) + 1))
    for choice in done["result"]["choices"]:
        assert text_of(events, choice["index"]) == choice["text"]
        assert len(choice["text"]) == tokens
        stock.assert_greedy(letter_ids(PROMPT), letter_ids(choice["text"]), dict.fromkeys(LETTERS, 100))
    wait_until(lambda: all(map(has_ended, children[victim])), what="the killed worker's children end")

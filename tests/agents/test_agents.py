"""Claude Code and Codex each finish a turn with a tool call."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agents.note_reader import answer
from tests.support.agents import ClaudeCode, Codex
from tests.support.processes import wait_until

pytestmark = pytest.mark.agents

KEY = "the-agents-key"
# A token is a byte, and an agent's first prompt has tens of thousands.
WORKER = {"engine": "tests.agents.note_reader:load", "context": 400_000, "engine_option": {"step_seconds": 0.02}}


@pytest.mark.parametrize("killed", [False, True], ids=["undisturbed", "killed"])
@pytest.mark.parametrize("kind", [ClaudeCode, Codex])
def test_an_agent_finishes_a_turn_with_a_tool_call(stack, tmp_path, kind, killed):
    def jobs():
        return api.http.get("/v1/jobs").json()["data"][::-1]

    def is_half_written(number):
        assert not turn.done(), turn.result()
        return any(job["last_event_id"] > 40 for job in jobs()[number:])

    # Keep-alives come so often that each failover has some.
    api, worker = stack.api(api_keys=KEY, key=KEY, keep_alive=0.2), stack.worker(**WORKER)
    agent, password = kind(tmp_path, api, "scripted", KEY), f"password-{secrets.token_hex(4)}"
    (agent.project / "note.txt").write_text(f"{password}\n")
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(agent.ask, "What does the note say?")
        for number in range(2 if killed else 0):
            wait_until(lambda number=number: is_half_written(number), 120, "an answer is half written")
            worker.kill()
            worker = stack.worker(**WORKER)
        assert turn.result() == answer(password)
    assert [(job["status"], job["attempt"]) for job in jobs()] == [("completed", 1 + killed)] * 2

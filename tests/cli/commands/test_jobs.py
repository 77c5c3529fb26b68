import os
import pty
import select
import signal
import subprocess

import pytest

from tests.cli.running import run
from tests.support.processes import free_port, tokenspool, wait_until
from tests.support.scripted_engine import expected_text


def test_submit_prints_an_id_that_stream_takes_from_a_pipe(api):
    job_id = run("submit", "Hello", "there", "--seed", 1, "--max-tokens", 12).out
    streamed = run("stream", stdin=job_id)
    assert streamed.out == expected_text(1, 12) + "\n"
    assert "cut off after 12 tokens" in streamed.err


@pytest.mark.parametrize("follow", ["--wait", "--stream"])
def test_a_prompt_comes_from_standard_input_and_only_the_answer_goes_out(api, follow):
    ran = run("submit", follow, stdin="[say:é\n🙂]\r\n".encode("utf-16"))
    assert (ran.out, ran.err) == ("é\n🙂\n", "")


def test_a_dash_puts_the_piped_text_among_the_words(api):
    assert run("submit", "-w", "--as", "completion", "[say:a", "-", "c]", stdin="b\n").out == "a b c\n"


def test_json_gives_the_job_or_each_event(api):
    words = ["submit", "[say:ab]", "--json", "--priority", "high", "--param", 'metadata={"k": "v"}']
    [job] = run(*words, "--wait", "--idempotency-key", "cli-json").json_lines
    assert (job["text"], job["priority"], job["metadata"]) == ("ab", "high", {"k": "v"})
    assert run(*words, "--idempotency-key", "cli-json").json_lines[0]["id"] == job["id"]
    events = run("stream", job["id"], "--json").json_lines
    assert [events[0]["event"], events[1]["event"], events[-1]["event"]] == ["started", "token", "done"]
    assert run("stream", job["id"], "--json", "--after", 1).json_lines == events[1:]


@pytest.mark.parametrize("follow", ["--wait", "--stream"])
def test_a_failed_job_exits_with_1_after_its_text_so_far(api, follow):
    ran = run("submit", "[fail:3]", "--seed", 4, follow, status=1)
    assert ran.out == expected_text(4, 3) + "\n"
    assert "failed: Scripted failure." in ran.err


def test_cancel_goes_on_past_an_unknown_id_and_a_cancelled_stream_exits_with_1(api):
    job_id = run("submit", "[pace:1]").out.strip()
    ran = run("cancel", "job_unknown", job_id, status=1)
    assert ran.out == f"{job_id} cancelled\n"
    assert "job_unknown" in ran.err
    assert "was cancelled" in run("stream", job_id, status=1).err


def test_a_refusal_or_an_absent_api_is_one_line(api):
    assert "Known models: scripted" in run("submit", "Hi", "--model", "other", status=1).err
    [line] = run("status", "--url", f"127.0.0.1:{free_port()}", status=1).err.splitlines()
    assert "Cannot reach Tokenspool" in line
    assert "tokenspool up" in line


def test_status_shows_models_queues_and_workers(api):
    rows = [line.split() for line in run("status").out.splitlines()]
    assert rows[0] == ["Model", "Kind", "Workers", "Queued", "Running"]
    assert rows[1][:3] == ["scripted", "generate", "1"]
    assert rows[-1][1:4] == ["scripted", "scripted", "ready"]


def test_chat_remembers_until_reset_and_goes_on_after_a_refused_message(api):
    turns = ["one", "two", "x" * 9000, "", "six", "/reset", "ten", "/exit", "unsent"]
    ran = run("chat", "--json", "--max-tokens", 4, stdin="\n".join(turns), status=1)
    one, two, six, ten = (job["usage"]["prompt_tokens"] for job in ran.json_lines if job["status"] == "completed")
    assert six - two == two - one > 0
    assert ten == one
    assert "left out of the conversation" in ran.err


def test_a_reader_that_leaves_causes_no_traceback(api):
    words = tokenspool("submit", "[pace:0.02]", "--stream", "--max-tokens", "100")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        command.stdout.read(1)
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 141)


def test_at_a_terminal_ctrl_c_cancels_the_answer_and_control_codes_are_escaped(api):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        def seen():
            if select.select([ours], [], [], 0.1)[0]:
                screen.extend(os.read(ours, 4096))
            return text.encode() in screen

        wait_until(seen, what=text)
        del screen[: screen.index(text.encode()) + len(text)]

    words = tokenspool("chat", "--system", "[say:\x1b[2J" + "and on " * 200 + "]")
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as chat:
        try:
            shows("> ")
            os.write(ours, b"[pace:0.05]\n")
            shows("\\x1b[2Jand")
            chat.send_signal(signal.SIGINT)
            shows("> ")
            assert api.http.get("/v1/jobs", params={"limit": 1}).json()["data"][0]["status"] == "cancelled"
            os.write(ours, b"/exit\n")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)

"""The work that a release is given, so that its fixture holds data in every state."""

import json

from tests.compatibility.outside.outside_engine import letters
from tests.compatibility.running import ENGINE, WEBHOOK_PORT, numbered_events
from tests.support.processes import wait_until

CENTURY_S = 100 * 365 * 24 * 3600
WEBHOOK = f"http://127.0.0.1:{WEBHOOK_PORT}/"
DECLARED_KEY = "a-key-in-the-config-file"
CONFIG = f"""\
model = ["chat", "story", "embed", "rerank"]
default_model = "assistant"
data_dir = "data"
flower = false
redis_fsync = "always"
device = "cpu"
engine = "{ENGINE}"
reserved_slots = 0
job_ttl = {CENTURY_S}
batch_ttl = {CENTURY_S}
api_keys = ["{DECLARED_KEY}"]
webhook_allow = ["127.0.0.1"]
webhook_backoff = [10, 10]

[profiles.chat]
slots = 10

[profiles.story]
context = 2048

[profiles.embed]
engine_option = {{ kind = "embed" }}

[profiles.rerank]
engine_option = {{ kind = "rerank" }}
"""
SLOTS = {"chat": 10, "story": 3, "embed": 32, "rerank": 32}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY}
ARGUMENTS = '{"city": "Lisbon"}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
BATCH_COMMAND = ["batch", "reviews.csv", "-o", "answers.csv", "--prompt", "Summarise: {review}", "--model", "story"]
BATCH_COMMAND += ["--max-tokens", "30", "--json"]


def user(content):
    return [{"role": "user", "content": content}]


def say(text, until=None):
    """A prompt whose answer is `text`. The release's worker stops after the words `until`."""
    hold = "" if until is None else f"[hold:{len(text[: text.index(until) + len(until)].encode())}]"
    return f"[say:{text}]{hold}"


class Scenario:
    """Leaves work in every state, and notes in `expected` what a later release must make of it."""

    def __init__(self, up):
        self.up = up
        self.keys = {"admin": "admin", "declared": DECLARED_KEY}
        self.expected = {"keys": self.keys, "slots": SLOTS, "replies": [], "jobs": {}, "batches": {}, "webhooks": []}

    def call(self, method, path, body=None, owner="search", **options):
        return self.up.call(self.keys[owner], method, path, body, **options)

    def admin(self, method, path, body=None):
        return self.call(method, f"/admin{path}", body, "admin")

    def keep(self, path, owner="archive"):
        """This reply must stay as it is."""
        reply = self.call("GET", path, owner=owner)
        self.expected["replies"].append({"owner": owner, "path": path, "reply": reply})
        return reply

    def write(self):
        self.configure()
        self.finish_jobs()
        self.finish_batches()
        for path in ("/v1/jobs?status=failed", "/v1/usage", "/v1/files", "/v1/batches"):
            self.keep(path)
        self.interrupt_jobs()
        self.interrupt_batch()
        self.interrupt_command()
        self.queue_work()
        self.fail_webhook()
        return self.expected

    def configure(self):
        for owner in ("archive", "search", "revoked"):
            made = self.admin("POST", "/keys", {"owner": owner, "note": f"The key of {owner}"})
            self.keys[owner] = made["key"]
        self.admin("DELETE", f"/keys/{made['id']}")
        limits = {"requests_per_minute": 60_000, "max_queued": 50, "max_priority": "normal"}
        self.admin("PATCH", "/owners/archive", limits)
        config = {"defaults": {"temperature": 0.25, "max_tokens": 12}, "load": {"slots": SLOTS["story"]}}
        self.admin("PATCH", "/models/story/config", config)
        self.admin("POST", "/models/story/reload")
        self.admin("PUT", "/aliases/assistant", {"models": {"story": 1, "chat": 0}})
        for path in ("/admin/keys", "/admin/aliases", "/admin/models/story/config", "/admin/models/story/reload"):
            self.keep(path, "admin")
        self.expected["webhook_secret"] = self.keep("/v1/webhooks/secret", "search")["secret"]

    def finish_jobs(self):
        def finish(status, body, headers=None):
            job = self.call("POST", "/v1/jobs", {"model": "chat"} | body, "archive", headers=headers)
            path = f"/v1/jobs/{job['id']}"
            if status == "cancelled":
                wait_until(lambda: self.call("GET", path, owner="archive")["text"] == "Never")
                self.call("POST", f"{path}/cancel", owner="archive")
            assert self.up.ended(self.keys["archive"], path)["status"] == status
            self.keep(path)
            self.keep(f"{path}/stream")
            return job["id"]

        body = {"model": "chat", "messages": user(say("Olá ✓")), "metadata": {"ticket": "7"}}
        headers = {"Idempotency-Key": "only-once"}
        self.expected["repeat"] = {"body": body, "headers": headers, "id": finish("completed", body, headers)}
        finish("completed", {"prompt": "Go", "seed": 1, "n": 2, "max_tokens": 3})
        finish("completed", {"model": "embed", "input": ["ab", "cde"]})
        finish("completed", {"model": "rerank", "query": "Which?", "documents": ["four", "eight..."]})
        finish("failed", {"prompt": "[fail]"})
        finish("cancelled", {"prompt": say("Never mind", until="Never")})
        finish("expired", {"prompt": say("Late", until="L"), "timeout": 0.5})
        response = self.call("POST", "/v1/responses", {"model": "chat", "input": say("Noted.")}, "archive")
        self.keep(f"/v1/responses/{response['id']}")
        self.keep(f"/v1/responses/{response['id']}?stream=true")
        self.expected["stored_response"] = {"id": response["id"], "text": "Noted."}

    def batch(self, owner, model, prompts, **fields):
        lines = "".join(json.dumps({"custom_id": name, "body": {"prompt": text}}) + "\n" for name, text in prompts)
        upload = {"data": {"purpose": "batch"}, "files": {"file": ("lines.jsonl", lines.encode())}}
        file = self.call("POST", "/v1/files", owner=owner, **upload)
        order = {"input_file_id": file["id"], "endpoint": "/v1/completions"}
        order["defaults"] = {"model": model, "max_tokens": 30}
        return self.call("POST", "/v1/batches", order | fields, owner)

    def finish_batches(self):
        prompts = [("good", say("Fine")), ("bad", say("Second try") + "[fail]")]
        path = "/v1/batches/" + self.batch("archive", "chat", prompts, metadata={"run": "nightly"})["id"]
        self.up.ended(self.keys["archive"], path)
        batch = self.keep(path)
        assert batch["request_counts"] == {"total": 2, "completed": 1, "failed": 1}
        self.keep(f"{path}/results")
        for kind in ("input", "output", "error"):
            self.keep(f"/v1/files/{batch[f'{kind}_file_id']}/content")
        self.expected["retry"] = {"id": batch["id"], "answers": {"bad": "Second try"}}

    def events_until(self, path, is_enough):
        events = []
        headers = {"Authorization": f"Bearer {self.keys['search']}"}
        with self.up.http.stream("GET", path, headers=headers) as response:
            for event in numbered_events(response.iter_lines()):
                events.append(event)
                if is_enough(events):
                    return events
        raise AssertionError(f"{path} ended early: {events}")

    def job(self, name, body, ending, sent=None):
        """A job that must end with the choices or the result in `ending`. `sent` is how far it gets now."""

        def has_sent(events):
            pieces = {}
            for data in (event["data"] for event in events if event["event"] == "token"):
                arguments = "".join(call["function"]["arguments"] for call in data.get("tool_calls") or ())
                pieces[data["index"]] = pieces.get(data["index"], "") + data["text"] + arguments
            return [pieces[index] for index in sorted(pieces)] == sent

        job = self.call("POST", "/v1/jobs", body)
        events = self.events_until(job["stream_url"], has_sent) if sent else []
        self.expected["jobs"][name] = {"id": job["id"], "stream_url": job["stream_url"], "events": events} | ending
        return job["id"]

    def interrupt_jobs(self):
        def text(*texts):
            return {"choices": [{"text": each, "calls": []} for each in texts]}

        chat = {"model": "chat", "max_tokens": 100}
        body = chat | {"messages": user(say("Half of it, and the rest.", until="Half of")), "timeout": 10**9}
        self.job("killed in mid-sentence", body, text("Half of it, and the rest."), ["Half of"])
        body = chat | {"prompt": "[say:Tea 🍵 time][hold:6]"}
        self.job("killed inside a character", body, text("Tea 🍵 time"), ["Tea "])
        body = chat | {"prompt": say("One. STOP Two.", until="ST"), "stop": " STOP"}
        self.job("killed inside a stop string", body, text("One."), ["One."])
        body = chat | {"prompt": "[hold:4]", "seed": 5, "n": 2, "max_tokens": 16}
        both = [letters(5, 16, choice) for choice in range(2)]
        self.job("killed with two seeded choices", body, text(*both), [each[:4] for each in both])

        for name, before, answer, tool, choice in (
            ("a tool call", "Hm.", f"Hm.<tool_call>{CALL}</tool_call>", WEATHER, "auto"),
            ("a strict tool call", "Hm.", f"Hm.<tool_call>{CALL}", WEATHER | {"strict": True}, "auto"),
            ("a forced tool call", "", CALL, WEATHER, {"type": "function", "function": {"name": "weather"}}),
        ):
            body = chat | {"messages": user(say(answer, until="Lis")), "tool_choice": choice}
            body["tools"] = [{"type": "function", "function": tool}]
            ending = {"choices": [{"text": before, "calls": [{"name": "weather", "arguments": ARGUMENTS}]}]}
            self.job(f"killed in {name}", body, ending, [before + '{"city": "Lis'])

        body = {"model": "chat", "input": say("In the background.", until="In the"), "background": True}
        path = "/v1/responses/" + self.call("POST", "/v1/responses", body)["id"]
        events = self.events_until(
            f"{path}?stream=true", lambda events: "".join(each["data"].get("delta", "") for each in events) == "In the"
        )
        self.expected["half_done_response"] = {"path": path, "events": events, "text": "In the background."}

        body = {"model": "story", "prompt": say("Once upon a time", until="Once"), "max_tokens": 30}
        self.job("handed over by a drain", body, text("Once upon a time"), ["Once"])

    def wait_held(self, batch_id, completed, held):
        def is_held():
            path = f"/v1/batches/{batch_id}"
            if self.call("GET", path)["request_counts"]["completed"] != completed:
                return False
            jobs = self.call("GET", f"{path}/jobs")["data"]
            return [self.call("GET", f"/v1/jobs/{job['id']}")["text"] for job in jobs[: len(held)]] == held

        wait_until(is_held, what=f"the lines of {batch_id} to be held")

    def interrupt_batch(self):
        """Its held lines take the last slots of `chat`, so it has lines answered, running, queued and still unread."""
        answers = {f"line-{n}": f"Answer {n}" for n in range(42)}
        prompts = [(name, say(text, "Ans" if name in ("line-2", "line-3") else None)) for name, text in answers.items()]
        batch = self.batch("search", "chat", prompts, webhook=WEBHOOK)
        self.wait_held(batch["id"], 2, ["Ans", "Ans"])
        assert 2 < len(self.call("GET", f"/v1/batches/{batch['id']}/jobs")["data"]) < 40
        so_far = self.call("GET", f"/v1/batches/{batch['id']}/results")
        self.expected["batches"]["half done"] = {"id": batch["id"], "answers": answers, "so_far": so_far}
        self.expected["webhooks"].append(batch["id"])

    def interrupt_command(self):
        """A `tokenspool batch` run whose held lines take the last slots of `story`."""
        answers = [f"Résumé {n}" for n in range(6)]
        rows = [f"{n},{say(text, 'Ré' if n in (2, 3) else None)}" for n, text in enumerate(answers)]
        (self.up.folder / "reviews.csv").write_text("".join(f"{row}\n" for row in ["id,review", *rows]), "utf-8")
        [batch_id] = json.loads(self.up.command_line(self.keys["search"], *BATCH_COMMAND, "--detach"))["batches"]
        self.wait_held(batch_id, 2, ["Ré", "Ré"])
        self.up.command_line(self.keys["search"], *BATCH_COMMAND, "--detach")
        self.expected["command"] = {"words": BATCH_COMMAND, "batches": [batch_id], "answers": answers}

    def queue_work(self):
        for worker in self.call("GET", "/v1/workers")["data"]:
            if worker["model"] != "chat":
                self.admin("POST", f"/workers/{worker['id']}/drain")
        ending = {"choices": [{"text": letters(9, 12), "calls": []}]}
        self.job("queued by an alias, with the model's defaults", {"messages": user("Go"), "seed": 9}, ending)
        body = {"model": "story", "prompt": say("Urgent"), "priority": "high", "webhook": WEBHOOK}
        job_id = self.job("queued with a webhook", body, {"choices": [{"text": "Urgent", "calls": []}]})
        self.expected["webhooks"].append(job_id)
        ending = {"result": {"data": [{"embedding": [2, 97]}, {"embedding": [3, 99]}]}}
        self.job("queued embedding", {"model": "embed", "input": ["ab", "cde"]}, ending)
        ending = {"result": {"results": [{"index": 1, "relevance_score": 0.5}, {"index": 0, "relevance_score": 0.25}]}}
        self.job("queued rerank", {"model": "rerank", "query": "Which?", "documents": ["four", "eight..."]}, ending)
        answers = {"first": "One", "second": "Two"}
        batch = self.batch("search", "story", [(name, say(text)) for name, text in answers.items()])
        self.wait_held(batch["id"], 0, ["", ""])
        self.expected["batches"]["queued"] = {"id": batch["id"], "answers": answers, "so_far": ""}

    def fail_webhook(self):
        job = self.call("POST", "/v1/jobs", {"model": "story", "prompt": "Go", "webhook": WEBHOOK})
        self.call("POST", f"/v1/jobs/{job['id']}/cancel")
        wait_until(lambda: self.call("GET", f"/v1/jobs/{job['id']}")["webhook"]["attempts"] == 1)
        self.expected["webhooks"].append(job["id"])

"""Short ways to make batches and read what they came to."""

import json

from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text

ENDINGS = ("completed", "failed", "expired", "cancelled")
COMPLETIONS = "/v1/completions"


def line(custom_id, prompt="go", **body):
    return {"custom_id": custom_id, "method": "POST", "url": COMPLETIONS, "body": {"prompt": prompt} | body}


def seeded(count, prompt="go", tokens=5, **body):
    return [line(f"line-{seed}", prompt, seed=seed, max_tokens=tokens, **body) for seed in range(count)]


def seeded_texts(count, tokens=5):
    return {f"line-{seed}": expected_text(seed, tokens) for seed in range(count)}


def jsonl(lines):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines).encode()


def by_id(content):
    """Fails if a `custom_id` is answered twice."""
    answers = [json.loads(text) for text in content.splitlines()]
    assert len({answer["custom_id"] for answer in answers}) == len(answers)
    return {answer["custom_id"]: answer for answer in answers}


def texts(answers):
    return {name: answer["response"]["body"]["choices"][0]["text"] for name, answer in answers.items()}


def codes(answers):
    return {name: answer["error"] and answer["error"]["code"] for name, answer in answers.items()}


class Batches:
    def __init__(self, api, key=None):
        self.http = api.http
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def call(self, method, path, headers=None, **options):
        return self.http.request(method, path, headers=self.headers | (headers or {}), **options)

    def json(self, method, path, **options):
        response = self.call(method, path, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def upload(self, content, name="in.jsonl", **fields):
        files = {"file": (name, jsonl(content) if isinstance(content, list) else content)}
        return self.json("POST", "/v1/files", data={"purpose": "batch"} | fields, files=files)

    def create(self, content, **fields):
        body = {"input_file_id": self.upload(content)["id"], "endpoint": COMPLETIONS}
        return self.json("POST", "/v1/batches", json=body | fields)

    def get(self, batch):
        return self.json("GET", f"/v1/batches/{batch['id']}")

    def post(self, batch, action, **options):
        return self.json("POST", f"/v1/batches/{batch['id']}/{action}", **options)

    def until(self, batch, condition, timeout=120):
        return wait_until(lambda: condition(now := self.get(batch)) and now, timeout, f"a state of {batch['id']}")

    def until_completed(self, batch, count):
        return self.until(batch, lambda now: now["request_counts"]["completed"] >= count)

    def wait(self, batch):
        return self.until(batch, lambda now: now["status"] in ENDINGS)

    def run(self, content, **fields):
        return self.wait(self.create(content, **fields))

    def jobs(self, batch):
        return {job["custom_id"]: job for job in self.json("GET", f"/v1/batches/{batch['id']}/jobs")["data"]}

    def results(self, batch):
        return by_id(self.call("GET", f"/v1/batches/{batch['id']}/results").raise_for_status().text)

    def content(self, file_id):
        return self.call("GET", f"/v1/files/{file_id}/content").raise_for_status().content

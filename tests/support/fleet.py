"""Short ways to act as an operator, or as one of several owners."""

from prometheus_client.parser import text_string_to_metric_families

ADMIN_KEY = "the-admin-key"
# A job that holds its slot until it is cancelled.
ENDLESS = {"prompt": "[pace:0.2]", "max_tokens": 8000}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


ADMIN = bearer(ADMIN_KEY)


def admin(api, method, path, body=None, **headers):
    return api.http.request(method, f"/admin{path}", json=body, headers=ADMIN | headers)


def ok(response):
    assert response.is_success, response.text
    return response.json()


def refusal(response):
    error = response.json()
    return response.status_code, error.get("code") or error["error"]["code"]


def new_owner(api, owner, **limits):
    """The headers that carry a new key of the owner."""
    key = ok(admin(api, "POST", "/keys", {"owner": owner}))["key"]
    if limits:
        ok(admin(api, "PATCH", f"/owners/{owner}", limits))
    return bearer(key)


def post_job(api, headers, **body):
    return api.http.post("/v1/jobs", json={"prompt": "go", "max_tokens": 5} | body, headers=headers)


def workers(api):
    return {worker["name"]: worker for worker in ok(api.http.get("/v1/workers", headers=ADMIN))["data"]}


def models(api):
    return {model["id"]: model for model in ok(api.http.get("/v1/models", headers=ADMIN))["data"]}


class Scrape:
    """One reading of `/metrics`. Calling it gives the one sample of a name that has these labels."""

    def __init__(self, api):
        families = text_string_to_metric_families(api.http.get("/metrics", headers=ADMIN).raise_for_status().text)
        self.samples = [sample for family in families for sample in family.samples]

    def all(self, name, **labels):
        return [s for s in self.samples if s.name == f"tokenspool_{name}" and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        (sample,) = self.all(name, **labels)
        return sample.value

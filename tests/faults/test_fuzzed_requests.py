"""Schemathesis sends valid and invalid requests to every route of the OpenAPI spec."""

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

ADMIN_KEY = "fuzzing-admin-key-0123456789"
# By whether the route takes a body.
EXAMPLES = {True: 25, False: 6}


def without_webhooks(value):
    """A generated URL must never be dialled."""
    if isinstance(value, dict):
        return {name: without_webhooks(item) for name, item in value.items() if name != "webhook"}
    return [without_webhooks(item) for item in value] if isinstance(value, list) else value


def aim(case, known):
    """Name things that exist, so that the request gets past a 404."""
    for name in known.keys() & (case.path_parameters or {}).keys():
        case.path_parameters[name] = known[name]
    if isinstance(case.body, dict) and case.path.startswith("/v"):
        case.body.pop("model", None)


def server_errors(api, operation, known):
    errors, statuses = [], set()

    @seed(1)
    @settings(
        max_examples=EXAMPLES[bool(operation.body)],
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]), st.booleans())
    def send(case, stray):
        case.body = without_webhooks(case.body)
        if not stray:
            aim(case, known)
        response = case.call(headers={"Authorization": f"Bearer {ADMIN_KEY}"}, timeout=60, allow_redirects=False)
        statuses.add(response.status_code)
        if response.status_code >= 500:
            errors.append(f"{response.status_code} {response.text} from {case.as_curl_command()}")

    send()
    assert statuses - {401, 403}, f"{operation.label} was never reached"
    return errors[:1]


def test_no_generated_request_gets_a_server_error(stack, start):
    # No worker serves `unserved`, so no generated config can make one load anything.
    # Were it the only such model, an embedding that names none would go to it, and wait for ever.
    api_settings = {"key": ADMIN_KEY, "env": {"TOKENSPOOL_ADMIN_KEY": ADMIN_KEY}, "models": ["unserved", "idle"]}
    api, worker = start(
        {"context": 256, "offline": True, "engine_option": {"tokens_per_step": 64}},
        api=api_settings | {"default_model": "scripted"},
    )
    schema = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json())
    schema.config.update(base_url=api.url)

    errors = []
    for operation in schema.get_all_operations():
        errors += server_errors(api, operation.ok(), {"job_id": api.run()["id"], "model": "unserved"})

    assert not errors, "\n".join(errors)
    assert "Traceback" not in api.log + worker.log

def test_the_openapi_examples_are_accepted(scripted):
    spec = scripted.http.get("/openapi.json").json()
    examples = spec["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]["examples"]
    for name in ("chat", "prompt"):
        assert (
            scripted.wait_job(scripted.http.post("/v1/jobs", json=examples[name]["value"]).json())["status"]
            == "completed"
        )
    assert scripted.http.get("/docs").status_code == 200

"""A worker that cannot start says why."""


def test_a_model_that_cannot_load_stops_the_worker_with_the_cause(stack):
    worker = stack.worker("broken", wait=False)
    assert worker.wait() == 2
    assert "The scripted model is broken." in worker.log
    assert "Traceback" not in worker.log


def test_a_worker_that_a_stored_config_keeps_from_loading_says_how_to_drop_it(stack):
    api = stack.api(models="scripted", admin_key="admin", key="admin")
    api.http.patch("/admin/models/scripted/config", json={"load": {"revision": "broken"}}).raise_for_status()
    worker = stack.worker(wait=False)
    assert worker.wait() == 2
    assert "DELETE /admin/models/scripted/config" in worker.log

from tests.api.batches.batching import Batches, by_id, jsonl, seeded, seeded_texts, texts
from tests.support.leftovers import leftovers
from tests.support.processes import wait_until

PACED = "[pace:0.01]"


def assert_answered_once(stack, batches, batch, count):
    batch = batches.wait(batch)
    assert batch["request_counts"] == {"total": count, "completed": count, "failed": 0}
    assert texts(by_id(batches.content(batch["output_file_id"]))) == seeded_texts(count)
    assert leftovers(stack.redis.client) == []


def test_a_batch_survives_the_death_of_the_api_a_worker_and_redis(stack):
    stack.settings["lease"] = 2
    workers = [stack.worker(slots=4, wait=False) for _ in range(2)]
    api = stack.api(models="scripted")
    batches = Batches(api)
    batch = batches.create(jsonl(seeded(400, PACED)).decode().encode("utf-16"))

    def some_more():
        batches.until_completed(batch, batches.get(batch)["request_counts"]["completed"] + 20)
        assert batches.get(batch)["status"] == "in_progress"

    some_more()
    api.kill()
    api.start()
    api.wait_ready()
    some_more()
    workers[0].kill()
    some_more()
    stack.redis.kill()
    stack.redis.start()
    api.wait_ready()
    assert_answered_once(stack, batches, batch, 400)


def test_a_stopping_api_hands_its_batches_over_without_waiting_out_the_lease(stack):
    first = stack.api(models="scripted", lease=3400)
    batch = Batches(first).create(seeded(100))
    wait_until(lambda: Batches(first).jobs(batch))
    second = stack.api(wait=False)
    stack.worker(wait=False, engine_option={"load_seconds": 1})
    assert first.terminate() == 0
    assert_answered_once(stack, Batches(second.wait_ready()), batch, 100)

"""Rules of the store that only an exact order of calls can show."""

import pytest

from tests.support.direct_store import submission, write_of
from tests.support.leftovers import leftovers
from tokenspool_shared.errors import ProblemError


def claim_all(worker):
    claims = {}
    while job_id := worker.next_message():
        claims[job_id] = worker.claims.claim(job_id, f"{job_id}-{worker.name}")
    return claims


def crash(store, claims):
    for job_id in claims:
        store.run_out_lease(job_id)
    store.sweep()


def test_after_an_outage_a_worker_gets_one_lease_to_be_heard(store):
    worker = store.worker("a")
    store.submit(submission("job"))
    claims = claim_all(worker)
    store.run_out_lease("job")
    store.sweep(after_outage=True)
    assert worker.sync(claims=claims.values()).over == {}
    crash(store, claims)
    assert worker.sync(claims=claims.values()).over == {"job-a": "queued"}


def test_suspects_are_retried_apart_so_a_third_crash_fails_only_its_cause(store):
    worker = store.worker("a", slots=4)
    for job_id in ("a", "b", "c"):
        store.submit(submission(job_id))
    for _ in range(2):
        claims = claim_all(worker)
        assert len(claims) == 3
        crash(store, claims)

    [innocent] = claim_all(worker).values()
    worker.claims.write([write_of(innocent, 0, "a")])
    [poison] = claim_all(worker)
    crash(store, [innocent.job_id, poison])

    assert store.read(poison).error.code == "worker_lost"
    assert [store.read(job_id).status for job_id in "abc" if job_id != poison] == ["queued", "queued"]


def test_progress_between_crashes_clears_the_strikes(store):
    worker = store.worker("a")
    store.submit(submission("job"))
    for seq in range(6):
        worker.claims.write([write_of(claim_all(worker)["job"], seq, "a")])
        crash(store, ["job"])
    assert (store.read("job").status, store.read("job").text) == ("queued", "aaaaaa")


def test_a_job_that_lost_its_worker_goes_back_to_the_front(store):
    earlier = [f"earlier_{number}" for number in range(5)]
    for job_id in (*earlier, "last_of_a_long_queue"):
        store.submit(submission(job_id))
    for job_id in earlier:
        store.run(store.jobs.cancel(job_id))
    worker = store.worker("a")
    for job_id in ("first_of_the_next", "a_second"):
        store.submit(submission(job_id))

    crash(store, claim_all(worker))
    assert list(claim_all(worker)) == ["last_of_a_long_queue"]
    assert [store.read(job_id).position for job_id in ("first_of_the_next", "a_second")] == [1, 2]


def test_a_worker_that_takes_no_messages_is_passed_over_until_it_takes_one(store):
    healthy = store.worker("healthy")
    store.submit(submission("running"))
    deaf = store.worker("deaf")
    for job_id in ("front", "later"):
        store.submit(submission(job_id))
    claim_all(healthy)
    crash(store, ["front"])

    store.run(store.jobs.cancel("running"))
    assert list(claim_all(healthy)) == ["front"]
    assert claim_all(deaf) == {"front": "running"}
    deaf.sync()
    assert list(claim_all(deaf)) == ["later"]


def test_only_a_message_that_has_left_the_queue_of_a_slow_worker_is_sent_again(store):
    worker = store.worker("a", slots=3)
    for job_id in ("claimed", "vanished", "waiting"):
        store.submit(submission(job_id))
    worker.claims.claim(worker.next_message(), "token")
    assert worker.next_message() == "vanished"

    crash(store, ["vanished", "waiting"])
    assert list(iter(worker.next_message, None)) == ["waiting", "vanished"]


def test_one_owners_backlog_does_not_hold_up_another(store):
    for number in range(50):
        store.submit(submission(f"job_{number}", "busy"))
    assert store.submit(submission("late", "other"))[1].position <= 2


def test_a_record_removed_by_hand_blocks_nothing(store):
    worker = store.worker("a")
    for job_id in ("running", "queued", "next"):
        store.submit(submission(job_id, batch="b"))
    claims = claim_all(worker)
    for job_id in ("running", "queued"):
        store.client.delete(f"tokenspool:job:{job_id}", f"tokenspool:job-data:{job_id}")

    assert worker.sync(claims=claims.values()).over == {"running-a": "gone"}
    assert list(claim_all(worker)) == ["next"]
    store.run(store.jobs.cancel("next"))
    assert not leftovers(store.client)


def test_a_primary_without_the_job_does_not_vouch_for_it(store):
    store.submit(submission("job"))
    assert store.run(store.async_database.replicated(0, "job"))
    assert not store.run(store.async_database.replicated(0, "lost"))


def test_a_job_goes_only_to_a_worker_with_its_features_and_a_loading_one_counts(store):
    needs = frozenset({"min_tokens"})
    store.submit(submission("job", needs=needs))
    older = store.worker("older", features=())
    assert claim_all(older) == {}
    assert list(claim_all(store.worker("newer"))) == ["job"]

    older.sync("loading")
    with pytest.raises(ProblemError, match=r"`min_tokens`.*'older'"):
        store.submit(submission("refused", needs=needs))
    assert store.read("refused") is None
    older.sync("draining")
    assert store.submit(submission("accepted", needs=needs))[0] == "created"

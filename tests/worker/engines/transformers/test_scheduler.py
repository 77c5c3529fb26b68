import random

import pytest

from tokenspool_worker.engines.decoding.sequence import Sequence
from tokenspool_worker.engines.transformers.scheduler import PagePool, Scheduler

PAGE = 4


def scheduler_with(pages=16, step_tokens=64, prefix_cache=True):
    return Scheduler(PagePool(pages, PAGE), step_tokens=step_tokens, prefix_cache=prefix_cache)


def add(scheduler, name, tokens, **fields):
    sequence = Sequence(name, list(tokens), len(tokens) - 1, **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    spans = scheduler.plan()
    for span in spans:
        if span.end == len(span.sequence.tokens):
            span.sequence.tokens.append(0)
        scheduler.advance(span)
    return [(span.sequence.id, span.start, span.end) for span in spans]


def test_a_long_prompt_is_read_in_chunks_while_a_stream_flows():
    scheduler = scheduler_with(step_tokens=8)
    add(scheduler, "stream", [9])
    step(scheduler)
    add(scheduler, "long", range(10))
    assert step(scheduler) == [("stream", 1, 2), ("long", 0, 7)]
    assert step(scheduler) == [("stream", 2, 3), ("long", 7, 10)]


def test_a_prefix_is_shared_in_the_step_that_computes_it():
    scheduler = scheduler_with()
    add(scheduler, "a", range(10))
    second = add(scheduler, "b", [*range(9), 99])
    assert step(scheduler) == [("a", 0, 10), ("b", 8, 10)]
    assert second.cached == 8


def test_a_sequence_in_mid_prompt_takes_pages_that_another_has_filled_since():
    scheduler = scheduler_with(step_tokens=6)
    add(scheduler, "slow", range(18), priority=2)
    step(scheduler)
    urgent = add(scheduler, "urgent", range(16), priority=0)
    assert step(scheduler) + step(scheduler) == [("urgent", 4, 10), ("urgent", 10, 16)]
    scheduler.remove(urgent)
    assert step(scheduler) == [("slow", 16, 18)]


@pytest.mark.parametrize(("prefix_cache", "salt", "start"), [(True, "", 4), (True, "other", 0), (False, "", 0)])
def test_a_prefix_outlives_its_sequence_but_only_under_its_salt(prefix_cache, salt, start):
    scheduler = scheduler_with(prefix_cache=prefix_cache)
    first = add(scheduler, "a", range(8))
    step(scheduler)
    scheduler.remove(first)
    add(scheduler, "b", range(8), salt=salt)
    assert step(scheduler) == [("b", start, 8)]


def test_an_urgent_sequence_preempts_and_an_equal_one_waits():
    scheduler = scheduler_with(pages=4)
    resident = add(scheduler, "resident", range(10))
    step(scheduler)
    add(scheduler, "equal", range(20, 30))
    assert step(scheduler) == [("resident", 10, 11)]
    assert scheduler.starved
    add(scheduler, "urgent", range(40, 50), priority=0)
    assert step(scheduler) == [("urgent", 0, 10)]
    assert resident.preemptions == 1


def test_the_prefix_that_was_idle_longest_is_evicted_from_its_end():
    pool = PagePool(3, PAGE)
    pages = [pool.take() for _ in range(3)]
    for page, digest in zip(pages, [b"old start", b"old end", b"new"], strict=True):
        pool.publish(page, digest)
    pool.release(pages[:2])
    pool.release(pages[2:])
    assert pool.take() == pages[1]
    assert [pool.share(digest) for digest in (b"old start", b"old end", b"new")] == [pages[0], None, pages[2]]


@pytest.mark.parametrize("seed", range(150))
def test_every_sequence_reads_only_its_own_history_and_ends(seed):
    """Each slot of a made-up cache holds the salt and prefix that it was computed from."""
    draw = random.Random(seed)
    scheduler = scheduler_with(draw.randint(10, 30), draw.choice([1, 3, 8, 64]), draw.random() < 0.8)
    pool, memory, live, unborn = scheduler.pool, {}, {}, 25
    stems = [draw.choices(range(2), k=24) for _ in range(2)]

    def slot(sequence, position):
        return sequence.pages[position // PAGE], position % PAGE

    def write(sequence, tokens, start, end):
        for position in range(start, end):
            memory[slot(sequence, position)] = (sequence.salt, tokens[: position + 1])

    def end(sequence):
        scheduler.remove(sequence)
        del live[sequence]

    for _ in range(20_000):
        while unborn and (not live or draw.random() < 0.2):
            unborn -= 1
            tokens = draw.choice(stems)[: draw.randint(1, 24)]
            sequence = add(scheduler, str(unborn), tokens, priority=draw.randrange(3), salt=draw.choice("aab"))
            live[sequence] = len(tokens) + draw.randint(1, 14)
        if not live:
            break
        spans = scheduler.plan()
        assert 0 < sum(span.end - span.start for span in spans) <= scheduler.budget
        if draw.random() < 0.02:
            scheduler.shrink(spans)
            continue
        drafts = {}
        for span in spans:
            sequence = span.sequence
            room = scheduler.room_for_draft(sequence, draw.randrange(6)) if sequence.gap == 1 else 0
            drafts[span] = draw.choices(range(2), k=room)
            write(sequence, sequence.tokens + drafts[span], span.start, span.end + room)
        for span, draft in drafts.items():
            sequence = span.sequence
            for position in range(span.end):
                assert memory[slot(sequence, position)] == (sequence.salt, sequence.tokens[: position + 1])
            accepted = draw.randint(0, len(draft))
            if span.end == len(sequence.tokens):
                sequence.tokens += [*draft[:accepted], draw.randrange(2)]
            scheduler.advance(span, accepted)
        for sequence in [each for each, length in live.items() if len(each.tokens) >= length or draw.random() < 0.002]:
            end(sequence)
        held = [page for sequence in live for page in sequence.pages]
        assert [pool.holders(page) for page in range(pool.count)] == [held.count(page) for page in range(pool.count)]
        assert pool.free == pool.count - len(set(held))
    assert not live
    assert pool.free == pool.count

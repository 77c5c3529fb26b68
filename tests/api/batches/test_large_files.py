import asyncio
import time
from pathlib import Path

from tests.api.batches.batching import COMPLETIONS, jsonl, line
from tokenspool_api.batches.lines import TimeSlices, lines_to_run

MB = 2**20


def peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def test_a_large_file_is_never_whole_in_the_apis_memory(api, batches, tmp_path):
    with (path := tmp_path / "large.jsonl").open("wb") as file:
        for number in range(100):
            file.write(jsonl([line(str(number), max_tokens=1) | {"padding": "x" * MB}]))
    before = peak_memory(api)
    with path.open("rb") as file:
        uploaded = batches.upload(file)
    batch = batches.json("POST", "/v1/batches", json={"input_file_id": uploaded["id"], "endpoint": COMPLETIONS})
    assert batches.wait(batch)["request_counts"]["completed"] == 100
    with api.http.stream("GET", f"/v1/files/{uploaded['id']}/content") as download:
        assert sum(map(len, download.iter_bytes())) == path.stat().st_size
    assert peak_memory(api) - before < 40 * MB
    batches.json("DELETE", f"/v1/files/{uploaded['id']}")
    path.unlink()


async def test_busy_batches_take_turns_with_the_rest_of_the_event_loop():
    slices, lines_read, most_in_a_turn = TimeSlices(), 0, 0

    async def pieces():
        yield b"line\n" * 20

    async def read():
        nonlocal lines_read
        async for _ in lines_to_run(pieces(), 0, b"", 100, slices):
            time.sleep(0.002)  # noqa: ASYNC251
            lines_read += 1

    readers = asyncio.gather(*(read() for _ in range(5)))
    while not readers.done():
        before = lines_read
        await asyncio.sleep(0)
        most_in_a_turn = max(most_in_a_turn, lines_read - before)
    assert (lines_read, most_in_a_turn) == (100, 1)

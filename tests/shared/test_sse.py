import pytest

from tokenspool_shared.sse import ServerSentEvent, SseParser

TEXT = " é🙂\u2028\x85data: x".encode()
WIRE = b"retry: 1000\n\n: keep-alive\n\nid: 7\nevent: token\ndata: %b\n\ndata:a\ndata: b\n\ndata: unended\n" % TEXT


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_events_are_the_same_wherever_the_chunks_are_cut(line_end, size):
    wire, parser = WIRE.replace(b"\n", line_end), SseParser()
    events = [event for at in range(0, len(wire), size) for event in parser.feed(wire[at : at + size])]
    assert events == [ServerSentEvent("token", TEXT, "7"), ServerSentEvent("message", b"a\nb", None)]

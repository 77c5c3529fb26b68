"""Digests of a prompt's beginnings, by which the store finds the worker that has them cached."""

import hashlib
from collections.abc import Iterator

from tokenspool_shared.requests import GenerateRequest, JobRequest

# A shorter prefix is cheaper to compute again than to route by.
_SHORTEST = 128
_MOST = 6


def _parts(request: GenerateRequest) -> Iterator[str]:
    yield "".join(tool.to_json() for tool in request.tools)
    for message in request.messages or ():
        yield f"{message.role}\0{message.content}\0"
    for prompt in (request.prompts or ())[:1]:
        yield prompt if isinstance(prompt, str) else " ".join(map(str, prompt))


def prefix_digests(request: JobRequest, owner: str, model: str) -> tuple[str, ...]:
    """Longest first. Cuts fall at the ends of messages, where a next turn goes on, and at doubling lengths."""
    if not isinstance(request, GenerateRequest):
        return ()
    text, ends = bytearray(), []
    for part in _parts(request):
        text += part.encode()
        ends.append(len(text))
    doublings = [_SHORTEST << power for power in range((len(text) // _SHORTEST).bit_length())]
    cuts = {cut for cut in (*ends[1:2], *ends[-3:], *doublings[-2:]) if cut >= _SHORTEST}
    running, start, digests = hashlib.sha256(f"{owner}\0{model}\0".encode()), 0, []
    for cut in sorted(cuts):
        running.update(text[start:cut])
        digests.append(running.hexdigest()[:9])
        start = cut
    return tuple(reversed(digests))[:_MOST]

"""The fields of a job's request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from tokenspool_shared.requests import Priority

# A string is one message from the user.
Messages = str | Sequence[Mapping[str, Any]]


class JobOptions(TypedDict, total=False):
    """The body of `POST /v1/jobs`. `extra` carries any field that is not named here."""

    model: str
    prompt: str | Sequence[str] | Sequence[int]
    input: str | Sequence[str]
    query: str
    documents: Sequence[str]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: int
    n: int
    stop: str | Sequence[str]
    ignore_eos: bool
    logprobs: bool | int
    top_logprobs: int
    response_format: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    priority: Priority
    timeout: float
    webhook: str
    metadata: Mapping[str, str]
    extra: Mapping[str, Any]


def job_body(messages: Messages | None, options: JobOptions) -> dict[str, Any]:
    body: dict[str, Any] = {name: value for name, value in options.items() if name != "extra"}
    if messages is not None:
        body["messages"] = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    return body | dict(options.get("extra") or {})


def check_map(conversations: Iterable[Messages], window: int) -> Iterable[Messages]:
    if isinstance(conversations, str):
        raise TypeError("map takes many prompts. One string would become a job for each of its letters.")
    if window < 1:
        raise ValueError(f"window is {window}, and must be 1 or more.")
    return conversations

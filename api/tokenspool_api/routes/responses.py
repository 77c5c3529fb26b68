"""OpenAI's Responses routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from tokenspool_api.callers import caller_of
from tokenspool_api.dialects.body import unsupported
from tokenspool_api.dialects.responses.body import LOGPROBS, ResponseBody
from tokenspool_api.dialects.responses.reply import read_output, render
from tokenspool_api.dialects.responses.stored import id_of, read_response, response_not_found
from tokenspool_api.dialects.responses.stream import ResponseStream
from tokenspool_api.json_bodies import json_response
from tokenspool_api.openapi import STREAMS, documented_body
from tokenspool_api.services import services_of
from tokenspool_api.synchronous import answer, answer_streamed, read_body, replay, submit
from tokenspool_shared.requests import GenerateRequest
from tokenspool_shared.store.jobs.records import JobRecord

router = APIRouter(tags=["OpenAI"])

_EXAMPLES = {"text": {"input": "Why is the sky blue?", "max_output_tokens": 50}}


async def _read(request: Request, response_id: str) -> JobRecord:
    record = await read_response(services_of(request).jobs, response_id, caller_of(request).scope)
    if response_id not in (id_of(record), record.id):
        raise response_not_found(response_id)
    return record


async def _reply(request: Request, record: JobRecord) -> Response:
    output = await read_output(services_of(request).jobs, record)
    return json_response(render(record, output), headers={"X-Job-Id": record.id})


async def _check_has_logprobs(request: Request, record: JobRecord) -> None:
    asked = await services_of(request).jobs.read_request(record.id)
    if isinstance(asked, GenerateRequest) and asked.logprobs is None:
        raise unsupported("include", "Log-probabilities are kept only if the response was created with them.")


@router.post("/v1/responses", openapi_extra=documented_body(ResponseBody, examples=_EXAMPLES, streams=True))
async def create_response(request: Request) -> Response:
    body = await read_body(request, ResponseBody)
    if body.stream:
        return await answer_streamed(request, body, ResponseStream)
    return await _reply(request, await submit(request, body)) if body.background else await answer(request, body)


@router.get("/v1/responses/{response_id}", openapi_extra=STREAMS)
async def get_response(
    request: Request,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=2**53, description="The last `sequence_number` seen.")] = -1,
    include_obfuscation: Annotated[bool, Query(include_in_schema=False)] = False,
) -> Response:
    """The response as it is now, or with `stream` its events. Leaving that stream cancels nothing."""
    if include_obfuscation:
        raise unsupported("include_obfuscation")
    record = await _read(request, response_id)
    if LOGPROBS in (*request.query_params.getlist("include"), *request.query_params.getlist("include[]")):
        await _check_has_logprobs(request, record)
    if stream:
        return replay(request, record.id, ResponseStream(record, starting_after))
    return await _reply(request, record)


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(request: Request, response_id: str) -> Response:
    """End the response now and keep its text so far. A finished one stays as it is."""
    record = await services_of(request).jobs.cancel((await _read(request, response_id)).id)
    if record is None:
        raise response_not_found(response_id)
    return await _reply(request, record)


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> dict[str, Any]:
    """Cancel the response, and erase its input and its output."""
    record = await _read(request, response_id)
    await services_of(request).jobs.cancel(record.id, erase=True)
    return {"id": id_of(record), "object": "response", "deleted": True}

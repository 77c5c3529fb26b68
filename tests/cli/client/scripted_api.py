"""An API that gives prepared answers, behind one blocking face for both clients."""

import asyncio
import inspect
import json

import httpx

from tokenspool import AsyncClient, Client


def job(status="queued", job_id="job_1", **fields):
    base = {"id": job_id, "model": "m", "priority": "normal", "created_at": 1, "stream_url": "/s"}
    return base | {"status": status} | fields


def refusal(status, code="no", **headers):
    return httpx.Response(status, json={"error": {"message": f"Because {code}.", "code": code}}, headers=headers)


def event(name, data, event_id=None):
    id_line = f"id: {event_id}\n" if event_id else ""
    return f"{id_line}event: {name}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def token(event_id, text):
    return event("token", {"index": 0, "text": text}, event_id)


class _Chunks(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, chunks):
        self.chunks = chunks

    def __iter__(self):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def __aiter__(self):
        for chunk in self:
            yield chunk


def stream(*chunks):
    return httpx.Response(200, headers={"Content-Type": "text/event-stream; charset=utf-8"}, stream=_Chunks(chunks))


class Blocking:
    """An `AsyncClient` with the manners of a `Client`, so that one test serves both."""

    def __init__(self, client):
        self.client = client
        self.runner = asyncio.Runner()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = getattr(self.client, name)(*args, **kwargs)
            return self.drain(result) if inspect.isasyncgen(result) else self.runner.run(result)

        return call

    def drain(self, generator):
        async def step():
            return await anext(generator, None)

        async def close():
            await generator.aclose()

        try:
            while (item := self.runner.run(step())) is not None:
                yield item
        finally:
            self.runner.run(close())

    def close(self):
        self.runner.run(self.client.aclose())
        self.runner.close()


def make_client(kind, *args, **kwargs):
    return Client(*args, **kwargs) if kind == "sync" else Blocking(AsyncClient(*args, **kwargs))


class ScriptedApi:
    """Each request takes the next answer: a response, a job, or an error to raise. The last one repeats."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return httpx.Response(200, json=answer) if isinstance(answer, dict) else answer

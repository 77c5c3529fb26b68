"""The one layer around every route: it admits a request, and counts it when its headers go out."""

import time
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenspool_api.access.origins import preflight
from tokenspool_api.access.policy import Policy, is_job_stream
from tokenspool_api.errors import error_response
from tokenspool_api.metrics.request_counts import RequestCounts
from tokenspool_api.routes.streams import come_back_later
from tokenspool_shared.errors import Refusal
from tokenspool_shared.store.database import StoreUnavailable

_CLIENT_LEFT = 499


def _refused(scope: Scope, refusal: Refusal) -> Response:
    if isinstance(refusal, StoreUnavailable) and is_job_stream(scope):
        return come_back_later()
    challenge = {"WWW-Authenticate": "Bearer"} if refusal.problem.status == 401 else None
    return error_response(Request(scope), refusal, challenge)


class Gate:
    def __init__(self, app: ASGIApp, policy: Policy, counts: RequestCounts) -> None:
        self._app = app
        self._policy = policy
        self._counts = counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        began, answered = time.perf_counter(), False
        cors: list[tuple[bytes, bytes]] = []

        # Not a coroutine, so that a streamed chunk pays for one comparison.
        def send_counted(message: Message) -> Awaitable[None]:
            nonlocal answered
            if not answered:
                answered = True
                self._counts.add(scope, message["status"], time.perf_counter() - began)
                if cors:
                    message = {**message, "headers": [*message.get("headers", ()), *cors]}
            return send(message)

        app, headers = self._app, dict(scope["headers"])
        try:
            cors = self._policy.origins.cors_headers(headers)
            if cors and scope["method"] == "OPTIONS":
                app = preflight(headers)
            else:
                scope["tokenspool.caller"] = await self._policy.admit(scope, headers)
        except Refusal as refusal:
            app = _refused(scope, refusal)
        await app(scope, receive, send_counted)
        if not answered:
            await Response(status_code=_CLIENT_LEFT)(scope, receive, send_counted)
        return None

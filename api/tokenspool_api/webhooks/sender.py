"""Makes one attempt to deliver a webhook."""

import asyncio
import base64
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import httpx

from tokenspool_api.webhooks.guard import AddressGuard, ForbiddenAddress
from tokenspool_shared import __version__


@dataclass(frozen=True, slots=True)
class Failure:
    """`reason` is shown to the owner, so it holds nothing that the receiver wrote. A `final` one is not retried."""

    reason: str
    final: bool = False


def direct_transport() -> httpx.AsyncBaseTransport:
    """A transport with no proxy, cookie or redirect. It reuses no connection, as each was verified for one name."""
    return httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def _failure(status: int) -> Failure | None:
    if 200 <= status < 300:
        return None
    hint = " Redirects are not followed." if 300 <= status < 400 else ""
    return Failure(f"The receiver answered {status}.{hint}", final=status == 410)


class Sender:
    def __init__(self, guard: AddressGuard, transport: httpx.AsyncBaseTransport, timeout: float) -> None:
        self._guard = guard
        self._transport = transport
        self._timeout = timeout

    async def send(self, url: str, headers: Mapping[str, str], body: bytes) -> Failure | None:
        try:
            async with asyncio.timeout(self._timeout):
                return _failure(await self._post(httpx.URL(url), headers, body))
        except ForbiddenAddress as error:
            return Failure(str(error), final=True)
        except (socket.gaierror, httpx.InvalidURL, ValueError):
            return Failure("The host's name could not be resolved.")
        except (TimeoutError, httpx.TimeoutException):
            return Failure(f"The receiver did not answer within {self._timeout:g} s.")
        except httpx.ConnectError as error:
            is_certificate = "CERTIFICATE_VERIFY_FAILED" in str(error)
            return Failure("The receiver's certificate is not trusted." if is_certificate else "Could not connect.")
        except (httpx.TransportError, OSError):
            return Failure("The connection broke before a valid HTTP answer.")

    async def _post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> int:
        host = url.raw_host.decode()
        headers = {
            "Host": url.netloc.decode(),
            "User-Agent": f"Tokenspool/{__version__}",
            "Content-Type": "application/json",
            **headers,
        }
        if url.userinfo:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        *earlier, last = await self._guard.addresses(host)

        async def dial(address: object, connect_timeout: float | None) -> int:
            target = url.copy_with(host=str(address), userinfo=b"")
            extensions = {"sni_hostname": host, "timeout": {"connect": connect_timeout}}
            request = httpx.Request("POST", target, headers=headers, content=body, extensions=extensions)
            response = await self._transport.handle_async_request(request)
            await response.aclose()
            return response.status_code

        for address in earlier:
            try:
                return await dial(address, self._timeout / 4)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await dial(last, None)

"""HTTP requests, each bounded in size and in total time."""

import asyncio
import functools
import ssl
import threading
from typing import Any, NamedTuple

import httpx

from marsjax.errors import first_line


class Failed(Exception):
    """A request that got no whole answer."""


class Response(NamedTuple):
    """An HTTP response, with all of its body."""

    status: int
    headers: httpx.Headers
    body: bytes


def request(
    method: str,
    url: str | httpx.URL,
    *,
    seconds: float,
    most_bytes: int,
    use_proxy: bool = True,
    **details: Any,
) -> Response:
    """Returns the response to one request, or raises `Failed`. It follows no redirect.

    It is asynchronous inside, as only that can bound the total time of a slow drip.
    """

    async def send_alone() -> Response:
        async with _client(use_proxy) as client:
            return await _send(client, method, url, seconds, most_bytes, details)

    return asyncio.run(send_alone())


class Session:
    """Makes requests as `request` does, from any thread, over connections that it keeps open."""

    def __init__(self) -> None:
        self._client = _client(use_proxy=True)
        self._loop = _background_loop()

    def request(
        self, method: str, url: str, *, seconds: float, most_bytes: int, **details: Any
    ) -> Response:
        """Returns the response to one request, or raises `Failed`."""
        sending = _send(self._client, method, url, seconds, most_bytes, details)
        return asyncio.run_coroutine_threadsafe(sending, self._loop).result()


async def _send(
    client: httpx.AsyncClient,
    method: str,
    url: str | httpx.URL,
    seconds: float,
    most_bytes: int,
    details: dict[str, Any],
) -> Response:
    try:
        async with asyncio.timeout(seconds), client.stream(method, url, **details) as answer:
            body = bytearray()
            async for chunk in answer.aiter_bytes():
                body += chunk
                if len(body) > most_bytes:
                    raise Failed(f"the answer is over {most_bytes:,} bytes")
            return Response(answer.status_code, answer.headers, bytes(body))
    except TimeoutError:
        raise Failed(f"no answer in {seconds:g} seconds") from None
    except httpx.LocalProtocolError:
        raise Failed("the request is malformed") from None  # its message would quote a key
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise Failed(first_line(error)) from None


def _client(use_proxy: bool) -> httpx.AsyncClient:
    unbounded = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.AsyncClient(verify=_tls(), timeout=None, trust_env=use_proxy, limits=unbounded)


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop on which all sessions run, since a connection belongs to one loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="marsjax-web", daemon=True).start()
    return loop


@functools.cache
def _tls() -> ssl.SSLContext:
    """Returns the TLS context that all requests share."""
    return httpx.create_ssl_context()

"""One HTTP request, bounded in size and in total time."""

import asyncio
import functools
import ssl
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

    async def send() -> Response:
        client = httpx.AsyncClient(verify=_tls(), timeout=None, trust_env=use_proxy)
        async with (
            asyncio.timeout(seconds),
            client,
            client.stream(method, url, **details) as answer,
        ):
            body = bytearray()
            async for chunk in answer.aiter_bytes():
                body += chunk
                if len(body) > most_bytes:
                    raise Failed(f"the answer is over {most_bytes:,} bytes")
            return Response(answer.status_code, answer.headers, bytes(body))

    try:
        return asyncio.run(send())
    except TimeoutError:
        raise Failed(f"no answer in {seconds:g} seconds") from None
    except httpx.LocalProtocolError:
        raise Failed("the request is malformed") from None  # its message would quote a key
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise Failed(first_line(error)) from None


@functools.cache
def _tls() -> ssl.SSLContext:
    """Returns the TLS context that all requests share."""
    return httpx.create_ssl_context()

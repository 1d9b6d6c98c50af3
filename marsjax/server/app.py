"""The HTTP side: a Starlette app for OpenAI's two APIs, and uvicorn on a thread of its own.

Only this file needs the `server` extra, so nothing imports it until a server starts.
"""

import asyncio
import contextlib
import functools
import json
import resource
import socket
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Protocol

from marsjax.errors import MarsjaxError, first_line
from marsjax.server import chat_completions, responses
from marsjax.server.replies import Completion, Result, Send, Writer
from marsjax.server.requests import ChatRequest, Refusal, unknown_model
from marsjax.server.stored import StoredResponses

try:
    import uvicorn
    from sse_starlette import EventSourceResponse
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response, StreamingResponse
    from starlette.routing import Route
    from starlette.types import Receive, Scope
    from starlette.types import Send as SendAsgi
except ImportError as error:
    raise MarsjaxError(
        "the server needs Starlette, sse-starlette and uvicorn; install marsjax with its extra "
        "[server]"
    ) from error

KEEP_ALIVE_SECONDS = 45.0  # clients give up on a silent connection, some after a minute
UPLOAD_SECONDS = 15.0  # the longest pause in a request's body, which holds one of the places
_SLOWEST_UPLOAD = 20_000  # bytes a second; without this, a trickle would hold a place for ever
_IDLE_CONNECTION_SECONDS = 120  # longer than clients keep one, so that they are the ones to close
_MOST_OPEN_FILES = 2**16
_LAST_REPLIES_SECONDS = 2


class Models(Protocol):
    """What answers the requests of one client. The app calls it on the server's thread."""

    @property
    def names(self) -> Sequence[str]:
        """The models that `/v1/models` lists."""

    @property
    def session(self) -> object:
        """The owner of the client's stored responses, which are dropped when it is."""

    def start(self, request: ChatRequest, send: Send) -> Callable[[], object]:
        """Starts to answer, and returns what to call when the connection is done or dropped."""


FindModels = Callable[[Mapping[str, str], Mapping[str, str]], Models]
"""From a request's path parameters and headers to its models. It may raise a `Refusal`."""

_Read = Callable[[bytes, Models], tuple[ChatRequest, Writer]]


class Server:
    """An OpenAI-compatible server, which listens from its construction until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        find_models: FindModels,
        *,
        prefix: str | None = None,
        max_bytes: int,
        max_requests: int | None = None,
    ) -> None:
        """`prefix` is the routes' pattern before `/v1`, which by default is a `model` or nothing.

        A request over either limit is refused.
        """
        self._find_models = find_models
        self._max_bytes = max_bytes
        self._max_requests = max_requests
        self._open_requests = 0
        self._stored = weakref.WeakKeyDictionary[object, StoredResponses]()
        prefixes = ["", "/{model:path}"] if prefix is None else [prefix]
        routes = [route for each in prefixes for route in self._routes(f"{each}/v1")]
        handlers: Any = {Refusal: _refuse, HTTPException: _refuse_path}
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_LAST_REPLIES_SECONDS,
        )
        _allow_more_open_files()
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=[[listener]], name="marsjax-server", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stops listening, and waits briefly for the responses that are being sent."""
        self._uvicorn.should_exit = True
        self._thread.join()

    def _routes(self, base: str) -> list[Route]:
        chat = functools.partial(self._answer, lambda body, _: chat_completions.read(body))
        response = functools.partial(self._answer, self._read_response)
        return [
            Route(f"{base}/chat/completions", _Asgi(chat), methods=["POST"]),
            Route(f"{base}/responses", _Asgi(response), methods=["POST"]),
            Route(f"{base}/models", self._list_models),
            Route(f"{base}/models/{{name:path}}", self._describe_model),
        ]

    async def _list_models(self, request: Request) -> Response:
        names = self._find_models(request.path_params, request.headers).names
        return _json({"object": "list", "data": [_model(name) for name in names]})

    async def _describe_model(self, request: Request) -> Response:
        names = self._find_models(request.path_params, request.headers).names
        name = request.path_params["name"]
        if len(names) > 1 and name not in names:  # a URL with one model answers to any name
            raise unknown_model(name, names)
        return _json(_model(name))

    def _read_response(self, body: bytes, models: Models) -> tuple[ChatRequest, Writer]:
        return responses.read(body, self._stored.setdefault(models.session, StoredResponses()))

    async def _answer(self, read: _Read, scope: Scope, receive: Receive, send: SendAsgi) -> None:
        request = Request(scope, receive)
        models = self._find_models(request.path_params, request.headers)
        if self._open_requests == self._max_requests:
            raise Refusal(429, f"the server answers at most {self._max_requests} requests at once")
        self._open_requests += 1
        try:
            with contextlib.suppress(ClientDisconnect):
                chat, writer = read(await self._body(request), models)
                await _Connection(scope, receive, send, chat, writer).answer(models)
        finally:
            self._open_requests -= 1

    async def _body(self, request: Request) -> bytes:
        # A web page can post any other type to a local server without the browser asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            raise Refusal(415, "the Content-Type must be application/json")
        body, clock = bytearray(), asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
                async for piece in request.stream():
                    body += piece
                    if len(body) > self._max_bytes:
                        limit = f"{self._max_bytes:,} bytes"
                        raise Refusal(413, f"the request is over the limit of {limit}")
                    earned = started + len(body) / _SLOWEST_UPLOAD
                    deadline.reschedule(min(clock(), earned) + UPLOAD_SECONDS)
        except TimeoutError:
            raise Refusal(408, f"the request's body stalled after {len(body):,} bytes") from None
        return bytes(body)


def listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on an address. Port 0 takes any that is free."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise MarsjaxError(f"cannot listen on {host}:{port}: {first_line(error)}") from error
    # Connections inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Asgi:
    """Makes Starlette route to a function as it is, so that it can watch its own connection."""

    def __init__(self, function: Callable[[Scope, Receive, SendAsgi], Any]) -> None:
        self._function = function

    async def __call__(self, scope: Scope, receive: Receive, send: SendAsgi) -> None:
        await self._function(scope, receive, send)


class _Connection:
    """Writes one request's results as they come, and notices if its client goes away."""

    def __init__(
        self, scope: Scope, receive: Receive, send: SendAsgi, chat: ChatRequest, writer: Writer
    ) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._chat = chat
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._results = asyncio.Queue[Result | ClientDisconnect]()

    async def answer(self, models: Models) -> None:
        """Answers the request, or raises its `Refusal` if nothing has been written yet."""
        finish = models.start(self._chat, self._put)
        watcher = asyncio.create_task(self._watch())
        try:
            # The status waits for the first result, so that a refusal can have its own.
            first = await self._next_result()
            if isinstance(first, Refusal):
                raise first
            if self._chat.stream:
                watcher.cancel()  # the stream watches the connection itself
                stream = EventSourceResponse(self._events(first), ping=KEEP_ALIVE_SECONDS, sep="\n")
                await stream(self._scope, self._receive, self._send)
            elif isinstance(first, Completion):
                await _json(self._writer.whole(first))(self._scope, self._receive, self._send)
            else:
                slow = StreamingResponse(self._padded_json(), media_type="application/json")
                await slow.stream_response(self._send)
        finally:
            watcher.cancel()
            finish()

    async def _events(self, result: Result | None) -> AsyncIterator[dict[str, str]]:
        """Yields a stream's events, starting with any result that has come."""
        while True:
            for event in self._writer.events(result) if result else ():
                yield event
            if isinstance(result, Completion | Refusal):
                return
            result = await self._next_result()

    async def _padded_json(self) -> AsyncIterator[str]:
        """Yields blank lines, with which JSON may begin, until it can yield the completion."""
        result = None
        while result is None:
            yield "\n"
            result = await self._next_result()
        if not isinstance(result, Completion):
            # It is too late for an error's status. Breaking the response off makes the client
            # try again, and it then gets the real status.
            raise ClientDisconnect
        yield json.dumps(self._writer.whole(result))

    async def _next_result(self) -> Result | None:
        """Returns the next result, or None if there is none within `KEEP_ALIVE_SECONDS`."""
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                result = await self._results.get()
        except TimeoutError:
            return None
        if isinstance(result, ClientDisconnect):
            raise result
        return result

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._results.put_nowait(ClientDisconnect())

    def _put(self, result: Result) -> None:
        with contextlib.suppress(RuntimeError):  # the server has closed
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(time.time()), "owned_by": "marsjax"}


def _json(body: Any, status: int = 200) -> Response:
    # Starlette's own JSON response fails on half a surrogate pair, which a request may hold.
    return Response(json.dumps(body), status, media_type="application/json")


async def _refuse(request: Request, refusal: Refusal) -> Response:
    response = _json(refusal.body, refusal.status)
    if refusal.status == 408:  # or the connection would wait on for the rest of the body
        response.headers["connection"] = "close"
    return response


async def _refuse_path(request: Request, error: HTTPException) -> Response:
    _, version, rest = request.url.path.rpartition("/v1")  # what comes before may be a key
    asked = f"{request.method} {version}{rest if version else request.url.path}"
    supported = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
    message = f"{asked:.80} is not supported; there are {supported}"
    return _json(Refusal(error.status_code, message).body, error.status_code)


def _allow_more_open_files() -> None:
    """Raises the process's limit, often 1,024, since each open request holds a socket or two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # macOS allows less than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

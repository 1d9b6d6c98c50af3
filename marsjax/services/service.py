"""A client of a JSON service. It retries, caches, and stops the run if an outage lasts."""

import contextlib
import dataclasses
import json
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

import httpx
import tenacity

from marsjax.errors import MarsjaxError, Outage, require
from marsjax.files import console
from marsjax.keys import hide_in_message, hide_within
from marsjax.services import web
from marsjax.services.batching import Batcher
from marsjax.services.caches import Cache

_MOST_BYTES = 16 * 2**20
_LONGEST_PAUSE = 30
_NO_CREDIT = re.compile(
    r'"(?:message": ?"(?:Not enough credits|Your credit balance)|code": ?"insufficient_quota")'
)


class Refused(Outage):
    """A request that the service answered with an error each time. The message has its reason."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code
        """The HTTP status, which tells whether the service or the request was at fault."""


class Denied(MarsjaxError):
    """A service's refusal of this client, for its URL, its key or its credit."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class Unavailable(Exception):
    """An answer in which the service says that it cannot do its work for now."""


class _FailedTry(Exception):
    """One try that failed. It has a `status` if the service answered with an error."""

    def __init__(self, problem: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(problem)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_lasting(self) -> bool:
        """Whether the same request would fail in the same way again."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)


@dataclasses.dataclass(frozen=True)
class Limits:
    """The time-outs, retries and concurrency of the requests to a service."""

    seconds: float = 30
    """The time for one try."""
    concurrency: int = 16
    outage_seconds: float = 300
    """How long the service may keep failing before the run stops."""
    tries: int = 4
    first_pause: float = 1
    """The seconds before the first retry. Each later pause is twice as long."""


class Service:
    """A client of one JSON service, safe from any thread. It tracks how long that has failed."""

    def __init__(
        self,
        name: str,
        url: str,
        limits: Limits,
        cache: Cache | None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        require(parsed.scheme in ("http", "https") and parsed.host, f"{name} needs an http(s) URL")
        parts = urllib.parse.urlsplit(url)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        """The URL without its login and its query, which go with every request."""
        self._login = (parsed.username, parsed.password) if parsed.userinfo else None
        self._query = parsed.params
        self._public_query = hide_within(f"?{parts.query}") if parts.query else ""
        self._name = f"{name} at {hide_within(url.rstrip('/'))}"
        self._limits, self._cache, self._headers = limits, cache, dict(headers or {})
        self._semaphore = threading.Semaphore(limits.concurrency)
        self._failing_since: float | None = None
        self._last_failure = self._last_success = 0.0
        self._bypass_cache = False
        self._session = web.Session()
        self._has_warned = False
        self.batcher = Batcher(Refused)
        """The queue for a service that takes many items a request, and one request at a time."""

    def check(self, probe: Callable[[], object]) -> None:
        """Runs `probe` at start-up, bypassing the cache. An outage raises `MarsjaxError`."""
        self._bypass_cache = True
        try:
            probe()
        except Outage as error:
            raise MarsjaxError(f"start-up check failed: {error}") from error
        finally:
            self._bypass_cache = False

    def ask(self, method: str, path: str, read: Callable[[Any], Any], **details: Any) -> Any:
        """Returns what `send` does, or the cached result of the same request."""
        return self.cached(path, details, lambda: self.send(method, path, read, **details))

    def cached(self, path: str, details: Mapping[str, Any], compute: Callable[[], Any]) -> Any:
        """Returns the cached result of a request, or else computes and stores it."""
        if self._bypass_cache or not self._cache:
            return compute()
        return self._cache.get([self.url + path + self._public_query, details], compute)

    def send(self, method: str, path: str, read: Callable[[Any], Any], **details: Any) -> Any:
        """Returns `read` of the JSON answer to a request, with exponential backoff between tries.

        `details` go to httpx. A try fails if `read` raises `Unavailable`, or a lookup or type
        error, which marks the answer as junk. Raises `Outage` if no try succeeds, `Denied`
        if the service refuses this client, and `MarsjaxError` after `outage_seconds` of failures.
        """
        started = time.monotonic()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(self._limits.tries),
            wait=self._pause,
            reraise=True,
        )
        try:
            value = retrying(self._try, method, path, read, details)
        except _FailedTry as failure:
            if failure.is_lasting:
                self._warn_once(str(failure))
            self._record_failure(started, str(failure))
            status, message = failure.status or 0, f"{self._name}: {failure}"
            is_refusal = status == 500 or (status >= 400 and failure.is_lasting)
            raise (Refused(message, status) if is_refusal else Outage(message)) from None
        self._failing_since, self._last_success = None, time.monotonic()
        return value

    def _try(
        self, method: str, path: str, read: Callable[[Any], Any], details: Mapping[str, Any]
    ) -> Any:
        try:
            with self._semaphore:
                status, headers, body = self._session.request(
                    method,
                    self.url + path,
                    seconds=self._limits.seconds,
                    most_bytes=_MOST_BYTES,
                    headers=self._headers,
                    auth=self._login,
                    **{**details, "params": self._query.merge(details.get("params"))},
                )
            if status == 200:
                return read(json.loads(body))
        except (web.Failed, Unavailable) as error:
            raise _FailedTry(str(error)) from None
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise _FailedTry(f"an answer of the wrong form ({type(error).__name__})") from None
        problem = f"HTTP {status}{self._reason(body)}"
        if status in (401, 402, 403, 404) or _NO_CREDIT.search(body.decode(errors="replace")):
            raise Denied(f"{self._name} answered {problem}; check its URL, key and credit", status)
        raise _FailedTry(problem, status, headers.get("retry-after", ""))

    def _pause(self, state: tenacity.RetryCallState) -> float:
        """Returns the seconds until the next try. A Retry-After header replaces the backoff."""
        failure = state.outcome and state.outcome.exception()
        if isinstance(failure, _FailedTry) and failure.retry_after.isdecimal():
            return min(float(failure.retry_after), _LONGEST_PAUSE)
        return tenacity.wait_exponential(self._limits.first_pause, max=_LONGEST_PAUSE)(state)

    def _warn_once(self, problem: str) -> None:
        """Shows why a request was refused, where that would only be counted."""
        # At start-up the caller reports it, or mends it.
        if not self._has_warned and not self._bypass_cache:
            self._has_warned = True
            console.warn(f"{self._name} answered {problem}; further refusals are only counted")

    def _reason(self, body: bytes) -> str:
        """Returns the reason in an error's body, in brackets and with our keys blanked, or ""."""
        reason: Any = body.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            reason = json.loads(reason)
        for field in ("error", "detail", "message"):
            if isinstance(reason, dict):
                reason = reason.get(field) or reason
        # It is cut only afterwards, which could otherwise leave the start of a key.
        text = hide_in_message(" ".join(str(reason).split())[:10_000], self._headers.values())
        if not text or text.startswith("<"):  # a proxy's page says nothing more than its status
            return ""
        return f" ({''.join(filter(str.isprintable, text[:400]))})"

    def _record_failure(self, started: float, problem: str) -> None:
        """Notes that a request failed. Raises `MarsjaxError` if the outage has lasted too long."""
        outage_seconds = self._limits.outage_seconds
        # Failures far apart, with nothing asked between them, are not one outage.
        if not self._failing_since or started - self._last_failure > outage_seconds:
            self._failing_since = max(started, self._last_success)
        since = self._failing_since or started  # another thread's success may have cleared it
        self._last_failure = time.monotonic()
        require(
            time.monotonic() - since < outage_seconds,
            f"{self._name} has failed for over {outage_seconds:g} seconds: {problem}",
        )


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, _FailedTry) and not error.is_lasting


def key_from(variable: str) -> str:
    """Returns the API key in an environment variable, or "" if it is not set."""
    key = os.environ.get(variable, "").strip()
    require(key.isascii() and key.isprintable(), f"{variable} holds characters that no key has")
    return key


def bearer(variable: str) -> dict[str, str]:
    """Returns the Authorization header for the key in an environment variable, if it is set."""
    key = key_from(variable)
    return {"Authorization": f"Bearer {key}"} if key else {}

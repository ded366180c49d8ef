"""Requests to one server. Every failure becomes a `LowrollError` that names the server."""

import json
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import httpx2

from lowroll.errors import LowrollError, NotCopyable, Unreachable, short_message

_CONNECT_SECONDS = 10
_BACKOFF_SECONDS = (0.25, 1.0)  # before the second try and the third
_OVERLOADED_SECONDS = 0.5
_UNAVAILABLE_SECONDS = 120  # the longest that a server may answer 503
_LONGEST_PAUSE_SECONDS = 5

Value = TypeVar("Value")


class Overloaded(LowrollError):
    """The server did nothing, and may take the same request later."""


class Unavailable(LowrollError):
    """The server did nothing, as it is paused, full or about to stop."""


class NotFound(LowrollError):
    """The server has no such route."""


_ERRORS_BY_STATUS = {
    404: NotFound,
    429: Overloaded,
    502: Unreachable,
    503: Unavailable,
    504: Unreachable,
}


def retry(request: Callable[[], Value], queue_seconds: float = 0) -> Value:
    """Make a request that changes nothing, up to three times if no answer comes.

    A request that timed out is not made again. Each try waits up to `queue_seconds` for room in
    an overloaded server's queue.
    """
    backoff = list(_BACKOFF_SECONDS)
    deadline = time.monotonic() + queue_seconds
    while True:
        try:
            return request()
        except Overloaded:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_OVERLOADED_SECONDS)
        except Unreachable as error:
            if not backoff or isinstance(error.__cause__, httpx2.TimeoutException):
                raise
            time.sleep(backoff.pop(0))
            deadline = time.monotonic() + queue_seconds


def is_url(target: object) -> bool:
    return isinstance(target, str) and bool(re.match("https?://", target, re.IGNORECASE))


def _json_options(body: dict[str, Any]) -> dict[str, Any]:
    """Return the options that send a body. Its numbers may be NumPy's, and its text anything."""
    try:
        content = json.dumps(body, default=lambda value: value.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        message = f"The request cannot be written as JSON: {short_message(error)}"
        raise LowrollError(message) from error
    return {"content": content, "headers": {"Content-Type": "application/json"}}


class HttpClient:
    """A client for one server.

    Attributes:
        url: the server's address without any credentials, for messages.
        host: the host in that address.
        is_loopback: whether that host is this machine.
        timeout: seconds to wait for the server's next byte.
        waits_for_server: whether `fetch` and `post` try again after a 429 or a 503. They do so for
            `timeout` seconds, but for two minutes at most after a 503.
    """

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise LowrollError("An API key is printable ASCII, without spaces.")
        try:
            base = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx2.InvalidURL as error:
            message = f"The server's address is not valid: {short_message(error)}"
            raise LowrollError(message) from error
        self.url = str(base.copy_with(userinfo=b""))
        self.host = base.host
        self.is_loopback = base.host in ("127.0.0.1", "::1", "localhost")
        self.timeout = timeout
        self.waits_for_server = False
        self._client = httpx2.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx2.Timeout(timeout, connect=_CONNECT_SECONDS),
            # A kept connection may have been closed, and a commit sent on it could not be repeated.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not self.is_loopback,  # no proxy reaches that
        )

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(
            f"A connection cannot be pickled or copied. Call lowroll.connect({self.url!r}) again "
            "where it is needed."
        )

    def close(self) -> None:
        self._client.close()

    def fetch(self, path: str, method: str = "GET", **options: Any) -> dict[str, Any]:
        """Make a request whose answer must be a JSON object. The `options` are httpx's."""
        return self._parse(self._read(method, path, **options))

    def post(
        self, path: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None
    ) -> Any:
        """Post JSON, and return the parsed answer, or None if the answer is not JSON."""
        options: dict[str, Any] = {"headers": {}} if body is None else _json_options(body)
        options["headers"] |= headers or {}
        answer = self._read("POST", path, **options)
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            return None

    def is_ok(self, path: str) -> bool:
        """Say whether a route exists and answers 200 at once."""
        with suppress(NotFound, Unavailable), self._request("GET", path):
            return True
        return False

    def events(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Post JSON, and yield the server-sent events that answer it."""
        with self._request("POST", path, **_json_options(body)) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield self._parse(line.removeprefix("data: "))
        raise Unreachable(f"{self.url} broke off its answer.")

    def _read(self, method: str, path: str, **options: Any) -> bytes:
        """Return the answer to a request, which is made again while the server asks for that."""
        started = time.monotonic()
        pause = _BACKOFF_SECONDS[0]
        while True:
            try:
                with self._request(method, path, **options) as response:
                    return response.read()
            except (Overloaded, Unavailable) as error:
                if not self.waits_for_server:
                    raise
                limit = self.timeout
                if isinstance(error, Unavailable):
                    limit = min(limit, _UNAVAILABLE_SECONDS)
                if time.monotonic() + pause > started + limit:
                    raise type(error)(f"{error} It did so for {limit:g} seconds.") from error
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._client.stream(method, path, **options) as response:
                if response.status_code != 200:
                    raise self._error_for(response)
                yield response
        except httpx2.HTTPError as error:
            raise Unreachable(f"No answer from {self.url}: {short_message(error)}") from error

    def _error_for(self, response: httpx2.Response) -> LowrollError:
        """Make the error for a refusal, with the server's own message if it gave one."""
        message = f"{response.reason_phrase} at {response.url.path}."
        with suppress(ValueError, RecursionError):
            match json.loads(response.read()):
                case {"error": {"message": str(given)} | str(given)} | {"message": str(given)}:
                    message = given
        error_type = _ERRORS_BY_STATUS.get(response.status_code, LowrollError)
        return error_type(f"{self.url} answers {response.status_code}: {message}")

    def _parse(self, text: str | bytes) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(text), dict):
                if "error" in document:
                    raise LowrollError(f"{self.url} failed: {document['error']}")
                return document
        raise LowrollError(f"{self.url} does not answer as a lowroll server does.")

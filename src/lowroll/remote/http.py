"""Requests to one server, with every failure worded."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import httpx2

from lowroll.errors import LowrollError, NotCopyable, Unreachable, short_message

_CONNECT_SECONDS = 10
_PAUSES = (0.25, 1.0)  # before the second try and the third

Value = TypeVar("Value")


class Overloaded(LowrollError):
    """The server did nothing, and may take the same request later."""


class Absent(LowrollError):
    """The server has no such route."""


def retried(request: Callable[[], Value]) -> Value:
    """For requests that change nothing. One that timed out is not waited for again."""
    for pause in _PAUSES:
        try:
            return request()
        except Unreachable as error:
            if isinstance(error.__cause__, httpx2.TimeoutException):
                raise
            time.sleep(pause)
    return request()


def is_url(target: object) -> bool:
    return isinstance(target, str) and bool(re.match("https?://", target, re.IGNORECASE))


def as_json(body: dict[str, Any]) -> dict[str, Any]:
    """The options that send it. Numbers may be NumPy's, and text may hold anything."""
    try:
        content = json.dumps(body, default=lambda value: value.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise LowrollError(
            f"The request cannot be written as JSON: {short_message(error)}"
        ) from error
    return {"content": content, "headers": {"Content-Type": "application/json"}}


class Http:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise LowrollError("An API key is printable ASCII, without spaces.")
        try:
            base = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx2.InvalidURL as error:
            raise LowrollError(
                f"The server's address is not valid: {short_message(error)}"
            ) from error
        self.url = str(base.copy_with(userinfo=b""))
        self.host, self.timeout = base.host, timeout
        self._client = httpx2.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx2.Timeout(timeout, connect=_CONNECT_SECONDS),
            # A kept connection may have been closed, and a commit sent on it could not be repeated.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=base.host not in ("127.0.0.1", "::1", "localhost"),  # no proxy reaches these
        )

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(
            f"A connection cannot be pickled or copied. Call lowroll.connect({self.url!r}) again "
            "where it is needed."
        )

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _response(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._client.stream(method, path, **options) as response:
                if response.status_code != 200:
                    raise self._refusal(response)
                yield response
        except httpx2.HTTPError as error:
            raise Unreachable(f"No answer from {self.url}: {short_message(error)}") from error

    def _refusal(self, response: httpx2.Response) -> LowrollError:
        message = f"{response.reason_phrase} at {response.url.path}."
        with suppress(ValueError, RecursionError):
            match json.loads(response.read()):
                case {"error": {"message": str(told)} | str(told)} | {"message": str(told)}:
                    message = told
        kinds = {404: Absent, 429: Overloaded, 502: Unreachable, 504: Unreachable}
        kind = kinds.get(response.status_code, LowrollError)
        return kind(f"{self.url} answers {response.status_code}: {message}")

    def _parsed(self, text: str | bytes) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(text), dict):
                if "error" in document:
                    raise LowrollError(f"{self.url} failed: {document['error']}")
                return document
        raise LowrollError(f"{self.url} does not answer as a lowroll server does.")

    def document(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        with self._response(method, path, **options) as response:
            return self._parsed(response.read())

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The answer, or None if that is not JSON."""
        with self._response("POST", path, **({} if body is None else as_json(body))) as response:
            try:
                return json.loads(response.read())
            except (ValueError, RecursionError):
                return None

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._response("POST", path, **as_json(body)) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield self._parsed(line.removeprefix("data: "))
        raise Unreachable(f"{self.url} broke off its answer.")

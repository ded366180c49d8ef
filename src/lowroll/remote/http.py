"""Requests to one server, with every failure worded."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from lowroll.errors import LowrollError, gist

_CONNECT_SECONDS = 10


class Unreachable(LowrollError):
    """No answer came, so the server may or may not have acted."""


class Overloaded(LowrollError):
    """The server did nothing, and may take the same request later."""


def is_url(target: object) -> bool:
    return isinstance(target, str) and bool(re.match("https?://", target, re.IGNORECASE))


def as_json(body: dict[str, Any]) -> dict[str, Any]:
    """The options that send it. Numbers may be NumPy's, and text may hold anything."""
    try:
        content = json.dumps(body, default=lambda value: value.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise LowrollError(f"The request cannot be written as JSON: {gist(error)}") from error
    return {"content": content, "headers": {"Content-Type": "application/json"}}


class Http:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise LowrollError("An API key is printable ASCII, without spaces.")
        try:
            base = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx2.InvalidURL as error:
            raise LowrollError(f"The server's address is not valid: {gist(error)}") from error
        self.url = str(base.copy_with(userinfo=b""))
        self._client = httpx2.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx2.Timeout(timeout, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
            trust_env=base.host not in ("127.0.0.1", "::1", "localhost"),  # no proxy reaches these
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
            raise Unreachable(f"No answer from {self.url}: {gist(error)}") from error

    def _refusal(self, response: httpx2.Response) -> LowrollError:
        message = f"{response.reason_phrase} at {response.url.path}."
        with suppress(ValueError, LookupError, TypeError):
            message = json.loads(response.read())["error"]["message"]
        kind = Overloaded if response.status_code == 429 else LowrollError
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

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._response("POST", path, **as_json(body)) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield self._parsed(line.removeprefix("data: "))
        raise Unreachable(f"{self.url} broke off its answer.")

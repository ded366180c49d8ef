"""Errors in OpenAI's shape, and the JSON in which they and all other responses are sent."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lowroll.errors import LowrollError
from lowroll.sync import Conflict

JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
"""The encoder of responses. It writes ASCII, so a lone surrogate in a message does no harm."""

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(document: object, status: int = 200) -> Response:
    return Response(JSON_ENCODER.encode(document), status, _HEADERS.get(status), "application/json")


class APIError(LowrollError):
    """An error with its HTTP status, and the request's parameter that caused it, if one did."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def to_dict(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    def to_response(self) -> Response:
        return json_response(self.to_dict(), self.status)


async def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _from_validation_error(error)
    elif isinstance(error, HTTPException):
        error = APIError(error.status_code, f"{error.detail}.")
    elif not isinstance(error, APIError):
        error = APIError(409 if isinstance(error, Conflict) else 400, str(error))
    return error.to_response()


def _from_validation_error(error: RequestValidationError) -> APIError:
    """Report the first of pydantic's complaints about a body."""
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return APIError(400, f"The body is not JSON: {first['ctx']['error']}.")
    _, *keys = map(str, first["loc"])  # A location begins with "body" or "query".
    if not keys:
        return APIError(400, "The body must be a JSON object, sent as application/json.")
    param = ".".join(keys[: 2 if keys[0] == "sampling_params" else 1])[:100]
    if first["type"] == "extra_forbidden":
        return APIError(400, f"The parameter {'.'.join(keys):.100} is not supported.", param)
    return APIError(400, f"{param}: {first['msg']}", param)


EXCEPTION_HANDLERS: dict[Any, Any] = dict.fromkeys(
    (LowrollError, RequestValidationError, HTTPException), _handle_exception
)

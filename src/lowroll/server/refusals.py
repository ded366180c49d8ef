"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from lowroll.errors import LowrollError
from lowroll.server.wire import json_response
from lowroll.sync import Conflict

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


class Refusal(LowrollError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        }

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return json_response(self.document(), self.status, headers.get(self.status))


def _invalid(error: RequestValidationError) -> Refusal:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return Refusal(400, f"The body is not JSON: {first['ctx']['error']}.")
    if len(first["loc"]) < 2:
        return Refusal(400, "The body must be a JSON object, sent as application/json.")
    param = str(first["loc"][1])[:100]
    if first["type"] == "extra_forbidden":
        path = ".".join(map(str, first["loc"][1:]))[:100]
        return Refusal(400, f"The parameter {path} is not supported.", param)
    return Refusal(400, f"{param}: {first['msg']}", param)


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _invalid(error)
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}.")
    elif not isinstance(error, Refusal):
        error = Refusal(409 if isinstance(error, Conflict) else 400, str(error))
    return error.response()


def word_errors(app: FastAPI) -> None:
    for kind in (LowrollError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _respond)
